"""What guards know of a conversation. It is the app's own history, so no hidden round is in it."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from proxy.core.policy.guards import TOOL_SEARCH
from proxy.core.policy.prompt import definitions_in
from proxy.core.policy.tools import Tools
from proxy.core.wire.blocks import THINK, as_blocks, is_failure, live_calls, role, unwrapped
from proxy.core.wire.codec import Json
from proxy.guards import results
from proxy.guards.unknown import Perhaps, Text, Undecided, Unknown

__all__ = ["HOLE", "LOST", "Call", "Conversation", "Tools", "Undecided", "text_of", "users_words"]

#: In a history with gaps, it stands for words that the log has cut or redacted.
LOST = "[not in the log]"
#: Stands for any number of messages that are not in the log.
HOLE: Json = {"role": "user", "content": [{"type": "lost"}]}

_NOT_LOGGED = Unknown("a part of the conversation is not in the log", "lost")
_COMPACTED = Unknown("a part of the conversation was replaced by a summary")
_IN_PROSE = Unknown("the app sends its earlier calls and their results as prose")
#: How Claude Code and LangChain begin the text that replaces older messages.
_SUMMARIES = (
    "This session is being continued from a previous conversation",
    "Here is a summary of the conversation to date",
)

#: The tags in which Claude Code adds text of its own to a user's message.
_TAGS = (
    "system-reminder|task-notification|local-command-[a-z]+|bash-std[a-z]+|ide_[a-z_]+"
    "|user-prompt-submit-hook|command-message|command-name"
)
#: The arguments of a slash command are the user's, so only their tags go.
_ADDED = re.compile(rf"<({_TAGS})>.*?(</\1>\s*|\Z)|</?command-args>", re.DOTALL)
#: A block that the harness wrote whole. A file that it quotes may hold the closing tag too.
_ADDED_BLOCK = re.compile(
    rf"\s*(<({_TAGS})>.*</\2>\s*\Z"
    rf"|{'|'.join(_SUMMARIES)}|This session is being continued from"
    r"|Base directory for this skill:|Stop hook feedback:"
    r"|\[Request interrupted by user|Tool loaded\.\Z"
    r"|Validation feedback:)",  # Pydantic AI
    re.DOTALL,
)
#: With tool search, Claude Code declares a tool only once it is loaded. Until then it lists it so.
_DEFERRED = re.compile(r"^The following deferred tools .*((?:\n[\w-]+$)+)", re.MULTILINE)
_OPENING, _CLOSING = "<system-reminder>", "</system-reminder>"
_LEADING = re.compile(rf"\s*{_OPENING}")


@dataclass(slots=True)
class Call:
    name: str
    input: Any
    id: str = field(default="", compare=False)
    toolset: str = ""
    #: The `content` of its result. None until it has finished.
    content: Any = None
    #: The app has marked its result as an error.
    is_error: bool = False

    @classmethod
    def of(cls, block: Json) -> "Call":
        toolset = str(block.get("toolset_name") or "")
        return cls(str(block.get("name")), block.get("input") or {}, str(block.get("id")), toolset)

    @property
    def names(self) -> list[str]:
        """A toolset's member goes by its own name, by the toolset's, and by `toolset.name`."""
        if not self.toolset:
            return [self.name]
        return [self.name, self.toolset, f"{self.toolset}.{self.name}"]

    @property
    def parts(self) -> list[str]:
        """The texts of its result, less what the harness has added."""
        texts = [self.content] if type(self.content) is str else _texts(self.content)
        return [text for text in map(_without_reminders, texts) if text]

    @property
    def beginning(self) -> str:
        words = " ".join("\n".join(self.parts)[:200].split())
        return f'"{words[:80]}…"' if len(words) > 80 else f'"{words}"'


class Conversation:
    """Nothing is decoded until a guard asks for it. Then a bad shape raises `WrongShape`.

    `tools` are the request's, if they are known. With `has_gaps`, `LOST` marks what is not known.
    """

    def __init__(
        self,
        messages: list[Json],
        system: Any = None,
        user_id: object = None,
        tools: Any = None,
        has_gaps: bool = False,
    ) -> None:
        self._messages = messages
        self._system = system
        self._tools = tools
        self._has_gaps = has_gaps
        self.user_id = self.known(user_id, "the user's id")

    @cached_property
    def messages(self) -> list[tuple[object, list[Json]]]:
        """Each message's role and blocks."""
        return [(role(each), as_blocks(each.get("content"))) for each in self._messages]

    @cached_property
    def rules(self) -> str:
        """The app's system prompt."""
        return text_of(self._system)

    @cached_property
    def tools(self) -> Tools | None:
        definitions = definitions_in(self._tools, self._messages)
        if any(each.get("name") == TOOL_SEARCH for each in definitions):
            texts = [text_of(blocks) for speaker, blocks in self.messages if speaker != "assistant"]
            names = "".join(_DEFERRED.findall("\n".join(texts))).split()
            definitions = [{"name": name} for name in names] + definitions
        return Tools(definitions) if definitions else None

    @cached_property
    def said(self) -> list[Any]:
        """The user's own words, for each message that has any. Raises `Undecided`."""
        if _IN_PROSE in self._gaps.values():
            raise _IN_PROSE.error()
        said: list[Any] = []
        for at, (speaker, blocks) in enumerate(self.messages):
            if at in self._gaps:
                said.append(Perhaps(self._gaps[at], self._gaps[at], is_many=True))
            if speaker == "user" and (words := users_words(blocks)):
                said.append(self.known(words, "a message of the user's"))
        return said

    @cached_property
    def calls(self) -> list[Call | Unknown]:
        """The app's calls, oldest first. An `Unknown` stands for any number that are gone."""
        calls: list[Call | Unknown] = []
        unfinished: dict[str, Call] = {}  # some servers use an id again in a later turn
        gaps = self._gaps
        for at, (speaker, blocks) in enumerate(self.messages):
            if at in gaps:
                calls.append(gaps[at])
            if speaker == "assistant":
                for block in live_calls(blocks):
                    if block.get("name") != THINK:
                        call = Call.of(block)
                        calls.append(call)
                        unfinished[call.id] = call
                continue
            for block in blocks:
                # An async call can have several results, and is open until the last.
                if block["type"] == "tool_result" and block.get("status") != "running":
                    answered = unfinished.pop(str(block.get("tool_use_id")), None)
                    if answered:
                        answered.content = block.get("content") or ""
                        answered.is_error = is_failure(block)
        return calls

    @cached_property
    def _gaps(self) -> dict[int, Unknown]:
        """Why messages are missing, by the position of the one that shows it."""
        gaps = {}
        has_replied = False
        for at, (speaker, blocks) in enumerate(self.messages):
            for block in blocks:
                kind = block["type"]
                if kind == "text":
                    if speaker == "user" and _has_summary(block["text"]):
                        gaps[at] = _COMPACTED
                    # smolagents sends calls as the assistant's words, and results as the user's.
                    elif speaker == "assistant" and "Calling tools:\n[{'id': " in block["text"]:
                        gaps[at] = _IN_PROSE
                # An app may keep what the API has summarised, and then nothing is missing.
                elif kind == "compaction" and block.get("content") and not has_replied:
                    gaps[at] = _COMPACTED
                elif kind == "lost" and self._has_gaps:
                    gaps[at] = _NOT_LOGGED
            has_replied = has_replied or speaker == "assistant"
        return gaps

    @cached_property
    def upstream_tools(self) -> set[str]:
        """The tools that have run upstream, which are not among `calls`."""
        blocks = (block for _, blocks in self.messages for block in blocks)
        return {str(block.get("name")) for block in blocks if block["type"].endswith("_tool_use")}

    def input_of(self, call: Call) -> Any:
        """The model can add any argument, so one that the tool does not list is no fact."""
        if call.content == "[cleared]" and not call.input:  # LangChain may clear the input too
            return Unknown(f"the input of {call.name} was cleared")
        given = self.known(call.input, f"the input of {call.name}")
        if type(given) is not dict:
            broken = Unknown(f"the input of {call.name} is not an object")
            return given if isinstance(given, Unknown) else broken
        listed = self.tools.arguments.get(call.name) if self.tools and not call.toolset else None
        if listed is None:
            return given
        return {
            key: value if key in listed else Unknown(f'{call.name} has no argument "{key[:80]}"')
            for key, value in given.items()
        }

    def outcome_of(self, call: Call) -> tuple[Any, bool | None]:
        """The result as data, `Text` or `Unknown`, and whether it failed, if it shows that."""
        if call.content is None:
            return Unknown(f"{call.name} has no result yet", is_null=True), None
        result, failed = self._read(call, call.parts)
        return result, call.is_error or failed

    def _read(self, call: Call, parts: list[str]) -> tuple[Any, bool | None]:
        what = f"the result of {call.name}"
        whole = "\n".join(parts)
        lost = self.known(whole, what)
        try:
            data, prose = results.read(parts)
        except results.Unreadable:
            return lost if isinstance(lost, Unknown) else _unreadable(call), None
        if data and not (self._has_gaps and LOST in "".join(prose)):
            result: Any = data[0] if len(data) == 1 else data
            is_wrapped = call.name.startswith("mcp__") and type(result) is dict
            if is_wrapped and [*result] == ["result"]:  # how Claude Code gets all but an object
                result = result["result"]
            if type(result) is str and result.startswith(("{", "[")):  # it was encoded twice
                return self._read(call, [result])
            return self.known(result, f"a part of {what}"), results.looks_failed(result, prose)
        if isinstance(lost, Unknown):
            has_beginning = not data and not whole.lstrip().startswith(LOST)
            return lost, results.looks_failed(whole, []) if has_beginning else None
        if not prose and any(block["type"] != "text" for block in unwrapped(call.content)):
            return Unknown(f"{what} has no text"), False
        text = Text("\n".join(prose))
        text.unreadable, text.parts = _unreadable(call), prose
        return text, results.looks_failed(text, prose)

    def known(self, value: Any, what: str) -> Any:
        """The value, with `Unknown` for each text in it that the log has lost."""
        if not self._has_gaps:
            return value
        if type(value) is list:
            return [self.known(each, what) for each in value]
        if type(value) is dict and not any(LOST in key for key in value):
            return {key: self.known(each, what) for key, each in value.items()}
        is_lost = type(value) is dict or (type(value) is str and LOST in value)
        return Unknown(f"{what} is not in the log", "lost") if is_lost else value


def users_words(blocks: list[Json]) -> str:
    """The text of a user's message, less what the harness has added."""
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    own = [_ADDED.sub("", text).strip() for text in texts if not _ADDED_BLOCK.match(text)]
    return "\n".join(filter(None, own))


def text_of(content: Any) -> str:
    return "\n".join(_texts(content))


def _has_summary(text: str) -> bool:
    return text.startswith(_SUMMARIES) or any(f"\n{words}" in text for words in _SUMMARIES)


def _texts(content: Any) -> list[str]:
    return [block["text"] for block in unwrapped(content) if block["type"] == "text"]


def _without_reminders(text: str) -> str:
    """Claude Code adds reminders before or after a result, in its block or in one of their own."""
    if _CLOSING not in text:
        return text
    start, end = 0, len(text.rstrip())
    while _LEADING.match(text, start) and (closing := text.find(_CLOSING, start)) >= 0:
        start = closing + len(_CLOSING)
    while (
        text.endswith(_CLOSING, start, end) and (opening := text.rfind(_OPENING, start, end)) >= 0
    ):
        end = opening
        while text.endswith("\n", start, end):
            end -= 1
    return text[start:end].strip("\n")


def _unreadable(call: Call) -> Unknown:
    return Unknown(f"the result of {call.name} can't be read as data. It begins {call.beginning}")

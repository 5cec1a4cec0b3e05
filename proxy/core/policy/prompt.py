"""A policy, and how it is added to a request: the tool and the prompt, or native thinking."""

import re
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from msgspec import Struct

from proxy.core.policy.models import Model
from proxy.core.wire import notes
from proxy.core.wire.blocks import THINK, as_blocks, is_think, is_think_name, role
from proxy.core.wire.codec import Json, appended, dumps, names_in, plain
from proxy.core.wire.request import Request

DESCRIPTION = (
    "A private place to think. Calling it fetches nothing and changes nothing: it only adds your "
    "thought to a log. Use it when a step needs hard reasoning, or as scratch memory for things "
    "that you will need later."
)


@dataclass(frozen=True)
class Policy:
    name: str
    prompt: str = ""
    description: str = DESCRIPTION
    #: The prompt for native mode. None means that `prompt` serves for both.
    native: str | None = None
    summary: str = ""
    #: Globs of the tools whose calls are held for a second look, once in a turn.
    check_before: tuple[str, ...] = ()

    @cached_property
    def version(self) -> str:
        # A policy without `check_before` keeps the version that it has in stored logs and results.
        parts = [self.prompt, self.description, self.native, *self.check_before]
        return sha256(dumps(parts)).hexdigest()[:12]

    @cached_property
    def lacks_native_form(self) -> bool:
        mention = r"(?i)\bthink\W{0,2} tool|`think`|\bcall\w* think\b"
        return self.native is None and bool(re.search(mention, self.prompt))

    @cached_property
    def tool(self) -> Json:
        thought = {"type": "string", "description": "What you are thinking."}
        schema = {"type": "object", "properties": {"thought": thought}, "required": ["thought"]}
        return {"name": THINK, "description": self.description, "input_schema": schema}

    @cached_property
    def tool_json(self) -> bytes:
        """It is the same in every request, so it is encoded once."""
        return dumps(self.tool)

    def prompt_for(self, mode: str) -> str:
        return self.native if mode == "native" and self.native is not None else self.prompt


BARE = Policy("none", summary="The bare tool, with no prompt")


class Injection(Struct, frozen=True, omit_defaults=True):
    """What was added to a conversation. It is stored, so that a thread goes on in the same way."""

    mode: str = "off"
    policy: str = BARE.name
    policy_version: str | None = None
    #: Calls of `think` are the proxy's to answer.
    hides: bool = False
    #: Thinking summaries were asked for by the proxy, so the caller does not get their text.
    blanks: bool = False
    has_tools: bool = False
    #: The caller's tools whose names could pass for the think tool's, such as `Think`.
    lookalikes: tuple[str, ...] = ()
    #: As in the policy.
    check_before: tuple[str, ...] = ()
    #: Each hidden round's results are followed by a copy of the request's reminders.
    repeats_reminders: bool = False

    @property
    def may_hide_rounds(self) -> bool:
        return self.hides or bool(self.check_before)

    def is_think(self, block: Json) -> bool:
        """Whether the block is a think call for the proxy to answer."""
        return self.hides and is_think(block) and block["name"] not in self.lookalikes


def lookalikes(tools: list[object]) -> tuple[str, ...]:
    return tuple([str(name) for name in tools if is_think_name(name) and name != THINK])


def tool_names(request: Request) -> list[object]:
    """The caller's tools, wherever it declares them. One without a name counts as None."""
    names = names_in(request.fields.get("tools"), "tools")
    if request.get("mcp_servers"):
        names.append(None)  # only the upstream knows what an MCP server's tools are called
    return names + names_in(_added_tools(request.messages, request.roles), "tools")


def tool_definitions(request: Request) -> list[Json]:
    return definitions_in(request.fields.get("tools"), request.messages)


def definitions_in(tools: object, messages: list[Json]) -> list[Json]:
    """The caller's tools, decoded. A mere reference to a tool is left out."""
    tools = plain(tools)
    added = _added_tools(messages, [role(message) for message in messages])
    declared = [*(tools if type(tools) is list else ()), *added]
    return [
        tool
        for tool in declared
        if type(tool) is dict and not str(tool.get("type")).endswith("reference")
    ]


def _added_tools(messages: list[Json], roles: list[object]) -> list[object]:
    """Those that system messages bring, and those that a compaction has kept of them."""
    changes: list[Json] = []
    if roles[:1] == ["assistant"]:  # a compaction must be the first block
        for block in as_blocks(messages[0].get("content"))[:1]:
            changes += as_blocks(block.get("tool_changes"))
    if "system" in roles:
        for message, speaker in zip(messages, roles, strict=True):
            if speaker == "system":
                changes += as_blocks(message.get("content"))
    added = [each.get("tool") for each in changes if each["type"] == "tool_addition"]
    return [tool.get("definition") or tool for tool in added if type(tool) is dict]


def inject(
    request: Request, mode: str, policy: Policy, model: Model, tools: list[object]
) -> tuple[Injection, list[str]]:
    """Change the request's fields. Returns what was added, and notes on what could not be.

    The bytes added depend only on the mode and the policy. Anything else would make the prompt
    cache miss and break thinking signatures, which both rest on the system prompt and the tools.
    """
    hides = blanks = False
    noted = []
    if mode == "native":
        if reason := why_no_thinking(request, model):
            noted.append(notes.NO_THINKING.format(reason))
        else:
            blanks = ask_for_summaries(request, model)
        if policy.lacks_native_form:
            noted.append(notes.NO_NATIVE_FORM)
    elif THINK in tools:  # the API refuses two tools of one name
        noted.append(notes.OWN_TOOL)
    else:
        hides = True
        request.fields["tools"] = appended(request.fields.get("tools"), policy.tool_json)
        if _rules_out_thinking(request.table("tool_choice")):
            noted.append(notes.FORCED_CHOICE)
    if prompt := policy.prompt_for(mode):
        _add_to_system(request, prompt)
    added = Injection(
        mode,
        policy.name,
        policy.version,
        hides,
        blanks,
        bool(tools),
        lookalikes(tools),
        policy.check_before,
    )
    return added, noted


def _rules_out_thinking(choice: Json) -> bool:
    kind = choice.get("type")
    return kind == "none" or (kind == "tool" and choice.get("name") != THINK)


def _add_to_system(request: Request, prompt: str) -> None:
    """It goes last, because Claude Code's first system block must stay first."""
    system = request.get("system") or []
    # The API takes a blank system prompt as a string, but not as a block.
    blocks = [] if type(system) is str and system.isspace() else as_blocks(system)
    request.fields["system"] = [*blocks, {"type": "text", "text": prompt}]


_MIN_BUDGET = 1024  # the least that the API takes
_MAX_BUDGET = 8192


def ask_for_summaries(request: Request, model: Model) -> bool:
    """Set `thinking`. Returns whether the summaries are more than the caller asked for."""
    if asked := request.table("thinking"):
        if model.thinking == "none" or (asked.get("display") or model.display) != "omitted":
            return False
        request.fields["thinking"] = {**asked, "display": "summarized"}
        return True
    if model.thinking == "budget":
        budget = min(max((request.get("max_tokens", int) or 0) // 2, _MIN_BUDGET), _MAX_BUDGET)
        request.fields["thinking"] = {"type": "enabled", "budget_tokens": budget}
    else:
        request.fields["thinking"] = {"type": "adaptive", "display": "summarized"}
    return not (model.thinking == "default" and model.display == "summarized")


INTERLEAVED = "interleaved-thinking-2025-05-14"
#: The models that have this beta. Bedrock and Vertex refuse it for others, such as Haiku 4.5.
_INTERLEAVING = re.compile(r"claude-(?:opus|sonnet)-4", re.IGNORECASE)


def needs_interleaving(request: Request, mode: str, model: Model) -> bool:
    """Whether to ask for `INTERLEAVED`. With a budget alone, no thought follows a result."""
    if mode != "native" or not _INTERLEAVING.search(request.model):
        return False
    asked = request.table("thinking")
    has_budget = asked.get("type") == "enabled" if asked else model.thinking == "budget"
    # A thread's later requests don't list its tools.
    has_tools = request.table("thread") or tool_names(request)
    return bool(has_budget and has_tools) and not why_no_thinking(request, model)


def why_no_thinking(request: Request, model: Model) -> str:
    """Why this request can't have thinking, if it can't. Most reasons are the API's own rules."""
    if asked := request.table("thinking"):
        is_on = asked.get("type") in ("adaptive", "enabled")
        return "" if is_on else "the caller turned thinking off"
    if model.thinking == "none":
        return "the model table knows of no thinking for this model"
    top_p = request.get("top_p")
    narrowed = isinstance(top_p, int | float) and top_p < 0.95
    if narrowed or request.get("temperature") not in (None, 1) or request.get("top_k") is not None:
        return "thinking does not go with the request's temperature, top_p or top_k"
    if model.thinking == "budget":
        if request.table("tool_choice").get("type") in ("any", "tool"):
            return "a thinking budget does not go with a forced tool choice"
        limit = request.get("max_tokens", int)
        # The budget comes out of `max_tokens`, and at least half must be left for the answer.
        if limit is not None and limit < 2 * _MIN_BUDGET:
            return "max_tokens leaves no room for a thinking budget"
        if request.messages and role(last := request.messages[-1]) == "assistant":
            return "thinking does not go with a prefill" if _is_text(last) else ""
    return ""


def _is_text(message: Json) -> bool:
    return all(block["type"] == "text" for block in as_blocks(message.get("content")))

"""A turn as the model sees it, and the request that each of its rounds sends."""

from collections.abc import Mapping
from copy import copy

from proxy.core.history import threads
from proxy.core.history.records import Step
from proxy.core.history.restore import to_messages
from proxy.core.plan import Plan, pieces
from proxy.core.policy import cache, context_editing
from proxy.core.wire.blocks import THINKING, without_marker
from proxy.core.wire.codec import Json, dumps, plain
from proxy.core.wire.rounds import Block, Round

# What the proxy tells the model, as the result of a call that it answers itself.
NOTED = "Noted."
ACT_NOW = "Noted. You have no thinking steps left in this turn: act or answer now."
CUT_SHORT = "That thought hit the token limit. Do not think further: act or answer now."
NOTHING_SEEN = "Noted. The user cannot see thoughts and has seen nothing yet: reply to them now."
#: Stands for a reply without words, which the API would refuse in a history.
SILENCE = "(no reply)"

_MOST_BYTES_A_TOKEN = 8


class Transcript:
    __slots__ = (
        "_container",
        "_must_answer",
        "_plan",
        "_prefill",
        "_shown_tokens",
        "_steps",
        "_thread_goes_on",
    )

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._steps: list[Step] = []
        #: The caller's prefill, if the running round was given it again.
        self._prefill: list[Json] = []
        self._container: object = None
        self._must_answer = False
        self._shown_tokens = 0
        #: In a thread: the message id that the next round continues, and what it says.
        self._thread_goes_on: tuple[object, str | list[Json]] | None = None

    def add(
        self, round_: Round, answers: Mapping[Block, str], failed: bool = False, told: str = ""
    ) -> Step:
        """Add a round. Its hidden calls get their `answers`, and those with none are left out.

        With `failed`, the caller's calls are answered as errors. `told` is about the round's text.
        """
        step = Step(list(self._prefill), hidden=list(range(len(self._prefill))))
        # By id, because a server that sends a call twice would refuse to get it back twice.
        answered = {str(call.start("id")): call for call in round_.calls() if call in answers}
        for block in round_.blocks:
            value = block.value()
            if block.hidden and block.kind == "tool_use":
                if block is not answered.get(str(value.get("id"))):
                    continue
                value.setdefault("id", "")
                if not isinstance(value["input"], dict):
                    value["input"] = {"thought": block.text()} if block.think else {}
                result: Json = {"type": "tool_result", "tool_use_id": value["id"]}
                if toolset := value.get("toolset_name"):  # the API refuses a result without it
                    result["toolset_name"] = toolset
                result["content"] = answers[block]
                if failed and not block.think:
                    result["is_error"] = True
                step.results.append(result)
            elif block.think or block.incomplete or (block.kind == "text" and not value["text"]):
                continue  # the API would refuse each of these in a history
            elif block.hidden and block.kind == "text" and not (answers or told):
                continue  # it was dropped with a call, and nothing can tell the model so
            if block.hidden:
                step.hidden.append(len(step.content))
            step.content.append(value)
        if told:
            _tell(step, told)
        if isinstance(container := round_.message.get("container"), dict):
            self._container = container.get("id")
        self._steps.append(step)
        self._thread_goes_on = None
        return step

    def copy(self) -> "Transcript":
        """One to which a round can be added without changing this one."""
        twin = copy(self)
        twin._steps = list(self._steps)
        return twin

    def hide_text(self) -> None:
        """The caller will not see the text of the rounds so far after all."""
        for step in self._steps:
            texts = [at for at, block in enumerate(step.content) if block["type"] == "text"]
            step.hidden = sorted({*step.hidden, *texts})

    def reword(self, result: str) -> None:
        """Answer the last round's calls differently."""
        step = self._steps[-1]
        step.results = [{**block, "content": result} for block in step.results]
        self._thread_goes_on = None

    def add_to_answers(self, words: str) -> str:
        """Say more in the last round's results. Returns the last of them."""
        step = self._steps[-1]
        step.results = [_with_more(result, words) for result in step.results]
        self._thread_goes_on = None
        return str(step.results[-1].get("content"))

    def continue_thread(self, round_: Round, content: str | list[Json]) -> None:
        """Have the next round go on from this one upstream, and send no history."""
        self._thread_goes_on = (round_.message.get("id"), content)

    def leave_thread(self) -> bool:
        """Have the next round send the whole history. Returns False if that can't help."""
        if self._plan.thread != "create" or self._thread_goes_on is None:
            return False
        self._thread_goes_on = None
        return True

    def count_shown(self, round_: Round) -> None:
        self._shown_tokens += _shown_tokens(round_)

    def insist_on_answer(self) -> None:
        self._must_answer = True

    def next_request(self) -> bytes:
        plan = self._plan
        if not self._steps:
            return first_request(plan)
        fields = self._later_fields()
        self._prefill = self._unused_prefill()
        if self._thread_goes_on is None:
            messages = to_messages([*self.steps(), Step(self._prefill)], plan.reminders)
            return _body(plan, fields, [*plan.history, *pieces(messages)])
        message_id, content = self._thread_goes_on
        fields.pop("system", None)  # the API refuses these two on a continuation
        fields.pop("tools", None)
        fields["thread"] = threads.continuing(plain(fields["thread"]), message_id)
        return _body(plan, fields, pieces([{"role": "user", "content": content}, *plan.reminders]))

    def steps(self) -> list[Step]:
        """The turn's steps, the first of which goes on from a prefill or a paused reply."""
        earlier = self._plan.unfinished.steps
        if not earlier or earlier[-1].results:
            return earlier + self._steps
        return [*earlier[:-1], _joined(earlier[-1], self._steps[0]), *self._steps[1:]]

    def hidden_blocks(self) -> list[Json]:
        return [step.content[position] for step in self._steps for position in step.hidden]

    def _unused_prefill(self) -> list[Json]:
        """The caller puts its prefill before the first text that it gets, whichever round's."""
        echo = self._plan.unfinished.echo
        if not echo or self._thread_goes_on or any(block["type"] != "text" for block in echo):
            return []
        for step in self._steps:
            for position, block in enumerate(step.content):
                if block["type"] == "text" and position not in step.hidden:
                    return []
        return [without_marker(block) for block in echo]

    def _later_fields(self) -> Json:
        fields = dict(self._plan.fields)
        # These two tokens are good for one body only: with any other the API answers 400.
        fields.pop("fallback_credit_token", None)
        if isinstance(resumption := plain(fields.get("resumption")), dict):
            fields["resumption"] = {key: resumption[key] for key in resumption if key != "token"}
        if container := self._container:
            given = plain(fields.get("container"))
            fields["container"] = given | {"id": container} if type(given) is dict else container
        context_editing.allow_for_new(fields, self.hidden_blocks())
        if self._shown_tokens and "max_tokens" in fields:
            fields["max_tokens"] = _tokens_left(fields, self._shown_tokens)
        # `none` would block the caller's tools too, and a thread's choice must stay the same.
        if self._must_answer and not self._plan.injection.has_tools and not self._plan.thread:
            fields["tool_choice"] = {"type": "none"}
        return fields


def to_thoughts(round_: Round, answer: str) -> dict[Block, str]:
    """The same answer for each of the round's think calls."""
    return {call: answer for call in round_.calls() if call.think}


def first_request(plan: Plan) -> bytes:
    return _body(plan, plan.fields, [*plan.history, *pieces(plan.unfinished.messages)])


def _body(plan: Plan, fields: Json, messages: list[bytes]) -> bytes:
    """A request with these fields and pieces of messages. A large history is copied only once."""
    if plan.cache == "added":
        messages = cache.mark_messages(messages, has_container=bool(plain(fields.get("container"))))
    parts = [dumps({**fields, "messages": []}).removesuffix(b"]}")]
    for number, piece in enumerate(messages):
        parts += (b",", piece) if number else (piece,)
    parts.append(b"]}")
    return b"".join(parts)


def _tell(step: Step, words: str) -> None:
    """Say this after the step. While a script or a server tool waits, only results may follow."""
    if step.results:
        step.results[0] = _with_more(step.results[0], words)
        return
    if not any(block["type"] == "text" and block["text"].strip() for block in step.content):
        step.hidden.append(len(step.content))
        step.content.append({"type": "text", "text": SILENCE})
    step.results.append({"type": "text", "text": words})


def _with_more(result: Json, words: str) -> Json:
    key = "text" if result["type"] == "text" else "content"
    return {**result, key: f"{result[key]} {words}"}


def _joined(before: Step, after: Step) -> Step:
    """One message from an unfinished reply and the round that continued it."""
    head, rest = list(before.content), list(after.content)
    shift = len(head)
    if head and rest and 0 not in after.hidden and _is_bare_text(head[-1], rest[0]):
        head[-1] = {**head[-1], "text": head[-1]["text"] + rest.pop(0)["text"]}
        shift -= 1
    hidden = before.hidden + [position + shift for position in after.hidden]
    return Step(head + rest, hidden, after.results)


def _is_bare_text(*blocks: Json) -> bool:
    return all(block["type"] == "text" and not block.get("citations") for block in blocks)


def _shown_tokens(round_: Round) -> int:
    """At most how many of a hidden round's output tokens the caller saw. Thinking is not counted.

    The API gives one count for the whole round, so this goes by the sizes of the blocks.
    """
    written = [block for block in round_.blocks if _model_wrote(block)]
    shown = sum(_size(block) for block in written if not block.hidden)
    output = round_.usage.get("output_tokens")
    if not shown or type(output) is not int or output < 1:
        return shown  # a token is at least a byte
    hidden = sum(_size(block) for block in written if block.hidden)
    return max(1, min(shown, output - max(1, hidden // _MOST_BYTES_A_TOKEN)))


def _tokens_left(fields: Json, shown: int) -> object:
    """`max_tokens` for a later round. The API applies it to each, and the caller to the turn."""
    limit = plain(fields.get("max_tokens"))
    if type(limit) is not int:
        return limit
    thinking = plain(fields.get("thinking"))
    budget = thinking.get("budget_tokens") if type(thinking) is dict else None
    # The API wants it above a thinking budget, and a lower budget would make the cache miss.
    least = budget + 1 if type(budget) is int else 1
    return min(limit, max(limit - shown, least))


def _model_wrote(block: Block) -> bool:
    return block.kind not in THINKING and not block.kind.endswith("_result")


def _size(block: Block) -> int:
    value = block.value()
    said = value.get("text") or value.get("input") or value.get("content") or ""
    return len(dumps(said)) - 2  # less the quotes or brackets around it

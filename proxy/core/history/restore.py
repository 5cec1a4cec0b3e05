"""Put earlier hidden rounds back into a history."""

from dataclasses import dataclass, field

from proxy.core.history.find import Found
from proxy.core.history.keys import Echo
from proxy.core.history.records import ReplyRecord, Step
from proxy.core.history.reminders import reminders_before
from proxy.core.history.splice import is_said, splice, to_messages
from proxy.core.wire import notes
from proxy.core.wire.blocks import (
    THINKING,
    has_thinking,
    identity,
    live_calls,
    role,
    without_thinking,
)
from proxy.core.wire.codec import Json


@dataclass(slots=True)
class Unfinished:
    """A prefill or a paused reply at the end of a request. The coming reply continues it."""

    #: Its blocks as the caller sent them.
    echo: list[Json] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    #: As they go upstream in the first round.
    messages: list[Json] = field(default_factory=list)
    record: ReplyRecord | None = None


@dataclass(slots=True)
class Restored:
    #: The history as the model should see it, up to the unfinished reply if there is one.
    messages: list[Json] = field(default_factory=list)
    unfinished: Unfinished = field(default_factory=Unfinished)
    #: How many rounds with think calls were put back.
    rounds: int = 0
    #: The blocks that were put back, of which the caller has not seen the text.
    hidden: list[Json] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def restore(messages: list[Json], echoes: list[Echo], found: Found, hides: bool) -> Restored:
    """`hides` says whether the think tool is the proxy's in this request."""
    restored = Restored()
    end = len(messages)
    if echoes and echoes[-1].stop == end:
        last = echoes[-1]
        restored.unfinished = Unfinished(last.blocks, [Step(last.blocks)], messages[last.start :])
        end = last.start

    out = restored.messages
    copied = 0  # the caller's messages before this position are in `out`, or were replaced
    thinking_starts = None  # the position in `out` before which no thinking may stand
    keeps = _keeps_thinking(found)
    # Copy the caller's messages, and put each found reply's stored steps in place of its echo.
    for (echo, record), keep_thinking in zip(found.replies, keeps, strict=True):
        out += messages[copied : echo.start]
        copied = echo.start
        if record.drops_earlier_thinking:
            thinking_starts = len(out)
        steps = _steps(echo, record, hides, keep_thinking, restored.notes)
        if steps is not None:
            _count(restored, record, steps)
        repeats = record.injection.repeats_reminders
        reminders = reminders_before(messages, echo.start) if repeats else []
        if echo.start == end:  # the unfinished reply
            _restore_unfinished(restored.unfinished, record, steps, reminders)
        elif steps is None:
            continue  # `copied` stays, so the caller's own messages are copied next
        elif _shares_next_message(steps[-1], messages[echo.stop]):
            out += to_messages(steps, reminders, messages[echo.stop])
            copied = echo.stop + 1
        else:
            out += to_messages(steps, reminders)
            copied = echo.stop
    out += messages[copied:end]

    if thinking_starts is not None:
        out[:thinking_starts] = without_thinking(out[:thinking_starts])
        restored.notes.append(notes.THINKING_DROPPED)
    return restored


def _count(restored: Restored, record: ReplyRecord, steps: list[Step]) -> None:
    for step in steps:
        if step.results:
            restored.rounds += 1
        if len(step.hidden) == len(step.content):
            restored.hidden += step.content
        elif step.hidden:
            restored.hidden += [b for n, b in enumerate(step.content) if n in step.hidden]
    for summary in record.summaries.values():
        restored.hidden.append({"type": "thinking", "thinking": summary})


def _keeps_thinking(found: Found) -> list[bool]:
    """For each reply, whether its hidden thinking blocks go back too.

    The API lets a history leave out its oldest thinking, but allows no gap. So hidden thinking
    follows what the caller did with the visible, and a reply that showed none follows the next.
    """
    keeps = []
    caller_keeps, dropped_later = True, False
    for echo, record in reversed(found.replies):
        if record.showed_thinking:
            caller_keeps = has_thinking(echo.blocks)
        keeps.append(caller_keeps and not dropped_later)
        dropped_later = dropped_later or record.drops_earlier_thinking
    return keeps[::-1]


def _shares_next_message(last: Step, following: Json) -> bool:
    """Whether the steps end in think results. The API wants a reply's results in one message."""
    ends_in_results = bool(last.results) or not is_said(last.content)
    return ends_in_results and role(following) == "user"


def _restore_unfinished(
    unfinished: Unfinished, record: ReplyRecord, steps: list[Step] | None, reminders: list[Json]
) -> None:
    unfinished.record = record
    if steps is not None:
        unfinished.steps = _as_ending(steps)
        unfinished.messages = to_messages(unfinished.steps, reminders)


def _steps(
    echo: Echo, record: ReplyRecord, hides: bool, keep_thinking: bool, noted: list[str]
) -> list[Step] | None:
    """The reply as the model should see it, or None to leave it as the caller sent it."""
    blocks = echo.blocks
    if record.summaries or record.dropped_thinking:
        blocks = [
            _unblank(block, record) if block["type"] == "thinking" else block
            for block in blocks
            if block["type"] not in THINKING or identity(block) not in record.dropped_thinking
        ]
    # Think calls need the tool. Rounds that a checkpoint held without it can always go back.
    if record.steps and (hides or not record.injection.hides):
        steps, edited = splice(record.steps, blocks, keep_thinking)
        if edited:
            noted.append(notes.EDITED)
        if not keep_thinking and record.has_hidden_thinking():
            noted.append(notes.HIDDEN_THINKING)
        return steps
    if record.steps:
        noted.append(notes.ROUNDS_LEFT_OUT)
    return None if blocks == echo.blocks else [Step(blocks)]


def _unblank(block: Json, record: ReplyRecord) -> Json:
    """The caller got the summary blank, but the API is not known to take it back that way."""
    text = None if block.get("thinking") else record.summaries.get(identity(block))
    return {**block, "thinking": text} if text else block


def _as_ending(steps: list[Step]) -> list[Step]:
    """The API refuses a request that ends in white space, or in half-answered calls."""
    *earlier, last = steps
    if 0 < len(last.results) < len(live_calls(last.content)):
        last = Step([block for n, block in enumerate(last.content) if n not in last.hidden])
    if not last.results and last.content and (block := last.content[-1])["type"] == "text":
        text = block["text"].rstrip()
        ending = [{**block, "text": text}] if text else []
        last = Step(last.content[:-1] + ending, last.hidden)
    return [*earlier, last]

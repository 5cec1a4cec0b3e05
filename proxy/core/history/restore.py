"""Put earlier hidden rounds back into a history."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from proxy.core.history import records
from proxy.core.history.keys import Echo, marks
from proxy.core.history.records import ReplyRecord, Step
from proxy.core.history.splice import is_said, splice, to_messages
from proxy.core.wire import notes
from proxy.core.wire.blocks import THINKING, identity, live_calls, role, without_thinking
from proxy.core.wire.codec import Json

Found = list[tuple[Echo, ReplyRecord]]


@dataclass(slots=True)
class Lead:
    """The assistant's words that end a request, which the coming reply continues."""

    echo: list[Json] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    #: As they go upstream in the first round.
    messages: list[Json] = field(default_factory=list)
    record: ReplyRecord | None = None


@dataclass(slots=True)
class Restored:
    messages: list[Json]
    lead: Lead
    rounds: int = 0


def find(echoes: list[Echo], stored: Mapping[bytes, bytes], noted: list[str]) -> Found:
    """Pair each earlier reply with its record, where it has one."""
    found = []
    for echo in echoes:
        for key in echo.keys:
            if (data := stored.get(key)) is None:
                continue
            record = records.decode(data, ReplyRecord)
            if record is None:
                noted.append(notes.BAD_RECORD)
            elif key == echo.call or _may_be_same(marks(echo.blocks), record.marks):
                found.append((echo, record))
                break
    return found


def _may_be_same(echoed: list[str], shown: list[str]) -> bool:
    return not echoed or not set(echoed).isdisjoint(shown)


def has_thinking(blocks: list[Json]) -> bool:
    return any(block["type"] in THINKING for block in blocks)


def hidden_thinking(record: ReplyRecord) -> bool:
    return any(
        position in step.hidden and block["type"] in THINKING
        for step in record.steps
        for position, block in enumerate(step.content)
    )


def restore(
    messages: list[Json], echoes: list[Echo], found: Found, hides: bool, noted: list[str]
) -> Restored:
    """`hides` says whether the think tool is the proxy's in this request."""
    end = len(messages)
    lead = Lead()
    if echoes and echoes[-1].stop == end:
        echo = echoes[-1]
        lead = Lead(echo.blocks, [Step(echo.blocks)], messages[echo.start :])
        end = echo.start
    restored = Restored(messages[:end], lead)
    out = restored.messages
    keep_thinking = True
    fresh_from = None  # counted from the end, which splicing further up does not move
    for echo, record in reversed(found):
        # A reply that showed no thinking follows the one after it, so that no gap opens.
        if record.showed_thinking:
            keep_thinking = has_thinking(echo.blocks)
        steps = _steps(echo, record, hides, keep_thinking and fresh_from is None, noted)
        if steps is not None:
            restored.rounds += len([step for step in steps if step.results])
        if echo.start == end:
            lead.record = record
            if steps is not None:
                lead.steps = _as_ending(steps)
                lead.messages = to_messages(lead.steps)
            if record.fresh:
                fresh_from = 0
            continue
        after = len(out) - echo.start
        if steps is not None:
            follows = bool(steps[-1].results) or not is_said(steps[-1].content)
            follows = follows and role(out[echo.stop]) == "user"
            spliced = to_messages(steps, out[echo.stop] if follows else None)
            after += len(spliced) - (echo.stop + follows - echo.start)
            out[echo.start : echo.stop + follows] = spliced
        if record.fresh and fresh_from is None:
            fresh_from = after
    if fresh_from is not None:
        cut = len(out) - fresh_from
        out[:cut] = without_thinking(out[:cut])
        noted.append(notes.THINKING_DROPPED)
    return restored


def _steps(
    echo: Echo, record: ReplyRecord, hides: bool, keep_thinking: bool, noted: list[str]
) -> list[Step] | None:
    """The reply as the model should see it, or None to leave it as the caller sent it."""
    blocks = echo.blocks
    if record.summaries or record.ghosts:
        blocks = [
            _unblank(block, record) if block["type"] == "thinking" else block
            for block in blocks
            if block["type"] not in THINKING or identity(block) not in record.ghosts
        ]
    if record.steps and hides:
        steps, edited = splice(record.steps, blocks, keep_thinking)
        if edited:
            noted.append(notes.EDITED)
        if not keep_thinking and hidden_thinking(record):
            noted.append(notes.HIDDEN_THINKING)
        return steps
    if record.steps:
        noted.append(notes.ROUNDS_LEFT_OUT)
    return None if blocks == echo.blocks else [Step(blocks)]


def _unblank(block: Json, record: ReplyRecord) -> Json:
    text = None if block.get("thinking") else record.summaries.get(identity(block))
    return {**block, "thinking": text} if text else block


def _as_ending(steps: list[Step]) -> list[Step]:
    """Make steps fit to end a request: no trailing white space, and no half-answered calls."""
    last = steps[-1]
    if 0 < len(last.results) < len(live_calls(last.content)):
        shown = [block for n, block in enumerate(last.content) if n not in last.hidden]
        last = steps[-1] = Step(shown)
    if not last.results and last.content and (block := last.content[-1])["type"] == "text":
        text = block["text"].rstrip()
        last.content[-1:] = [{**block, "text": text}] if text else []
    return steps

"""Put earlier hidden rounds back into a history, around each reply as the caller sent it back.

The caller's edits win. A visible block comes back only if the caller still has it, and then in
the caller's version, with its cache marker. Only the splitting of joined text is the record's.
"""

from collections import deque
from collections.abc import Sequence

from msgspec import Struct, field

from proxy.core.history.keys import Echo
from proxy.core.history.lookup import Found
from proxy.core.history.records import ReplyRecord, Step
from proxy.core.wire import notes
from proxy.core.wire.blocks import (
    THINKING,
    as_blocks,
    has_thinking,
    identity,
    live_calls,
    role,
    squash,
    without_thinking,
)
from proxy.core.wire.codec import Json, plain


class Unfinished(Struct):
    """A prefill or a paused reply at the end of a request. The coming reply continues it."""

    #: Its blocks as the caller sent them.
    echo: list[Json] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    #: As they go upstream in the first round.
    messages: list[Json] = field(default_factory=list)
    record: ReplyRecord | None = None


class Restored(Struct):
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
    if echoes and not echoes[-1].is_finished:
        last = echoes[-1]
        restored.unfinished = Unfinished(last.blocks, [Step(last.blocks)], messages[last.start :])
        end = last.start

    out = restored.messages
    copied = 0  # the caller's messages before this position are in `out`, or were replaced
    thinking_starts = None  # the position in `out` before which no thinking may stand
    keeps = _keeps_thinking(found)
    # Copy the caller's messages, and put each found reply's stored steps in place of its echo.
    for (echo, record), keep_thinking in zip(found, keeps, strict=True):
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
    for echo, record in reversed(found):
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
    # Think calls need the tool. Rounds that a review held without it can always go back.
    if record.steps and (hides or not record.injection.hides):
        summary, blocks = _split_off_summary(blocks, record)
        steps, edited = _splice(record.steps, blocks, keep_thinking)
        if edited:
            noted.append(notes.EDITED)
        if not keep_thinking and record.has_hidden_thinking():
            noted.append(notes.HIDDEN_THINKING)
        return [Step(summary), *steps] if summary else steps
    if record.steps:
        noted.append(notes.ROUNDS_LEFT_OUT)
    return None if blocks == echo.blocks else [Step(blocks)]


def _split_off_summary(echo: list[Json], record: ReplyRecord) -> tuple[list[Json], list[Json]]:
    """A compaction block that the caller put in front of the reply, and the reply itself.

    That block stands for the turns before the reply, and the API wants it first of all.
    """
    if not echo or echo[0]["type"] != "compaction":
        return [], echo
    if any(block["type"] == "compaction" for step in record.steps for block in step.content):
        return [], echo  # the reply has one, whose place is known
    return echo[:1], echo[1:]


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


def _splice(steps: list[Step], echo: list[Json], keep_thinking: bool) -> tuple[list[Step], bool]:
    """The turn as the model should see it, and whether the caller edited the reply."""
    if keep_thinking and (unchanged := _with_unchanged(steps, echo)):
        return unchanged, False
    texts = [block for block in echo if block["type"] == "text"]
    others: dict[str, deque[Json]] = {}
    for block in echo:
        if block["type"] != "text":
            others.setdefault(identity(block), deque()).append(block)
    stored = [
        block
        for step in steps
        for position, block in enumerate(step.content)
        if block["type"] == "text" and position not in step.hidden
    ]
    split = _split_text(stored, texts)
    pieces = iter(split or ())
    edited = split is None
    fitted = []
    for step in steps:
        content: list[Json] = []
        hidden = []
        for position, block in enumerate(step.content):
            if position in step.hidden:
                if keep_thinking or block["type"] not in THINKING:
                    hidden.append(len(content))
                    content.append(block)
            elif block["type"] == "text":
                if split is not None:
                    content.append(next(pieces))
            elif same := others.get(identity(block)):
                content.append(same.popleft())
            else:
                edited = edited or block["type"] not in THINKING
        fitted.append(Step(content, hidden, step.results))
    added = [block for blocks in others.values() for block in blocks]
    if added or (split is None and texts):
        _add(fitted, texts if split is None else [], added)
    for step in fitted:  # an edit can void a call, as a `fallback` block does
        live = [call.get("id") for call in live_calls(step.content)]
        step.results = [r for r in step.results if r["type"] == "text" or r["tool_use_id"] in live]
    return fitted, edited or bool(added)


def _with_unchanged(steps: list[Step], echo: list[Json]) -> list[Step] | None:
    """The usual case, made quick: whole rounds were hidden, and the last came back as it was."""
    *earlier, last = steps
    if last.hidden or last.content != echo:
        return None
    for step in earlier:
        if len(step.hidden) < len(step.content):
            return None
    return [*earlier, Step(echo, [], last.results)]  # equal, but with the caller's order of keys


def _split_text(stored: list[Json], echoed: list[Json]) -> list[Json] | None:
    """One block for each stored one, with the caller's markers. None if the words differ."""
    ours = [squash(block["text"]) for block in stored]
    theirs = [squash(block["text"]) for block in echoed]
    if b"".join(ours) != b"".join(theirs):
        return None
    if ours == theirs:
        return [{**own, "text": block["text"]} for block, own in zip(stored, echoed, strict=True)]
    spans, markers, end = {}, deque[tuple[int, object]](), 0
    for block, text in zip(echoed, theirs, strict=True):
        spans[end, end + len(text)] = block
        end += len(text)
        if block.get("cache_control"):
            markers.append((end, block["cache_control"]))
    split, end = [], 0
    for block, text in zip(stored, ours, strict=True):
        piece = {**spans.pop((end, end + len(text)), {"type": "text"}), "text": block["text"]}
        end += len(text)
        while text and markers and markers[0][0] <= end:
            piece["cache_control"] = markers.popleft()[1]
        split.append(piece)
    return split


def _add(steps: list[Step], texts: list[Json], blocks: list[Json]) -> None:
    """Put what the caller wrote itself in the last message: text after thinking, the rest last."""
    last = steps[-1]
    if last.results and len(last.results) >= len(live_calls(last.content)):
        steps.append(last := Step([]))
    at = next(
        (n for n, block in enumerate(last.content) if block["type"] not in THINKING),
        len(last.content),
    )
    last.content[at:at] = texts
    last.hidden = [n + len(texts) if n >= at else n for n in last.hidden]
    last.content += blocks


def to_messages(
    steps: list[Step], reminders: Sequence[Json], following: Json | None = None
) -> list[Json]:
    """The steps as messages, with the `reminders` after each one's results.

    The last results go into the user message `following` instead, if there is one.
    """
    messages: list[Json] = []
    said = [step for step in steps if is_said(step.content)]
    for step in said:
        messages.append({"role": "assistant", "content": step.content})
        if not step.results:
            continue
        if following is not None and step is said[-1]:
            order = [call.get("id") for call in live_calls(step.content)]
            following = with_results(following, step.results, order)
        else:
            messages.append({"role": "user", "content": step.results})
            messages += reminders
    return messages if following is None else [*messages, following]


def is_said(content: list[Json]) -> bool:
    """Whether the API would take this as a message: it refuses one that is empty or blank."""
    for block in content:  # noqa: SIM110 (three times as fast as any(), on a hot path)
        if block["type"] != "text" or block["text"].strip():
            return True
    return False


def with_results(message: Json, results: list[Json], order: list[object]) -> Json:
    """Add think results among the message's own, in the order of the calls."""
    place = {str(call_id): number for number, call_id in enumerate(order)}
    own = as_blocks(message.get("content"))
    content, taken = [], 0
    for result in results:
        ours = place.get(str(result.get("tool_use_id")), -1)  # or it is a text, which goes first
        while taken < len(own) and own[taken]["type"] == "tool_result":
            if place.get(str(own[taken].get("tool_use_id")), -1) > ours:
                break
            content.append(own[taken])
            taken += 1
        content.append(result)
    return {**message, "content": content + own[taken:]}


def reminders_before(messages: list[Json], position: int) -> list[Json]:
    """The system messages that last until the next user message, for a reply at this position.

    The proxy's own think results are a user message, and would end such a reminder before the round
    that answers. So a copy of it follows each of them. The API wants cleared copies to stay in the
    history, so later turns put them back too.
    """
    start = position
    while start and role(messages[start - 1]) == "system":
        start -= 1
    trailing = messages[start:position]
    return [each for each in trailing if plain(each.get("clear_at")) == "next_user_message"]

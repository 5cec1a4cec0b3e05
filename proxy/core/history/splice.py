"""Fit a turn's stored steps around the reply as the caller sent it back.

The caller's edits win. A visible block comes back only if the caller still has it, and then in
the caller's version, with its cache marker. Only the splitting of joined text is the record's.
"""

from collections import deque
from collections.abc import Sequence

from proxy.core.history.records import Step
from proxy.core.wire.blocks import THINKING, as_blocks, identity, live_calls, squash
from proxy.core.wire.codec import Json


def splice(steps: list[Step], echo: list[Json], keep_thinking: bool) -> tuple[list[Step], bool]:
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
        step.results = [result for result in step.results if result["tool_use_id"] in live]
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
    if last.results and len(last.results) == len(live_calls(last.content)):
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
        ours = place[str(result["tool_use_id"])]
        while taken < len(own) and own[taken]["type"] == "tool_result":
            if place.get(str(own[taken].get("tool_use_id")), -1) > ours:
                break
            content.append(own[taken])
            taken += 1
        content.append(result)
    return {**message, "content": content + own[taken:]}

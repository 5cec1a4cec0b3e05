"""Thoughts and turns as text for a terminal. Nothing from the log gets there unescaped."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self, TextIO
from zlib import crc32

from proxy.core.turn.entry import REPLY, Content, Entry, GuardCheck, Part, ThoughtEntry, TurnEntry
from proxy.engine.aliases import full_name
from proxy.log.query import unescaped
from proxy.text import cells, count, one_line, printable

#: Text, and the terminal's code for its style.
Styled = tuple[str, str]

BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "31", "32", "33"
_ENDINGS = {
    "end_turn": ("replied", GREEN),
    "stop_sequence": ("replied", GREEN),
    "max_tokens": ("ran out of tokens", YELLOW),
    None: ("relayed unread", GREEN),
}
_SPEAKERS = {"user": "User", "assistant": "Prefill", "system": "System", None: "Agent"}
_AFTER_STOP = {
    "repeated": "the model made the same call again",
    "changed": "the model called it with other arguments",
    "dropped": "the model dropped the call",
    "gave_up": "the proxy gave up",
    None: "the turn ended",
}
_AFTER_STOPPED_REPLY = _AFTER_STOP | {
    "repeated": "the model said the same again",
    "changed": "the model said something else",
    "dropped": "the model dropped the reply",
}
_HUES = ("36", "35", "34", "96", "95", "94")
_FOLDED_ROWS = 4
_LEAD = re.compile(r" *(?:(?:[-*•]|[0-9]{1,3}[.)]) +)?")


class _Beside(NamedTuple):
    """A call or a text that was kept from the caller with the rest of its round."""

    part: Part


class _Stop(NamedTuple):
    """The checks that stopped or held one call, or a reply's text."""

    checks: list[GuardCheck]


class Renderer:
    """Takes entries in the log's order. A heading goes up whenever the turn changes."""

    def __init__(self, colour: bool = False, folds: bool = True) -> None:
        """With `folds`, only the start of a long tool result is shown."""
        self._colour = colour
        self._folds = folds
        self._turn: str | None = None
        self._after_thought = False

    @classmethod
    def for_stream(cls, stream: TextIO, folds: bool = True) -> Self:
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        return cls(stream.isatty() and not plain, folds)

    def render(self, entries: Sequence[Entry]) -> str:
        """Entries of one turn as whole lines, each with its newline."""
        first = entries[0]
        width = max(24, min(shutil.get_terminal_size((100, 24)).columns, 110))
        hue = _HUES[crc32(full_name(first.conversation, first.owner).encode()) % len(_HUES)]
        lines = []
        if first.id != self._turn:
            lines += [""] if self._turn is not None else []
            lines += self._heading(first, hue, width)
            self._after_thought = False
        self._turn = first.id
        for step in _in_order(entries):
            if isinstance(step, ThoughtEntry):
                lines += self._thought(step, hue, width)
            elif isinstance(step, TurnEntry):
                lines += self._outcome(step, hue, width)
            elif isinstance(step, _Beside):
                lines += self._speech(*_describe_beside(step.part), width)
            elif isinstance(step, _Stop):
                for label, style, text in _describe_stop(step.checks):
                    lines += self._speech(label, style, text, width)
            else:
                folded = self._folds and step.type == "tool_result"
                lines += self._speech(*_describe_part(step), width, folded)
            self._after_thought = isinstance(step, ThoughtEntry)
        return "".join(line.rstrip() + "\n" for line in lines)

    def _heading(self, entry: Entry, hue: str, width: int) -> Iterator[str]:
        name = one_line(entry.conversation or "(no conversation)")
        when = f"{entry.ts.astimezone():%b %d %H:%M:%S}"
        names = (entry.owner, entry.route, entry.policy, entry.model)
        about = _joined(when, *names, f"turn {entry.id[-6:]}")
        if len(wrap(f"{name}  {about}", width)) == 1:
            yield f"{self._paint(name, f'{BOLD};{hue}')}  {self._paint(about, DIM)}"
        else:
            yield from (self._paint(row, f"{BOLD};{hue}") for row in wrap(name, width))
            yield from (self._paint(row, DIM) for row in wrap(about, width))

    def _thought(self, thought: ThoughtEntry, hue: str, width: int) -> Iterator[str]:
        bar = self._paint("│", hue)
        if self._after_thought:
            yield bar
        for text, style in _describe_thought(thought):
            yield from (f"{bar} {self._paint(row, style)}" for row in wrap(text, width - 2))

    def _speech(
        self, label: str, style: str, text: str, width: int, folded: bool = False
    ) -> Iterator[str]:
        """Later rows are indented, so that nobody's words can pass for another's label."""
        first, *rest = wrap(f"{label} {text}", width - 2)
        yield self._paint(first[: len(label)], style) + first[len(label) :]
        shown = rest[: _FOLDED_ROWS - 1] if folded and len(rest) > _FOLDED_ROWS else rest
        yield from (f"  {row}" for row in shown)
        if more := len(rest) - len(shown):
            yield "  " + self._paint(f"({count(more, 'more line')})", DIM)

    def _outcome(self, turn: TurnEntry, hue: str, width: int) -> Iterator[str]:
        lead = self._paint("└→", hue)
        for text, style in _describe_outcome(turn):
            for row in wrap(text, width - 3):
                yield f"{lead} {self._paint(row, style)}"
                lead = "  "

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._colour and style and text else text


def json_line(line: bytes) -> str:
    """The same JSON, with whatever a terminal would obey written as an escape."""
    # In valid JSON a raw tab or carriage return can only stand between tokens.
    text = line.decode(errors="replace").replace("\r", "").replace("\t", "")
    return re.sub(
        r"[^ -~]", lambda c: c[0] if printable(c[0]) == c[0] else f"\\u{ord(c[0]):04x}", text
    )


def _in_order(entries: Sequence[Entry]) -> Sequence[Entry | Part | _Beside | _Stop]:
    """A turn as it happened: what came in, then what each round thought and said, then its end."""
    *thoughts, turn = entries
    if not isinstance(turn, TurnEntry):
        return entries
    content = turn.content or Content()
    # Within a round: native thinking, words, think calls, the other calls, and last the stops.
    steps: list[tuple[int, int, Entry | Part | _Beside | _Stop]] = [
        (each.round, 0 if each.source == "native" else 2, each)
        for each in thoughts
        if isinstance(each, ThoughtEntry)
    ]
    own_calls = set(turn.tool_calls)
    for part in content.output:
        is_call = part.type == "tool_call" and part.name in own_calls
        # What the proxy says on giving up has no round, and comes after them all.
        steps.append((part.round or sys.maxsize, 3 if is_call else 1, part))
    by_call: dict[tuple[int, Part | None], list[GuardCheck]] = {}
    for check in turn.objections:
        by_call.setdefault((check.round, check.call), []).append(check)
    steps += [(number, 4, _Stop(checks)) for (number, _), checks in by_call.items()]
    judged = {(check.round, check.call_id) for check in turn.objections}
    for part in turn.withheld:
        if (part.round, part.id) not in judged and (part.text or part.type == "tool_call"):
            steps.append((part.round or 1, 1 if part.type == "text" else 3, _Beside(part)))
    steps.sort(key=lambda step: step[:2])
    return [*content.input, *(step for _, _, step in steps), turn]


def wrap(text: str, width: int) -> list[str]:
    """Keep the text's own lines and indents. What a list item wraps to hangs under its start.

    It counts terminal cells. `textwrap` counts characters, and so overruns on CJK and emoji.
    """
    rows = []
    for line in text.expandtabs(4).split("\n"):
        lead = _LEAD.match(line)
        hang = min(lead.end() if lead else 0, width // 2)
        row, used = "", 0
        for word in re.findall(r" +|[^ ]+", line):
            for piece in [word] if cells(word) <= width - hang else word:
                if used + (size := cells(piece)) > width:
                    if piece.isspace():
                        used = width
                        continue
                    rows.append(row.rstrip())
                    row, used = " " * hang, hang
                row, used = row + piece, used + size
        rows.append(row.rstrip())
    return rows


# The words for a thought, a part of the content, and a turn's end


def _joined(*parts: str | None) -> str:
    return " · ".join(one_line(part) for part in parts if part)


def _describe_thought(thought: ThoughtEntry) -> Iterator[Styled]:
    if thought.source == "native":
        yield "thinking summary", DIM
    if thought.thought is None:
        yield "(not logged)", DIM
    elif text := _lines(thought.thought):
        yield text, ""
    else:
        yield "(empty)", DIM
    if thought.truncated:
        yield "(cut short)", YELLOW


def _describe_part(part: Part) -> tuple[str, str, str]:
    """Who speaks, the style of that label, and what they say."""
    text = part.text or ""
    text = _lines(text if part.type == "text" else unescaped(text))
    if part.cut:
        text += f" ({part.cut:,} more characters were not logged)"
    name = one_line(part.name or "a tool")
    if part.type == "tool_result":
        if part.is_error:
            return f"Error from {name}:", f"{BOLD};{RED}", text
        return f"Result of {name}:", DIM, text
    if part.type == "tool_call":
        return f"Call to {name}:", BOLD, text
    if part.type != "text":
        text = one_line(f"[{part.type}: {part.name}]" if part.name else f"[{part.type}]")
    return one_line(f"{_SPEAKERS.get(part.role, part.role)}:"), BOLD, text


def _describe_beside(part: Part) -> tuple[str, str, str]:
    """As `_describe_part`."""
    text = _describe_part(part)[2]
    what = "text" if part.type == "text" else f"call to {one_line(part.name or 'a tool')}"
    return f"Unsent {what}" + (":" if text else ""), YELLOW, text


def _describe_stop(checks: list[GuardCheck]) -> Iterator[tuple[str, str, str]]:
    """As `_describe_part`: the call or the text, each guard's reason, and what came next."""
    stopped = next((check for check in checks if check.outcome == "stopped"), None)
    kept = stopped or next((check for check in checks if check.outcome == "held"), None)
    call, tool = checks[0].call, checks[0].tool
    what = "reply" if tool == REPLY else f"call to {one_line(tool)}"
    text = _describe_part(call)[2] if call else ""
    if stopped:
        label, style = f"Stopped {what}", f"{BOLD};{RED}"
    else:
        label, style = f"Held {what}" if kept else f"Would have stopped the {what}", YELLOW
    yield label + (":" if text else ""), style, text
    for check in checks:
        if check.outcome != "held":
            watching = " (watching)" if kept and check.outcome != "stopped" else ""
            undecided = " could not decide" if check.undecided else ""
            label = one_line(f"Guard {check.name}{watching}{undecided}:")
            yield label, YELLOW, one_line(check.why or "(no reason logged)")
    if kept:
        sequels = _AFTER_STOPPED_REPLY if tool == REPLY else _AFTER_STOP
        yield "Then:", YELLOW, one_line(sequels.get(kept.next) or str(kept.next))


def _describe_outcome(turn: TurnEntry) -> Iterator[Styled]:
    if error := turn.error:
        yield _joined(f"error {error.status or ''}".strip(), error.type, error.message), RED
    elif turn.refused:
        why = (turn.refusal.category, turn.refusal.explanation) if turn.refusal else ()
        yield _joined("refused", *why), RED
    elif turn.tool_calls:
        yield one_line(f"called {', '.join(turn.tool_calls)}"), GREEN
    elif turn.stop_reason is None and turn.usage is not None:
        yield "replied, with no stop reason", GREEN
    else:
        yield _ENDINGS.get(turn.stop_reason, (one_line(f"stopped: {turn.stop_reason}"), YELLOW))
    if turn.tool_errors and not turn.has_content:
        yield one_line(f"after an error from {', '.join(turn.tool_errors)}"), RED
    yield _joined(*_facts(turn)), DIM
    for note in turn.notes:
        yield one_line(f"note: {note}"), YELLOW


def _facts(turn: TurnEntry) -> Iterator[str]:
    if turn.tool_results and not turn.has_content:
        yield f"after {', '.join(turn.tool_results)}"
    if turn.hidden_rounds and (hidden := turn.hidden_usage):
        seconds = turn.timings.hidden_ms / 1000
        yield f"hidden: {hidden.all_input:,} in, {hidden.output_tokens:,} out, {seconds:.1f} s"
    if turn.thinking_tokens:
        yield f"thinking: {turn.thinking_tokens:,} out"
    if turn.judges:
        used = turn.judge_usage
        yield f"judge: {used.all_input:,} in, {used.output_tokens:,} out"
    yield f"{turn.timings.total_ms / 1000:.1f} s in all"


def _lines(text: str) -> str:
    return printable(text.replace("\r\n", "\n")).strip("\n").rstrip()

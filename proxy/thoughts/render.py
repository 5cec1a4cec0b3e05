"""Thoughts and turns as text for a terminal. Nothing from the log gets there unescaped."""

import os
import re
import shutil
from collections.abc import Iterator
from typing import Self, TextIO
from zlib import crc32

from proxy.text import one_line, printable
from proxy.thoughts.entries import Entry, ThoughtEntry, TurnEntry
from proxy.thoughts.wrap import wrap

_BOLD, _DIM, _RED, _GREEN, _YELLOW = "1", "2", "31", "32", "33"
_HUES = ("36", "35", "34", "96", "95", "94")
_ENDINGS = {"end_turn": "replied", "stop_sequence": "replied", "max_tokens": "ran out of tokens"}


class Renderer:
    """Takes entries in the log's order. A heading goes up whenever the turn changes."""

    def __init__(self, width: int | None = None, colour: bool = False) -> None:
        """With no `width`, it follows the terminal's."""
        self._width = width
        self._colour = colour
        self._turn: str | None = None

    @classmethod
    def for_stream(cls, stream: TextIO) -> Self:
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        return cls(colour=stream.isatty() and not plain)

    def render(self, entry: Entry) -> str:
        """Whole lines, each with its newline."""
        width = max(24, self._width or min(shutil.get_terminal_size((100, 24)).columns, 110))
        hue = _HUES[crc32((entry.conversation or "").encode()) % len(_HUES)]
        bar = self._paint("│", hue)
        lines = []
        if entry.id != self._turn:
            lines += [""] if self._turn is not None else []
            lines += self._heading(entry, hue, width)
        elif isinstance(entry, ThoughtEntry):
            lines.append(bar)
        self._turn = entry.id
        if isinstance(entry, ThoughtEntry):
            for text, style in _thought(entry):
                lines += [f"{bar} {self._paint(row, style)}" for row in wrap(text, width - 2)]
        else:
            lead = self._paint("└→", hue)
            for text, style in _outcome(entry):
                for row in wrap(text, width - 3):
                    lines.append(f"{lead} {self._paint(row, style)}")
                    lead = "  "
        return "".join(line.rstrip() + "\n" for line in lines)

    def _heading(self, entry: Entry, hue: str, width: int) -> Iterator[str]:
        name = one_line(entry.conversation or "(no conversation)")
        when = f"{entry.ts.astimezone():%b %d %H:%M:%S}"
        about = _joined(when, entry.route, entry.policy, entry.model, f"turn {entry.id[-6:]}")
        if len(wrap(f"{name}  {about}", width)) == 1:
            yield f"{self._paint(name, f'{_BOLD};{hue}')}  {self._paint(about, _DIM)}"
        else:
            yield from (self._paint(row, f"{_BOLD};{hue}") for row in wrap(name, width))
            yield from (self._paint(row, _DIM) for row in wrap(about, width))

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._colour and style and text else text


def json_line(line: bytes) -> str:
    """The same JSON, with whatever a terminal would obey written as an escape."""
    # In valid JSON a raw tab or carriage return can only stand between tokens.
    text = line.decode(errors="replace").replace("\r", "").replace("\t", "")
    return re.sub(
        r"[^ -~]", lambda c: c[0] if printable(c[0]) == c[0] else f"\\u{ord(c[0]):04x}", text
    )


def _joined(*parts: str | None) -> str:
    return " · ".join(one_line(part) for part in parts if part)


def _thought(thought: ThoughtEntry) -> Iterator[tuple[str, str]]:
    if thought.source == "native":
        yield "thinking summary", _DIM
    if thought.thought is None:
        yield "(not logged)", _DIM
    elif text := printable(thought.thought.replace("\r\n", "\n")).strip("\n").rstrip():
        yield text, ""
    else:
        yield "(empty)", _DIM
    if thought.truncated:
        yield "(cut short)", _YELLOW


def _outcome(turn: TurnEntry) -> Iterator[tuple[str, str]]:
    if error := turn.error:
        yield _joined(f"error {error.status or ''}".strip(), error.type, error.message), _RED
    elif turn.refused:
        why = (turn.refusal.category, turn.refusal.explanation) if turn.refusal else ()
        yield _joined("refused", *why), _RED
    elif turn.tool_calls:
        yield one_line(f"called {', '.join(turn.tool_calls)}"), _GREEN
    else:
        ending = _ENDINGS.get(turn.stop_reason or "", f"stopped: {turn.stop_reason or 'unknown'}")
        yield one_line(ending), _GREEN if ending == "replied" else _YELLOW
    facts = [f"after {', '.join(turn.tool_results)}"] if turn.tool_results else []
    if turn.hidden_rounds and (hidden := turn.hidden_usage):
        seconds = turn.timings.hidden_ms / 1000
        facts.append(
            f"hidden: {hidden.all_input:,} in, {hidden.output_tokens:,} out, {seconds:.1f} s"
        )
    yield _joined(*facts, f"{turn.timings.total_ms / 1000:.1f} s in all"), _DIM
    for note in turn.notes:
        yield one_line(f"note: {note}"), _YELLOW

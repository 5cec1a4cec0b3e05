"""Which lines a reader wants, by name, time and words, and which need no parsing to tell."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property

from proxy.core.turn.entry import Entry, Part, ThoughtEntry, TurnEntry
from proxy.engine import aliases
from proxy.errors import UserError
from proxy.log.branches import Branch
from proxy.log.figures import is_refused_by_proxy
from proxy.log.read import Chunk, Log, Position

#: Workers stamp a line before they get to write it, so lines are only nearly in order.
_DISORDER = timedelta(minutes=1)
#: Runs of characters that JSON writes as they are.
_LITERAL = re.compile(r"[ !#-.0-\[\]-~]+")
#: A search is phrases in quotes, and words. The punctuation around either is not part of it.
_TERM = re.compile(r'["“]([^"“”]*)["”][,.;:!?)\]}]*|(\S+)')
_PUNCTUATION = ",.;:!?()[]{}'\"“”‘’`"
#: An escaped backslash, or the escapes of characters beyond ASCII and the control codes.
_ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-9])[0-9a-fA-F]{4})+")
#: The units of an age, such as `1h30m`.
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = r"([0-9]+(?:\.[0-9]+)?) ?([smhdw]) ?"


@dataclass(frozen=True)
class Query:
    """A name of None takes all, and an empty one takes the lines that have none."""

    #: As the caller gave it, or as the log has it after `redact`.
    conversation: str | None = None
    route: str | None = None
    policy: str | None = None
    model: str | None = None
    since: datetime | None = None
    #: Words and "phrases" that one line must all have, in any order and letter case.
    search: str = ""
    #: Only lines from before this moment.
    until: datetime | None = None
    #: As the log has it.
    owner: str | None = None
    #: Only the index can tell these two: a policy's version, and a branch with its past.
    version: str | None = None
    branch: Branch | None = None
    #: The guard whose checks count, where the index is asked for turns that have some check.
    guard: str | None = None

    @cached_property
    def words(self) -> list[str]:
        terms = _TERM.findall(self.search)
        words = [comparable(phrase or word.strip(_PUNCTUATION) or word) for phrase, word in terms]
        return [word for word in words if word]

    def chunks(self, log: Log, end: Position | None = None) -> Iterator[Chunk]:
        """The chunks before `end`, newest first, as far back as `since` reaches."""
        for chunk in log.backwards(end):
            yield chunk
            if self.since and (start := _start(chunk)) and self.since - start > _DISORDER:
                return

    def entries(self, chunk: Chunk) -> Iterator[tuple[int, bytes, Entry]]:
        """As `Chunk.entries`, but only those that match."""
        if self._rules_out(chunk):
            return
        for found in chunk.entries(self._may_hold if self.words or self._names else None):
            if self.matches(found[2]):
                yield found

    def matches(self, entry: Entry) -> bool:
        for key, name in self._names:
            is_unknown = key == "policy" and is_refused_by_proxy(entry)
            logged = "" if is_unknown else getattr(entry, key) or ""
            if logged != name and not (key == "conversation" and aliases.same(logged, name)):
                return False
        if (self.since and entry.ts < self.since) or (self.until and entry.ts >= self.until):
            return False
        text = comparable(searchable(entry)) if self.words else ""
        return all(word in text for word in self.words)

    def _rules_out(self, chunk: Chunk) -> bool:
        if not self._may_hold(chunk.data):
            return True
        return bool(self.until and (start := _start(chunk)) and start - self.until > _DISORDER)

    def _may_hold(self, data: bytes) -> bool:
        """A quick look at unparsed lines, which rules most of them out."""
        for spellings in self._name_needles:
            if not any(spelling in data for spelling in spellings):
                return False
        lowered = data.lower() if self.words else b""
        return all(word in lowered for word in self._word_needles)

    @cached_property
    def _names(self) -> list[tuple[str, str]]:
        keys = ("conversation", "route", "policy", "model", "owner")
        return [(key, name) for key in keys if (name := getattr(self, key)) is not None]

    @cached_property
    def _name_needles(self) -> list[list[bytes]]:
        return [
            [needle(name), aliases.suffix(name).encode()]
            if key == "conversation"
            else [needle(name)]
            for key, name in self._names
        ]

    @cached_property
    def _word_needles(self) -> list[bytes]:
        return sorted(map(word_needle, self.words), key=len, reverse=True)


def parse_moment(text: str) -> datetime:
    """Read an age (`30m`, `1h30m`, `7d`), an ISO date or time, or a time of today (`09:30`).

    Without a zone it is local time. The result is in UTC.
    """
    word = text.strip()
    try:
        if re.fullmatch(f"(?:{_SPAN})+", word.lower()):
            parts = re.findall(_SPAN, word.lower())
            seconds = sum(float(count) * _SECONDS[unit] for count, unit in parts)
            return datetime.now(UTC) - timedelta(seconds=seconds)
        if re.match(r"[0-9]{1,2}:", word):
            clock = time.fromisoformat(("0" if word[1] == ":" else "") + word.upper())
            return datetime.combine(date.today(), clock).astimezone(UTC)
        return datetime.fromisoformat(word.upper()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise UserError(
            f"{text!r} is not a time. Use an age such as 30m, 2h or 7d, "
            "or a date or time such as 2026-03-01, 2026-03-01T09:30Z or 09:30."
        ) from None


def parse_span(since: str | None, until: str | None) -> tuple[datetime | None, datetime | None]:
    """Read a command's `--since` and `--until`."""
    start = None if since is None else parse_moment(since)
    end = None if until is None else parse_moment(until)
    if start and end and end <= start:
        raise UserError(f"--until {until} must be later than --since {since}.")
    return start, end


def said(turn: TurnEntry) -> list[str]:
    """The texts of a turn's content, and of what its guards stopped or held."""
    texts: list[str | None] = []
    parts: list[Part] = []
    if content := turn.content:
        texts.append(content.user_id)
        parts += [*content.input, *content.output]
    for check in turn.objections:
        texts += [check.name, check.outcome, check.tool, check.why]
        parts += [check.call] if check.call else []
    parts += turn.withheld
    for part in parts:
        texts += [part.name, part.text if part.type == "text" else unescaped(part.text or "")]
    return [text for text in texts if text]


def unescaped(text: str) -> str:
    """`json.dumps` writes a letter such as `ã` as an escape. A reader looks for the letter."""

    def letters(found: re.Match[str]) -> str:
        if found[0] == "\\\\":
            return found[0]
        return bytes.fromhex(found[0].replace("\\u", "")).decode("utf-16-be", "replace")

    return _ESCAPES.sub(letters, text) if "\\u" in text else text


def comparable(text: str) -> str:
    """As a search sees it: in lower case, and with one space between words."""
    return " ".join(text.lower().split())


def _start(chunk: Chunk) -> datetime | None:
    first = next(chunk.entries(), None)
    return first[2].ts if first else None


def needle(text: str) -> bytes:
    """Bytes that every line holding `text` has, however it was escaped."""
    return max((run[0] for run in _LITERAL.finditer(text)), key=len, default="").encode()


def word_needle(word: str) -> bytes:
    """As `needle`, for one of `Query.words`. A phrase's spaces may be line breaks in the log."""
    return max(map(needle, word.split()), key=len)


def searchable(entry: Entry) -> str:
    """The text that a search looks at."""
    parts = [entry.conversation, entry.id]
    if isinstance(entry, ThoughtEntry):
        parts.append(entry.thought)
    else:
        parts += [*entry.tool_results, *entry.tool_calls, *entry.notes]
        parts += [entry.trace_id, *said(entry)]
        if entry.error:
            parts += [entry.error.type, entry.error.message]
        if entry.refusal:
            parts += [entry.refusal.category, entry.refusal.explanation]
    return "\n".join(filter(None, parts))

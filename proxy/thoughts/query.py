"""Which entries a reader wants, and which chunks it need not parse to find them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from proxy.thoughts.entries import Entry, ThoughtEntry
from proxy.thoughts.read import Chunk, Log, Position

#: Workers stamp a line before they get to write it, so lines are only nearly in order.
_DISORDER = timedelta(minutes=1)
#: Runs of characters that JSON writes as they are.
_LITERAL = re.compile(r"[ !#-.0-\[\]-~]+")


@dataclass(frozen=True)
class Query:
    """A name of None takes all, and an empty one takes the lines that have none."""

    conversation: str | None = None
    route: str | None = None
    policy: str | None = None
    model: str | None = None
    since: datetime | None = None
    #: A phrase to find in any letter case, in a thought or in what is shown around it.
    search: str = ""

    def chunks(self, log: Log, end: Position | None = None) -> Iterator[Chunk]:
        """The chunks before `end`, newest first, as far back as `since` reaches."""
        for chunk in log.backwards(end):
            yield chunk
            first = next(chunk.entries(), None) if self.since else None
            if self.since and first and self.since - first[2].ts > _DISORDER:
                return

    def entries(self, chunk: Chunk) -> Iterator[tuple[int, bytes, Entry]]:
        """As `Chunk.entries`, but only those that match."""
        if any(_needle(name) not in chunk.data for _, name in self._names):
            return
        if self.search and _needle(self.search).lower() not in chunk.data.lower():
            return
        for found in chunk.entries():
            if self._matches(found[2]):
                yield found

    @cached_property
    def _names(self) -> list[tuple[str, str]]:
        keys = ("conversation", "route", "policy", "model")
        return [(key, name) for key in keys if (name := getattr(self, key)) is not None]

    def _matches(self, entry: Entry) -> bool:
        for key, name in self._names:
            if (getattr(entry, key) or "") != name:
                return False
        if self.since and entry.ts < self.since:
            return False
        return not self.search or self.search.lower() in _searchable(entry).lower()


def _needle(text: str) -> bytes:
    """Bytes that every line holding `text` has, however it was escaped."""
    return max((run[0] for run in _LITERAL.finditer(text)), key=len, default="").encode()


def _searchable(entry: Entry) -> str:
    parts = [entry.conversation, entry.id]
    if isinstance(entry, ThoughtEntry):
        parts.append(entry.thought)
    else:
        parts += [*entry.tool_results, *entry.tool_calls, *entry.notes]
        if entry.error:
            parts += [entry.error.type, entry.error.message]
        if entry.refusal:
            parts += [entry.refusal.category, entry.refusal.explanation]
    return "\n".join(filter(None, parts))

"""Which records a reader wants, and which blocks it need not parse to find them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from proxy.thoughts.read import Block, Log, Position
from proxy.thoughts.records import Record, Thought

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

    def blocks(self, log: Log, end: Position | None = None) -> Iterator[Block]:
        """The blocks before `end`, newest first, as far back as `since` reaches."""
        for block in log.backwards(end):
            yield block
            first = next(block.records(), None) if self.since else None
            if self.since and first and self.since - first[2].ts > _DISORDER:
                return

    def records(self, block: Block) -> Iterator[tuple[int, bytes, Record]]:
        """As `Block.records`, but only those that match."""
        if any(_needle(name) not in block.data for _, name in self._names):
            return
        if self.search and _needle(self.search).lower() not in block.data.lower():
            return
        for found in block.records():
            if self._matches(found[2]):
                yield found

    @cached_property
    def _names(self) -> list[tuple[str, str]]:
        keys = ("conversation", "route", "policy", "model")
        return [(key, name) for key in keys if (name := getattr(self, key)) is not None]

    def _matches(self, record: Record) -> bool:
        for key, name in self._names:
            if (getattr(record, key) or "") != name:
                return False
        if self.since and record.ts < self.since:
            return False
        return not self.search or self.search.lower() in _searchable(record).lower()


def _needle(text: str) -> bytes:
    """Bytes that every line holding `text` has, however it was escaped."""
    return max((run[0] for run in _LITERAL.finditer(text)), key=len, default="").encode()


def _searchable(record: Record) -> str:
    parts = [record.conversation, record.id]
    if isinstance(record, Thought):
        parts.append(record.thought)
    else:
        parts += [*record.tool_results, *record.tool_calls, *record.notes]
        if record.error:
            parts += [record.error.type, record.error.message]
        if record.refusal:
            parts += [record.refusal.category, record.refusal.explanation]
    return "\n".join(filter(None, parts))

"""Decide which lines `tail` shows: thoughts, the turns that they led to, and failures."""

import re
from collections.abc import Iterable, Iterator

from proxy.thoughts.query import Query
from proxy.thoughts.read import Block, Position
from proxy.thoughts.records import Record, Thought

#: A turn that was killed never gets its line, so the turns awaited are capped.
_MAX_OPEN = 20_000


class Picker:
    def __init__(self, query: Query, grep: re.Pattern[str] | None = None) -> None:
        self._query = query
        self._grep = grep
        self._open: dict[str, None] = {}
        self._surplus = 0
        #: Failures that `rewind` chose to pass over.
        self.left_out = 0

    def rewind(self, newest_first: Iterable[Block], count: float) -> Position | None:
        """Where the last `count` thoughts begin, or None if there is nothing to show.

        Of the failures among them that had no thought, it keeps the last `count` too, so that an
        outage does not bury the thoughts.
        """
        start = None
        thoughts = failures = 0
        for block in newest_first:
            for offset, _, record in reversed(list(self._query.records(block))):
                if thoughts < count and self._stands_alone(record):
                    thoughts += isinstance(record, Thought)
                    failures += not isinstance(record, Thought) and not record.thoughts
                    if isinstance(record, Thought) or record.thoughts or failures <= count:
                        start = block.start.plus(offset)
                        self.left_out = int(max(0, failures - count))
            if thoughts >= count:
                break
        self._surplus = self.left_out
        return start

    def pick(self, block: Block) -> Iterator[tuple[bytes, Record]]:
        """The lines to show. Blocks must come oldest first."""
        for _, line, record in self._query.records(block):
            if isinstance(record, Thought):
                if self._stands_alone(record):
                    self._open[record.id] = None
                    if len(self._open) > _MAX_OPEN:
                        del self._open[next(iter(self._open))]
                    yield line, record
            elif record.id in self._open:
                del self._open[record.id]
                yield line, record
            elif self._stands_alone(record):
                if self._surplus and not record.thoughts:
                    self._surplus -= 1
                else:
                    yield line, record

    def _stands_alone(self, record: Record) -> bool:
        if isinstance(record, Thought):
            return not self._grep or bool(self._grep.search(record.thought or ""))
        return record.failed and not self._grep

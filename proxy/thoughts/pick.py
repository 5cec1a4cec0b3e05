"""Decide which lines `tail` shows: thoughts, the turns that they led to, and failures."""

import re
from collections.abc import Iterable, Iterator

from proxy.thoughts.entries import Entry, ThoughtEntry
from proxy.thoughts.query import Query
from proxy.thoughts.read import Chunk, Position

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

    def rewind(self, newest_first: Iterable[Chunk], count: float) -> Position | None:
        """Where the last `count` thoughts begin, or None if there is nothing to show.

        Of the failures among them that had no thought, it keeps the last `count` too, so that an
        outage does not bury the thoughts.
        """
        start = None
        thoughts = failures = 0
        for chunk in newest_first:
            for offset, _, entry in reversed(list(self._query.entries(chunk))):
                if thoughts < count and self._stands_alone(entry):
                    thoughts += isinstance(entry, ThoughtEntry)
                    failures += not isinstance(entry, ThoughtEntry) and not entry.thoughts
                    if isinstance(entry, ThoughtEntry) or entry.thoughts or failures <= count:
                        start = chunk.start.plus(offset)
                        self.left_out = int(max(0, failures - count))
            if thoughts >= count:
                break
        self._surplus = self.left_out
        return start

    def pick(self, chunk: Chunk) -> Iterator[tuple[bytes, Entry]]:
        """The lines to show. Blocks must come oldest first."""
        for _, line, entry in self._query.entries(chunk):
            if isinstance(entry, ThoughtEntry):
                if self._stands_alone(entry):
                    self._open[entry.id] = None
                    if len(self._open) > _MAX_OPEN:
                        del self._open[next(iter(self._open))]
                    yield line, entry
            elif entry.id in self._open:
                del self._open[entry.id]
                yield line, entry
            elif self._stands_alone(entry):
                if self._surplus and not entry.thoughts:
                    self._surplus -= 1
                else:
                    yield line, entry

    def _stands_alone(self, entry: Entry) -> bool:
        if isinstance(entry, ThoughtEntry):
            return not self._grep or bool(self._grep.search(entry.thought or ""))
        return entry.failed and not self._grep

"""Decide which lines `tail` shows: thoughts and their turns, content, stops and failures."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime

from proxy.core.turn.entry import Entry, ThoughtEntry, TurnEntry
from proxy.log.query import Query, said
from proxy.log.read import Chunk, Position

#: Lines of one turn, to be shown together, each with its entry.
Group = list[tuple[bytes, Entry]]

#: A turn that was killed never gets its line, so the turns awaited are capped.
_MAX_OPEN = 20_000


class Picker:
    """With `every_turn`, it also shows the turns that have nothing to remark on."""

    def __init__(
        self, query: Query, grep: re.Pattern[str] | None = None, every_turn: bool = False
    ) -> None:
        self._query = query
        self._grep = grep
        self._every_turn = every_turn
        #: The turns of the thoughts that were shown.
        self._open: dict[str, None] = {}
        #: Thoughts wait for their turn's content, because the user's words come before them.
        self._waiting: dict[str, Group] = {}
        self._surplus = 0
        #: Failures that `rewind` chose to pass over.
        self.left_out = 0

    def rewind(self, newest_first: Iterable[Chunk], count: float) -> Position | None:
        """Where the last `count` thoughts begin, or None if there is nothing to show.

        A turn that is shown without a thought counts as one, unless it failed. Of such failures it
        keeps the last `count` too, so that an outage does not bury the thoughts.
        """
        start = None
        thoughts = failures = 0
        matched: set[str] = set()  # turns that `grep` found, whose thoughts are shown with them
        for chunk in newest_first:
            for offset, _, entry in reversed(list(self._query.entries(chunk))):
                if thoughts >= count or not (entry.id in matched or self._stands_alone(entry)):
                    continue
                if _is_bare_failure(entry):
                    failures += 1
                    if failures > count:
                        continue
                elif isinstance(entry, ThoughtEntry) or not entry.thoughts:
                    thoughts += 1
                elif self._grep:
                    matched.add(entry.id)
                start = chunk.start.plus(offset)
                self.left_out = int(max(0, failures - count))
            if thoughts >= count:
                break
        self._surplus = self.left_out
        return start

    def pick(self, chunk: Chunk) -> Iterator[Group]:
        """The lines to show. Chunks must come oldest first."""
        found = list(self._query.entries(chunk))
        # A stop is in its turn's line, and belongs among the thoughts that were logged before it.
        stopped = {entry.id for *_, entry in found if _has_objection(entry)}
        for _, line, entry in found:
            if isinstance(entry, TurnEntry):
                yield from self._end_turn(line, entry)
            elif entry.content_follows or entry.id in stopped:
                self._waiting.setdefault(entry.id, []).append((line, entry))
                if len(self._waiting) > _MAX_OPEN:
                    yield from self._show(self._waiting.pop(next(iter(self._waiting))))
            else:
                yield from self._show([(line, entry)])

    def release(self, before: datetime | None = None) -> Iterator[Group]:
        """The thoughts that are still waiting for their turn, or those from `before` a moment."""
        for turn_id, group in list(self._waiting.items()):
            if (before is None or group[0][1].ts < before) and self._any_stands_alone(group):
                yield from self._show(self._waiting.pop(turn_id))

    def _show(self, thoughts: Group) -> Iterator[Group]:
        if self._any_stands_alone(thoughts):
            self._open[thoughts[0][1].id] = None
            if len(self._open) > _MAX_OPEN:
                del self._open[next(iter(self._open))]
            yield thoughts

    def _end_turn(self, line: bytes, turn: TurnEntry) -> Iterator[Group]:
        group = [*self._waiting.pop(turn.id, ()), (line, turn)]
        if turn.id in self._open:
            del self._open[turn.id]
            yield group
        elif self._any_stands_alone(group):
            if self._surplus and _is_bare_failure(turn):
                self._surplus -= 1
            else:
                yield group

    def _any_stands_alone(self, group: Group) -> bool:
        return any(self._stands_alone(entry) for _, entry in group)

    def _stands_alone(self, entry: Entry) -> bool:
        if isinstance(entry, ThoughtEntry):
            return not self._grep or bool(self._grep.search(entry.thought or ""))
        if self._grep:
            return any(map(self._grep.search, said(entry)))
        return self._every_turn or entry.failed or entry.has_content or _has_objection(entry)


def _has_objection(entry: Entry) -> bool:
    return isinstance(entry, TurnEntry) and bool(entry.objections)


def _is_bare_failure(entry: Entry) -> bool:
    return isinstance(entry, TurnEntry) and entry.failed and not entry.thoughts

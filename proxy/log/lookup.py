"""Ask the index: the sums over any period, and the lines of a conversation."""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import orjson

from proxy.core.turn.entry import Entry
from proxy.log import figures
from proxy.log.branches import Branch, Branches, Line
from proxy.log.figures import GUARD_NAMES, NAMES, OTHER, Figures, Group, total
from proxy.log.indexing import File
from proxy.log.query import Query
from proxy.log.read import Chunk, Log, Position
from proxy.log.tables import FILE_SPAN, STEPS, TOTALS, conversation_key, microseconds
from proxy.prices import Prices
from proxy.text import printable

#: Further from 1970 than any line's time, and a multiple of every step.
_FAR = STEPS[0] << 30
#: The groups that the parameters of `_parameters` ask for.
_GROUPS = """(SELECT id FROM groups WHERE
    (:route IS NULL OR ifnull(route, '') = :route)
    AND (:policy IS NULL OR ifnull(policy, '') = :policy)
    AND (:version IS NULL OR ifnull(policy_version, '') = :version)
    AND (:model IS NULL OR ifnull(model, '') = :model))"""
#: The plus signs keep SQLite from walking a wide period by its index, which is slower than a scan.
_IN_SCOPE = f"+at >= :since AND +at < :until AND +group_id IN {_GROUPS}"
#: The line is of one of these conversations, if any keys are given.
_IN_ROWS = "(:rows IS NULL OR conversation IN (SELECT value FROM json_each(:rows)))"
_IN_BRANCH = "id IN (SELECT value FROM json_each(:branch))"


class IndexedLog:
    """The log at one instant, with its index. No method here looks at a query's words."""

    def __init__(
        self,
        db: sqlite3.Connection,
        log: Log,
        prices: Prices,
        files: Sequence[File],
        progress: float,
    ) -> None:
        self.log = log
        self.prices = prices
        #: The share of the log that is indexed, oldest first. The answers cover only that.
        self.progress = progress
        self.is_complete = progress == 1
        self._db = db
        self._tops = {file.number: file.top for file in files}

    # Sums

    def span(self, query: Query) -> tuple[int, int] | None:
        """The times of the first and last turn in the query's period, whatever their names."""
        period = "FROM turns WHERE at >= :since AND at < :until"
        sql = f"SELECT (SELECT min(at) {period}), (SELECT max(at) {period})"
        first, last = self._db.execute(sql, _parameters(query)).fetchone()
        return None if first is None else (first, last)

    def sums(self, query: Query) -> dict[Group, Figures]:
        """The figures of each group."""
        return {group: bars[0] for group, bars in self._sum(query, STEPS, "0").items()}

    def sums_over_time(
        self, query: Query, first: int, width: int
    ) -> dict[Group, dict[int, Figures]]:
        """The figures of each group, by the number of the bar. The bars start at `first`."""
        steps = [step for step in STEPS if first % step == 0 and width % step == 0]
        return self._sum(query, steps, f"(at - {first}) / {width}")

    def guards(self, query: Query) -> dict[tuple[str | None, str], Figures]:
        """What each guard found, by route and name, in that order."""
        totals = ", ".join(f"total({name})" for name in GUARD_NAMES)
        sql = f"""SELECT route, guard, {totals} FROM checks CROSS JOIN groups
            WHERE {_IN_SCOPE} AND groups.id = group_id GROUP BY 1, 2 ORDER BY 1, 2"""
        rows = self._db.execute(sql, _parameters(query))
        return {(route, guard): _named(GUARD_NAMES, counts) for route, guard, *counts in rows}

    def names(self, field: str, most: int) -> list[str]:
        """The values that a field of `Group` has in the log."""
        sql = f"SELECT DISTINCT {field} FROM groups WHERE {field} != '' ORDER BY 1 LIMIT ?"
        return [name for (name,) in self._db.execute(sql, (most,))]

    def versions(self, most: int) -> list[tuple[str, str]]:
        """Each policy with each of its versions. That of thinking off is empty."""
        sql = """SELECT DISTINCT policy, ifnull(policy_version, '') FROM groups
            WHERE policy != '' AND mode != '' ORDER BY 1, 2 LIMIT ?"""
        return self._db.execute(sql, (most,)).fetchall()

    def _sum(self, query: Query, steps: Sequence[int], bar: str) -> dict[Group, dict[int, Figures]]:
        fields = ", ".join(Group._fields)
        parts = _parts(query, steps)
        sql = f"""
            SELECT {fields}, bar, {TOTALS} FROM (
                SELECT group_id, {bar} AS bar, min(at) AS at, {TOTALS}
                FROM ({" UNION ALL ".join(parts)}) WHERE group_id IN {_GROUPS} GROUP BY 1, 2
            ) JOIN groups ON id = group_id
            GROUP BY {fields}, bar ORDER BY min(at)"""
        found: dict[Group, dict[int, Figures]] = {}
        size = len(Group._fields)
        for row in self._db.execute(sql, _parameters(query)):
            group, number = Group(*row[:size]), row[size]
            if group not in found and len(found) >= figures.MAX_GROUPS:
                group = OTHER
            bars, sums = found.setdefault(group, {}), _named(NAMES, row[size + 1 :])
            bars[number] = total([bars[number], sums]) if number in bars else sums
        return found

    # Conversations

    def conversation(self, name: str, owner: str | None = None) -> Figures:
        """Its figures, and its `thought_lines`, which also count a turn that is under way."""
        return self._figures_of("conversation = :key", key=conversation_key(name, owner))

    def branch_figures(self, branch: Branch) -> Figures:
        """As `conversation`, for a branch with its past."""
        return self._figures_of(_IN_BRANCH, branch=json_list(branch.lines))

    def _figures_of(self, lines: str, **parameters: object) -> Figures:
        sql = f"""SELECT total(event = 'thought'), {TOTALS}
            FROM lines LEFT JOIN turns USING (id) WHERE {lines}"""
        return _named(["thought_lines", *NAMES], self._db.execute(sql, parameters).fetchone())

    def branches(self, query: Query) -> Branches:
        """Those of the conversation that the query names, whatever else it asks for."""
        sql = f"SELECT {', '.join(Line._fields)} FROM lines WHERE conversation = ? ORDER BY id"
        return Branches(Line(*row) for row in self._db.execute(sql, (_key_of(query),)))

    def count_conversations(self, query: Query) -> tuple[dict[Group, int], int]:
        """How many have a turn in the query's period: in each group, and in all."""
        if query.since or query.until:
            rows = f"lines WHERE event = 'turn' AND {_IN_SCOPE}"
        else:
            rows = f"conversations WHERE group_id IN {_GROUPS}"
        named = f"(SELECT conversation, group_id FROM {rows} AND +conversation != :nameless)"
        fields = ", ".join(Group._fields)
        each = f"""SELECT {fields}, count(DISTINCT conversation)
            FROM {named} JOIN groups ON id = group_id GROUP BY {fields}"""
        parameters = _parameters(query) | {"nameless": conversation_key(None)}
        by_group = {Group(*row[:-1]): row[-1] for row in self._db.execute(each, parameters)}
        in_all = f"SELECT count(DISTINCT conversation) FROM {named}"
        return by_group, self._db.execute(in_all, parameters).fetchone()[0]

    def owners(self, name: str) -> list[str]:
        """The owners that have a conversation of this name."""
        sql = "SELECT min(id), size FROM lines WHERE owned_name = ? GROUP BY conversation"
        chunks = [self.line(*row) for row in self._db.execute(sql, (conversation_key(name),))]
        return sorted(entry.owner or "" for chunk in chunks for *_, entry in chunk.entries())

    def count(
        self, query: Query, having: str | None = None, rows: Collection[int] | None = None
    ) -> int:
        """How many conversations have a line that matches, as in `lines`."""
        source = "turns CROSS JOIN lines USING (id, at, group_id)" if having else "lines"
        sql = f"""SELECT count(DISTINCT conversation) FROM {source}
            WHERE {_IN_SCOPE} AND {_IN_ROWS} AND {having or 1}"""
        return int(self._db.execute(sql, _parameters(query, rows)).fetchone()[0])

    def lines(
        self,
        query: Query,
        *,
        event: str | None = None,
        having: str | None = None,
        rows: Collection[int] | None = None,
        after: Position | None = None,
        before: Position | None = None,
        newest_first: bool = False,
    ) -> Iterator[Chunk]:
        """The lines that match, each as a chunk of its own. A conversation needs its owner.

        With `having`, only the turns in which that figure is not zero, or that condition holds.
        With `rows`, only the lines of the conversations that have those keys.
        """
        conditions = [_IN_SCOPE, _IN_ROWS, "id >= :after AND id < :before"]
        if query.branch:
            conditions.append(_IN_BRANCH)
        if query.conversation is not None:
            conditions.append("conversation = :conversation")
        if event:
            conditions.append("event = :event")
        tables = "lines"
        if having:
            conditions.append(having)
            # SQLite walks the table that is named first. Only `lines` is indexed by conversation.
            order = ("turns", "lines") if query.conversation is None else ("lines", "turns")
            tables = " CROSS JOIN ".join(order) + " USING (id, at, group_id)"
        sql = f"""SELECT id, size FROM {tables} WHERE {" AND ".join(conditions)}
            ORDER BY id {"DESC" if newest_first else ""}"""
        parameters = _parameters(query, rows) | {
            "after": self._id_at(after) if after else 0,
            "before": self._id_at(before),
            "branch": query.branch and json_list(query.branch.lines),
            "conversation": _key_of(query),
            "event": event,
        }
        for line_id, size in self._db.execute(sql, parameters):
            yield self.line(line_id, size)

    def entries(self, query: Query, **which: Any) -> Iterator[Entry]:
        """As `lines`, parsed."""
        for chunk in self.lines(query, **which):
            yield from (entry for *_, entry in chunk.entries())

    # The index itself

    def select(self, sql: str, **parameters: object) -> Iterator[Any]:
        """For a reader that has questions of its own. `tables.py` has the schema."""
        return self._db.execute(sql, parameters)

    def line(self, line_id: int, size: int) -> Chunk:
        number, offset = divmod(line_id, FILE_SPAN)
        start = self._tops[number].plus(offset)
        return Chunk(start, self.log.read(start, size))

    def _id_at(self, position: Position | None) -> int:
        """The id that a line would have there. One in a deleted file leads on to the next file."""
        if position is not None:
            position = self.log.as_of_now(position)
            for number, top in self._tops.items():
                if top.after >= position.after:
                    offset = position.offset if top.inode == position.inode else 0
                    return number * FILE_SPAN + min(offset, FILE_SPAN - 1)
        return (max(self._tops, default=0) + 1) * FILE_SPAN


def with_check(figure: str = "1") -> str:
    """For `having`: the query's guard, or else any, has this one of `GUARD_NAMES` in the turn."""
    # Without the plus sign the two ids differ in affinity, and each turn scans all the checks.
    return f"""EXISTS (SELECT 1 FROM checks
        WHERE checks.id = +turns.id AND ifnull(:guard, guard) = guard AND {figure})"""


def _key_of(query: Query) -> int:
    return conversation_key(query.conversation, query.owner)


def _parameters(query: Query, rows: Collection[int] | None = None) -> dict[str, Any]:
    return {
        "since": microseconds(query.since) if query.since else -_FAR,
        "until": microseconds(query.until) if query.until else _FAR,
        "route": query.route and printable(query.route),  # An argument may not be UTF-8.
        "policy": query.policy,
        "version": query.version,
        "model": query.model,
        "guard": query.guard,
        "rows": None if rows is None else json_list(rows),
    }


def json_list(numbers: Collection[int | None]) -> str:
    """Many keys as one parameter, for SQL's `json_each`."""
    return orjson.dumps(list(numbers)).decode()


def _parts(query: Query, steps: Sequence[int]) -> list[str]:
    """Selects that cover the query's period exactly, with the longest steps that fit."""
    columns = ", ".join(["group_id", "at", *NAMES])

    def cover(since: int, until: int, steps: Sequence[int]) -> list[str]:
        if not steps:
            return [f"SELECT {columns} FROM turns WHERE at >= {since} AND at < {until}"]
        step, *shorter = steps
        start, end = since + -since % step, until - until % step
        if start >= end:
            return cover(since, until, shorter)
        whole = f"SELECT {columns} FROM sums WHERE step = {step} AND at >= {start} AND at < {end}"
        return [*cover(since, start, shorter), whole, *cover(end, until, shorter)]

    parameters = _parameters(query)
    return cover(parameters["since"], parameters["until"], steps)


def _named(names: Sequence[str], sums: Sequence[float]) -> Figures:
    """SQLite's `total` can't overflow, but it makes a float of every count."""
    return {
        name: int(value) if value.is_integer() else value
        for name, value in zip(names, sums, strict=True)
    }

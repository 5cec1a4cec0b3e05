"""The index's tables, and how a line of the log becomes their rows.

They hold figures, offsets, ids, and the names of routes, policies, guards and models. A
conversation is known only by a digest of its owner and name. Every row belongs to one file of the
log, and goes with it.

    files          how far each file is indexed
    groups         each combination of route, policy, model and mode in a file
    lines          where each thought and turn is, and its link
    turns          each turn's figures, under the id of its line
    checks         what each guard found in a turn
    sums           the figures again, added up by span of time and group
    conversations  the groups in which each conversation has a turn
    arms           the arm of each turn on a route with a split, and the key that it was given to
    outcomes       where each outcome is, and what it says about which key
"""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from hashlib import blake2b
from typing import Any
from zlib import crc32

import msgspec

from proxy.core.turn.entry import Entry, Link, OutcomeEntry, TurnEntry, parse, parse_outcome
from proxy.engine import aliases
from proxy.log import figures
from proxy.log.figures import GUARD_NAMES, NAMES, Group, names_of
from proxy.log.read import Chunk
from proxy.prices import Prices

#: Times are in microseconds since 1970.
SECOND = 1_000_000
#: Turns are also kept summed by these spans of time, so that few rows answer for a long period.
STEPS = (900 * SECOND, 60 * SECOND)
#: A line's id is its file's number times this, plus its offset. So ids are in the log's order.
FILE_SPAN = 1 << 40
#: The tables whose rows are under the id of a line.
_BY_LINE = ("lines", "turns", "checks", "arms", "outcomes")


def _numbers(names: Sequence[str]) -> str:
    return ", ".join(f"{name} NUMERIC" for name in names)


def _start_of(step: int | str) -> str:
    """SQL for the start of the step that holds `at`, which may be below zero."""
    return f"at - (at % {step} + {step}) % {step}"


#: A copy of a line has the time and checksum of the first, which is the one that counts.
SCHEMA = f"""
CREATE TABLE files (number INTEGER PRIMARY KEY, inode TEXT, indexed_bytes, fingerprint, has_copies);
CREATE TABLE groups (id INTEGER PRIMARY KEY, file, {", ".join(Group._fields)});
CREATE TABLE lines (
    id INTEGER PRIMARY KEY, at, group_id, size, checksum, event, conversation, owned_name,
    turn, follows, request, reply, failed, UNIQUE (at, checksum)
);
CREATE INDEX lines_by_conversation ON lines (conversation);
CREATE INDEX lines_by_owned_name ON lines (owned_name) WHERE owned_name IS NOT NULL;
CREATE TABLE turns (id INTEGER PRIMARY KEY, at, group_id, {_numbers(NAMES)});
CREATE INDEX turns_by_time ON turns (at);
CREATE TABLE checks (id, at, group_id, guard, {_numbers(GUARD_NAMES)}, PRIMARY KEY (id, guard))
    WITHOUT ROWID;
CREATE TABLE sums (step, at, group_id, {_numbers(NAMES)}, PRIMARY KEY (step, at, group_id))
    WITHOUT ROWID;
CREATE TABLE conversations (group_id, conversation, PRIMARY KEY (group_id, conversation))
    WITHOUT ROWID;
CREATE TABLE arms (id INTEGER PRIMARY KEY, arm, unit, weights, checked);
CREATE INDEX arms_by_unit ON arms (unit);
CREATE TABLE outcomes (
    id INTEGER PRIMARY KEY, at, size, route, conversation, user, success, pressed
);
CREATE INDEX outcomes_by_conversation ON outcomes (conversation);
CREATE INDEX outcomes_by_user ON outcomes (user);
"""
TOTALS = ", ".join(f"total({name}) AS {name}" for name in NAMES)
#: The turns are read once, for the shortest step. The longer ones are added up from that.
_ADD_TO_SUMS = f"""
WITH shortest AS MATERIALIZED (
    SELECT {_start_of(STEPS[-1])} AS at, group_id, {TOTALS}
    FROM turns WHERE {{turns}} GROUP BY 1, 2
)
INSERT INTO sums
SELECT value, {_start_of("value")}, group_id, {TOTALS}
FROM shortest, json_each('{list(STEPS)}') WHERE true GROUP BY 1, 2, 3
ON CONFLICT (step, at, group_id)
DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in NAMES)}
"""
_ADD_TO_CONVERSATIONS = """
INSERT OR IGNORE INTO conversations
SELECT group_id, conversation FROM lines WHERE id >= ? AND id < ? AND event = 'turn'
"""
_OF_FILE = "group_id IN (SELECT id FROM groups WHERE file = ?)"
_NO_LINK = Link(None, "")


def digest(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest(), signed=True)


@lru_cache(maxsize=4096)
def conversation_key(name: str | None, owner: str | None = None) -> int:
    """A redacted conversation has one key under its real name and its logged one."""
    key = int(aliases.suffix(name or "").removeprefix("~"), 16) - (1 << 63)
    return digest(repr((key, owner)).encode()) if owner else key


def user_key(user: str | None, owner: str | None = None) -> int | None:
    """`user` is as the log has it."""
    return digest(repr(("user", user, owner or None)).encode()) if user else None


def microseconds(moment: datetime) -> int:
    return round(moment.timestamp() * SECOND)


class NewRows:
    """The rows for the next lines of one file, gathered to be saved together."""

    def __init__(self, file: int, first_offset: int, prices: Prices) -> None:
        self._file = file
        self._ids = file * FILE_SPAN + first_offset, (file + 1) * FILE_SPAN
        self._prices = prices
        self._rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self._groups: dict[tuple[str | None, ...], int] = {}

    def add(self, chunk: Chunk) -> None:
        line_id = self._file * FILE_SPAN + chunk.start.offset
        for line in chunk.data.split(b"\n")[:-1]:
            size = len(line) + 1
            if entry := parse(line):
                self._add_entry(line_id, size, entry)
            elif outcome := parse_outcome(line):
                row = line_id, microseconds(outcome.ts), size, *outcome_columns(outcome)
                self._rows["outcomes"].append(row)
            line_id += size

    def save(self, db: sqlite3.Connection) -> bool:
        """Returns whether some of the lines were copies, and were left out."""
        has_copies = False
        for table, rows in self._rows.items():
            places = ", ".join("?" * len(rows[0]))
            added = db.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({places})", rows)
            has_copies |= table == "lines" and added.rowcount < len(rows)
        new = {"first": self._ids[0], "end": self._ids[1]}
        is_new = "id >= :first AND id < :end"
        if has_copies:
            kept = f"SELECT id FROM lines WHERE {is_new}"
            for table in ("turns", "checks", "arms"):
                db.execute(f"DELETE FROM {table} WHERE {is_new} AND id NOT IN ({kept})", new)
        db.execute(_ADD_TO_SUMS.format(turns=is_new), new)
        db.execute(_ADD_TO_CONVERSATIONS, self._ids)
        return has_copies

    def _add_entry(self, line_id: int, size: int, entry: Entry) -> None:
        about = line_id, microseconds(entry.ts), self._group_of(entry)
        link = entry.link or _NO_LINK
        event, failed = "thought", False
        if isinstance(entry, TurnEntry):
            try:
                self._add_turn(about, entry)
            except OverflowError:  # A count of hundreds of digits is a damaged line.
                return
            event, failed = "turn", link.reply is None or entry.stop_reason == "refusal"
        name, owner = entry.conversation, entry.owner
        keys = conversation_key(name, owner), conversation_key(name) if owner else None
        place = entry.id, link.follows or "", link.request, link.reply or "", int(failed)
        # The checksum is of fields and not of bytes, since a copy may have other line ends.
        thought = "" if isinstance(entry, TurnEntry) else f"{entry.round} {entry.thought}"
        checksum = crc32(f"{entry.id} {name} {owner} {entry.route} {thought}".encode())
        self._rows["lines"].append((*about, size, checksum, event, *keys, *place))

    def _add_turn(self, about: tuple[int, int, int], turn: TurnEntry) -> None:
        # Python binds a float as it is, but first looks for an adapter for a bool.
        row = (*about, *map(float, figures.row_of(turn, self._prices)))
        self._rows["turns"].append(row)
        if turn.guards:
            for guard, counts in figures.guard_rows(turn).items():
                self._rows["checks"].append((*about, guard, *counts))
        if turn.arm or (turn.notes and any(note.startswith("no_arm:") for note in turn.notes)):
            self._rows["arms"].append((about[0], *_arm_columns(turn)))

    def _group_of(self, entry: Entry) -> int:
        names = names_of(entry)
        if names not in self._groups:
            self._groups[names] = digest(repr((self._file, *names)).encode())
            self._rows["groups"].append((self._groups[names], self._file, *names))
        return self._groups[names]


def _arm_columns(turn: TurnEntry) -> tuple[Any, ...]:
    """A split assigns by the conversation's name, or else by the user."""
    if turn.named:
        unit = conversation_key(turn.conversation, turn.owner)
    else:
        unit = user_key(turn.user, turn.owner) or 0
    weights = msgspec.json.encode(turn.weights).decode() if turn.arm and turn.weights else None
    return turn.arm, unit, weights, any(check.outcome != "held" for check in turn.guards)


def outcome_columns(outcome: OutcomeEntry) -> tuple[Any, ...]:
    """Beside a name, `user` says only whose words the reason is.

    In version 0.1, a posted name could be a user's id.
    """
    conversation, user = None, outcome.user
    if outcome.conversation:
        conversation = conversation_key(outcome.conversation, outcome.owner)
        user = outcome.name_as_user if outcome.source == "api" else None
    keys = conversation, user_key(user, outcome.owner)
    return outcome.route, *keys, outcome.success, outcome.source == "viewer"


def delete_file(db: sqlite3.Connection, file: int) -> None:
    """Delete all the rows of the file with this number."""
    ids = file * FILE_SPAN, (file + 1) * FILE_SPAN
    for table in _BY_LINE:
        db.execute(f"DELETE FROM {table} WHERE id >= ? AND id < ?", ids)
    db.execute(f"DELETE FROM sums WHERE {_OF_FILE}", (file,))
    db.execute(f"DELETE FROM conversations WHERE {_OF_FILE}", (file,))
    db.execute("DELETE FROM groups WHERE file = ?", (file,))
    db.execute("DELETE FROM files WHERE number = ?", (file,))


def delete_lines(db: sqlite3.Connection, file: int, offsets: Sequence[int]) -> None:
    """Delete the rows of some lines of a file, and add up again what they were a part of."""
    ids = file * FILE_SPAN, (file + 1) * FILE_SPAN
    doomed = msgspec.json.encode([ids[0] + offset for offset in offsets]).decode()
    is_doomed = "id IN (SELECT value FROM json_each(:doomed))"
    sql = f"SELECT DISTINCT {_start_of(STEPS[0])} FROM turns WHERE {is_doomed}"
    starts = db.execute(sql, {"doomed": doomed}).fetchall()
    for table in _BY_LINE:
        db.execute(f"DELETE FROM {table} WHERE {is_doomed}", {"doomed": doomed})

    in_step = f"at >= ?1 AND at < ?1 + {STEPS[0]}"
    db.executemany(f"DELETE FROM sums WHERE step IN {STEPS} AND {in_step}", starts)
    db.executemany(_ADD_TO_SUMS.format(turns=in_step), starts)
    db.execute(f"DELETE FROM conversations WHERE {_OF_FILE}", (file,))
    db.execute(_ADD_TO_CONVERSATIONS, ids)
    in_use = "SELECT group_id FROM lines WHERE id >= ? AND id < ?"
    db.execute(f"DELETE FROM groups WHERE file = ? AND id NOT IN ({in_use})", (file, *ids))

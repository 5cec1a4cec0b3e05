"""Read log files one whole conversation at a time, and tell which turn each one followed.

The files may be any replicas' and in any order, so a first pass notes where each line is. Those
notes go to a temporary database, and only one conversation's text is in memory at a time.
"""

import codecs
import os
import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from proxy.core.turn.entry import OutcomeEntry, Part, TurnEntry, parse, parse_outcome
from proxy.engine import aliases
from proxy.errors import UserError
from proxy.log.lookup import IndexedLog
from proxy.log.query import Query
from proxy.log.rollout.outcomes import Chat, Chats, Outcome, holding
from proxy.log.tables import conversation_key, microseconds, outcome_columns, user_key

#: The name of a conversation that its app did not name. In version 0.1 it gained an ending at each
#: fork, and the turns before the fork stayed under the shorter name.
_MADE_UP = re.compile(r"(?P<root>[0-9a-f]{12})(?P<fork>-\d+-[0-9a-f]{6})*")
_PURGED = re.compile(rb'\{"event": ?"purged"')
_SCHEMA = "CREATE TABLE turns (id PRIMARY KEY, family, at, file, offset, size)"
_IN_ORDER = """SELECT family, file, offset, size FROM turns
    ORDER BY min(at) OVER (PARTITION BY family), family, at, rowid"""


@dataclass(eq=False)
class Step:
    """A turn, and the turn whose reply it answers."""

    turn: TurnEntry
    follows: "Step | None" = None
    #: Its request had earlier messages that the log does not have.
    lacks_past: bool = False


@dataclass
class Logged:
    """A conversation. Its steps are oldest first."""

    steps: list[Step]
    outcome: OutcomeEntry | None
    #: The file that it begins in, if it was read from several.
    file: Path | None = None


def steps_of(indexed: IndexedLog, name: str, owner: str | None) -> list[Step]:
    """Those of one conversation, read by way of the index."""
    names = [name]
    while _root(names[-1]) != names[-1]:  # Its first turns are under the names that it forked from.
        names.append(names[-1].rsplit("-", 2)[0])
    entries = [entry for each in names for entry in indexed.entries(Query(each, owner=owner))]
    turns = [entry for entry in entries if isinstance(entry, TurnEntry)]
    steps = map(_Order().add, sorted(turns, key=lambda turn: turn.ts))
    return [step for step in steps if aliases.same(step.turn.conversation or "", name)]


class Replay:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        #: How many lines are neither entries nor purged, by file.
        self.unread: Counter[Path] = Counter()

    def conversations(self, show: Callable[[float], object] = float) -> Iterator[Logged]:
        """In the order in which they began. `show` is told the share of the work that is done."""
        with ExitStack() as stack:
            try:
                # They stay open, so that a running proxy may rotate or delete them.
                self._files = [stack.enter_context(path.open("rb")) for path in self._paths]
            except OSError as error:
                raise UserError(f"{error.filename}: {error.strerror}.") from None
            self._db = stack.enter_context(closing(sqlite3.connect("")))
            self._db.execute(_SCHEMA)
            self._note_lines(lambda share: show(share / 4))
            [total] = self._db.execute("SELECT count(*) FROM turns").fetchone()
            done = 0
            for _, rows in groupby(self._db.execute(_IN_ORDER), lambda row: row[0]):
                places = [row[1:] for row in rows]
                yield from self._family(places)
                done += len(places)
                show(1 / 4 + 3 / 4 * done / total)

    def _note_lines(self, show: Callable[[float], object]) -> None:
        self.unread.clear()
        self._chats: set[Chat] = set()
        self._outcomes: dict[Outcome, OutcomeEntry] = {}
        total, done = sum(os.fstat(file.fileno()).st_size for file in self._files), 0
        for number, file in enumerate(self._files):
            for offset, line in lines_of(file):
                self._note(line, (number, offset, len(line)))
                done += len(line)
                show(done / max(total, done))
        self._given = Chats(self._chats).given(self._outcomes)

    def _note(self, line: bytes, place: tuple[int, int, int]) -> None:
        entry = parse(line) or parse_outcome(line)
        if entry is None:
            self.unread[self._paths[place[0]]] += 1
        elif isinstance(entry, OutcomeEntry):
            columns = microseconds(entry.ts), len(self._outcomes), len(line)
            self._outcomes[Outcome(*columns, *outcome_columns(entry))] = entry
        elif isinstance(entry, TurnEntry) and entry.conversation is not None:
            key = _key(entry)
            user = user_key(entry.user, entry.owner) if entry.arm and not entry.named else None
            self._chats.add(Chat(entry.route or "", key, user or key))
            family = conversation_key(_root(entry.conversation), entry.owner)
            row = (entry.id, family, entry.ts.timestamp(), *place)
            # Files may overlap, as when one is a copy of another's end.
            self._db.execute("INSERT OR IGNORE INTO turns VALUES (?, ?, ?, ?, ?, ?)", row)

    def _family(self, places: list[tuple[int, int, int]]) -> Iterator[Logged]:
        """One conversation, with those that forked from it."""
        order = _Order()
        steps: dict[int, list[Step]] = defaultdict(list)
        first_files: dict[int, Path] = {}
        for place in places:
            turn = parse(self._line(*place))
            if isinstance(turn, TurnEntry):  # unless it was purged a moment ago
                steps[_key(turn)].append(order.add(turn))
                first_files.setdefault(_key(turn), self._paths[place[0]])
        for key, own in steps.items():
            latest = holding(self._given[key])
            yield Logged(own, self._outcomes[latest] if latest else None, first_files[key])

    def _line(self, file: int, offset: int, size: int) -> bytes:
        return os.pread(self._files[file].fileno(), size, offset)


def lines_of(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line with its offset, but for those that are blank or purged."""
    end = 0
    for line in file:
        end += len(line)
        text = line.removeprefix(codecs.BOM_UTF8).lstrip()
        if text and not _PURGED.match(text):
            yield end - len(text), text


def _root(name: str) -> str:
    made_up = _MADE_UP.fullmatch(name)
    return made_up["root"] if made_up else name


def _key(turn: TurnEntry) -> int:
    return conversation_key(turn.conversation, turn.owner)


class _Order:
    """Finds the turn that each one follows. They are added oldest first."""

    def __init__(self) -> None:
        #: By the link of a reply, and by the ids of its calls.
        self._replies: dict[str | None, Step] = {}
        # The rest is for lines without links, and by the conversation's name.
        self._latest: dict[str | None, Step] = {}
        self._openings: dict[str | None, Sequence[Part]] = {}
        #: Made-up names under which more than one conversation has begun.
        self._shared: set[str | None] = set()

    def add(self, turn: TurnEntry) -> Step:
        step = self._by_link(turn) if turn.link else self._by_guess(turn)
        if not turn.error:  # after an error, the app sends the same request again
            self._latest[turn.conversation] = step
            output = turn.content.output if turn.content else ()
            self._replies |= {part.id: step for part in output if part.type == "tool_call"}
        if turn.link and turn.link.reply:
            self._replies[turn.link.reply] = step
        return step

    def _by_link(self, turn: TurnEntry) -> Step:
        follows = turn.link and turn.link.follows
        return _after(self._replies.get(follows), turn) if follows else Step(turn)

    def _by_guess(self, turn: TurnEntry) -> Step:
        """If there is any doubt, the past is not known."""
        name, new = turn.conversation, turn.content.input if turn.content else ()
        if answered := [part.id for part in new if part.type == "tool_result"]:
            return _after(self._replies.get(answered[0]), turn)
        made_up = None if turn.named else _MADE_UP.fullmatch(name or "")
        opening = self._openings.setdefault(name, new)
        if name in self._latest:
            if not made_up or new != opening:
                return _after(None if name in self._shared else self._latest[name], turn)
            self._shared.add(name)
        return Step(turn, lacks_past=bool(turn.restored or (made_up and made_up["fork"])))


def _after(earlier: Step | None, turn: TurnEntry) -> Step:
    """The log has only what was new in each turn, and the app may have changed the rest since."""
    size = turn.content.size_before if turn.content else None
    if earlier is None or earlier.turn.content is None:
        # A greeting that the app wrote itself holds no facts.
        return Step(turn, lacks_past=size != 0)
    size_then = earlier.turn.content.size_after
    if size is not None and size_then is not None and size != size_then:
        return Step(turn, lacks_past=True)
    return Step(turn, earlier)

"""The index's file: who may use it when, and what happens if it is damaged or can't be written.

    index = Index(state_dir, config.prices)
    sums = index.ask_when_complete(lambda indexed: indexed.sums(Query(route="shop")))

The log is the truth, so the index can be deleted at any time. It grows only when it is asked, so it
costs a serving proxy nothing. `tables.py` says what is in it, and `lookup.py` what it can be asked.
"""

import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from proxy.log import indexing, tables
from proxy.log.files import last_purge, stamp_purge
from proxy.log.lookup import IndexedLog
from proxy.log.read import Log
from proxy.prices import Prices
from proxy.progress import Progress

T = TypeVar("T")
OwnPrices = Sequence[tuple[str, Mapping[str, float]]]

#: Raise this when the same line would give other rows. A change of the schema needs no new number.
VERSION = 4
#: How much of the log is added at a time. It takes about a tenth of a second, so others get a turn.
SLICE_BYTES = 4 << 20
_FILES = "index-*.sqlite"
_UNUSED_SECONDS = 86400


class Index:
    """Any number of processes may have one for the same log. Use each from one thread at a time."""

    def __init__(self, state_dir: Path, own_prices: OwnPrices = ()) -> None:
        self._prices = Prices(own_prices)
        self._state_dir = state_dir
        # The name says what the rows rest on. So `stats` without the proxy's config, or of another
        # release, gets an index of its own, and the two don't keep rebuilding each other's.
        prices = _short_digest((version("genai-prices"), tuple(own_prices)))
        self.path = state_dir / f"{_name_of_release()}{prices}.sqlite"
        #: Since the index was last complete. A rebuild that fails too is not tried again.
        self._failures = 0
        #: Stands in for the file if that can't be written, until this object is closed.
        self._temporary: sqlite3.Connection | None = None

    def ask_when_complete(self, question: Callable[[IndexedLog], T]) -> T:
        """Add all new lines, a slice at a time, and then answer."""
        answers: list[T] = []

        def answer_if_complete(indexed: IndexedLog) -> list[T]:
            progress.show(indexed.progress)
            return [question(indexed)] if indexed.is_complete else []

        with Progress("Indexing the log") as progress:
            while not answers:
                answers = self.ask(answer_if_complete)
        return answers[0]

    def ask(self, question: Callable[[IndexedLog], T]) -> T:
        """Add a slice of new lines, and then answer. The question may be run more than once."""
        with _locked(self._state_dir) as is_locked:
            _delete_unused(self._state_dir, self.path)
            if is_locked and not self._temporary and os.access(self._state_dir, os.W_OK):
                while self._failures < 2:
                    try:
                        with closing(self._open()) as db:
                            return self._answer(db, question)
                    except sqlite3.DatabaseError:  # damaged, another user's, or on a full disk
                        self._failures += 1
                        with suppress(OSError):
                            _delete(self.path)
            return self._answer_without_file(question)

    def close(self) -> None:
        if self._temporary:
            self._temporary.close()
            self._temporary = None

    def _open(self) -> sqlite3.Connection:
        with suppress(OSError):  # SQLite will say so too. Its journal gets the mode of this file.
            self.path.touch(0o600)
        return _connect(self.path, "rw")

    def _answer_without_file(self, question: Callable[[IndexedLog], T]) -> T:
        """It starts from a copy of the file, if there is a sound one to read."""
        if not self._temporary:
            # SQLite keeps this in a file with no name, once it outgrows the memory cache.
            self._temporary = sqlite3.connect("", check_same_thread=False)
            with suppress(sqlite3.DatabaseError), closing(_connect(self.path, "ro")) as file:
                file.backup(self._temporary)
        with suppress(sqlite3.DatabaseError):
            return self._answer(self._temporary, question)
        # Not a temporary file again: on a full disk, it would start over for ever.
        self.close()
        self._temporary = sqlite3.connect(":memory:", check_same_thread=False)
        return self._answer(self._temporary, question)

    def _answer(self, db: sqlite3.Connection, question: Callable[[IndexedLog], T]) -> T:
        _prepare(db, last_purge(self._state_dir))
        with Log(self._state_dir) as log:
            log.freeze()
            with db:
                files, progress = indexing.update(db, log, self._prices, SLICE_BYTES)
            answer = question(IndexedLog(db, log, self._prices, files, progress))
        if progress == 1:
            self._failures = 0
        return answer


def forget_expired(state_dir: Path) -> None:
    """Delete the rows of the files that retention has taken, from every index."""
    with suppress(OSError), _locked(state_dir):
        _in_each_index(state_dir, last_purge(state_dir), indexing.recognise)


@contextmanager
def purging(state_dir: Path, inode: int, offsets: Sequence[int]) -> Iterator[None]:
    """Edit a file of the log in this block. The rows of the lines at these offsets then go.

    The stamp changes first. So if the purge is cut short, each index is built anew.
    """
    with _locked(state_dir):
        before = last_purge(state_dir)
        _in_each_index(state_dir, before, indexing.recognise)
        stamp_purge(state_dir)
        yield

        def take_out(db: sqlite3.Connection, log: Log) -> None:
            indexing.take_out(db, log, inode, offsets)
            db.execute("UPDATE basis SET last_purge = ?", (last_purge(state_dir),))

        _in_each_index(state_dir, before, take_out)


def _in_each_index(
    state_dir: Path, purged: str, change: Callable[[sqlite3.Connection, Log], object]
) -> None:
    """An index that can't be changed is deleted, so that it outlives none of its lines."""
    for path in state_dir.glob(_FILES):
        if not path.name.startswith(_name_of_release()):
            _delete(path)
            continue
        try:
            with closing(_connect(path, "rw")) as db, Log(state_dir) as log:
                _prepare(db, purged)
                with db:
                    change(db, log)
        except sqlite3.DatabaseError:
            _delete(path)


def _name_of_release() -> str:
    """How the name of an index with these tables begins."""
    return f"index-{_short_digest((VERSION, tables.SCHEMA))}"


def _short_digest(basis: object) -> str:
    return sha256(repr(basis).encode()).hexdigest()[:8]


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True)


def _prepare(db: sqlite3.Connection, purged: str) -> None:
    """Make the tables if there are none. Raises `DatabaseError` if they have missed a purge."""
    # Deleted rows are overwritten, so that nothing of an expired file stays behind.
    db.execute("PRAGMA secure_delete = ON")
    db.execute("PRAGMA synchronous = NORMAL")
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        basis = f"CREATE TABLE basis AS SELECT '{purged}' AS last_purge"
        db.executescript(f"BEGIN; {tables.SCHEMA} {basis}; COMMIT;")
    if db.execute("SELECT last_purge FROM basis").fetchone() != (purged,):
        raise sqlite3.DatabaseError("the log was purged, and its index was not")


@contextmanager
def _locked(state_dir: Path) -> Iterator[bool]:
    """One user at a time, so that no file is deleted while it is open. False if there is no lock.

    The lock is on the directory, which needs no right to write. The log's writers never take it.
    """
    folder, is_locked = None, False
    try:
        with suppress(OSError):
            folder = os.open(state_dir, os.O_RDONLY)
            fcntl.flock(folder, fcntl.LOCK_EX)
            is_locked = True
        yield is_locked
    finally:
        if folder is not None:
            os.close(folder)


def _delete(index: Path) -> None:
    """With its journal, if it has one."""
    for path in index.parent.glob(f"{index.name}*"):
        path.unlink(missing_ok=True)


def _delete_unused(state_dir: Path, own: Path) -> None:
    """Such as one for prices that have since changed. Each use touches the file."""
    for path in state_dir.glob(_FILES):
        with suppress(OSError):
            if path != own and path.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                _delete(path)

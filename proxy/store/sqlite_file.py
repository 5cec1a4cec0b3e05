"""The SQLite store's file, and connections to it that follow it when it is deleted or replaced."""

import asyncio
import fcntl
import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from proxy.lane import Lane
from proxy.store.interface import StoreError

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (
    key BLOB PRIMARY KEY, written REAL NOT NULL, expires REAL NOT NULL, value BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS by_expiry ON records (expires);
PRAGMA user_version = {VERSION};
COMMIT;
"""
#: Most calls take less, and blocking that long costs far less than being woken by the event loop.
_BRIEF_SECONDS = 0.001


class DatabaseFile:
    """What the connections of one process know of the file."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.path = str(path)
        self.timeout = timeout
        #: The records were lost with the file, and nobody has been told yet.
        self.lost = False
        #: The inodes of the database and of its write-ahead log, when they were last opened.
        self.inode: int | None = None
        self._wal_inode: int | None = None

    def locked(self, work: Callable[[], T]) -> T:
        """Work while no other connection, in any process, writes or makes a checkpoint.

        SQLite before 3.51.3 can corrupt a database when a checkpoint runs beside another
        connection's commit: its "WAL-reset bug". A checkpoint also fails at once beside another.
        """
        lock = os.open(self.path + "-lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return work()
        finally:
            os.close(lock)

    def connect(self) -> tuple[sqlite3.Connection, int | None]:
        """Returns the connection, and the inode of its file."""
        Path(self.path).parent.mkdir(0o700, parents=True, exist_ok=True)
        return self.locked(self._connect)

    def _connect(self) -> tuple[sqlite3.Connection, int | None]:
        found = inode_of(self.path)
        replaced = self.inode is not None and found != self.inode
        self.lost |= replaced
        if found is None or (replaced and inode_of(self.path + "-wal") == self._wal_inode):
            # These belong to the old file, and SQLite would apply them to the new one.
            for suffix in ("-wal", "-shm"):
                with suppress(FileNotFoundError):
                    os.unlink(self.path + suffix)
        if found is None:
            # Only a new file is opened by hand: closing a descriptor drops SQLite's locks on it.
            os.close(os.open(self.path, os.O_CREAT, 0o600))
        self.inode, self._wal_inode = inode_of(self.path), None
        db = sqlite3.connect(self.path, timeout=self.timeout)
        try:
            self._prepare(db)
        except sqlite3.Error:
            db.close()
            raise
        self._wal_inode = inode_of(self.path + "-wal")
        return db, self.inode

    def _prepare(self, db: sqlite3.Connection) -> None:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise sqlite3.Error(f"its format is version {version}, from a later release")
        if version == 0:
            db.executescript("PRAGMA journal_mode = WAL;" + _SCHEMA)
        db.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")


class Link:
    """A thread with a connection of its own, which is opened again after any failure."""

    def __init__(self, file: DatabaseFile, *, writes: bool) -> None:
        self._file = file
        self._writes = writes
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._lane = Lane("store")

    async def run(self, work: Work[T]) -> T:
        queued = self._lane.busy
        job = self._lane.submit(lambda: self._run(work))
        if queued or not job.wait(_BRIEF_SECONDS):
            await job.finish()
        return job.result()

    def soon(self, work: Work[object]) -> None:
        self._lane.submit(lambda: self._run(work))

    async def close(self) -> None:
        job = self._lane.submit(self._disconnect)
        self._lane.stop()
        with suppress(TimeoutError):  # a disk that hangs must not keep the process alive
            await asyncio.wait_for(job.finish(), 1)

    def _run(self, work: Work[T]) -> T:
        try:
            db = self._connection()
            return self._file.locked(lambda: work(db)) if self._writes else work(db)
        except (sqlite3.Error, OSError) as error:
            self._disconnect()
            raise StoreError(getattr(error, "strerror", None) or str(error)) from None

    def _connection(self) -> sqlite3.Connection:
        if self._db is None or inode_of(self._file.path) != self._inode:
            # The old one stays open until then, so that no new file gets its inodes.
            db, self._inode = self._file.connect()
            self._disconnect()
            self._db = db
        return self._db

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
        self._db = None


def inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None

"""The default store: SQLite in WAL mode, shared by the workers of one machine.

One thread reads and another writes, so a writer that waits for the lock delays no look-up. Their
connections follow the file when it is deleted or replaced.
"""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from proxy.store.interface import (
    CHORE_SECONDS,
    MOST_BYTES,
    Doomed,
    StoreError,
    TooMuch,
    refresh_after,
)
from proxy.threads import JobThread, ThreadJob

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
        db = sqlite3.connect(self.path, timeout=self.timeout, isolation_level=None)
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


class Connection:
    """A thread with a connection of its own, which is opened again after any failure."""

    def __init__(self, file: DatabaseFile, *, writes: bool) -> None:
        self._file = file
        self._writes = writes
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._thread = JobThread("store")

    async def run(self, work: Work[T], seconds: float | None) -> T:
        """Raises `TimeoutError` after so many seconds."""
        job = self._thread.attempt(partial(self._run, work))
        if not job.done:
            async with asyncio.timeout(seconds):
                await job.finish()
        return job.result()

    def soon(self, work: Work[object]) -> ThreadJob[object]:
        return self._thread.submit(partial(self._run, work))

    async def close(self) -> None:
        job = self._thread.submit(self._disconnect)
        self._thread.stop()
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


_BATCH = 500
#: Look-ups are padded to a multiple of this, since a new query costs more to prepare than to run.
_QUERY_STEP = 20
#: How many used records may wait to be renewed. One that finds no room is renewed at its next use.
_MOST_TO_RENEW = 10_000
_INSERT = "INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?)"
# Writing a live record again is a use of it. An expired one is as good as gone.
_WRITE_AGAIN = """
    INSERT INTO records VALUES (?1, ?2, ?3, ?4) ON CONFLICT (key) DO UPDATE SET
        expires = ?3,
        written = CASE WHEN expires > ?2 THEN written ELSE ?2 END,
        value = CASE WHEN expires > ?2 THEN value ELSE ?4 END
    WHERE expires < ?3 - ?5"""


class Sqlite:
    def __init__(self, path: Path, lifetime: float, timeout: float) -> None:
        self._lifetime = lifetime
        self._file = DatabaseFile(path, timeout)
        self._reader = Connection(self._file, writes=False)
        self._writer = Connection(self._file, writes=True)
        #: The keys whose renewal may still be waiting, and the newest job that writes any.
        self._renewing: set[bytes] = set()
        self._last_renewal: ThreadJob[object] | None = None

    async def get(self, keys: list[bytes]) -> dict[bytes, bytes]:
        now = time.time()
        rows = await self._reader.run(partial(_read, keys, now), self._file.timeout)
        if not rows:
            self._report_loss()
            return {}
        expires = now + self._lifetime
        due = expires - refresh_after(self._lifetime)
        if stale := [key for key, old, _ in rows if old < due]:
            self._renew(stale, expires)
        return {key: value for key, _, value in rows}

    async def put(self, records: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        taken = await self._writer.run(partial(_write, records, self._lifetime), self._file.timeout)
        self._report_loss()
        return taken

    async def purge(self, doomed: Doomed) -> int:
        statement = "DELETE FROM records WHERE key = ?"
        count = 0
        async for rows in self._batches():
            if keys := [(key,) for _, key, value, written in rows if doomed(value, written)]:
                await _chore(self._writer, partial(_change, statement, keys))
                count += len(keys)
        # `secure_delete` misses the old copy of a row that SQLite has moved within a page.
        await self._writer.run(lambda db: db.execute("VACUUM"), seconds=None)
        await self._erase_traces()
        return count

    async def visit(self, see: Callable[[bytes, float], object]) -> None:
        async for rows in self._batches():
            for *_, value, written in rows:
                see(value, written)

    async def _batches(self) -> AsyncIterator[list[tuple[int, bytes, bytes, float]]]:
        """One long read would keep the workers from emptying the write-ahead log."""
        position = 0
        last = await _chore(self._reader, _last_position)  # or busy workers would keep it going
        while rows := await _chore(self._reader, partial(_batch_between, position, last)):
            position = rows[-1][0]
            yield rows

    async def sweep(self) -> None:
        statement = """DELETE FROM records
            WHERE rowid IN (SELECT rowid FROM records WHERE expires <= ? LIMIT ?)"""
        delete_some = partial(_change, statement, [(time.time(), _BATCH)])
        while await _chore(self._writer, delete_some) == _BATCH:
            await asyncio.sleep(0)
        await self._erase_traces()

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()

    def _renew(self, keys: list[bytes], expires: float) -> None:
        """Nobody waits for this. So while the writer is held up, the same keys keep coming."""
        if self._last_renewal and self._last_renewal.done:
            self._renewing.clear()
        room = _MOST_TO_RENEW - len(self._renewing)
        if new := [key for key in keys if key not in self._renewing][:room]:
            self._renewing.update(new)
            statement = "UPDATE records SET expires = ? WHERE key = ?"
            rows = [(expires, key) for key in new]
            self._last_renewal = self._writer.soon(partial(_change, statement, rows))

    async def _erase_traces(self) -> None:
        """Until it is emptied, the write-ahead log holds the text of deleted records."""
        deadline = time.monotonic() + CHORE_SECONDS
        while not await _chore(self._writer, partial(_empty_wal, self._file.timeout)):
            if time.monotonic() > deadline:
                raise StoreError("records were deleted, but a reader kept their traces")
            await asyncio.sleep(0.2)

    def _report_loss(self) -> None:
        if self._file.lost:
            self._file.lost = False
            raise StoreError("the store's file was deleted or replaced; a new one is in use now")


async def _chore(connection: Connection, work: Work[T]) -> T:
    try:
        return await connection.run(work, CHORE_SECONDS)
    except TimeoutError:
        raise StoreError(f"no answer within {CHORE_SECONDS} s") from None


def _read(
    keys: list[bytes], now: float, db: sqlite3.Connection
) -> list[tuple[bytes, float, bytes]]:
    # Python binds a bytearray as it is, but first looks for an adapter for bytes.
    wanted = [*map(bytearray, dict.fromkeys(keys))]
    rows, size = [], 0
    for start in range(0, len(wanted), _BATCH):
        batch = wanted[start : start + _BATCH]
        padding = [0] * (-len(batch) % _QUERY_STEP)
        values = ",".join(["(?)"] * (len(batch) + len(padding)))
        query = (
            f"SELECT key, 0 + expires, CAST(value AS BLOB) FROM (VALUES {values}) "
            "CROSS JOIN records ON key = column1 WHERE +expires > ?"
        )
        with closing(db.execute(query, (*batch, *padding, now))) as cursor:
            for row in cursor:
                size += len(row[2])
                if size > MOST_BYTES and len(keys) > 1:
                    raise TooMuch
                rows.append(row)
    return rows


def _write(
    records: Mapping[bytes, bytes], lifetime: float, db: sqlite3.Connection
) -> dict[bytes, bytes]:
    now = time.time()
    rows = [
        (bytearray(key), now, now + lifetime, bytearray(value)) for key, value in records.items()
    ]
    with db:
        if len(rows) > 1:  # most turns write one, and a statement is a transaction by itself
            db.execute("BEGIN")
        if db.executemany(_INSERT, rows).rowcount == len(rows):
            return {}
        db.executemany(_WRITE_AGAIN, [(*row, refresh_after(lifetime)) for row in rows])
    stored = [row for key in records for row in _read([key], 0, db)]
    return {key: first for key, _, first in stored if first != records[key]}


def _last_position(db: sqlite3.Connection) -> int:
    return db.execute("SELECT max(rowid) FROM records").fetchone()[0] or 0


def _batch_between(
    position: int, last: int, db: sqlite3.Connection
) -> list[tuple[int, bytes, bytes, float]]:
    query = """SELECT rowid, key, CAST(value AS BLOB), 0 + written FROM records
        WHERE rowid > ? AND rowid <= ? ORDER BY rowid LIMIT ?"""
    return db.execute(query, (position, last, _BATCH)).fetchall()


def _change(statement: str, rows: Sequence[tuple[object, ...]], db: sqlite3.Connection) -> int:
    """Run it for all the rows in one transaction. Returns how many records changed."""
    with db:
        db.execute("BEGIN")
        return db.executemany(statement, rows).rowcount


def _empty_wal(timeout: float, db: sqlite3.Connection) -> bool:
    """False if a reader is in the way. All writers wait meanwhile, so it soon gives up."""
    db.execute("PRAGMA busy_timeout = 50")
    (busy, _, _) = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    db.execute(f"PRAGMA busy_timeout = {int(timeout * 1000)}")
    return not busy

"""The default store: SQLite in WAL mode, shared by the workers of one machine.

One thread reads and another writes, so a writer that waits for the lock delays no look-up.
"""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from proxy.store.interface import Doomed, StoreError, refresh_after

T = TypeVar("T")
VERSION = 1
_BATCH = 500
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (
    key BLOB PRIMARY KEY, written REAL NOT NULL, expires REAL NOT NULL, value BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS by_expiry ON records (expires);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class _Lane:
    """A thread with a connection of its own, which is opened again after any failure."""

    def __init__(self, path: Path, timeout: float) -> None:
        self._path = path
        self._timeout = timeout
        self._db: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "store")

    def run(self, work: Callable[[sqlite3.Connection], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, self._run, work)

    def soon(self, work: Callable[[sqlite3.Connection], object]) -> None:
        self._thread.submit(self._run, work)

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return work(self._db or self._connect())
        except (sqlite3.Error, OSError) as error:
            self._disconnect()
            raise StoreError(getattr(error, "strerror", None) or str(error)) from None

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # Only a new file is opened by hand: closing a descriptor drops SQLite's locks on it.
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        db = self._db = sqlite3.connect(self._path, timeout=self._timeout)
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise sqlite3.Error(f"its format is version {version}, from a later release")
        if version == 0:
            self._create(db)
        db.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
        return db

    def _create(self, db: sqlite3.Connection) -> None:
        """Workers race to do this, and the switch to WAL does not wait for a lock by itself."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                db.executescript("PRAGMA journal_mode = WAL;" + _SCHEMA)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
        self._db = None


class Sqlite:
    def __init__(self, path: Path, lifetime: float, timeout: float) -> None:
        self._lifetime = lifetime
        self._reader = _Lane(path, timeout)
        self._writer = _Lane(path, timeout)

    async def get(self, keys: list[bytes]) -> dict[bytes, bytes]:
        now = time.time()

        def read(db: sqlite3.Connection) -> list[tuple[bytes, float, bytes]]:
            rows = []
            for start in range(0, len(keys), _BATCH):
                batch = keys[start : start + _BATCH]
                rows += db.execute(
                    "SELECT key, 0 + expires, CAST(value AS BLOB) FROM records "
                    f"WHERE key IN (?{',?' * (len(batch) - 1)}) AND +expires > ?",
                    (*batch, now),
                ).fetchall()
            return rows

        rows = await self._reader.run(read)
        expires = now + self._lifetime
        due = expires - refresh_after(self._lifetime)
        if stale := [(expires, key) for key, old, _ in rows if old < due]:
            self._writer.soon(_change("UPDATE records SET expires = ? WHERE key = ?", stale))
        return {key: value for key, _, value in rows}

    async def put(self, records: Mapping[bytes, bytes]) -> None:
        now = time.time()
        slack = refresh_after(self._lifetime)
        rows = [(key, now, now + self._lifetime, value, slack) for key, value in records.items()]
        # Writing a live record again is a use of it. An expired one is as good as gone.
        statement = """
            INSERT INTO records VALUES (?1, ?2, ?3, ?4) ON CONFLICT (key) DO UPDATE SET
                expires = ?3,
                written = CASE WHEN expires > ?2 THEN written ELSE ?2 END,
                value = CASE WHEN expires > ?2 THEN value ELSE ?4 END
            WHERE expires < ?3 - ?5"""
        await self._writer.run(_change(statement, rows))

    async def purge(self, doomed: Doomed) -> int:
        def find(db: sqlite3.Connection) -> list[tuple[bytes]]:
            rows = db.execute("SELECT key, CAST(value AS BLOB), 0 + written FROM records")
            return [(key,) for key, value, written in rows if doomed(value, written)]

        keys = await self._reader.run(find)
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            await self._writer.run(_change("DELETE FROM records WHERE key = ?", batch))
        # Until this, the write-ahead log still holds the deleted text.
        checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)"
        if await self._writer.run(lambda db: db.execute(checkpoint).fetchone()[0]):
            raise StoreError("records were deleted, but a reader kept their traces; purge again")
        return len(keys)

    async def sweep(self) -> None:
        statement = """DELETE FROM records
            WHERE rowid IN (SELECT rowid FROM records WHERE expires <= ? LIMIT ?)"""
        while await self._writer.run(_change(statement, [(time.time(), _BATCH)])) == _BATCH:
            pass

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()


def _change(
    statement: str, rows: Sequence[tuple[object, ...]]
) -> Callable[[sqlite3.Connection], int]:
    def work(db: sqlite3.Connection) -> int:
        with db:
            return db.executemany(statement, rows).rowcount

    return work

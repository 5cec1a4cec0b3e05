"""Keep the index in step with the log's files, as they grow, rotate, expire and are purged."""

import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

from proxy.log import tables
from proxy.log.read import Log, Position
from proxy.prices import Prices

_SAMPLE_BYTES = 256


class File(NamedTuple):
    """A file of the log, and how much of it the tables cover."""

    number: int
    top: Position
    size: int
    indexed_bytes: int = 0
    #: Some of its lines were left out, as copies of earlier ones.
    has_copies: bool = False


def update(
    db: sqlite3.Connection, log: Log, prices: Prices, budget: float
) -> tuple[list[File], float]:
    """Add about `budget` more bytes of lines. Returns the files, and the share that is indexed."""
    files = recognise(db, log)
    unread = 0
    for file in files:
        added, is_done = 0, file.indexed_bytes >= file.size
        if not is_done and not unread:
            added, is_done = _add_lines(db, log, file, prices, budget)
            budget -= added
        if not is_done:
            unread += file.size - file.indexed_bytes - added
    return files, 1 - unread / sum(file.size for file in files) if unread else 1


def recognise(db: sqlite3.Connection, log: Log) -> list[File]:
    """Pair the log's files with the rows kept for them, and delete the rows that have no file.

    Rotation renames a file, and a new one may get the inode of a deleted one. So a file is known
    by its inode and by some of its bytes.
    """
    present = log.files()
    rows = db.execute("SELECT * FROM files ORDER BY number").fetchall()
    files: list[File] = []
    has_lost_one = False
    for number, inode, indexed_bytes, fingerprint, has_copies in rows:
        top, size = present[len(files)] if len(files) < len(present) else (Position(), 0)
        is_same = str(top.inode) == inode and _fingerprint(log, top, indexed_bytes) == fingerprint
        # What was a copy of a line in a lost file must now count.
        if is_same and not (has_copies and has_lost_one):
            files.append(File(number, top, size, indexed_bytes, has_copies))
        else:
            tables.delete_file(db, number)
            has_lost_one = True
    first_new = rows[-1][0] + 1 if rows else 0
    return files + [File(n, *new) for n, new in enumerate(present[len(files) :], first_new)]


def take_out(db: sqlite3.Connection, log: Log, inode: int, offsets: Sequence[int]) -> None:
    """A file that has just been recognised was edited in place, and these lines of it are gone."""
    sql = "SELECT number, indexed_bytes FROM files WHERE inode = ?"
    row = db.execute(sql, (str(inode),)).fetchone()
    top = next((top for top, _ in log.files() if top.inode == inode), None)
    if row and top:
        number, indexed_bytes = row
        tables.delete_lines(db, number, offsets)
        fingerprint = _fingerprint(log, top, indexed_bytes)
        db.execute("UPDATE files SET fingerprint = ? WHERE number = ?", (fingerprint, number))


def _fingerprint(log: Log, top: Position, size: int) -> int:
    sample = min(size, _SAMPLE_BYTES)
    return tables.digest(log.read(top, sample) + log.read(top.plus(size - sample), sample))


def _add_lines(
    db: sqlite3.Connection, log: Log, file: File, prices: Prices, budget: float
) -> tuple[int, bool]:
    """Returns how many bytes were added, and whether that was all that the file has."""
    rows = tables.NewRows(file.number, file.indexed_bytes, prices)
    end, is_done = file.indexed_bytes, True
    for chunk in log.forwards(file.top.plus(end)):
        if chunk.start != file.top.plus(end):  # It is of the next file.
            break
        if end - file.indexed_bytes >= budget:
            is_done = False
            break
        rows.add(chunk)
        end = chunk.end.offset
    if end > file.indexed_bytes or not end:
        has_copies = rows.save(db) or file.has_copies
        row = file.number, str(file.top.inode), end, _fingerprint(log, file.top, end), has_copies
        db.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", row)
    return end - file.indexed_bytes, is_done

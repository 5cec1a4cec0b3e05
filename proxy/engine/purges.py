"""Keep a turn that was running during a purge from writing back what the purge took.

`purge` first adds what it is about to take to a file in the state directory. Whoever writes a line
or a record then asks `covers`, which costs one `stat` while that file is missing or empty.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Self

import msgspec

from proxy.core.turn.entry import AnyEntry, ThoughtEntry, TurnEntry
from proxy.engine import aliases

FILE = "recent-purges"
#: How long a turn's lines may still be on their way to the disk after it has had to end.
_LATE_SECONDS = 600


class Purge(msgspec.Struct, frozen=True):
    """It takes the turns that began before `at`, and that have one of each set that is not empty.

    The sets hold digests that are salted with the time, so they match nothing outside this file.
    """

    at: float
    names: frozenset[str]
    users: frozenset[str]
    owners: frozenset[str]

    @classmethod
    def of(cls, at: float, names: Iterable[str], users: Iterable[str], owners: set[str]) -> Self:
        """Users and owners are as in the log."""
        sets = map(aliases.suffix, names), users, owners
        return cls(at, *(frozenset(_salted(at, value) for value in each) for each in sets))

    def takes(self, entry: AnyEntry) -> bool:
        if _began(entry) >= self.at:
            return False
        name = aliases.suffix(aliases.as_kept(entry.conversation or ""))
        pairs = (self.names, name), (self.users, entry.user), (self.owners, entry.owner)
        return all(not wanted or _salted(self.at, own or "") in wanted for wanted, own in pairs)


def covers(state_dir: Path, entry: AnyEntry) -> bool:
    """Whether a purge since this entry's turn began takes it. The turn may still be running."""
    return any(purge.takes(entry) for purge in recent(state_dir))


def recent(state_dir: Path) -> list[Purge]:
    path = f"{state_dir}/{FILE}"
    try:
        status = os.stat(path)
        return _read(path, status.st_mtime_ns, status.st_size) if status.st_size else []
    except OSError:
        return []


def announce(state_dir: Path, purge: Purge) -> None:
    """Call it before deleting anything."""
    path = state_dir / FILE
    path.touch(0o600)
    if os.geteuid() == 0:  # The proxy must be able to read it.
        os.chown(path, state_dir.stat().st_uid, -1)
    _rewrite(path, lambda purges: [*purges, purge])


def expire(state_dir: Path, turn_seconds: float) -> None:
    """Forget the purges that no running turn can be older than."""
    oldest = time.time() - turn_seconds - _LATE_SECONDS
    if recent(state_dir):
        with suppress(OSError):
            _rewrite(state_dir / FILE, lambda purges: [each for each in purges if each.at > oldest])


def _rewrite(path: Path, change: Callable[[list[Purge]], list[Purge]]) -> None:
    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        kept = change(_decode(file.read()))
        file.seek(0)
        file.write(msgspec.json.encode(kept) if kept else b"")
        file.truncate()


@lru_cache(maxsize=1)
def _read(path: str, _changed_at: int, _size: int) -> list[Purge]:
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        return _decode(file.read())


def _decode(data: bytes) -> list[Purge]:
    try:
        return msgspec.json.decode(data, type=list[Purge])
    except ValueError:  # It is empty, or a purge was cut short and must be run again.
        return []


def _began(entry: AnyEntry) -> float:
    """A running turn's entry has the time of its start, and no timings yet."""
    elapsed_ms = 0.0
    if isinstance(entry, ThoughtEntry):
        elapsed_ms = entry.elapsed_ms
    elif isinstance(entry, TurnEntry):
        elapsed_ms = entry.timings.total_ms
    return entry.ts.timestamp() - elapsed_ms / 1000


def _salted(at: float, value: str) -> str:
    return sha256(f"{at} {value}".encode()).hexdigest()[:16]

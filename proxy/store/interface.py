"""What a store does, and what keeps a bad one from holding requests up."""

import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol, TypeVar

T = TypeVar("T")
_Records = dict[bytes, bytes]
#: Given a record and when it was written, says whether to delete it.
Doomed = Callable[[bytes, float], bool]

REFRESH_SECONDS = 3600
#: The most that one look-up of several keys brings into memory.
MOST_BYTES = 4 << 20
#: How long a step of purging or expiring may take. No caller waits for these.
CHORE_SECONDS = 60
_TIMEOUTS_TO_REST = 3


class StoreError(Exception):
    """The message is safe to log: it holds no URL, password or record."""


class TooMuch(Exception):
    """A look-up of several keys passed `MOST_BYTES`. Ask for fewer at a time."""


class TracesRemain(Exception):
    """A purge deleted its records, but is not allowed to clear their text from the disk."""


class Backend(Protocol):
    """Records never change: the first write wins. They expire a set time after their last use.

    `put` returns the other records that were there first. It and `get` raise `TimeoutError` once
    they have taken `store_timeout_seconds`.
    """

    async def get(self, keys: list[bytes]) -> dict[bytes, bytes]: ...
    async def put(self, records: Mapping[bytes, bytes]) -> dict[bytes, bytes]: ...
    async def purge(self, doomed: Doomed) -> int: ...
    async def visit(self, see: Callable[[bytes, float], object]) -> None: ...
    async def sweep(self) -> None: ...
    async def close(self) -> None: ...


def refresh_after(lifetime: float) -> float:
    """How long a use goes unrecorded, so that reading is seldom writing."""
    return min(REFRESH_SECONDS, lifetime / 10)


class Store:
    """A backend as turns use it. A lock stops only the writes, so reads are counted apart."""

    def __init__(self, backend: Backend, timeout: float) -> None:
        self.backend = backend
        self._reads = _CircuitBreaker(timeout)
        self._writes = _CircuitBreaker(timeout)

    async def get(self, keys: list[bytes]) -> dict[bytes, bytes]:
        return await self._reads.run(self.backend.get, keys)

    async def put(self, records: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        return await self._writes.run(self.backend.put, records)


class _CircuitBreaker:
    """After several timeouts in a row, calls fail at once for the length of one timeout."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._timeouts = 0
        self._resting_until = 0.0

    async def run(self, call: Callable[[T], Awaitable[_Records]], given: T) -> _Records:
        if self._timeouts >= _TIMEOUTS_TO_REST and time.monotonic() < self._resting_until:
            raise StoreError("the store keeps missing its deadline")
        try:
            result = await call(given)
        except TimeoutError:
            self._timeouts += 1
            self._resting_until = time.monotonic() + self._timeout
            raise StoreError(f"no answer within {self._timeout:g} s") from None
        self._timeouts = 0
        return result

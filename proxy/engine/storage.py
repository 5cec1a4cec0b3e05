"""The store as one turn uses it. It holds no credential, and its failures fail no request."""

from collections.abc import Callable, Mapping
from typing import Protocol

from proxy.core.wire import notes
from proxy.engine.journal import SHORTEST_SECRET, Journal
from proxy.store import Store, StoreError


class Records(Protocol):
    async def get(self, keys: list[bytes]) -> Mapping[bytes, bytes] | None:
        """What is stored under these keys, or None if the store failed."""


class NoRecords:
    """For `explain`, which has no credential to find records with."""

    async def get(self, keys: list[bytes]) -> Mapping[bytes, bytes] | None:
        return {}


class Storage:
    """`credentials` are the caller's. `hold` counts bytes that the request keeps in memory."""

    __slots__ = ("_credentials", "_hold", "_journal", "_store")

    def __init__(
        self, store: Store, credentials: list[str], journal: Journal, hold: Callable[[int], None]
    ) -> None:
        self._hold = hold
        self._store = store
        self._credentials = credentials
        self._journal = journal

    async def get(self, keys: list[bytes]) -> Mapping[bytes, bytes] | None:
        try:
            stored = await self._store.get(keys)
        except StoreError as error:
            self._journal.fault("store_read", notes.STORE_READ.format(error))
            return None
        return {key: _unseal(value, self._credentials) for key, value in stored.items()}

    async def put(self, records: Mapping[bytes, bytes]) -> None:
        sealed = {key: _seal(value, self._credentials) for key, value in records.items()}
        try:
            await self._store.put(sealed)
        except StoreError as error:
            self._journal.fault("store_write", notes.STORE_WRITE.format(error))


def _seal(record: bytes, credentials: list[str]) -> bytes:
    """Swap a credential that the model repeated for a byte that JSON never holds."""
    for mark, secret in enumerate(credentials):
        if len(secret) >= SHORTEST_SECRET:
            record = record.replace(secret.encode("utf-8", "surrogateescape"), bytes([mark]))
    return record


def _unseal(record: bytes, credentials: list[str]) -> bytes:
    """Only the same credentials find a record, so they are at hand to put back."""
    for mark, secret in enumerate(credentials):
        if mark in record:
            record = record.replace(bytes([mark]), secret.encode("utf-8", "surrogateescape"))
    return record

"""The store as one turn uses it. No credential is written, and a store failure fails no request."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from proxy.core.history.digests import digest
from proxy.core.history.records import Stamp, Stored, is_shared
from proxy.core.wire import notes
from proxy.core.wire.codec import dumps
from proxy.engine import purges
from proxy.engine.journal import Journal
from proxy.engine.redact import CREDENTIAL, SHORTEST_SECRET
from proxy.store import Store, StoreError
from proxy.store.interface import TooMuch

_SEAL_START = b"\x1e"
_SEAL = re.compile(_SEAL_START + rb"[0-9a-f]{32}")


class Records(Protocol):
    """What the engine needs of the store."""

    async def get(self, keys: list[bytes]) -> Stored | None:
        """What is stored under these keys, or None if the store failed."""

    async def put(self, records: Stored) -> Stored:
        """The first write wins. Returns the other records that were there first."""


class NoRecords:
    """For `explain`, which has no credential to find records with."""

    async def get(self, keys: list[bytes]) -> Stored | None:
        return {}

    async def put(self, records: Stored) -> Stored:
        return {}


class Storage:
    """`credentials` are the caller's, and `secrets` are those and its route's.

    `hold` counts bytes that the request keeps in memory.
    """

    __slots__ = (
        "_credentials",
        "_has_failed",
        "_hold",
        "_journal",
        "_secrets",
        "_state_dir",
        "_store",
    )

    def __init__(
        self,
        store: Store,
        state_dir: Path,
        credentials: list[str],
        secrets: list[str],
        journal: Journal,
        hold: Callable[[int], None],
    ) -> None:
        self._hold = hold
        self._store = store
        self._state_dir = state_dir
        self._credentials = credentials
        self._secrets = secrets
        self._journal = journal
        self._has_failed = False

    async def get(self, keys: list[bytes]) -> Stored | None:
        """Raises `ApiError` if the records do not fit in `max_held_mb`."""
        try:
            stored = await self._load(keys) if keys else {}
        except StoreError as error:
            self._journal.fault("store_read", notes.STORE_READ.format(error))
            self._has_failed = True
            return None
        return {key: self._unseal(value) for key, value in stored.items()}

    async def put(self, records: Stored) -> Stored:
        entry = self._journal.entry
        # Most turns hide nothing, and leave only digests.
        has_words = not all(map(is_shared, records.values()))
        if self._has_failed and not has_words:
            return {}  # those are not worth waiting for a bad store twice
        if has_words and purges.covers(self._state_dir, entry):
            return {}
        stamp = Stamp(entry.owner or "", entry.user or "")
        sealed = {key: stamp.put_on(self._seal(value)) for key, value in records.items()}
        try:
            taken = await self._store.put(sealed)
            if has_words and purges.covers(self._state_dir, entry):  # it began during the write
                ours = {data for data in sealed.values() if not is_shared(data)}
                await self._store.backend.purge(lambda record, _: record in ours)
        except StoreError as error:
            self._journal.fault("store_write", notes.STORE_WRITE.format(error))
            return {}
        return {key: self._unseal(value) for key, value in taken.items()}

    async def _load(self, keys: list[bytes]) -> dict[bytes, bytes]:
        """A large answer comes in parts, and each is counted before the next is asked for."""
        try:
            stored = await self._store.get(keys)
        except TooMuch:
            half = len(keys) // 2
            return await self._load(keys[:half]) | await self._load(keys[half:])
        # A key that is listed twice will be restored twice.
        self._hold(sum([len(stored[key]) for key in keys if key in stored]))
        return stored

    def _seal(self, record: bytes) -> bytes:
        """Keep credentials out of the store, even when the model repeats one.

        Each is swapped for a seal: a byte that JSON never holds, and a digest of the credential.
        It is put back only for a request that has that same credential. With a shared owner or a
        refreshed token, the reader has another, and gets `[credential]`.
        """
        if is_shared(record):  # a key that is a word of a policy was not taken from anyone
            return record
        if not (found := [form for form in self._secrets_in_json() if form in record]):
            return record
        longest_first = b"|".join(map(re.escape, sorted(found, key=len, reverse=True)))
        name, colon, rest = record.partition(b":")  # `purge` reads the first field by its name
        return name + colon + re.sub(longest_first, lambda match: _seal_of(match[0]), rest)

    def _unseal(self, record: bytes) -> bytes:
        # The oldest records have a credential's position among the caller's in its place. Only
        # the same credentials find those. A policy that was sealed so counts as damaged.
        for position, credential in enumerate(self._credentials):
            if position in record and not is_shared(record):
                secret = credential.encode("utf-8", "surrogateescape")
                record = record.replace(bytes([position]), secret)
        if _SEAL_START not in record:
            return record
        known = {_seal_of(form): form for form in self._secrets_in_json()}
        return _SEAL.sub(lambda match: known.get(match[0], CREDENTIAL.encode()), record)

    def _secrets_in_json(self) -> list[bytes]:
        return [dumps(secret)[1:-1] for secret in self._secrets if len(secret) >= SHORTEST_SECRET]


def _seal_of(secret: bytes) -> bytes:
    return _SEAL_START + digest(b"seal", secret).hex().encode()

"""Remember what was worked out from a message, since every later turn sends it again."""

from hashlib import sha256
from typing import Generic, TypeVar

from proxy.core.wire.codec import dumps

T = TypeVar("T")


def fingerprint(start: bytes, messages: object) -> bytes:
    """A digest of the messages' very bytes. It needs no decoding, so it is quick."""
    return sha256(start + dumps(messages)).digest()


class Memo(Generic[T]):
    """Results by fingerprint. Put only digests and ids in it, because `purge` can't reach it.

    When `size` results have been added, those that were not used meanwhile are forgotten.
    """

    __slots__ = ("_newer", "_older", "_size")

    def __init__(self, size: int) -> None:
        self._size = size
        self._newer: dict[bytes, T] = {}
        self._older: dict[bytes, T] = {}

    def get(self, key: bytes) -> T | None:
        value = self._newer.get(key)
        if value is None and (value := self._older.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: bytes, value: T) -> None:
        if len(self._newer) >= self._size:
            self._older, self._newer = self._newer, {}
        self._newer[key] = value

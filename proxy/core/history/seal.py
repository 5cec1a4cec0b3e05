"""Keep credentials out of the store, even when the model repeats one.

A credential in a record is swapped for a seal: a byte that JSON never holds, and a digest of the
credential. It is put back only for a request that has that same credential. With a shared owner
or a refreshed token, the reader has another, and gets `[credential]`.
"""

import re

from proxy.core.history import records
from proxy.core.history.keys import digest
from proxy.core.wire.codec import dumps

_MARK = b"\x1e"
_SEAL = re.compile(_MARK + rb"[0-9a-f]{32}")


def seal(record: bytes, secrets: list[str]) -> bytes:
    """A shared record is left alone: a key that is a word of a policy was not taken from anyone."""
    if records.is_shared(record):
        return record
    found = [form for form in map(_in_json, secrets) if form in record]
    if not found:
        return record
    longest_first = b"|".join(map(re.escape, sorted(found, key=len, reverse=True)))
    name, colon, rest = record.partition(b":")  # `purge` reads the first field by its name
    return name + colon + re.sub(longest_first, lambda match: _seal_of(match[0]), rest)


def unseal(record: bytes, secrets: list[str]) -> bytes:
    if _MARK not in record:
        return record
    known = {_seal_of(form): form for form in map(_in_json, secrets)}
    return _SEAL.sub(lambda match: known.get(match[0], b"[credential]"), record)


def unseal_by_position(record: bytes, credentials: list[str]) -> bytes:
    """The first release wrote a credential's position among the caller's in its place.

    That is safe in a record that only the same credentials can find. A policy that was sealed so
    stays as it is, and counts as damaged.
    """
    for position, credential in enumerate(credentials):
        if position in record and not records.is_shared(record):
            secret = credential.encode("utf-8", "surrogateescape")
            record = record.replace(bytes([position]), secret)
    return record


def _in_json(secret: str) -> bytes:
    return dumps(secret)[1:-1]


def _seal_of(secret: bytes) -> bytes:
    return _MARK + digest(b"seal", secret).hex().encode()

"""AWS's binary event stream: cut bytes into frames, and write frames.

    total length | headers' length | CRC-32 of those | headers | payload | CRC-32 of all before

Each number is four bytes, big-endian. botocore can read this too, but it cannot write it, and a
route that passes on a bearer token must work without it.
"""

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from zlib import crc32

from proxy.core.wire.sse import BrokenStream

_PRELUDE = struct.Struct(">III")
_CHECKSUM_SIZE = 4
_OVERHEAD = _PRELUDE.size + _CHECKSUM_SIZE
_MAX_HEADERS = 128 << 10
_MAX_PAYLOAD = 24 << 20

# A header's value has a type. Bytes and strings begin with their length; the rest have a fixed one.
_BYTES, _STRING = 6, 7
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class AwsFrame(NamedTuple):
    #: Only those whose value is a string.
    headers: dict[str, str]
    payload: bytes
    raw: bytes


def encode(headers: Mapping[str, str], payload: bytes) -> bytes:
    head = b""
    for name, value in headers.items():
        key, text = name.encode(), value.encode()
        head += bytes([len(key)]) + key + struct.pack(">BH", _STRING, len(text)) + text
    lengths = struct.pack(">II", _OVERHEAD + len(head) + len(payload), len(head))
    frame = lengths + crc32(lengths).to_bytes(4) + head + payload
    return frame + crc32(frame).to_bytes(4)


class FrameParser:
    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> Iterator[AwsFrame]:
        """The frames that this chunk completes. Raises `BrokenStream` at a damaged one."""
        pending = self._pending
        pending += chunk
        while len(pending) >= _PRELUDE.size:
            total, head_size, checksum = _PRELUDE.unpack_from(pending)
            if crc32(pending[:8]) != checksum:
                raise BrokenStream("a frame's length fails its checksum")
            if head_size > _MAX_HEADERS or not 0 <= total - head_size - _OVERHEAD <= _MAX_PAYLOAD:
                raise BrokenStream("a frame's length is impossible")
            if len(pending) < total:
                return
            raw = bytes(pending[:total])
            del pending[:total]
            if crc32(raw[:-_CHECKSUM_SIZE]) != int.from_bytes(raw[-_CHECKSUM_SIZE:]):
                raise BrokenStream("a frame fails its checksum")
            head_end = _PRELUDE.size + head_size
            headers = _headers(raw[_PRELUDE.size : head_end])
            yield AwsFrame(headers, raw[head_end:-_CHECKSUM_SIZE], raw)


def _headers(data: bytes) -> dict[str, str]:
    headers, position = {}, 0

    def take(size: int) -> bytes:
        nonlocal position
        start, position = position, position + size
        if position > len(data):
            raise BrokenStream("a frame's header is cut short")
        return data[start:position]

    while position < len(data):
        name = take(take(1)[0])
        kind = take(1)[0]
        if kind in (_BYTES, _STRING):
            value = take(int.from_bytes(take(2)))
            if kind == _STRING:
                headers[name.decode("utf-8", "replace")] = value.decode("utf-8", "replace")
        elif kind in _FIXED_SIZES:
            take(_FIXED_SIZES[kind])
        else:
            raise BrokenStream("a frame's header has an unknown type")
    return headers

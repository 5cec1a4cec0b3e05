"""Server-sent events: cut a byte stream into frames, and write frames.

Nearly all of a stream is deltas. A run of them for one block, in the form that the API writes,
becomes a single frame that is never parsed unless someone asks.
"""

import re
from collections.abc import Iterator

import msgspec

from proxy.core.wire.codec import Json, dumps, loads_or_none

DELTA = "content_block_delta"
PING = b'event: ping\ndata: {"type": "ping"}\n\n'

_HEAD = b"event: content_block_delta\ndata: "
_PREFIX = _HEAD + b'{"type":"content_block_delta","index":%d,'
_START = re.escape(_PREFIX[:-3])
_RUN = re.compile(_START + rb"(0|[1-9]\d{0,5}),[^\n]*+\n\n(?:" + _START + rb"\1,[^\n]*+\n\n)*+")
_END = re.compile(rb"\n\r?\n|\r\r")
_USUAL = re.compile(rb"event: ([a-z_]+)\ndata: ([^\r\n]*+)\n\n")


class BrokenStream(Exception):
    """The upstream sent something that no reply can be built from."""


class Frame:
    """One event, or with `data` empty a run of deltas or a comment. `raw` is as it arrived."""

    __slots__ = ("data", "index", "kind", "raw")

    def __init__(self, kind: str, raw: bytes, data: Json, index: int | None) -> None:
        self.kind = kind
        self.raw = raw
        self.data = data
        self.index = index

    def events(self) -> list[Json]:
        if self.data:
            return [self.data]
        return [_parse(part[len(_HEAD) :]) for part in self.raw.split(b"\n\n")[:-1]]

    def at(self, index: int) -> bytes:
        """The frame's bytes, for a block at `index`."""
        if index == self.index:
            return self.raw
        if self.data:
            return encode({**self.data, "index": index}, self.kind)
        return self.raw.replace(_PREFIX % self.index, _PREFIX % index)

    def rewritten(self) -> list["Frame"]:
        """Its events as the proxy has read them, in a form that allows no other reading."""
        return [frame({**event, "type": self.kind, "index": self.index}) for event in self.events()]


class _Text(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    type: str
    text: str


class _TextEvent(msgspec.Struct, gc=False):
    delta: _Text


_TEXT_EVENTS = msgspec.json.Decoder(_TextEvent)


def plain_text(frames: list[Frame]) -> str | None:
    """The text of these unparsed deltas, or None if they hold anything else.

    Every reply's words are needed for its link, and this is quicker than parsing each event.
    """
    if not frames or any(frame.data for frame in frames):  # Those are parsed already.
        return None
    raw = b"".join([frame.raw for frame in frames])
    lines = raw.replace(_HEAD, b"")
    try:
        events = _TEXT_EVENTS.decode_lines(lines)
    except (ValueError, RecursionError):
        return None
    is_one_each = len(events) * len(_HEAD) == len(raw) - len(lines)
    return "".join([event.delta.text for event in events]) if is_one_each else None


def encode(data: Json, kind: str = "") -> bytes:
    """The SDKs skip a frame that has no `event:` line."""
    return b"event: %s\ndata: %s\n\n" % (dumps(kind or data["type"])[1:-1], dumps(data))


def frame(data: Json) -> Frame:
    return Frame(data["type"], encode(data), data, data.get("index"))


class Parser:
    __slots__ = ("_edge", "_limit", "_pending", "_size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pending: list[bytes] = []
        self._size = 0
        self._edge = b""

    @property
    def pending(self) -> int:
        """How many bytes have come of a frame that is not yet whole."""
        return self._size

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        """The frames that this chunk completes."""
        if self._pending:
            probe = self._edge + chunk
            if not _END.search(probe):
                self._keep(chunk, probe)
                return
            chunk = b"".join([*self._pending, chunk])
            self._pending, self._size = [], 0
        position, size = 0, len(chunk)
        only_newlines = b"\r" not in chunk  # a return ends a line too, which `_RUN` does not see
        while position < size:
            if only_newlines and (found := _RUN.match(chunk, position)):
                item = Frame(DELTA, found[0], {}, int(found[1]))
            elif found := _USUAL.match(chunk, position):
                item = _event(found[1], found[2], found[0])
            elif found := _END.search(chunk, position):
                item = _any_event(chunk[position : found.end()])
            else:
                self._keep(rest := chunk[position:], rest)
                return
            if len(item.raw) > self._limit:
                events = item.raw.split(b"\n\n") if item.kind == DELTA and not item.data else ()
                self._check(max((len(event) + 2 for event in events), default=len(item.raw)))
            position = found.end()
            yield item

    def close(self) -> Frame | None:
        """The last frame of a stream that lacks its closing blank line, if the frame is whole."""
        try:
            return _any_event(b"".join(self._pending)) if self._pending else None
        except BrokenStream:
            return None

    def _keep(self, part: bytes, recent: bytes) -> None:
        self._pending.append(part)
        self._edge = recent[-2:]
        self._size += len(part)
        self._check(self._size)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise BrokenStream(f"an event is longer than max_line_mb ({self._limit} bytes)")


def _any_event(raw: bytes) -> Frame:
    name, lines = b"", []
    for line in raw.removeprefix(b"\xef\xbb\xbf").splitlines():
        field, _, value = line.partition(b":")
        if field == b"event":
            name = value.strip()
        elif field == b"data":
            lines.append(value)
        elif b'"' in field:
            raise BrokenStream("an event's data is broken across lines")
    return _event(name, b"\n".join(lines), raw)


def _event(name: bytes, payload: bytes, raw: bytes) -> Frame:
    kind = name.decode("utf-8", "replace")
    if b"{" not in payload and not kind.startswith(("message_", "content_block_")):
        return Frame(kind, raw, {}, None)
    data = _parse(payload)
    if kind != "error" and type(data.get("type")) is str:
        kind = data["type"]
    elif not kind and data.get("error"):  # as gateways that also speak OpenAI's protocol send it
        kind = "error"
    index = data.get("index")
    return Frame(kind, raw, data or {"type": kind}, index if type(index) is int else None)


def _parse(payload: bytes) -> Json:
    data = loads_or_none(payload)
    if type(data) is not dict:
        raise BrokenStream("an event's data is not a JSON object")
    return data

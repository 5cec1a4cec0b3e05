"""The engine's `Upstream`, `Response` and `Caller`, over HTTP."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import monotonic

import aiohttp

from proxy.config.schema import MB
from proxy.connections import read_ready
from proxy.core.turn.actions import Failed, Finished
from proxy.core.wire import sse
from proxy.core.wire.codec import Json, loads_or_none
from proxy.core.wire.errors import ApiError, Failure
from proxy.core.wire.rounds import block_frames, delta_fields
from proxy.core.wire.sse import BrokenStream
from proxy.platforms.anthropic import StreamDecoder
from proxy.server import Services, upstream
from proxy.server.exchange import Exchange, Headers
from proxy.server.outgoing import Outgoing, end_to_end, request_id
from proxy.threads import compute

_SIGNED = (
    "this request has an AWS signature, which cannot survive the changes that the proxy makes. "
    'Set auth = "aws" on the route, so that the proxy signs. Or give the client a Bedrock API key.'
)
_REDIRECTED = (
    "the upstream answered with a redirect ({}), which would take the request past this route's "
    "guards. Set `upstream` to the address that it redirects to."
)
#: A byte order mark and white space, which say nothing about what follows them.
_BLANK = b"\xef\xbb\xbf \t\r\n"
#: How a stream can begin: `event:`, `data:`, `id:`, `retry:`, a comment, or an AWS frame's length.
_STREAM_STARTS = (b"e", b"d", b"i", b"r", b":", b"\x00")


class HttpResponse:
    def __init__(
        self, response: aiohttp.ClientResponse, exchange: Exchange, outgoing: Outgoing
    ) -> None:
        self._response = response
        self._exchange = exchange
        self._outgoing = outgoing
        self._size = 0
        #: What `open` met, for `read` to hand over.
        self._ahead: bytes | ApiError = b""
        self._decoder: StreamDecoder | None = None
        self.status = response.status
        self.request_id = request_id(response.headers)
        #: For the caller, who gets the body decompressed and perhaps changed.
        self.headers = end_to_end(response.headers)
        self.headers.popall("Content-Length", None)
        self.headers.popall("Content-Encoding", None)
        self.streams = False
        #: The body so far, unless it is a stream.
        self.parts: list[bytes] = []
        #: An error's body as it came, and as the core was given it.
        self.error_body = self.error_as_read = b""

    async def open(self, wants_stream: bool) -> None:
        """Find out whether the body is a stream. Some servers' `Content-Type` is wrong."""
        if self.status >= 300:
            return
        endpoint = self._exchange.endpoint
        declared = endpoint.stream_type in self.headers.get("Content-Type", "").lower()
        parts, first = [], b""
        try:
            while not first and (chunk := await self._next_chunk()):
                parts.append(chunk)
                first = _first_byte(chunk)
            self.streams = _is_stream(first, declared=declared)
            if self.streams:
                self._decoder = endpoint.stream_decoder()
            elif declared and wants_stream:
                while chunk := await self._next_chunk():
                    parts.append(chunk)
                parts, self.streams = [_as_events(b"".join(parts))], True
            self._ahead = b"".join(parts)
        except ApiError as error:
            self._ahead = error
        if self.streams != declared:
            kind = endpoint.stream_type if self.streams else "application/json"
            self.headers["Content-Type"] = kind

    async def read(self) -> bytes:
        if not self.streams:
            self.parts.append(await self._next_chunk())
            return self.parts[-1]
        if not (decoder := self._decoder):
            return await self._next_chunk()
        events = b""
        while not events:
            decoder.check(ended=False)
            if not (chunk := await self._next_chunk()):
                decoder.check(ended=True)
                break
            events = decoder.feed(chunk)
        return events

    async def _next_chunk(self) -> bytes:
        if ahead := self._ahead:
            self._ahead = b""
            if isinstance(ahead, ApiError):
                raise ahead
            return ahead
        try:
            chunk = await read_ready(self._response.content)
        except upstream.ERRORS as error:
            raise upstream.to_error(error, self._outgoing.route) from None
        self._exchange.moved = monotonic()
        self._size += len(chunk)
        if self._size > (limit := self._exchange.config.max_relay_mb) * MB:
            raise upstream.too_large(limit)
        return chunk

    def failure(self, body: bytes) -> Failure:
        self.error_body = self._outgoing.conceal(body)
        self.error_as_read = self._exchange.endpoint.read_error(self.status, self.error_body)
        retry, wait = self.headers.get("x-should-retry"), upstream.retry_after(self.headers)
        return Failure.from_status(self.status, self.error_as_read, retry, wait)

    def release(self) -> None:
        upstream.let_go(self._response)

    def abort(self) -> None:
        self._response.close()


class HttpUpstream:
    def __init__(
        self, exchange: Exchange, services: Services, outgoing: Outgoing, *, wants_stream: bool
    ) -> None:
        self._wants_stream = wants_stream
        self._exchange = exchange
        self._services = services
        self._sent = 0
        self.outgoing = outgoing
        #: The SDKs follow a redirect, and would get their reply from there unjudged.
        self.relays_redirects = True
        #: The newest response, whose status and headers the caller gets.
        self.response: HttpResponse
        #: Every response so far.
        self.rounds: list[HttpResponse] = []

    async def send(self, body: bytes | None) -> HttpResponse:
        exchange = self._exchange
        body = await self._prepare(body)
        exchange.moved = monotonic()
        try:
            response = await self._services.upstreams.send(self.outgoing, body, decompress=True)
        except upstream.ERRORS as error:
            raise upstream.to_error(error, self.outgoing.route) from None
        del body
        if 300 <= response.status < 400 and not self.relays_redirects:
            response.close()
            raise ApiError(502, _REDIRECTED.format(response.status), retry=False)
        exchange.moved = monotonic()
        self.response = HttpResponse(response, exchange, self.outgoing)
        self.rounds.append(self.response)
        try:
            await self.response.open(self._wants_stream)
        except BaseException:
            response.close()
            raise
        return self.response

    async def _prepare(self, body: bytes | None) -> bytes:
        """Set the headers for this round, and return the body as the upstream takes it."""
        exchange, outgoing, headers = self._exchange, self.outgoing, self.outgoing.headers
        if not outgoing.signed_by_caller:
            headers["Accept-Encoding"] = "gzip, deflate, br, zstd"
        if body is None:
            body = exchange.body or b""
        elif outgoing.signed_by_caller:
            raise ApiError(400, _SIGNED)
        else:
            body = await compute(len(body), exchange.endpoint.write_request, body)
            headers.popall("Content-Encoding", None)
            if traceparent := exchange.journal.traceparent:
                headers["traceparent"] = traceparent
        exchange.body = None
        if self._sent and (key := headers.get("Idempotency-Key")):  # a new body needs a new key
            headers["Idempotency-Key"] = f"{key}-{self._sent}"
        self._sent += 1
        if outgoing.aws_service:
            await outgoing.sign(self._services.signer, body, exchange.secrets)
        return body


class HttpCaller:
    def __init__(self, exchange: Exchange, source: HttpUpstream) -> None:
        self._exchange = exchange
        self._source = source

    async def send(self, data: bytes, *, last: bool = False) -> None:
        exchange = self._exchange
        if exchange.response is None:
            await exchange.begin(*self._head())
            exchange.between_events = True
        exchange.pings = not last
        await exchange.send(exchange.endpoint.write_stream(data), last=last)

    async def finish(self, outcome: Finished, before_end: Callable[[], Awaitable[None]]) -> None:
        if outcome.streams:
            await before_end()
            await self.send(outcome.data, last=True)
            return
        status, headers = self._head()
        endpoint, data = self._exchange.endpoint, outcome.data
        rounds = self._source.rounds
        if len(rounds) > 1 or data != b"".join(rounds[-1].parts):
            headers.update(endpoint.turn_headers([each.headers for each in rounds], data))
        data = endpoint.turn_reply([b"".join(each.parts) for each in rounds], data)
        await self._exchange.reply(status, headers, data, before_end)

    async def fail(self, outcome: Failed) -> None:
        failure, conceal = outcome.failure, self._source.outgoing.conceal
        failure = replace(failure, body=conceal(failure.body), event=conceal(failure.event))
        if outcome.streams and (self._exchange.response or failure.event):
            await self.send(outcome.data + failure.as_event(), last=True)
        elif failure.relayed and not failure.event:
            await self._relay_error(failure)
        else:
            await self._exchange.fail(failure)

    async def _relay_error(self, failure: Failure) -> None:
        """Clients act on an error's wording, so it goes out as it came unless it was masked."""
        response = self._source.response
        if failure.body == response.error_as_read:
            body = response.error_body
        else:
            own_headers, body = self._exchange.endpoint.write_error(failure)
            for name, value in own_headers.items():
                response.headers.setdefault(name, value)
            response.headers["Content-Type"] = own_headers["Content-Type"]
        await self._exchange.fail(replace(failure, body=body), response.headers)

    def _head(self) -> tuple[int, Headers]:
        return self._source.response.status, self._source.response.headers


def _first_byte(chunk: bytes) -> bytes:
    """The first one that tells anything, if there is one."""
    return chunk.lstrip(_BLANK)[:1]


def _is_stream(first: bytes, *, declared: bool) -> bool:
    """The `Content-Type` stands, unless the first byte contradicts it."""
    return first != b"{" if declared else first in _STREAM_STARTS


def _as_events(body: bytes) -> bytes:
    """A JSON reply as the stream that it claimed to be, and that the caller waits for."""
    message = loads_or_none(body)
    if type(message) is dict and "error" in message:
        return sse.encode(message, "error")
    try:
        if type(message) is not dict or type(message.get("content")) is not list:
            raise BrokenStream("it is not a message")
        blocks = [frame.raw for frame in block_frames(message)]
    except BrokenStream as error:
        raise ApiError(502, f"the upstream's reply is broken: {error}.") from None
    delta = delta_fields(message)
    empty: Json = message | dict.fromkeys(delta) | {"content": []}
    empty.pop("incomplete_content", None)
    start = sse.encode({"type": "message_start", "message": empty})
    end = sse.encode({"type": "message_delta", "delta": delta, "usage": message.get("usage") or {}})
    return b"".join([start, *blocks, end, sse.encode({"type": "message_stop"})])

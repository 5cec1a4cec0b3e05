"""The engine's ports over HTTP: a turn's upstream, its responses, and its caller."""

from dataclasses import replace
from time import monotonic

import aiohttp

from proxy.config.schema import MB
from proxy.core.turn.events import Failed, Finished
from proxy.core.wire.errors import ApiError
from proxy.core.wire.failures import Failure
from proxy.server import upstream
from proxy.server.call import Call, end_to_end
from proxy.server.exchange import Exchange, Headers
from proxy.server.upstream import Upstreams


class HttpResponse:
    def __init__(self, response: aiohttp.ClientResponse, exchange: Exchange, call: Call) -> None:
        self._response = response
        self._exchange = exchange
        self._call = call
        self._size = 0
        self.status = response.status
        self.request_id = response.headers.get("request-id")
        #: For the caller, who gets the body decompressed and perhaps changed.
        self.headers = end_to_end(response.headers)
        self.headers.popall("Content-Length", None)
        self.headers.popall("Content-Encoding", None)
        kind = self.headers.get("Content-Type", "").lower()
        self.streams = self.status < 300 and "event-stream" in kind

    async def read(self) -> bytes:
        try:
            chunk = await self._response.content.readany()
        except upstream.ERRORS as error:
            raise upstream.to_error(error, self._call.route) from None
        self._exchange.moved = monotonic()
        self._size += len(chunk)
        if self._size > (limit := self._exchange.journal.config.max_relay_mb) * MB:
            message = f"the upstream's reply is larger than max_relay_mb ({limit:g})."
            raise ApiError(502, message, retry=False)
        return chunk

    def failure(self, body: bytes) -> Failure:
        wait = upstream.retry_after(self.headers)
        return Failure.from_status(self.status, body, self.headers.get("x-should-retry"), wait)

    def release(self) -> None:
        upstream.let_go(self._response)

    def abort(self) -> None:
        self._response.close()


class HttpUpstream:
    def __init__(self, exchange: Exchange, upstreams: Upstreams, call: Call) -> None:
        self._exchange = exchange
        self._upstreams = upstreams
        self._rounds = 0
        self.call = call
        #: The newest response, whose status and headers the caller gets.
        self.response: HttpResponse

    async def send(self, body: bytes | None) -> HttpResponse:
        exchange, headers = self._exchange, self.call.headers
        headers["Accept-Encoding"] = "gzip, deflate, br, zstd"
        if body is None:
            body = exchange.body
        else:
            body = exchange.endpoint.write_request(body)
            headers.popall("Content-Encoding", None)
        exchange.body = None
        if self._rounds and (key := headers.get("Idempotency-Key")):  # a new body needs a new key
            headers["Idempotency-Key"] = f"{key}-{self._rounds}"
        self._rounds += 1
        exchange.moved = monotonic()
        try:
            response = await self._upstreams.send(self.call, body, decompress=True)
        except upstream.ERRORS as error:
            raise upstream.to_error(error, self.call.route) from None
        exchange.moved = monotonic()
        self.response = HttpResponse(response, exchange, self.call)
        return self.response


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

    async def finish(self, outcome: Finished) -> None:
        if outcome.streams:
            await self.send(outcome.data, last=True)
        else:
            await self._exchange.reply(*self._head(), outcome.data)

    async def fail(self, outcome: Failed) -> None:
        failure, conceal = outcome.failure, self._source.call.conceal
        failure = replace(failure, body=conceal(failure.body), event=conceal(failure.event))
        if outcome.streams and (self._exchange.response or failure.event):
            await self.send(outcome.data + failure.as_event(), last=True)
        elif failure.relayed and not failure.event:
            await self._exchange.fail(failure, self._source.response.headers)
        else:
            await self._exchange.fail(failure)

    def _head(self) -> tuple[int, Headers]:
        return self._source.response.status, self._source.response.headers

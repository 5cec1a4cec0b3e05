"""Callers' connections, below the level of a request. Both ports use these.

aiohttp quotes a line that it can't parse, key and all, and it leaves some broken connections open.
It has no settings for either, so `Connection` extends its protocol and reads its private fields.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.http_exceptions import LineTooLong

from proxy.core.wire.errors import ApiError

#: aiohttp logs a malformed request along with its offending line, which may hold a key.
SILENT = logging.Logger("think-proxy", logging.CRITICAL + 1)


#: How long a request's line and headers may take to arrive, unless the idle limit is shorter.
_HEAD_SECONDS = 60
_HEADER_BYTES = 1 << 15
_LINE_BYTES = 8190
#: How the clients of other protocols begin. They can't read our error, so the operator is told.
_OTHER_PROTOCOLS = {
    b"PRI * HTTP/2": (
        "a client spoke HTTP/2, but the proxy speaks only HTTP/1.1. Give the AWS SDK for "
        "JavaScript `requestHandler: new NodeHttpHandler()`, as in docs/clients.md."
    ),
    b"\x16\x03": "a client spoke TLS, but the proxy does not. Begin its base URL with http://.",
}


class Connection(web.RequestHandler):
    __slots__ = ("_body", "_deadline", "_warn_once")

    def __init__(
        self, server: web.Server, idle_seconds: float, warn_once: Callable[[str], object]
    ) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=idle_seconds,
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
            logger=SILENT,
            max_field_size=_HEADER_BYTES,
            max_line_size=_LINE_BYTES,
            read_bufsize=1 << 16,
        )
        self._warn_once = warn_once
        #: The body of the newest request.
        self._body: StreamReader | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def between_requests(self) -> bool:
        return self._waiter is not None and not self._waiter.done()

    def data_received(self, data: bytes) -> None:
        if self._body is None:
            for opening, hint in _OTHER_PROTOCOLS.items():
                if data.startswith(opening):
                    self._warn_once(hint)
        super().data_received(data)
        for message, body in self._messages:
            self._cancel_deadline()
            if isinstance(message, RawRequestMessage):
                self._body = body
            elif self._body and not self._body.is_eof():
                # The parser gave up inside a body, whose reader would wait for the rest for ever.
                self._body.set_exception(web.RequestPayloadError())
        if data and self.between_requests and self.transport:  # the headers are not whole yet
            self._cut_off(self.transport, min(_HEAD_SECONDS, self.keepalive_timeout))

    async def start(self) -> None:
        transport = self.transport
        try:
            await super().start()
        finally:
            # A closed transport stays open until the caller has read the last reply's end.
            if transport and transport.get_write_buffer_size():
                self._cut_off(transport, self.keepalive_timeout)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc)
        reason = "the request's line, headers or chunks are not valid HTTP."
        if isinstance(exc, LineTooLong):
            reason = f"a header is over {_HEADER_BYTES} bytes long, or the URL over {_LINE_BYTES}."
        response = web.json_response(ApiError(400, reason).payload(), status=400)
        response.force_close()
        return response

    def _cut_off(self, transport: asyncio.Transport, seconds: float) -> None:
        if self._deadline is None:
            self._deadline = self._loop.call_later(seconds, transport.abort)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None


async def read_ready(content: StreamReader) -> bytes:
    """All of a body that has come, as `readany` gives it.

    aiohttp runs its parser again for each HTTP chunk that it hands over, and a stream has a chunk
    for each word. So the chunks are joined first.
    """
    if content.at_eof():  # the body of a 204 has no buffer at all
        return content.read_nowait()
    while not (content._buffer or content.is_eof() or content.exception()):
        await content._wait("read_ready")
    if len(content._buffer) > 1:
        joined = b"".join(content._buffer)
        content._buffer.clear()
        content._buffer.append(joined)
    return content.read_nowait()


class Server(web.Server):
    """`idle_seconds` gives the time after which a connection without a request is closed."""

    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        idle_seconds: Callable[[], float],
        warn_once: Callable[[str], object] = lambda _: None,
        **options: Any,
    ) -> None:
        super().__init__(handler, **options)
        self._idle_seconds = idle_seconds
        self._warn_once = warn_once

    def __call__(self) -> Connection:
        return Connection(self, self._idle_seconds(), self._warn_once)

    def close_idle(self) -> None:
        for connection in self.connections:
            if isinstance(connection, Connection) and connection.between_requests:
                connection.force_close()


class AppRunner(web.AppRunner):
    """Runs an application on such connections."""

    async def _make_server(self) -> Server:
        plain = await super()._make_server()
        return Server(
            plain.request_handler,
            lambda: _HEAD_SECONDS,
            request_factory=plain.request_factory,
            handler_cancellation=plain.handler_cancellation,
        )

"""Pass a request and its reply on, byte for byte and unbuffered."""

from collections.abc import AsyncIterator
from time import monotonic

from proxy.core.wire.errors import ApiError
from proxy.server import body, upstream
from proxy.server.call import Call, end_to_end
from proxy.server.exchange import CallerLeft, Exchange
from proxy.server.upstream import Upstreams


async def relay(
    exchange: Exchange, upstreams: Upstreams, call: Call, limit_mb: float
) -> tuple[int, str | None]:
    """Returns the status and the request id."""
    request = exchange.request
    data: bytes | AsyncIterator[bytes] | None = exchange.body
    exchange.body = None
    if data is None and request.body_exists:
        body.check_size(request.content_length, "max_relay_mb", limit_mb)
        whole = request.content.is_eof()
        data = request.content.read_nowait() if whole else _upload(exchange, limit_mb)
    if call.held_key:
        call.headers.popall("Accept-Encoding", None)  # so that an error can be searched for it
    try:
        response = await upstreams.send(call, data, decompress=False)
    except upstream.ERRORS as error:
        raise upstream.to_error(error, call.route) from None
    del data
    try:
        exchange.moved = monotonic()
        status, content = response.status, response.content
        headers = end_to_end(response.headers)
        if call.held_key and status >= 400 and call.method != "HEAD":
            headers.popall("Content-Length", None)
            await exchange.reply(status, headers, call.conceal(await content.read()))
        elif content.is_eof() and call.method != "HEAD":
            await exchange.reply(status, headers, content.read_nowait())
        else:
            events = "event-stream" in headers.get("Content-Type", "")
            events = (
                events and "Content-Encoding" not in headers and "Content-Length" not in headers
            )
            await exchange.begin(status, headers)
            exchange.between_events = events
            while chunk := await content.readany():
                exchange.moved = monotonic()
                exchange.between_events = events and chunk.endswith(b"\n\n")
                await exchange.send(chunk)
            await exchange.send(b"", last=True)
    except upstream.ERRORS as error:
        raise upstream.to_error(error, call.route) from None
    finally:
        response.close()
    return status, response.headers.get("request-id")


async def _upload(exchange: Exchange, limit_mb: float) -> AsyncIterator[bytes]:
    """This runs in a task of aiohttp's, which would report the caller's fault as the upstream's."""
    try:
        async for chunk in body.chunks(exchange, "max_relay_mb", limit_mb):
            yield chunk
    except ApiError as error:
        exchange.abort(error)
        raise
    except CallerLeft:
        raise ConnectionResetError from None

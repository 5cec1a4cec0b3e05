"""Pass a request and its reply on, byte for byte and unbuffered."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import monotonic

import aiohttp

from proxy.config.schema import MB
from proxy.core.wire.errors import ApiError, Failure
from proxy.server import Services, upstream
from proxy.server.exchange import (
    CallerLeft,
    Exchange,
    Headers,
    body_chunks,
    check_size,
    read_body,
)
from proxy.server.outgoing import Outgoing, end_to_end, request_id

_UPSTREAM_ERROR = b'{"error":{"type":"upstream_error","message":"relayed unread"}}'


async def relay_turn(exchange: Exchange, services: Services, outgoing: Outgoing) -> None:
    """Relay a call of a model that can't be read. The log gets a turn of unknown usage."""
    journal = exchange.journal
    detail = journal.start_round()

    async def before_end(status: int, headers: Headers) -> None:
        detail.request_id = request_id(headers)
        journal.end_round(detail)
        failure = Failure(status, _UPSTREAM_ERROR, False) if status >= 400 else None
        await journal.end_and_wait(failure)

    try:
        await relay(exchange, services, outgoing, before_end)
    finally:
        journal.end_round(detail)


async def _nothing(status: int, headers: Headers) -> None:
    pass


async def relay(
    exchange: Exchange,
    services: Services,
    outgoing: Outgoing,
    before_end: Callable[[int, Headers], Awaitable[None]] = _nothing,
) -> None:
    """`before_end` is given the reply's status and headers, just before its last bytes go out."""
    data = await _body_to_send(exchange, services, outgoing)
    if outgoing.held:
        outgoing.headers.popall("Accept-Encoding", None)  # so that an error can be searched for it
    try:
        response = await services.upstreams.send(outgoing, data, decompress=False)
    except upstream.ERRORS as error:
        raise upstream.to_error(error, outgoing.route) from None
    del data
    try:
        exchange.moved = monotonic()
        status, content = response.status, response.content
        headers = end_to_end(response.headers)
        ending = partial(before_end, status, headers)
        if outgoing.held and status >= 400 and outgoing.method != "HEAD":
            headers.popall("Content-Length", None)
            body = await _read_error(exchange, content)
            await exchange.reply(status, headers, outgoing.conceal(body), ending)
        elif content.is_eof() and outgoing.method != "HEAD":
            await exchange.reply(status, headers, content.read_nowait(), ending)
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
            await ending()
            await exchange.send(b"", last=True)
    except upstream.ERRORS as error:
        raise upstream.to_error(error, outgoing.route) from None
    finally:
        response.close()


async def _read_error(exchange: Exchange, content: aiohttp.StreamReader) -> bytes:
    """The one reply that a relay holds whole, to search it for the route's key."""
    body, limit_mb = bytearray(), exchange.config.max_relay_mb
    while chunk := await content.readany():
        exchange.moved = monotonic()
        body += chunk
        if len(body) > limit_mb * MB:
            raise upstream.too_large(limit_mb)
    return bytes(body)


async def _body_to_send(
    exchange: Exchange, services: Services, outgoing: Outgoing
) -> bytes | AsyncIterator[bytes] | None:
    """The body to send. It is read whole only if the request must be signed, which is done here."""
    request, config = exchange.request, exchange.config
    data, exchange.body = exchange.body, None
    if outgoing.aws_service:
        if data is None and request.body_exists:
            hold = partial(services.traffic.hold, exchange, config=config)
            data = await read_body(exchange, config.max_body_mb, hold)
        await outgoing.sign(services.signer, data or b"", exchange.secrets)
    if data is not None or not request.body_exists:
        return data
    check_size(request.content_length, "max_relay_mb", config.max_relay_mb)
    if request.content.is_eof():
        return request.content.read_nowait()
    return _upload(exchange, config.max_relay_mb)


async def _upload(exchange: Exchange, limit_mb: float) -> AsyncIterator[bytes]:
    """This runs in a task of aiohttp's, which would report the caller's fault as the upstream's."""
    try:
        async for chunk in body_chunks(exchange, "max_relay_mb", limit_mb):
            yield chunk
    except ApiError as error:
        exchange.abort(error)
        raise
    except CallerLeft:
        raise ConnectionResetError from None

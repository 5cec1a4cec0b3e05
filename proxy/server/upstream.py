"""Connections to upstreams, and the one place where their failures become errors.

A connection is kept for the next request, probed while it is silent, and replaced when stale.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

from proxy.config.schema import MB
from proxy.core.policy.routes import Route
from proxy.core.wire import notes
from proxy.core.wire.errors import ApiError
from proxy.egress import UnusableProxy, proxy_for
from proxy.server.outgoing import Outgoing

#: What a call to the upstream, or reading its reply, can raise.
ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError)
_SIGNATURE_REFUSED = (
    "route {}: the upstream refused a caller's AWS signature, which names the proxy's host. "
    'Set auth = "aws", so that the proxy signs.'
)
CONNECT_SECONDS = 30
#: Many servers close an idle connection at 5 s, which would race with its next use.
_KEEP_SECONDS = 4
#: A close that crossed our request arrives within a round trip. A later one may follow real work.
_CROSSING_SECONDS = 1
#: As in the official SDK: a NAT drops a connection that is silent while a long reply is written.
#: macOS has `TCP_KEEPALIVE` for `TCP_KEEPIDLE`.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}

_answered: WeakSet[Any] = WeakSet()


class Upstreams:
    def __init__(self, warn_once: Callable[[str], object] = lambda _: None) -> None:
        self._warn_once = warn_once
        self._ways: dict[tuple[str, str], tuple[str, URL | None, ssl.SSLContext | bool]] = {}
        self._kept = _session(keep=True)
        self._new = _session(keep=False)

    async def send(
        self, outgoing: Outgoing, body: bytes | AsyncIterator[bytes] | None, *, decompress: bool
    ) -> aiohttp.ClientResponse:
        """The URL begins with the route's upstream whatever the target says. No redirects."""
        try:
            response = await self._send(self._kept, outgoing, body, decompress)
        except Stale:
            # The upstream all but surely never read it. A body that was streamed is gone, though.
            if not outgoing.repeatable or not isinstance(body, bytes):
                raise
            outgoing.note(notes.RESENT)
            response = await self._send(self._new, outgoing, body, decompress)
        if response.status == 403 and outgoing.signed_by_caller:
            self._warn_once(_SIGNATURE_REFUSED.format(outgoing.route.name))
        return response

    def _send(
        self,
        session: aiohttp.ClientSession,
        outgoing: Outgoing,
        body: bytes | AsyncIterator[bytes] | None,
        decompress: bool,
    ) -> Awaitable[aiohttp.ClientResponse]:
        route = outgoing.route
        key = (route.upstream, route.ca_file)
        base, proxy, context = self._ways.get(key) or self._ways.setdefault(key, _way(route))
        if isinstance(body, bytes):
            outgoing.headers["Content-Length"] = str(len(body))
            if len(body) > MB:
                body = _in_pieces(body)
        return session.request(
            outgoing.method,
            URL(base + outgoing.target, encoded=True),
            headers=outgoing.headers,
            data=body,
            allow_redirects=False,
            auto_decompress=decompress,
            proxy=proxy,
            ssl=context,
        )

    async def close(self) -> None:
        await self._kept.close()
        await self._new.close()


def _way(route: Route) -> tuple[str, URL | None, ssl.SSLContext | bool]:
    url = URL(route.upstream)
    return str(url).rstrip("/"), proxy_for(url), tls_context(route)


def tls_context(route: Route) -> ssl.SSLContext | bool:
    if not route.ca_file:
        return True
    context = ssl.create_default_context()
    context.load_verify_locations(route.ca_file)
    return context


async def _in_pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), MB):
        yield body[start : start + MB]
        await asyncio.sleep(0)


def let_go(response: aiohttp.ClientResponse) -> None:
    """A reply can be complete before its HTTP body is. Give the connection a moment to be kept."""
    if not response.content.is_eof():
        response.content.on_eof(asyncio.get_running_loop().call_later(1, response.close).cancel)


def retry_after(headers: Mapping[str, str]) -> float:
    try:
        if milliseconds := headers.get("retry-after-ms"):
            return max(0, float(milliseconds) / 1000)
        text = headers.get("retry-after", "0")
        seconds = parsedate_to_datetime(text).timestamp() - time.time() if ":" in text else text
        return max(0, float(seconds))
    except ValueError:
        return 0


def too_large(limit_mb: float) -> ApiError:
    message = f"the upstream's reply is larger than max_relay_mb ({limit_mb:g})."
    return ApiError(502, message, retry=False)


def to_error(error: BaseException, route: Route) -> ApiError:
    """Built from the kind of failure alone: aiohttp's messages can hold headers and passwords."""
    where = f"the upstream {route.upstream}"
    if isinstance(error, aiohttp.ClientSSLError):
        reason = getattr(error.__cause__, "verify_message", None) or "the handshake failed"
        fix = "For a private CA, set ca_file."
        return ApiError(502, f"TLS with {where} failed: {reason}. {fix}", retry=False)
    if isinstance(error, UnusableProxy):
        reason = f"{error} is not an http:// or https:// URL, and SOCKS is not supported"
        fix = "Name an HTTP proxy, or list the upstream's host in NO_PROXY."
        return ApiError(502, f"cannot reach {where}: {reason}. {fix}", retry=False)
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        variables = "HTTPS_PROXY, HTTP_PROXY or ALL_PROXY"
        return ApiError(502, f"cannot reach {where} through the proxy in {variables}.")
    if isinstance(error, TimeoutError):
        return ApiError(504, f"cannot reach {where}: no connection in {CONNECT_SECONDS} s.")
    if isinstance(error, aiohttp.ClientConnectorError):
        reason = error.os_error.strerror or type(error.os_error).__name__
        return ApiError(502, f"cannot reach {where}: {reason}.")
    return ApiError(502, f"the connection to {where} broke ({type(error).__name__}).")


class Stale(aiohttp.ServerDisconnectedError):
    """A kept connection was closed as it was used again, with no byte of a reply.

    As one of its own errors, this makes aiohttp resend a GET or another idempotent request.
    """


class _Response(aiohttp.ClientResponse):
    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol, began = connection.protocol, monotonic()
        try:
            await super().start(connection)
        except aiohttp.ClientConnectionError as error:
            # Where part of a reply came, aiohttp gives that as the message.
            silent = isinstance(getattr(error, "message", ""), str)
            if silent and protocol in _answered and monotonic() - began < _CROSSING_SECONDS:
                raise Stale from None
            raise
        _answered.add(protocol)
        return self


def _session(*, keep: bool) -> aiohttp.ClientSession:
    """Without `keep`, each call gets a new connection."""
    reuse: dict[str, Any] = {"keepalive_timeout": _KEEP_SECONDS} if keep else {"force_close": True}
    # aiohttp's defaults, 100 connections and 300 s in all, break long replies under load.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=_probed_socket, **reuse),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        response_class=_Response,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        read_bufsize=1 << 16,
    )


def _probed_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    with suppress(OSError):  # some sandboxes lack these options
        made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _PROBES.items():
            if hasattr(socket, name):
                made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made

"""Calls to the configured upstreams, and the one place where their failures become errors."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Mapping
from email.utils import parsedate_to_datetime
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from proxy.config.schema import MB
from proxy.core.policy.routes import Route
from proxy.core.wire.errors import ApiError
from proxy.server import pool
from proxy.server.call import Call

#: What a call to the upstream, or reading its reply, can raise.
ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError)


class Upstreams:
    def __init__(self) -> None:
        self._ways: dict[tuple[str, str], tuple[str, URL | None, ssl.SSLContext | bool]] = {}
        self._kept = pool.session(keep=True)
        self._new = pool.session(keep=False)

    async def send(
        self, call: Call, body: bytes | AsyncIterator[bytes] | None, *, decompress: bool
    ) -> aiohttp.ClientResponse:
        """The URL begins with the route's upstream whatever the target says. No redirects."""
        try:
            return await self._send(self._kept, call, body, decompress)
        except pool.Stale:
            # The upstream all but surely never read it. A body that was streamed is gone, though.
            if not call.repeatable or not isinstance(body, bytes):
                raise
        return await self._send(self._new, call, body, decompress)

    def _send(
        self,
        session: aiohttp.ClientSession,
        call: Call,
        body: bytes | AsyncIterator[bytes] | None,
        decompress: bool,
    ) -> Awaitable[aiohttp.ClientResponse]:
        route = call.route
        key = (route.upstream, route.ca_file)
        base, proxy, context = self._ways.get(key) or self._ways.setdefault(key, _way(route))
        if isinstance(body, bytes):
            call.headers["Content-Length"] = str(len(body))
            if len(body) > MB:
                body = _in_pieces(body)
        return session.request(
            call.method,
            URL(base + call.target, encoded=True),
            headers=call.headers,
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
    """aiohttp's `trust_env` would look this up on every request, and send `.netrc` passwords."""
    url = URL(route.upstream)
    proxy = None if proxy_bypass(f"{url.host}:{url.port}") else getproxies().get(url.scheme)
    if proxy and "://" not in proxy:
        proxy = "http://" + proxy
    return str(url).rstrip("/"), URL(proxy) if proxy else None, tls_context(route)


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


def to_error(error: BaseException, route: Route) -> ApiError:
    """Built from the kind of failure alone: aiohttp's messages can hold headers and passwords."""
    where = f"the upstream {route.upstream}"
    if isinstance(error, aiohttp.ClientSSLError):
        reason = getattr(error.__cause__, "verify_message", None) or "the handshake failed"
        fix = "For a private CA, set ca_file."
        return ApiError(502, f"TLS with {where} failed: {reason}. {fix}", retry=False)
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return ApiError(
            502, f"cannot reach {where} through the proxy in HTTPS_PROXY or HTTP_PROXY."
        )
    if isinstance(error, TimeoutError):
        return ApiError(504, f"cannot reach {where}: no connection in {pool.CONNECT_SECONDS} s.")
    if isinstance(error, aiohttp.ClientConnectorError):
        reason = error.os_error.strerror or type(error.os_error).__name__
        return ApiError(502, f"cannot reach {where}: {reason}.")
    return ApiError(502, f"the connection to {where} broke ({type(error).__name__}).")

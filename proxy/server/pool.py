"""Connections to upstreams: kept for the next call, probed while silent, replaced when stale."""

import socket
from contextlib import suppress
from time import monotonic
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection

CONNECT_SECONDS = 30
#: Many servers close an idle connection at 5 s, which would race with its next use.
_KEEP_SECONDS = 4
#: A close that crossed our request arrives within a round trip. A later one may follow real work.
_CROSSING_SECONDS = 1
#: As in the official SDK: a NAT drops a connection that is silent while a long reply is written.
#: macOS has `TCP_KEEPALIVE` for `TCP_KEEPIDLE`.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}

_answered: WeakSet[Any] = WeakSet()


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


def session(*, keep: bool) -> aiohttp.ClientSession:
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

"""Every exchange in flight: how many, how large and how long.

One task watches them all, so a request costs no timers of its own.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from proxy.config import Config
from proxy.config.schema import MB
from proxy.core.wire.errors import ApiError
from proxy.server.exchange import CallerLeft, Exchange

_STOPPING = "this proxy is shutting down. Send the request again."


class Traffic:
    def __init__(self, config: Callable[[], Config]) -> None:
        self._config = config
        self._pinging: set[asyncio.Task[None]] = set()
        self.exchanges: set[Exchange] = set()
        self.held = 0
        self.draining = False

    def enter(self, exchange: Exchange, config: Config) -> None:
        if self.draining:
            raise ApiError(503, _STOPPING)
        if len(self.exchanges) >= config.max_turns:
            raise ApiError(529, f"{config.max_turns} requests are running, which is max_turns.")
        self.exchanges.add(exchange)

    def hold(self, exchange: Exchange, size: int, config: Config) -> None:
        if self.held + size > config.max_held_mb * MB:
            raise ApiError(529, f"requests in flight fill max_held_mb ({config.max_held_mb:g}).")
        self.held += size
        exchange.held += size

    def leave(self, exchange: Exchange) -> None:
        self.exchanges.discard(exchange)
        self.held -= exchange.held

    async def watch(self) -> None:
        while True:
            config = self._config()
            soonest = min(config.ping_seconds, config.idle_seconds, config.turn_seconds)
            pause = min(1, soonest / 4)
            await asyncio.sleep(pause)
            now = monotonic()
            for exchange in self.exchanges:
                if now - exchange.moved > pause and exchange.caller_has_read():
                    exchange.moved = now
                if now - exchange.began > config.turn_seconds:
                    limit = f"turn_seconds ({config.turn_seconds:g})"
                    exchange.abort(ApiError(504, f"the request ran past {limit}.", retry=False))
                elif now - exchange.moved > config.idle_seconds:
                    limit = f"idle_seconds ({config.idle_seconds:g})"
                    exchange.abort(ApiError(504, f"no bytes moved for {limit}."))
                elif exchange.pings and now - exchange.sent > config.ping_seconds:
                    exchange.sent = now
                    task = asyncio.create_task(_ping(exchange))
                    self._pinging.add(task)
                    task.add_done_callback(self._pinging.discard)

    async def drain(self, grace: float) -> None:
        """Take nothing new, let what runs finish within `grace`, and end the rest."""
        self.draining = True
        await self._until_empty(grace)
        self.abort_all()
        await self._until_empty(3)

    def abort_all(self) -> None:
        for exchange in self.exchanges:
            exchange.abort(ApiError(503, _STOPPING))

    async def _until_empty(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        while self.exchanges and monotonic() < deadline:
            await asyncio.sleep(0.02)


async def _ping(exchange: Exchange) -> None:
    transport = exchange.request.transport
    if exchange.pings and transport and not transport.get_write_buffer_size():
        with suppress(CallerLeft):
            await exchange.send(exchange.endpoint.ping())

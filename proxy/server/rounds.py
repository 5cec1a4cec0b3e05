"""Run a turn's rounds against the upstream, and give the caller what the machine puts out."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

import aiohttp

from proxy.config.schema import MB
from proxy.core.turn.machine import Again, Done, Turn
from proxy.core.wire.errors import ApiError
from proxy.core.wire.failures import Failure
from proxy.server import upstream
from proxy.server.exchange import Exchange, Headers
from proxy.server.upstream import Call, Upstreams


class Rounds:
    def __init__(
        self, exchange: Exchange, turn: Turn, upstreams: Upstreams, call: Call, limit_mb: float
    ) -> None:
        self._exchange = exchange
        self._turn = turn
        self._upstreams = upstreams
        self._call = call
        self._limit_mb = limit_mb
        self._status = 200
        self._headers = Headers()
        call.headers["Accept-Encoding"] = "gzip, deflate, br, zstd"

    async def run(self, after_round: Callable[[], None], verbatim: bytes | None) -> Done | Failure:
        """`verbatim` is the body to send as the caller sent it, in place of the plan's."""
        turn = self._turn
        if verbatim is None:
            self._call.headers.popall("Content-Encoding", None)
        while True:
            await self._round(verbatim)
            after_round()
            outcome = turn.outcome
            if isinstance(outcome, Done | Failure):
                return outcome
            assert isinstance(outcome, Again)
            await self.flush()
            if outcome.jitter:
                await asyncio.sleep(outcome.wait + random.uniform(0.5, 1) * outcome.jitter)
            if key := self._call.headers.get("Idempotency-Key"):  # a new body needs a new key
                self._call.headers["Idempotency-Key"] = f"{key}-{len(turn.rounds)}"

    async def flush(self) -> None:
        if data := self._turn.output():
            await self._send(data)

    async def finish(self, outcome: Done | Failure) -> None:
        exchange, turn = self._exchange, self._turn
        if isinstance(outcome, Failure):
            conceal = self._call.conceal
            outcome = replace(outcome, body=conceal(outcome.body), event=conceal(outcome.event))
            if turn.streams and (exchange.response or outcome.event):
                await self._send(turn.output() + outcome.as_event(), last=True)
            else:
                relayed = outcome.relayed and not outcome.event
                await exchange.fail(outcome, self._headers if relayed else None)
        elif turn.streams:
            await self._send(turn.output() + outcome.data, last=True)
        else:
            await exchange.reply(self._status, self._headers, outcome.data)

    async def _send(self, data: bytes, *, last: bool = False) -> None:
        exchange = self._exchange
        if exchange.response is None:
            await exchange.begin(self._status, self._headers)
            exchange.between_events = True
        exchange.pings = not last
        await exchange.send(data, last=last)

    async def _round(self, verbatim: bytes | None) -> None:
        turn, exchange = self._turn, self._exchange
        body = await exchange.compute(turn.begin)
        round_, began = turn.rounds[-1], monotonic()
        exchange.moved = began
        try:
            response = await self._upstreams.send(self._call, verbatim or body, decompress=True)
            del body
            try:
                exchange.moved = monotonic()
                round_.accepted = response.status < 300
                round_.request_id = response.headers.get("request-id")
                await self._read(response)
            except BaseException:
                response.close()  # which is what makes the upstream stop
                raise
            upstream.let_go(response)
        except upstream.ERRORS as error:
            turn.fail(Failure.of(upstream.to_error(error, self._call.route)))
        except ApiError as error:
            turn.fail(Failure.of(error))
        finally:
            round_.ms = round((monotonic() - began) * 1000, 2)

    async def _read(self, response: aiohttp.ClientResponse) -> None:
        turn, exchange, content = self._turn, self._exchange, response.content
        headers = self._headers = upstream.end_to_end(response.headers)
        headers.popall("Content-Length", None)
        headers.popall("Content-Encoding", None)
        status = self._status = response.status
        streams = status < 300 and "event-stream" in headers.get("Content-Type", "").lower()
        parts, size = [], 0
        while chunk := await content.readany():
            exchange.moved = monotonic()
            if (size := size + len(chunk)) > self._limit_mb * MB:
                limit = f"max_relay_mb ({self._limit_mb:g})"
                raise ApiError(502, f"the upstream's reply is larger than {limit}.", retry=False)
            if not streams:
                parts.append(chunk)
                continue
            turn.feed(chunk)
            if turn.outcome:
                if isinstance(turn.outcome, Failure):
                    response.close()
                return
            del chunk
            await self.flush()
        if streams:
            turn.close()
        elif status < 300:
            turn.receive(b"".join(parts))
        else:
            wait = upstream.retry_after(headers)
            turn.fail(
                Failure.from_status(status, b"".join(parts), headers.get("x-should-retry"), wait)
            )

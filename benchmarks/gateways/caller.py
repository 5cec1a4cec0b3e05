"""Send requests as the Python SDK does, keep every reply, and check them off the clock."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import count

import aiohttp
import msgspec

from benchmarks.gateways.checks import Failed, Reply, check_history, check_reply
from benchmarks.gateways.contestants import HIDING, KEY, LABELS, REWRITING, Running
from benchmarks.gateways.workloads import Call, Workload

#: What `anthropic` 2.25 sends with `messages.create`.
HEADERS = {
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "Connection": "keep-alive",
    "x-stainless-timeout": "600",
    "x-stainless-retry-count": "0",
    "x-stainless-read-timeout": "600",
    "Accept": "application/json",
    "Content-Type": "application/json",
    "User-Agent": "Anthropic/Python 2.25.0",
    "X-Stainless-Lang": "python",
    "X-Stainless-Package-Version": "2.25.0",
    "X-Stainless-OS": "Linux",
    "X-Stainless-Arch": "x64",
    "X-Stainless-Runtime": "CPython",
    "X-Stainless-Runtime-Version": "3.11.7",
    "Authorization": f"Bearer {KEY}",
    "X-Stainless-Async": "false",
    "anthropic-version": "2026-10-21",
}
_PIECE = 1 << 20
_serials = count(1)


class Caller:
    def __init__(self, gateway: Running, upstream: str, session: aiohttp.ClientSession) -> None:
        self.gateway = gateway
        self.name = gateway.name
        self._upstream = upstream
        self._session = session
        self._unchecked: list[tuple[Call, Reply]] = []
        self.checked = 0

    def calls(self, workload: Workload) -> list[Call]:
        return workload.hiding if self.name in HIDING else workload.plain

    async def prepare(self, workload: Workload) -> None:
        """Give the upstream its scripts, and play the earlier turns to a proxy that stores."""
        await self.control("/scripts", msgspec.msgpack.encode(workload.scripts))
        for call in workload.earlier if self.name in HIDING else ():
            await self.send(call, serial=0)
        self.check()

    async def send(
        self, call: Call, on_data: Callable[[bytes], None] | None = None, serial: int | None = None
    ) -> None:
        """The serial number makes each request new, so that no cache or stored record has it."""
        middle = b"%010d" % (next(_serials) if serial is None else serial)
        headers = HEADERS | {"Content-Length": str(call.size)}
        large = call.size > _PIECE
        body = _pieces(call, middle) if large else b"".join((call.head, middle, call.tail))
        url, parts = self.gateway.url + "/v1/messages", []
        try:
            async with self._session.post(url, data=body, headers=headers) as response:
                while part := await response.content.readany():
                    parts.append(part)
                    if on_data:
                        on_data(part)
            reply = Reply(response.status, response.headers.get("request-id"), b"".join(parts))
        except aiohttp.ClientError as error:  # `check` will find it, as any other wrong reply
            reply = Reply(0, None, repr(error).encode())
        self._unchecked.append((call, reply))

    async def turn(self, workload: Workload) -> None:
        for call in self.calls(workload):
            await self.send(call)

    async def verify(self, workload: Workload) -> None:
        """Take one turn, and compare all that the upstream got with what was due."""
        await self.turn(workload)
        self.check()
        with self._blamed():
            check_history(self.calls(workload)[-1], await self.control("/last"))

    def check(self) -> None:
        replies, self._unchecked = self._unchecked, []
        with self._blamed():
            for call, reply in set(replies):
                check_reply(call, reply, exact=self.name not in (*HIDING, *REWRITING))
        self.checked += len(replies)

    async def control(self, path: str, body: bytes = b"") -> bytes:
        async with self._session.post(self._upstream + path, data=body) as response:
            return await response.read()

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Failed, aiohttp.ClientError) as error:
            raise Failed(f"{LABELS[self.name]}: {error or repr(error)}") from None


@asynccontextmanager
async def calling(gateway: Running, upstream: str) -> AsyncIterator[Caller]:
    # Idle connections are dropped before any gateway would close them under us.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
    timeout = aiohttp.ClientTimeout(total=None, sock_read=60)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        yield Caller(gateway, upstream, session)


async def _pieces(call: Call, middle: bytes) -> AsyncIterator[bytes]:
    """A large body is never copied whole, which would stall the streams that are being timed."""
    for start in range(0, len(call.head), _PIECE):
        yield call.head[start : start + _PIECE]
    yield middle + call.tail

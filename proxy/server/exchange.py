"""One caller's request in flight, and the only way to answer it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TypeVar

from aiohttp import web
from multidict import CIMultiDict

from proxy.core.wire.codec import Json
from proxy.core.wire.errors import ApiError
from proxy.core.wire.failures import Failure

Headers = CIMultiDict[str]
T = TypeVar("T")
_LARGE = 2 << 20


class CallerLeft(Exception):
    """Kept apart from aiohttp's own errors, which look the same for either side of the proxy."""


class Exchange:
    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.task = asyncio.current_task()
        self.response: web.StreamResponse | None = None
        #: When it began, when bytes last moved, and when the caller was last sent any.
        self.began = self.moved = self.sent = monotonic()
        #: Request bytes that it keeps in memory.
        self.held = 0
        #: The reply is a stream that stands between two events, so another can be added.
        self.between_events = False
        self.pings = False
        self.aborted: ApiError | None = None
        #: What the log and the `x-think-*` headers say. `id` is set for a messages request.
        self.about: Json = dict.fromkeys(("id", "conversation", "route", "policy", "model"))
        self.about["policy"] = "none"
        self.mode = "off"
        self.notes: list[str] = []
        #: Credentials, to be kept out of everything that is written down.
        self.secrets: list[str] = []

    async def compute(self, work: Callable[..., T], *arguments: object) -> T:
        """Work on a large request goes to a thread, so that other callers' streams keep moving."""
        return await asyncio.to_thread(work, *arguments) if self.held > _LARGE else work(*arguments)

    def abort(self, error: ApiError) -> None:
        """End the exchange from outside, whatever it is waiting for."""
        if self.task and not self.aborted:
            self.aborted = error
            self.task.cancel()

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        """Send a whole reply."""
        self.response = web.Response(status=status, headers=self._stamped(headers), body=body)
        try:
            await self.response.prepare(self.request)
            await self.response.write_eof()
        except ConnectionError:
            raise CallerLeft from None

    async def begin(self, status: int, headers: Headers) -> None:
        self.response = web.StreamResponse(status=status, headers=self._stamped(headers))
        try:
            await self.response.prepare(self.request)
        except ConnectionError:
            raise CallerLeft from None

    async def send(self, data: bytes, *, last: bool = False) -> None:
        """Waits while the caller is behind, which in turn slows the upstream."""
        assert self.response is not None
        try:
            if last:
                self.between_events = False
                await self.response.write_eof(data)
            else:
                await self.response.write(data)
        except ConnectionError:
            raise CallerLeft from None
        self.sent = monotonic()

    async def fail(self, failure: Failure, headers: Headers | None = None) -> None:
        """Tell the caller in whatever way is still open. It never looks like a whole reply."""
        self.pings = False
        with suppress(CallerLeft, TimeoutError):
            async with asyncio.timeout(2):
                if self.response is None:
                    if headers is None:
                        retry = "true" if failure.retry else "false"
                        headers = Headers({"Content-Type": "application/json"})
                        headers["x-should-retry"] = retry
                    return await self.reply(failure.status, headers, failure.body)
                if self.between_events:
                    return await self.send(failure.as_event(), last=True)
        if transport := self.request.transport:
            transport.abort()

    def _stamped(self, headers: Headers) -> Headers:
        if turn_id := self.about["id"]:
            headers["x-think-mode"] = self.mode
            headers["x-think-policy"] = self.about["policy"]
            headers["x-think-id"] = turn_id
            if self.notes:
                note = "; ".join(dict.fromkeys(self.notes))
                headers["x-think-note"] = note.encode("unicode_escape").decode()
        return headers

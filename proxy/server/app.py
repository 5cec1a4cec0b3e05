"""The proxy: take a request, pick its route and its handler, and see that it gets an answer."""

import asyncio
import random
import re
import secrets
import socket
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web

from proxy.config import Config
from proxy.core.policy import routes
from proxy.core.policy.routes import Route
from proxy.core.wire.errors import ApiError
from proxy.core.wire.failures import Failure
from proxy.server import credentials, upstream
from proxy.server.exchange import CallerLeft, Exchange
from proxy.server.journal import Journal, Observer
from proxy.server.messages import Messages, Services
from proxy.server.relay import relay
from proxy.server.settings import Report, Settings
from proxy.server.traffic import Traffic
from proxy.server.upstream import Call, Upstreams
from proxy.silent import SILENT
from proxy.store import StoreError, open_store

_MESSAGES = "v1/messages"
_COUNT = "v1/messages/count_tokens"
_CLIMBS = re.compile(r"(?i)(/|\\|%2f|%5c)(\.|%2e){2}($|/|\\|;|%2f|%5c)")
_LEFT = Failure(499, b'{"error":{"type":"caller_left","message":"the caller hung up"}}', False)
_TIDY_SECONDS = 3600


class Proxy:
    def __init__(
        self, settings: Settings, report: Report, observer: Observer | None, instance: str
    ) -> None:
        config = settings.config
        store = open_store(config)
        self.traffic = Traffic(lambda: settings.config)
        journal = Journal(config, report, observer)
        self.services = Services(settings, self.traffic, Upstreams(), store, journal)
        self._via = f"1.1 think-proxy-{instance}"

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, _, query = request.rel_url.raw_path_qs.partition("?")
        if path in ("/healthz", "/readyz") and request.method in ("GET", "HEAD"):
            ready = path == "/healthz" or not self.traffic.draining
            return web.Response(
                status=200 if ready else 503, text="ok\n" if ready else "stopping\n"
            )
        name = request.headers.get("x-think-route")
        if path.startswith("/r/"):
            in_path, _, rest = path[3:].partition("/")
            name, path = in_path if name is None else name, "/" + rest
        config = self.services.settings.refresh()
        exchange = Exchange(request)
        exchange.secrets = credentials.presented(request.headers)
        address = partial(self._address, exchange, f"{path}?{query}" if query else path)
        messages = None
        endpoint = path.strip("/")
        if request.method == "POST" and endpoint in (_MESSAGES, _COUNT):
            _identify(exchange)
            messages = Messages(self.services, config, exchange, address, endpoint == _MESSAGES)
        try:
            failure = await self._serve(exchange, config, path, name, messages or address)
            if failure:
                if messages:
                    messages.log(failure)
                await exchange.fail(failure)
        except (CallerLeft, asyncio.CancelledError):
            if messages:
                messages.log(_LEFT)
            raise asyncio.CancelledError from None
        finally:
            self.traffic.leave(exchange)
        return exchange.response or web.Response(status=499)

    async def _serve(
        self,
        exchange: Exchange,
        config: Config,
        path: str,
        name: str | None,
        handler: Messages | partial[Call],
    ) -> Failure | None:
        """Returns the failure of the proxy's own that the caller has yet to be told, if any."""
        try:
            self._check(exchange.request, path)
            self.traffic.enter(exchange, config)
            route = None if name is None else routes.named(config.routes, name)
            if isinstance(handler, Messages):
                await handler.serve(route)
            else:
                call = handler(route or config.routes[routes.DEFAULT])
                await relay(exchange, self.services.upstreams, call, config.max_relay_mb)
        except ApiError as error:
            return Failure.of(error)
        except asyncio.CancelledError:
            if exchange.aborted and exchange.task and not exchange.task.uncancel():
                return Failure.of(exchange.aborted)
            raise
        except CallerLeft:
            raise
        except Exception as error:
            trace = "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
            self.services.journal.fault("internal", f"internal error:\n{trace}")
            return Failure.of(ApiError(500, f"internal error ({type(error).__name__})."))
        return None

    def _check(self, request: web.BaseRequest, path: str) -> None:
        if "Via" in request.headers and any(self._via in v for v in request.headers.getall("Via")):
            message = "the proxy is its own upstream. Point `upstream` at the API instead."
            raise ApiError(508, message, retry=False)
        if request.method == "CONNECT" or not path.startswith("/") or _CLIMBS.search(path):
            raise ApiError(400, "the path must start with / and hold no `..`.")

    def _address(self, exchange: Exchange, target: str, route: Route) -> Call:
        request = exchange.request
        exchange.about["route"] = route.name
        if route.conversation:
            exchange.about["conversation"] = route.conversation
        call = Call(route, request.method, target, upstream.end_to_end(request.headers))
        call.headers.add("Via", self._via)
        if route.api_key_env:
            call.held_key = credentials.held_key(route, exchange.secrets)
            exchange.secrets.append(call.held_key)
            call.headers.popall("Authorization", None)
            call.headers.popall("api-key", None)
            call.headers["x-api-key"] = call.held_key
        return call

    async def tidy(self) -> None:
        """Delete what has expired: soon after the start, then every hour."""
        services = self.services
        await asyncio.sleep(random.uniform(5, 15))
        while True:
            with suppress(OSError):
                services.journal.file.prune()
            try:
                await services.store.backend.sweep()
            except StoreError as error:
                services.journal.fault("store_write", f"cannot expire old records: {error}")
            await asyncio.sleep(_TIDY_SECONDS)


def _identify(exchange: Exchange) -> None:
    headers = exchange.request.headers
    exchange.about["id"] = f"turn_{random.getrandbits(80):020x}"
    if label := headers.get("x-think-conversation") or headers.get("x-claude-code-session-id"):
        exchange.about["conversation"] = credentials.scrub(label, exchange.secrets)[:200]


@asynccontextmanager
async def running(
    config: Config | Settings,
    listener: socket.socket,
    report: Report,
    observer: Observer | None = None,
    instance: str = "",
) -> AsyncIterator[Proxy]:
    """Serve on a bound socket. Leaving the block ends whatever still runs, with an error.

    Workers share an `instance`, by which they know a request that one of them has sent.
    """
    settings = config if isinstance(config, Settings) else Settings(config, report)
    proxy = Proxy(settings, report, observer, instance or secrets.token_hex(6))
    server = web.Server(
        proxy.handle,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        logger=SILENT,
        max_field_size=1 << 15,
        read_bufsize=1 << 16,
    )
    runner = web.ServerRunner(server, shutdown_timeout=1)
    chores = [asyncio.create_task(proxy.traffic.watch()), asyncio.create_task(proxy.tidy())]
    try:
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        yield proxy
    finally:
        await proxy.traffic.drain(0)
        for chore in chores:
            chore.cancel()
        await runner.cleanup()
        await proxy.services.upstreams.close()
        await proxy.services.store.backend.close()
        proxy.services.journal.flush()
        proxy.services.journal.file.close()

"""Take a request, pick its route and its handler, and see that it gets an answer."""

import asyncio
import random
import re
from time import monotonic
from typing import NamedTuple
from urllib.parse import unquote

from aiohttp import web

from proxy import platforms
from proxy.core.policy import routes
from proxy.core.policy.routes import Route
from proxy.core.wire import notes
from proxy.core.wire.errors import ApiError, Failure
from proxy.engine.aliases import LONGEST_NAME
from proxy.engine.outbox import Fault, traceback_of
from proxy.engine.redact import without_secrets
from proxy.server import Services, credentials, guarding, outcomes
from proxy.server.exchange import CallerLeft, Exchange
from proxy.server.messages import Messages
from proxy.server.outgoing import address
from proxy.server.relay import relay, relay_turn

_DOT_DOT = re.compile(r"(?i)(/|\\|%2f|%5c)(\.|%2e){2}($|/|\\|;|%2f|%5c)")
_CALLER_LEFT = Failure(
    499, b'{"error":{"type":"caller_left","message":"the caller hung up"}}', False
)


class SplitPath(NamedTuple):
    """A base URL may add `/r/ROUTE` and `/proxy-key/KEY` to the proxy's address."""

    route: str | None
    proxy_key: str
    #: The API's own path, still percent-encoded.
    rest: str


class Proxy:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.traffic = services.traffic
        self._flushing: asyncio.Task[None] | None = None

    async def drain(self, grace: float) -> None:
        """Take nothing new. What runs, and then the log's backlog, get `grace` seconds in all."""
        deadline = monotonic() + grace
        await self.traffic.drain(grace)
        self._flushing = asyncio.create_task(self.services.outbox.flush(deadline - monotonic()))
        await asyncio.wait([self._flushing])

    def hurry(self) -> None:
        """Cut short whatever `drain` is waiting for."""
        self.traffic.abort_all()
        if self._flushing:
            self._flushing.cancel()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, _, query = request.rel_url.raw_path_qs.partition("?")
        if path in ("/healthz", "/readyz") and request.method in ("GET", "HEAD"):
            ready = path == "/healthz" or not self.traffic.draining
            return web.Response(
                status=200 if ready else 503, text="ok\n" if ready else "stopping\n"
            )
        parts = split_path(path)
        route_name = request.headers.get("x-think-route", parts.route)
        exchange = self._open(request, parts, query)
        try:
            if failure := await self._serve(exchange, route_name):
                await exchange.journal.end_and_wait(failure)
                await exchange.fail(failure)
        except (CallerLeft, asyncio.CancelledError):
            exchange.journal.end(_CALLER_LEFT)
            raise asyncio.CancelledError from None
        finally:
            self.traffic.leave(exchange)
        return exchange.response or web.Response(status=499)

    def _open(self, request: web.BaseRequest, parts: SplitPath, query: str) -> Exchange:
        headers, config = request.headers, self.services.settings.refresh()
        endpoint = platforms.endpoint_for(request.method, parts.rest)
        given = credentials.presented(headers)
        exchange = Exchange(
            request, parts.rest, query, endpoint, given, config, self.services.outbox
        )
        exchange.gateway_keys = credentials.gateway_keys(request)
        exchange.secrets += credentials.signature_secrets(headers) + exchange.gateway_keys
        if query:
            exchange.secrets += credentials.query_secrets(request.rel_url.raw_query_string)
        if parts.proxy_key:
            exchange.proxy_key = parts.proxy_key
            exchange.secrets.append(parts.proxy_key)
        entry = exchange.journal.entry
        if endpoint.purpose != "other" or endpoint.only_relayed:
            entry.id = f"turn_{random.getrandbits(80):020x}"
            label = headers.get("x-think-conversation") or headers.get("x-claude-code-session-id")
            if label:
                entry.conversation = without_secrets(label, exchange.secrets)[:LONGEST_NAME]
                entry.named = True
            entry.model, entry.provider = endpoint.model or None, "anthropic"
            entry.region = endpoint.region
        if endpoint.purpose == "messages" or endpoint.only_relayed:
            trace = headers.get("traceparent", ""), headers.get("tracestate", "")
            exchange.journal.begin_turn(*trace)
        return exchange

    async def _serve(self, exchange: Exchange, route_name: str | None) -> Failure | None:
        """Returns the failure of the proxy's own that the caller has yet to be told, if any."""
        services, config = self.services, exchange.config
        try:
            self._check(exchange.request, exchange.path)
            self.traffic.enter(exchange, config)
            route = None if route_name is None else routes.named(config.routes, route_name)
            if route is None and exchange.endpoint.model:
                route = routes.for_model(config.routes, exchange.endpoint.model)
            exchange.route_is_known = route is not None
            if exchange.path in outcomes.PATHS:
                await outcomes.serve(services, exchange, route)
            elif exchange.endpoint.purpose == "other":
                await self._relay(exchange, route or config.routes[routes.DEFAULT])
            else:
                await Messages(services, exchange).serve(route)
        except ApiError as error:
            return Failure.of(error)
        except asyncio.CancelledError:
            # `abort` cancels the task. If nobody else did too, the caller is still there.
            if exchange.aborted and exchange.task and not exchange.task.uncancel():
                return Failure.of(exchange.aborted)
            raise
        except CallerLeft:
            raise
        except Exception as error:
            services.outbox.fault(Fault("internal", f"internal error:\n{traceback_of(error)}"))
            return Failure.of(ApiError(500, f"internal error ({type(error).__name__})."))
        return None

    async def _relay(self, exchange: Exchange, route: Route) -> None:
        outgoing = address(exchange, route, self.services.via)
        if guarding.may_call_a_model(exchange):
            guarding.refuse_unread(route, exchange, self.services, "it is not a Messages request")
        if reason := exchange.endpoint.only_relayed:
            note = notes.RELAYED_ONLY.format(reason)
            exchange.journal.note(note)
            self.services.settings.warn_once(f"route {route.name}: {note}.")
            await relay_turn(exchange, self.services, outgoing)
        else:
            await relay(exchange, self.services, outgoing)

    def _check(self, request: web.BaseRequest, path: str) -> None:
        headers, own = request.headers, self.services.via
        if "Via" in headers and any(own in via for via in headers.getall("Via")):
            message = "the proxy is its own upstream. Point `upstream` at the API instead."
            raise ApiError(508, message, retry=False)
        if request.method == "CONNECT" or not path.startswith("/") or _DOT_DOT.search(path):
            raise ApiError(400, "the path must start with / and hold no `..`.")


def split_path(path: str) -> SplitPath:
    """The two may come in either order."""
    path, route = _take("/r/", path)
    path, key = _take("/proxy-key/", path)
    if route is None:
        path, route = _take("/r/", path)
    return SplitPath(route, unquote(key) if key else "", path)


def _take(marker: str, path: str) -> tuple[str, str | None]:
    if not path.startswith(marker):
        return path, None
    value, _, rest = path.removeprefix(marker).partition("/")
    return "/" + rest, value

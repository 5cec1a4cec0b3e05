"""The admin listener: who may use it, and its routes. It shows thoughts, so it is guarded."""

import asyncio
import base64
import hmac
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_LATEST

from proxy.config import Config
from proxy.config.schema import is_loopback
from proxy.connections import AppRunner
from proxy.engine.outcomes import new_outcome
from proxy.errors import UserError
from proxy.log.files import edition, last_purge
from proxy.log.rollout.outcomes import record
from proxy.telemetry.metrics import Metrics
from proxy.viewer.access import own_token
from proxy.viewer.child import Ask, reader_process

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Trusted Types make the browser refuse any attempt to parse a string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _Pressed(msgspec.Struct):
    """The good or the bad button of a conversation. A `success` of None takes a press back."""

    conversation: str
    success: bool | None


@dataclass(frozen=True)
class ProxyInfo:
    """What the viewer knows about the proxy beside it."""

    #: Where clients reach the proxy, or None if the viewer runs without one.
    url: str | None = None
    #: Gives the settings in force, which follow the config file as it changes.
    config: Callable[[], Config] = Config
    started: float = field(default_factory=time.time)


@asynccontextmanager
async def running(
    listener: socket.socket,
    state_dir: Path,
    metrics: Metrics,
    token: str = "",
    proxy: ProxyInfo | None = None,
) -> AsyncIterator[None]:
    """Serve the viewer and the metrics.

    `token` is the configured one. Without it, the viewer makes its own.
    """
    proxy = proxy or ProxyInfo()
    if not token and not is_loopback(listener.getsockname()[0]):
        raise UserError("the admin listener is beyond loopback. Set THINK_PROXY_ADMIN_TOKEN.")
    guard = _guard(token or own_token(state_dir), [token, proxy.config().metrics_token])

    async def scrape(_request: web.Request) -> web.Response:
        body = await asyncio.to_thread(metrics.render)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application(middlewares=[guard])
    app.router.add_get("/metrics", scrape)
    async with reader_process(state_dir, proxy.config) as ask:
        add_routes(app, state_dir, ask, proxy)
        runner = AppRunner(app, shutdown_timeout=0.2)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield
        finally:
            await runner.cleanup()


def _guard(viewer_token: str, metrics_tokens: list[str]) -> Middleware:
    """Lets in whoever has a token for the path. The page's own files hold no data, and are open."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/metrics":
            is_page = request.match_info.route.name in ("page", "static")
            if not is_page and not _has_token(request, [viewer_token]):
                raise web.HTTPUnauthorized(text="The viewer's token is missing or wrong.\n")
        elif any(metrics_tokens):
            if not _has_token(request, metrics_tokens):
                challenge = {"WWW-Authenticate": 'Basic realm="think-proxy"'}
                raise web.HTTPUnauthorized(text="Give the metrics token.\n", headers=challenge)
        elif not is_loopback(_host(request)):  # a web page whose name was pointed at loopback
            raise web.HTTPForbidden(text="Host must be localhost, unless a token is set.\n")
        return await handler(request)

    return guard


def add_routes(app: web.Application, state_dir: Path, ask: Ask, proxy: ProxyInfo) -> None:
    """Serve `/`, `/static/NAME` and `/api/NAME`."""
    folder = Path(__file__).with_name("static")
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in _TYPES}

    async def static(request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in files:
            return _reply(b"No such file.", "text/plain", 404)
        return _reply(files[name], _TYPES[Path(name).suffix])

    async def status(_request: web.Request) -> web.Response:
        """It never waits for the reader, so the page takes silence for a frozen proxy."""
        config = proxy.config()
        rests_on = proxy.started, config.prices, await asyncio.to_thread(edition, state_dir)
        facts = {
            "url": proxy.url,
            "log_content": config.log_content,
            "purged": await asyncio.to_thread(last_purge, state_dir),
            # When this changes, what the page has read so far may be wrong.
            "edition": hash(repr(rests_on)) % 2**48,
            "started": proxy.started,
            "now": time.time(),
        }
        return _reply(msgspec.json.encode(facts), "application/json")

    async def about_the_log(request: web.Request) -> web.Response:
        code, body = await ask(request.match_info["question"], dict(request.query))
        return _reply(body, "application/json" if code == 200 else "text/plain", code)

    async def give_outcome(request: web.Request) -> web.Response:
        if not _is_from_the_page(request):
            return _reply(b"Only the viewer's own page may give an outcome.", "text/plain", 403)
        try:
            pressed = msgspec.json.decode(await request.read(), type=_Pressed)
        except ValueError as error:
            return _reply(f"That is not an outcome: {error}.".encode(), "text/plain", 400)
        code, body = await ask("subject", {"conversation": pressed.conversation})
        if code != 200:
            return _reply(body, "text/plain", code)
        outcome = new_outcome(success=pressed.success, source="viewer", **msgspec.json.decode(body))
        try:
            await asyncio.to_thread(record, replace(proxy.config(), state_dir=state_dir), [outcome])
        except OSError as error:
            problem = f"The viewer can't write to the log in {state_dir}: {error.strerror}."
            return _reply(problem.encode(errors="replace"), "text/plain", 503)
        return _reply(msgspec.json.encode({"id": outcome.id}), "application/json")

    app.router.add_get("/", static, name="page")
    app.router.add_get("/static/{name}", static, name="static")
    app.router.add_get("/api/status", status)
    app.router.add_get(
        "/api/{question:log|conversations|count|menus|overview|report|case}", about_the_log
    )
    app.router.add_post("/api/outcome", give_outcome)


def _is_from_the_page(request: web.Request) -> bool:
    """A browser sends a saved password with any site's request, so that proves nothing.

    But another site can add a header only after a CORS preflight, which nothing here grants.
    `Origin` is not compared with `Host`, because a reverse proxy may rewrite that.
    """
    site = request.headers.get("Sec-Fetch-Site", "same-origin")
    return site == "same-origin" and "X-Think-Viewer" in request.headers


def _reply(body: bytes, kind: str, status: int = 200) -> web.Response:
    return web.Response(
        body=body, status=status, content_type=kind, charset="utf-8", headers=_HEADERS
    )


def _host(request: web.Request) -> str:
    host = request.headers.get("Host", "")
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _has_token(request: web.Request, tokens: list[str]) -> bool:
    """The page has a header of its own, since a reverse proxy may need `Authorization`."""
    from_the_page = unquote(request.headers.get("X-Think-Viewer", ""))
    shown = [from_the_page.encode(errors="replace"), _authorization(request)]
    wanted = [token.encode() for token in tokens if token]
    return any(hmac.compare_digest(each, token) for each in shown for token in wanted)


def _authorization(request: web.Request) -> bytes:
    """A bearer token, or the password of basic authentication."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return value.strip().encode("utf-8", "replace")
    try:
        return base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return b""

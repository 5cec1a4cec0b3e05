"""The viewer's routes: its plain files, and the log in slices."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web

from proxy.admin.pages import page
from proxy.admin.served import Served
from proxy.errors import UserError
from proxy.thoughts.query import Query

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


def add_routes(app: web.Application, state_dir: Path, served: Served | None = None) -> None:
    """Serve `/`, `/static/NAME` and `/api/log`."""
    folder = Path(__file__).with_name("static")
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in _TYPES}
    # One thread of its own: however many tabs search, the proxy keeps its loop and its executor.
    scanner = ThreadPoolExecutor(1, "viewer")

    async def static(request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in files:
            return _reply(b"No such file.", "text/plain", 404)
        return _reply(files[name], _TYPES[Path(name).suffix])

    async def log(request: web.Request) -> web.Response:
        get = request.query.get
        query = Query(
            get("conversation"), get("route"), get("policy"), get("model"), search=get("q", "")
        )
        try:
            body = await asyncio.get_running_loop().run_in_executor(
                scanner, page, state_dir, query, get("before"), get("after")
            )
        except UserError as error:
            return _reply(str(error).encode(), "text/plain", 400)
        except OSError as error:
            return _reply(f"Cannot read the log: {error.strerror}.".encode(), "text/plain", 500)
        return _reply(body, "application/json")

    async def stop(_: web.Application) -> None:
        scanner.shutdown(wait=False, cancel_futures=True)

    app.router.add_get("/", static)
    app.router.add_get("/static/{name}", static)
    app.router.add_get("/api/log", log)
    app.on_cleanup.append(stop)


def _reply(body: bytes, kind: str, status: int = 200) -> web.Response:
    return web.Response(
        body=body, status=status, content_type=kind, charset="utf-8", headers=_HEADERS
    )

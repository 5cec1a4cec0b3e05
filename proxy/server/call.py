"""Where a caller's request goes upstream, and with which headers."""

from collections.abc import Mapping
from dataclasses import dataclass

from proxy.core.policy.routes import Route
from proxy.server import credentials
from proxy.server.exchange import Exchange, Headers

_HOP_BY_HOP = frozenset(
    {
        "connection",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)


@dataclass(slots=True)
class Call:
    """Where a request goes, and with which headers."""

    route: Route
    method: str
    #: The path and query, still percent-encoded.
    target: str
    headers: Headers
    #: The upstream key, if it is the route's and not the caller's.
    held_key: str = ""

    def conceal(self, body: bytes) -> bytes:
        """An error may repeat the key that it was sent, which the caller must not learn."""
        return body.replace(self.held_key.encode(), b"[credential]") if self.held_key else body


def address(exchange: Exchange, route: Route, via: str) -> Call:
    """Raises `ApiError` if the route holds the upstream's key and the caller may not use it."""
    request, journal = exchange.request, exchange.journal
    journal.about.route = route.name
    if route.conversation:
        journal.about.conversation = route.conversation
    target = f"{exchange.path}?{exchange.query}" if exchange.query else exchange.path
    call = Call(route, request.method, target, end_to_end(request.headers))
    call.headers.add("Via", via)
    if route.api_key_env:
        call.held_key = credentials.held_key(route, exchange.credentials)
        journal.secrets.append(call.held_key)
        call.headers.popall("Authorization", None)
        call.headers.popall("api-key", None)
        call.headers["x-api-key"] = call.held_key
    return call


def end_to_end(headers: Mapping[str, str]) -> Headers:
    """The headers that are not about one connection, and not the proxy's own."""
    skipped = _HOP_BY_HOP
    if (named := headers.get("Connection", "").lower()) not in ("", "keep-alive", "close"):
        skipped = skipped.union(name.strip() for name in named.split(","))
    return Headers(
        [
            (name, value)
            for name, value in headers.items()
            if (lower := name.lower()) not in skipped and not lower.startswith("x-think")
        ]
    )

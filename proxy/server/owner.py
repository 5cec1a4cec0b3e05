"""Whose hidden rounds a request may read and write."""

from proxy.core.history.keys import digest
from proxy.core.policy.routes import Route
from proxy.core.wire.errors import ApiError
from proxy.server.exchange import Exchange


def owner_of(exchange: Exchange, route: Route) -> bytes:
    """A digest that is part of every key in the store, and so of the stored format.

    Each kind has a first part of its own, so no credential can pass for a route or a header.
    """
    kind, _, header = route.owner.partition(":")
    if kind == "credential":
        return _digest("scope", route.conversation, *exchange.credentials)
    if kind == "route":
        return _digest("route", route.conversation, route.name)
    return _digest("header", route.conversation, route.name, _value(exchange, route, header))


def _value(exchange: Exchange, route: Route, header: str) -> str:
    """Without it, callers would share thoughts. With two, one may be the caller's own choice."""
    values = [value.strip() for value in exchange.request.headers.getall(header, ())]
    if len(values) == 1 and values[0]:
        return values[0]
    fault = "has it more than once" if len(values) > 1 else "has no value for it"
    raise ApiError(
        400,
        f"route {route.name} tells callers apart by the header {header}, and this request {fault}. "
        "Have the gateway in front set it, or change the route's owner.",
    )


def _digest(*parts: str) -> bytes:
    return digest(*[part.encode("utf-8", "surrogateescape") for part in parts])

"""Whose hidden rounds a request may read and write."""

from proxy.core.history.keys import digest
from proxy.core.policy.routes import Route
from proxy.server.exchange import Exchange


def owner_of(exchange: Exchange, route: Route) -> bytes:
    """A digest that is part of every key in the store, and so of the stored format."""
    parts = (route.conversation, *exchange.credentials)
    return digest(b"scope", *[part.encode("utf-8", "surrogateescape") for part in parts])

"""`POST /think/outcomes`: an app or a help desk says how a conversation went."""

import asyncio
import hmac
from functools import partial
from time import monotonic
from typing import NamedTuple

from proxy.config.schema import is_loopback
from proxy.core.policy.routes import DEFAULT, Route
from proxy.core.wire.codec import dumps, loads_or_none
from proxy.core.wire.errors import ApiError
from proxy.engine import aliases
from proxy.engine.outbox import Outbox, Ticket
from proxy.engine.outcomes import new_outcome
from proxy.engine.redact import Redaction, without_secrets
from proxy.server import Services, credentials
from proxy.server.exchange import Exchange, Headers, body_chunks

PATHS = ("/think/outcomes", "/think/outcomes/")
_MOST_MB = 1 / 16
_PATIENCE_SECONDS = 10
_EXAMPLE = 'Send JSON such as {"conversation": "ticket-1", "success": true, "reason": "solved"}.'
_BEYOND_LOOPBACK = (
    "the proxy listens beyond loopback and route {} has no proxy keys, so an outcome needs the "
    "admin token as its API key. Set THINK_PROXY_ADMIN_TOKEN, or name a route that has keys."
)


class _Posted(NamedTuple):
    conversation: str | None
    user_id: str | None
    success: bool
    reason: str | None


async def serve(services: Services, exchange: Exchange, named_route: Route | None) -> None:
    request, config = exchange.request, exchange.config
    route = named_route or config.routes[DEFAULT]
    admits = partial(_admits, exchange)
    if not admits(route):
        if route.proxy_key_env:
            raise credentials.refusal(route, request.headers)
        raise ApiError(401, _BEYOND_LOOPBACK.format(route.name))
    if request.method != "POST":
        raise ApiError(405, f"outcomes are posted. {_EXAMPLE}")
    if "Origin" in request.headers:  # or any site could write to a proxy on its visitor's machine
        raise ApiError(403, "a web page may not post outcomes. Post them from your server.")
    credentials.owner_of(exchange, route)  # refuses a request without the route's owner header

    # A line with no route counts on every route, so only a caller who may use them all writes one.
    is_for_all = not named_route and all(map(admits, config.routes.values()))
    covered = config.routes.values() if is_for_all else [route]
    owners = [credentials.logged_owner(exchange, each) for each in covered]

    parts = [part async for part in body_chunks(exchange, "an outcome's limit in MB", _MOST_MB)]
    posted = _read(b"".join(parts))
    outcome = new_outcome(
        posted.conversation and without_secrets(posted.conversation, exchange.secrets),
        posted.success,
        posted.reason,
        source="api",
        route=None if is_for_all else route.name,
        owner=next(filter(None, owners), None),
        user=aliases.of_user(posted.user_id),
    )
    ticket = services.outbox.put(outcome, Redaction(exchange.secrets, config.redact), [])
    if not await _is_written(services.outbox, ticket):
        raise ApiError(503, "the outcome is not in the log yet, which is failing or slow.")
    answer = dumps({"id": outcome.id, "route": outcome.route})
    await exchange.reply(200, Headers({"Content-Type": "application/json"}), answer)


async def _is_written(outbox: Outbox, ticket: Ticket) -> bool:
    """A turn's reply gives up on a slow log sooner. Here the line is all that was asked for."""
    deadline = monotonic() + _PATIENCE_SECONDS
    await outbox.wait(ticket)
    while not ticket.done and monotonic() < deadline:
        await asyncio.sleep(0.05)
    return ticket.done and not any(note.startswith("log_write") for note in ticket.losses)


def _admits(exchange: Exchange, route: Route) -> bool:
    given = [*exchange.credentials, *filter(None, [exchange.proxy_key])]
    token = exchange.config.admin_token.encode(errors="replace")
    if token and any(hmac.compare_digest(each.encode(errors="replace"), token) for each in given):
        return True
    if route.proxy_key_env:
        return credentials.has_proxy_key(route, given)
    # An edit of `host` takes effect at the next start, so the socket is asked too.
    own_address = exchange.request.get_extra_info("sockname", ("",))[0]
    return is_loopback(exchange.config.host) and is_loopback(own_address)


def _read(body: bytes) -> _Posted:
    fields = loads_or_none(body.removeprefix(b"\xef\xbb\xbf"))
    if type(fields) is not dict:
        raise ApiError(400, f"the body is not a JSON object. {_EXAMPLE}")
    # A name comes to the proxy in a header, which loses the spaces around it. A user's id does not.
    conversation, user_id = _id(fields.get("conversation")).strip(), _id(fields.get("user_id"))
    if not conversation and not user_id.strip():
        raise ApiError(400, f"give conversation or user_id, as text. {_EXAMPLE}")
    if type(success := fields.get("success")) is not bool:
        raise ApiError(400, f"success must be true or false, without quotes. {_EXAMPLE}")
    if not isinstance(reason := fields.get("reason"), str | None):
        raise ApiError(400, f"reason must be text. {_EXAMPLE}")
    return _Posted(conversation or None, user_id or None, success, reason)


def _id(value: object) -> str:
    """An id is often a number."""
    return str(value) if type(value) in (str, int) else ""

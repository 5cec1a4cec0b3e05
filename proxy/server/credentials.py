"""Who a caller is: its credentials, whether it may use a route's own, and whose rounds it finds."""

import hmac
import os
import re
from collections.abc import Mapping
from functools import lru_cache

from aiohttp import web

from proxy.core.history.digests import digest
from proxy.core.policy.routes import Route
from proxy.core.wire.errors import ApiError
from proxy.engine import aliases
from proxy.server.exchange import Exchange

#: Every header in which a caller proves who it is.
HEADERS = (
    "Authorization",
    "x-api-key",
    "api-key",
    "X-Amz-Content-SHA256",
    "X-Amz-Date",
    "X-Amz-Security-Token",
)
#: Where gateways take a key of their own. The proxy only tells callers apart by these.
_GATEWAY_HEADERS = (
    "ocp-apim-subscription-key",  # Azure API Management
    "apikey",  # Kong, APISIX
    "x-apikey",  # Apigee
    "x-goog-api-key",
    "x-gravitee-api-key",
    "cf-aig-authorization",  # Cloudflare
    "helicone-auth",
    "x-litellm-api-key",
    "x-portkey-api-key",
    "x-portkey-virtual-key",
    "x-bf-vk",  # Bifrost
    "x-ai-gateway-api-key",  # Vercel
)
_GATEWAY_PARAMETERS = ("subscription-key", "apikey")
_BEARER = re.compile(r"(?i)^bearer ")
#: Tokens that are refreshed within a conversation.
_EXPIRING = re.compile(
    r"ya29\."  # Google's
    r"|eyJ[\w-]+\.[\w-]+\.[\w-]*$"  # a JSON web token, as Entra's
    r"|sk-ant-oat"  # Anthropic's OAuth and federated ones
    r"|bedrock-api-key-|ASIA[A-Z0-9]{16}$"  # AWS's short-term keys
)
_VERTEX_PROJECT = re.compile(r"/projects/([^/]+)/locations/")
_ACCESS_KEY_ID = re.compile(r"Credential=([^/]*)")


def presented(headers: Mapping[str, str]) -> list[str]:
    """The caller's credentials. The same key in any of the headers is one credential."""
    keys = {headers.get("x-api-key", "").strip(), headers.get("api-key", "").strip()}
    token = headers.get("Authorization", "").strip()
    if token[:7].lower() == "bearer ":
        token = token[7:].strip()
    elif is_signed(headers):
        # A signature differs on every request. Its access key id stands for it, if nothing else
        # does, and a client that can only sign may give its proxy key that way.
        found = _ACCESS_KEY_ID.search(token)
        token = found[1] if found and not any(keys) else ""
    return sorted({*keys, token} - {""})


def gateway_keys(request: web.BaseRequest) -> list[str]:
    """They count beside any credential, which may be a dummy, or one that all callers share."""
    headers = request.headers
    given = [key for name in _GATEWAY_HEADERS if name in headers for key in headers.getall(name)]
    if request.query_string:
        given += [key for name in _GATEWAY_PARAMETERS for key in request.query.getall(name, ())]
    return sorted({_BEARER.sub("", key).strip() for key in given} - {""})


def query_secrets(query: str) -> list[str]:
    """Gateway keys as the query spells them, escapes and all. An error may repeat the URL."""
    pairs = (pair.partition("=") for pair in query.split("&"))
    return [value for name, _, value in pairs if value and name in _GATEWAY_PARAMETERS]


def is_signed(headers: Mapping[str, str]) -> bool:
    return headers.get("Authorization", "").startswith("AWS4-")


def are_anthropics(given: list[str]) -> bool:
    """Whether there are credentials, and each is a key or a token for Anthropic's own API."""
    return bool(given) and all(each.startswith("sk-ant-") for each in given)


def signature_secrets(headers: Mapping[str, str]) -> list[str]:
    """What a signed request brings beside its access key id, and an error might repeat."""
    if not is_signed(headers):
        return []
    signature = headers["Authorization"].rpartition("=")[2]
    return [secret for secret in (signature, headers.get("X-Amz-Security-Token")) if secret]


def has_proxy_key(route: Route, given: list[str]) -> bool:
    allowed = [_bytes(key.strip()) for key in os.environ[route.proxy_key_env].split(",")]
    return any(hmac.compare_digest(_bytes(mine), key) for mine in given for key in allowed)


def refusal(route: Route, headers: Mapping[str, str]) -> ApiError:
    message = f"route {route.name} needs one of its proxy keys as the API key."
    if is_signed(headers):
        message += " A client that signs can end its base URL in /proxy-key/KEY."
    return ApiError(401, message)


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def owner_of(exchange: Exchange, route: Route) -> bytes:
    """A digest that is part of every key in the store, and so of the stored format.

    An API key is its own owner. Tokens that expire share one for each route and Vertex project.
    """
    if route.owner != "credential" or route.proxy_key_env:
        return credential_of(exchange, route)
    project = _VERTEX_PROJECT.search(exchange.endpoint.path)
    # Vertex takes no API key, so a key there is a gateway's.
    lasting = [
        each
        for each in exchange.credentials
        if not _EXPIRING.match(each) and (not project or each.startswith("sk-"))
    ]
    if lasting == exchange.credentials:
        return credential_of(exchange, route)
    shared = (route.conversation, route.name, project[1] if project else "")
    return _owner_digest("tokens", *shared, *sorted({*lasting, *exchange.gateway_keys}))


def credential_of(exchange: Exchange, route: Route) -> bytes:
    """As `owner_of`, but each token stands for itself.

    Each kind has a first part of its own, so no credential can pass for a route or a header.
    """
    kind, _, header = route.owner.partition(":")
    if kind == "credential":
        keys = sorted({*exchange.credentials, *exchange.gateway_keys})
        return _owner_digest("scope", route.conversation, *keys)
    if kind == "route":
        return _owner_digest("route", route.conversation, route.name)
    return _owner_digest(
        "header", route.conversation, route.name, _owner_header(exchange, route, header)
    )


def anonymity_warning(exchange: Exchange, route: Route) -> str:
    """Empty unless this caller shares its owner with every other that has no known credential."""
    is_known = exchange.credentials or exchange.gateway_keys or route.conversation
    is_private = exchange.config.flags.get("command_key_env")  # as under `run`, with one caller
    if is_known or is_private or route.owner != "credential":
        return ""
    return (
        f"warning: route {route.name}: a request has no credential that the proxy knows, and all "
        "such callers can get each other's thoughts. If their key is in another header, set "
        'owner = "header:NAME". If they trust each other, as on a local server, this is harmless.'
    )


def logged_owner(exchange: Exchange, route: Route) -> str | None:
    """The log's `owner`. Only a header gives one: tokens are refreshed, and routes are logged."""
    kind, _, header = route.owner.partition(":")
    values = exchange.request.headers.getall(header, ()) if kind == "header" else ()
    return aliases.of_owner(values[0]) if len(values) == 1 and values[0].strip() else None


def _owner_header(exchange: Exchange, route: Route, header: str) -> str:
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


@lru_cache(maxsize=256)
def _owner_digest(*parts: str) -> bytes:
    return digest(*map(_bytes, parts))

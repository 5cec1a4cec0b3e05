"""Where a caller's request goes upstream, and with which headers."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from yarl import URL

from proxy.config import clouds
from proxy.config.clouds import Cloud
from proxy.core.policy.routes import Route
from proxy.core.wire.errors import ApiError
from proxy.engine.redact import CREDENTIAL
from proxy.platforms.aws_signing import AwsSigner
from proxy.server import credentials
from proxy.server.exchange import Exchange, Headers

#: The headers that are about one connection, and the proxy's own.
_NOT_PASSED_ON = re.compile(
    "connection|expect|host|keep-alive|proxy-(?:authenticate|authorization|connection)"
    "|te|trailer|transfer-encoding|upgrade|x-think.*",
    re.IGNORECASE,
)
_REQUEST_IDS = ("request-id", "x-amzn-requestid", "apim-request-id")


@dataclass(slots=True)
class Outgoing:
    """Where a request goes, and with which headers."""

    route: Route
    method: str
    #: The path and query, still percent-encoded.
    target: str
    headers: Headers
    #: Sending it twice creates nothing twice, as it could with a file or a batch.
    repeatable: bool = False
    #: The route's own credentials that it carries, which the caller must not learn.
    held: list[str] = field(default_factory=list)
    #: The AWS service that the proxy signs it for, if it does.
    aws_service: str = ""
    #: Leaves a note on the turn that it belongs to.
    note: Callable[[str], None] = lambda _: None

    @property
    def signed_by_caller(self) -> bool:
        return not self.aws_service and credentials.is_signed(self.headers)

    def conceal(self, body: bytes) -> bytes:
        """An error may repeat what it was sent. Some JSON writers escape each slash in it."""
        for secret in self.held:
            for form in (secret, secret.replace("/", r"\/")):
                body = body.replace(form.encode(), CREDENTIAL.encode())
        return body

    async def sign(self, signer: AwsSigner, body: bytes, secrets: list[str]) -> None:
        """Sign it for this body, and add to `secrets` what that took. Raises `ApiError`."""
        base = URL(self.route.upstream)
        self.headers["Host"] = base.host_port_subcomponent or ""
        url = str(base).rstrip("/") + self.target
        scope = (self.aws_service, clouds.aws_region(self.route))
        signature = await signer.sign(self.method, url, self.headers, body, scope)
        self.headers.update(signature.headers)
        new = [secret for secret in signature.secrets if secret not in self.held]
        self.held += new
        secrets += new


def address(exchange: Exchange, route: Route, via: str) -> Outgoing:
    """Raises `ApiError` if the caller may not use the route, or means to reach another cloud."""
    request, journal, endpoint = exchange.request, exchange.journal, exchange.endpoint
    journal.entry.route = route.name
    journal.entry.owner = credentials.logged_owner(exchange, route)
    if route.conversation:
        journal.entry.conversation, journal.entry.named = route.conversation, True
    if cloud := clouds.cloud_of(route):
        _check_cloud(exchange, route, cloud)
    elif len(endpoint.clouds) == 1:
        cloud = endpoint.clouds[0]
    if cloud:
        journal.entry.provider = cloud.provider
    path = upstream_path(endpoint.path, route.upstream, cloud)
    target = f"{path}?{exchange.query}" if exchange.query else path
    outgoing = Outgoing(route, request.method, target, end_to_end(request.headers))
    outgoing.repeatable = endpoint.purpose != "other"
    outgoing.note = journal.note
    outgoing.headers.add("Via", via)
    if route.proxy_key_env:
        _use_routes_credential(exchange, outgoing, cloud)
    return outgoing


def upstream_path(path: str, upstream: str, cloud: Cloud | None) -> str:
    """A cloud's `/anthropic` may be in the upstream, the caller's base URL, both or neither."""
    if path.startswith("/anthropic/") and urlsplit(upstream).path.endswith("/anthropic"):
        return path.removeprefix("/anthropic")
    # On AWS's hosts, the other paths under /v1 belong to OpenAI's API.
    start = "/v1/" if cloud is clouds.FOUNDRY else "/v1/messages"
    if cloud and cloud.prefix and path.startswith(start) and not urlsplit(upstream).path:
        return cloud.prefix + path
    return path


def _check_cloud(exchange: Exchange, route: Route, cloud: Cloud) -> None:
    """A request brings its cloud's credential along, which no other service may get."""
    if service := _other_service(exchange, route, cloud):
        raise ApiError(
            400,
            f"this request is for {service}, but the upstream of route {route.name} is "
            f"{cloud.title}. Set `upstream` to the endpoint that the client would use without "
            "the proxy.",
        )


def _other_service(exchange: Exchange, route: Route, cloud: Cloud) -> str:
    """Whom the request is meant for, if its path or its credential shows that it is not `cloud`."""
    by_path = exchange.endpoint.clouds
    if by_path and cloud not in by_path:
        return " or ".join(each.title for each in by_path)
    if credentials.is_signed(exchange.request.headers):
        return "" if cloud.aws_service else "AWS"
    if by_path or route.proxy_key_env:  # the cloud's own client, or a credential that is dropped
        return ""
    if cloud.third_party and credentials.are_anthropics(exchange.credentials):
        return clouds.ANTHROPIC.title
    return ""


def _use_routes_credential(exchange: Exchange, outgoing: Outgoing, cloud: Cloud | None) -> None:
    request, route = exchange.request, outgoing.route
    for name in credentials.HEADERS:
        outgoing.headers.popall(name, None)
    in_url = exchange.proxy_key
    if in_url and credentials.has_proxy_key(route, [in_url]):
        # It alone says who the caller is. The headers' credentials are dropped, and may change.
        exchange.credentials = [in_url]
    elif not credentials.has_proxy_key(route, exchange.credentials):
        # A browser's preflight and a client's probe carry no key. They go on without one.
        if request.method in ("OPTIONS", "HEAD") and not request.body_exists:
            return
        raise credentials.refusal(route, request.headers)
    if route.auth == "aws":
        # Where neither the host nor the path tells, it is Messages on AWS, which Mantle serves.
        outgoing.aws_service = (cloud and cloud.aws_service) or clouds.MANTLE.aws_service
        return
    if not route.api_key_env:  # an upstream that needs no key, such as a local server
        return
    key = os.environ[route.api_key_env].strip()
    name, value = exchange.endpoint.key_header(key)
    outgoing.headers[name] = value
    outgoing.held.append(key)
    exchange.secrets.append(key)


def request_id(headers: Mapping[str, str]) -> str | None:
    """The upstream's name for a request. Anthropic's own comes before a cloud's."""
    return next((headers[name] for name in _REQUEST_IDS if name in headers), None)


def end_to_end(headers: Mapping[str, str]) -> Headers:
    """The headers that are not about one connection, and not the proxy's own."""
    passed = Headers(headers)
    for name in filter(_NOT_PASSED_ON.fullmatch, headers):
        passed.popall(name, None)
    for name in headers.get("Connection", "").split(","):
        passed.popall(name.strip(), None)
    return passed

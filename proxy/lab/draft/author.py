"""One question to the user's own model, straight to the upstream that its route names.

The SDK's client gets the one credential that belongs there. For a cloud it signs in as an app's
would, unless the route holds a key.
"""

import os
import re
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import anthropic
from anthropic.types import Message

from proxy import extras
from proxy.config import Config, clouds
from proxy.config.clouds import ANTHROPIC, Cloud, cloud_of
from proxy.config.schema import is_loopback
from proxy.core.policy import routes
from proxy.core.policy.routes import Route
from proxy.core.turn.entry import VERSION, Refusal, RoundDetail, TurnEntry, Usage
from proxy.core.wire.codec import Json
from proxy.core.wire.errors import ApiError
from proxy.core.wire.usage import billed
from proxy.engine.redact import SHORTEST_SECRET
from proxy.errors import UserError
from proxy.lab.draft import MAX_TOKENS
from proxy.server.upstream import tls_context

# Bedrock takes the SDK's own API version only for Claude 4.7 and later, and these for any model.
_BEDROCK_VERSION = "bedrock-2023-05-31"
_MANTLE_VERSION = {"anthropic-version": "2023-06-01"}

CloudClient = (
    anthropic.AnthropicBedrock
    | anthropic.AnthropicBedrockMantle
    | anthropic.AnthropicVertex
    | anthropic.AnthropicFoundry
)


@dataclass(frozen=True, slots=True)
class Answer:
    text: str = ""
    #: As the API gives it: `input_tokens`, `output_tokens` and so on.
    usage: Json = field(default_factory=dict)
    #: The stream broke before its end, which is where the output tokens are counted.
    broke_off: bool = False
    #: These decide its price. Each is as in the log.
    provider: str | None = None
    region: str | None = None
    refusal: Refusal | None = None

    def as_turn(self, model: str) -> TurnEntry:
        """A turn of one round, to be priced like those that pass through the proxy."""
        turn = TurnEntry(VERSION, datetime.now(UTC), "", model=model, rounds=1)
        turn.provider, turn.region, turn.refusal = self.provider, self.region, self.refusal
        turn.usage = Usage(**billed([self.usage]))
        stop_reason = "refusal" if self.refusal else None
        turn.round_details = (RoundDetail(usage=self.usage, stop_reason=stop_reason),)
        return turn


class NoAnswer(UserError):
    """The model gave no whole answer. `partial` is what did arrive, and was billed."""

    def __init__(self, message: str, partial: Answer) -> None:
        super().__init__(message)
        self.partial = partial


class TooLong(NoAnswer):
    """The answer reached `max_tokens`."""


class Refused(NoAnswer):
    """The model declined. Tell the user, and don't ask again in these or other words."""


class Author:
    """The model that writes for the user. Making one checks the route and the key, for free."""

    def __init__(self, config: Config, model: str, route: str = "") -> None:
        """With no `route` named, the model picks it, as for a request."""
        self.model = model
        try:
            named = routes.named(config.routes, route) if route else None
        except ApiError as error:
            raise UserError(f"--route: {error}") from None
        self.route = named or routes.for_model(config.routes, model)
        self._client = _connect(self.route)
        is_bedrock = cloud_of(self.route) is clouds.BEDROCK
        self._more_fields = {"anthropic_version": _BEDROCK_VERSION} if is_bedrock else None

    def ask(self, prompt: str, *, system: str = "", max_tokens: int = MAX_TOKENS) -> Answer:
        """Blocks until the answer is whole. Raises `NoAnswer` if it never is."""
        message: Message | None = None
        answered = False
        try:
            # Streamed, since the SDK refuses a plain request that might take over ten minutes.
            with self._client.messages.stream(
                model=self.model,
                max_tokens=max_tokens,
                system=_encodable(system) or anthropic.omit,
                messages=[{"role": "user", "content": _encodable(prompt)}],
                extra_body=self._more_fields,
            ) as stream:
                answered = True
                for _ in stream:
                    message = stream.current_message_snapshot
        except anthropic.APIError as error:
            raise NoAnswer(self._explain(error), self._answer(message)) from None
        except Exception as error:
            if not answered:  # each cloud's library has errors of its own for a failed sign-in
                problem = f"cannot sign in to {self.route.upstream}: {error}"
                raise NoAnswer(problem, Answer()) from None
            # The SDK has no error of its own for events that are malformed or out of order.
            problem = f"{self.route.upstream} sent a stream that is not the Messages API's."
            raise NoAnswer(problem, self._answer(message)) from None
        return self._whole(message, max_tokens)

    def _whole(self, message: Message | None, max_tokens: int) -> Answer:
        answer = self._answer(message)
        if message is None:
            problem = f"{self.route.upstream} sent no message. Is it a Messages API server?"
        elif message.stop_reason == "refusal":
            details = message.to_dict(warnings=False).get("stop_details")
            said = "".join(f" {words}" for words in (details, answer.text) if words)
            raise Refused(f"{self.model} refused.{said}", answer)
        elif message.stop_reason == "max_tokens":
            problem = f"the answer of {self.model} was cut off at the limit of {max_tokens} tokens."
            raise TooLong(problem, answer)
        elif message.stop_reason != "end_turn":
            reason = message.stop_reason or "the stream ended early"
            problem = f"the answer of {self.model} was cut off: {reason}."
        elif not answer.text.strip():
            problem = f"{self.model} answered with no text."
        else:
            return answer
        raise NoAnswer(problem, answer)

    def _explain(self, error: anthropic.APIError) -> str:
        upstream = self.route.upstream
        if isinstance(error, anthropic.APIStatusError):
            inner = error.body.get("error") if isinstance(error.body, dict) else None
            said = inner.get("message") if isinstance(inner, dict) else None
            # An error inside a stream comes with the stream's status.
            what = "broke off" if error.status_code == 200 else f"answered {error.status_code}"
            text = f"{upstream} {what}: {said or error.message}"
        else:
            text = f"the connection to {upstream} failed: {error.__cause__ or error}"
        # Some servers repeat a key that they reject. A dummy key such as `x` is no secret.
        key = (
            getattr(self._client, "api_key", None)
            or getattr(self._client, "access_token", None)
            or ""
        )
        return (text.replace(key, "[key]") if len(key) >= SHORTEST_SECRET else text)[:1000]

    def _answer(self, message: Message | None) -> Answer:
        if message is None:
            return Answer()
        text = "".join(block.text for block in message.content if block.type == "text")
        usage = message.usage.to_dict(exclude_none=True, warnings=False) if message.usage else {}
        category = getattr(message.stop_details, "category", None)
        return Answer(
            _encodable(text),
            usage,
            broke_off=message.stop_reason is None,
            provider=(cloud_of(self.route) or ANTHROPIC).provider,
            region=self._client.region if type(self._client) is anthropic.AnthropicVertex else None,
            refusal=Refusal(category) if message.stop_reason == "refusal" else None,
        )


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which can be neither sent nor saved as UTF-8."""
    return text.encode("utf-8", "replace").decode()


class NoKey(UserError):
    pass


def _connect(route: Route) -> anthropic.Anthropic | CloudClient:
    """Sends nothing yet. Raises `UserError` if the route lacks a key or can't be used."""
    # Like the proxy itself, talk to the configured upstream and to nobody else.
    http = anthropic.DefaultHttpxClient(verify=_trust(route), follow_redirects=False)
    held = _checked(_held_key(route)) if route.api_key_env else None
    cloud = cloud_of(route)
    if cloud and cloud is not ANTHROPIC:
        try:
            return _cloud_client(route, cloud, held, open_telemetry=False, http_client=http)
        except (anthropic.AnthropicError, ValueError) as error:  # these name the variable to set
            raise UserError(f"route {route.name} goes to {cloud.title}: {error}") from None
    if route.auth == "aws":
        raise UserError(f"route {route.name} goes to AWS. Say to which service, with `platform`.")
    if route.proxy_key_env and not held:  # the proxy gives this upstream no key either
        held = "none"
    return anthropic.Anthropic(
        base_url=route.upstream,
        api_key=held or _checked(_users_key(route)),
        open_telemetry=False,
        http_client=http,
        default_headers=_only_credential(held) if held else None,
    )


def _checked(key: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):  # the HTTP library's own error would show the key
        raise UserError("the API key holds a space or a character that no key has. Copy it again.")
    return key


def _held_key(route: Route) -> str:
    if key := os.environ.get(route.api_key_env, "").strip():
        return key
    raise UserError(
        f"route {route.name}: api_key_env: the variable that it names is not set. Export it."
    )


def _users_key(route: Route) -> str:
    names = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    key = next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")
    if not key:
        raise NoKey(
            f"there is no key for {route.upstream}. Set ANTHROPIC_API_KEY, to any word if that "
            "server needs none."
        )
    # A key that was exported beside another service's address is that service's key. An address
    # on this machine is taken for the proxy itself, which passes the key on.
    try:
        other = urlsplit(os.environ.get("ANTHROPIC_BASE_URL", "")).hostname
    except ValueError:
        other = None
    if other and not is_loopback(other) and other != urlsplit(route.upstream).hostname:
        raise UserError(
            f"ANTHROPIC_BASE_URL names {other}, so your key may not be meant for {route.upstream}. "
            "Name that server with --upstream, or unset the variable."
        )
    return key


def _only_credential(key: str) -> dict[str, str]:
    """The SDK adds `ANTHROPIC_CUSTOM_HEADERS`, where a credential would displace a held key."""
    lines = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    names = [line.partition(":")[0].strip() for line in lines]
    values = {"authorization": f"Bearer {key}", "x-api-key": key, "api-key": key}
    return {name: values[name.lower()] for name in names if name.lower() in values}


def _trust(route: Route) -> ssl.SSLContext | bool:
    try:
        return tls_context(route)
    except OSError as error:
        reason = f"cannot use {route.ca_file}: {error.strerror}"
        raise UserError(f"ca_file: {reason}. Name a PEM file.") from None


def _cloud_client(route: Route, cloud: Cloud, key: str | None, **options: Any) -> CloudClient:
    """Raises `ValueError`, or the SDK's error, if a package or a setting is missing."""
    host = route.upstream.removesuffix(cloud.prefix)
    region = clouds.aws_region(route) or None
    if cloud is clouds.BEDROCK:
        _need("boto3", "bedrock")
        return anthropic.AnthropicBedrock(base_url=host, api_key=key, aws_region=region, **options)
    if cloud is clouds.MANTLE:
        _need("boto3", "bedrock")
        url = host + cloud.prefix
        return anthropic.AnthropicBedrockMantle(
            base_url=url, api_key=key, aws_region=region, default_headers=_MANTLE_VERSION, **options
        )
    if cloud is clouds.VERTEX:
        if key is None:
            _need("google.auth", "vertex")
        if key and not os.environ.get("ANTHROPIC_VERTEX_PROJECT_ID"):
            raise ValueError("set ANTHROPIC_VERTEX_PROJECT_ID.")
        url = host.removesuffix("/v1") + "/v1"
        return anthropic.AnthropicVertex(base_url=url, access_token=key, **options)
    if cloud is clouds.FOUNDRY:
        return anthropic.AnthropicFoundry(base_url=host + cloud.prefix, api_key=key, **options)
    raise ValueError("asking a model there for a policy is not supported. Use another route.")


def _need(module: str, extra: str) -> None:
    # `find_spec` raises if the module's parent is missing too.
    if not find_spec(module.partition(".")[0]) or not find_spec(module):
        command = extras.install_command(f"anthropic[{extra}]")
        raise ValueError(f"its client needs more packages. Run: {command}")

"""Anthropic's own API, also under a prefix as on Foundry and Bedrock Mantle.

Its `Endpoint` says what a path is for. The other platforms extend it where their bytes differ.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from multidict import MultiMapping

from proxy.config.clouds import CLOUDS, Cloud
from proxy.core.wire import sse
from proxy.core.wire.codec import Json
from proxy.core.wire.errors import Failure
from proxy.core.wire.request import Request

#: The proxy changes `messages` and `count` requests, and only relays any `other`.
Purpose = Literal["messages", "count", "other"]


class StreamDecoder(Protocol):
    """Turns one round's stream into server-sent events."""

    def feed(self, chunk: bytes) -> bytes:
        """The events that this chunk completes, which may be none."""

    def check(self, *, ended: bool) -> None:
        """Raises `ApiError` if the stream is damaged, or has `ended` too early."""


class Endpoint:
    """Anthropic's own shape, which needs no converting. Another platform overrides what differs.

    Each request gets its own.
    """

    #: The clouds that serve such a path. Empty if any service might.
    clouds: tuple[Cloud, ...] = ()
    stream_type = "text/event-stream"
    #: Why a call of a model gets no thinking here. Empty for any other request.
    only_relayed = ""

    def __init__(self, path: str, purpose: Purpose = "other", model: str = "") -> None:
        #: As the platform spells it, and still percent-encoded.
        self.path = path
        self.purpose = purpose
        #: The model's name, if the path has it.
        self.model = model

    @property
    def region(self) -> str | None:
        """Where the call is served, if the path says."""
        return None

    def key_header(self, key: str) -> tuple[str, str]:
        """The header that brings the upstream a key, and its value."""
        return "x-api-key", key

    def read_request(self, body: bytes) -> Request:
        return Request(body)

    def ask_for_beta(
        self, beta: str, request: Request, headers: MultiMapping[str]
    ) -> dict[str, str]:
        """Add it to the request, or return the headers to set. The caller's own betas stay."""
        given = ",".join(filter(None, headers.getall("anthropic-beta", [])))
        if beta in [name.strip() for name in given.split(",")]:
            return {}
        return {"anthropic-beta": f"{given},{beta}" if given else beta}

    def write_request(self, body: bytes) -> bytes:
        """A round's body, as the upstream takes it."""
        return body

    def side_request(self, target: str, model: str, fields: Json) -> tuple[str, Json]:
        """The path and fields of an unstreamed request of the proxy's own, given a turn's path."""
        return target, {"model": model, **fields}

    def stream_decoder(self) -> StreamDecoder | None:
        """A decoder for the next round's stream, unless that is server-sent events already."""
        return None

    def write_stream(self, events: bytes) -> bytes:
        """Whole server-sent events, as the caller reads them."""
        return events

    def turn_headers(self, rounds: Sequence[Mapping[str, str]], reply: bytes) -> dict[str, str]:
        """Headers for a changed JSON reply, where the last round's would be wrong."""
        return {}

    def turn_reply(self, rounds: Sequence[bytes], reply: bytes) -> bytes:
        """A JSON reply, with what the caller may know of all that the platform said beside it."""
        return reply

    def read_error(self, status: int, body: bytes) -> bytes:
        """An upstream error in Anthropic's shape. It keeps every word, for the core to search."""
        return body

    def write_error(self, failure: Failure) -> tuple[dict[str, str], bytes]:
        """The headers and the body of an error whose words are the proxy's."""
        retry = "true" if failure.retry else "false"
        return {"Content-Type": "application/json", "x-should-retry": retry}, failure.body

    def ping(self) -> bytes:
        """What keeps a silent stream open."""
        return self.write_stream(sse.PING)


#: Some clients add `/v1` to their base URL and some expect it there, so a path may hold it once,
#: twice or not at all.
_VERSIONED = re.compile(r"(.*?)(?:/{1,2}v1){1,2}/{1,2}((?:messages|models|files)(?:/.*)?)")
_UNVERSIONED = re.compile(
    r"(/anthropic|)/{1,2}(messages(?:/.*)?|files(?:/.*)?|models(?:/claude[^/]*)?)"
)
_UNDER_ANTHROPIC = tuple(cloud for cloud in CLOUDS.values() if cloud.prefix == "/anthropic")
_OTHER_API = re.compile(r"/(?:completions|responses|v1/complete)/?$")

_BATCH = "a batch's requests run later, where the proxy cannot answer a think call"


def match(method: str, path: str) -> Endpoint:
    prefix = name = ""
    if found := _VERSIONED.fullmatch(path) or _UNVERSIONED.fullmatch(path):
        prefix, name = found[1], found[2].rstrip("/")
        path = f"{prefix}/v1/{name}"
    elif path.startswith("/v1/v1/"):
        path = path.removeprefix("/v1")
    endpoint = Endpoint(path)
    if path.startswith("/anthropic/"):
        endpoint.clouds = _UNDER_ANTHROPIC
    if method != "POST":
        return endpoint
    if name == "messages":
        endpoint.purpose = "messages"
    elif name == "messages/count_tokens":
        endpoint.purpose = "count"
    elif name == "messages/batches":
        endpoint.only_relayed = _BATCH
    elif _OTHER_API.search(path):
        endpoint.only_relayed = "it is not a call of the Messages API"
    return endpoint

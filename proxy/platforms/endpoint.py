"""What a path is for, and how its bytes differ from those of Anthropic's own API."""

from typing import Literal

from proxy.core.wire import sse
from proxy.core.wire.failures import Failure
from proxy.core.wire.request import Request

#: The proxy changes `messages` and `count` requests, and only relays any `other`.
Purpose = Literal["messages", "count", "other"]


class Endpoint:
    """Anthropic's own shape, which needs no converting. Another platform overrides what differs."""

    def __init__(self, purpose: Purpose) -> None:
        self.purpose = purpose

    def read_request(self, body: bytes) -> Request:
        return Request(body)

    def write_request(self, body: bytes) -> bytes:
        """A round's body, as the upstream takes it."""
        return body

    def write_stream(self, events: bytes) -> bytes:
        """Whole server-sent events, as the caller reads them."""
        return events

    def write_error(self, failure: Failure) -> tuple[dict[str, str], bytes]:
        """The headers and the body of an error that the proxy answers with itself."""
        retry = "true" if failure.retry else "false"
        return {"Content-Type": "application/json", "x-should-retry": retry}, failure.body

    def ping(self) -> bytes:
        """What keeps a silent stream open."""
        return sse.PING

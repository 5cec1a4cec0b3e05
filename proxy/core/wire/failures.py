"""Why a round failed, whether trying again could help, and how the caller is told."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from proxy.core.wire import sse
from proxy.core.wire.codec import Json, dumps, loads_or_none
from proxy.core.wire.errors import ApiError

_EVENT_STATUS = {
    "overloaded_error": 529,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "api_error": 500,
}
_THINKING_REJECTED = re.compile(
    rb"cannot be modified|bound to a different conversation|invalid\W+(signature|data)\W+in",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    body: bytes
    retry: bool
    retry_after: float = 0
    #: The `error` event as it arrived, if it came as one.
    event: bytes = b""
    #: The words are the upstream's, not the proxy's.
    relayed: bool = False

    @classmethod
    def of(cls, error: ApiError) -> "Failure":
        return cls(error.status, dumps(error.payload()), error.retry)

    @classmethod
    def from_status(
        cls, status: int, body: bytes, should_retry: str | None, retry_after: float
    ) -> "Failure":
        # The same rule as the official SDKs use for their own retries.
        retry = status in (408, 409, 429) or status >= 500
        if should_retry in ("true", "false"):
            retry = should_retry == "true"
        return cls(status, body, retry, retry_after, relayed=True)

    @classmethod
    def from_event(cls, frame: sse.Frame) -> "Failure":
        failure = cls(400, dumps(frame.data), False, event=frame.raw, relayed=True)
        status = _EVENT_STATUS.get(str(failure.error()["type"]))
        return replace(failure, status=status, retry=True) if status else failure

    def error(self) -> Json:
        """The `error` object of the body, or one that stands for a body in another shape."""
        body = loads_or_none(self.body)
        if isinstance(body, dict) and isinstance(error := body.get("error"), dict):
            return {"type": "api_error", "message": "", **error}
        text = self.body[:300].decode("utf-8", "replace")
        return {"type": "api_error", "message": f"the upstream answered {self.status}: {text}"}

    def as_event(self) -> bytes:
        if self.event:
            return self.event
        body = loads_or_none(self.body)
        rest = body if isinstance(body, dict) else {}
        return sse.encode({**rest, "type": "error", "error": self.error()})

    def rejects_thinking(self) -> bool:
        return (
            self.status == 400
            and b"thinking" in self.body
            and bool(_THINKING_REJECTED.search(self.body))
        )

    def quotes(self, thoughts: list[str]) -> bool:
        """Some servers repeat the request in their errors, and the request holds thoughts."""
        texts = [self.body.decode("utf-8", "replace"), *_strings(loads_or_none(self.body))]
        haystack = "\n".join(texts)
        # Not a short line alone: clients act on errors whose words a thought might share.
        whole = [thought.strip() for thought in thoughts if len(thought) >= 12]
        lines = [line[:40] for thought in whole for line in thought.splitlines() if len(line) >= 40]
        return any(part and part in haystack for part in whole + lines)

    def masked(self) -> "Failure":
        message = f"think-proxy: the upstream answered {self.status}, quoting hidden content."
        error = {"type": str(self.error()["type"])[:40], "message": message}
        return replace(self, body=dumps({"type": "error", "error": error}), event=b"")


def _strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            yield item
        elif isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item

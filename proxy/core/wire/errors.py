"""Errors: the proxy's own, the upstream's, whether trying again could help, and their shape."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from proxy.core.wire import sse
from proxy.core.wire.codec import Json, dumps, loads_or_none
from proxy.core.wire.quoting import is_quoted

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class ApiError(Exception):
    """A failure of the proxy's own, which the caller gets in the API's error shape."""

    def __init__(
        self, status: int, message: str, *, retry: bool | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry = status >= 500 if retry is None else retry
        self.code = code

    def payload(self) -> dict[str, Any]:
        general = "api_error" if self.status >= 500 else "invalid_request_error"
        error: dict[str, Any] = {
            "type": _TYPES.get(self.status, general),
            "message": f"think-proxy: {self}",
        }
        if self.code:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}


def choices(wrong: str, valid: Iterable[str]) -> str:
    """Say what is valid, leading with the likeliest intention."""
    names = sorted(valid)
    close = get_close_matches(wrong.lower(), names, n=1)
    return (f"Did you mean {close[0]}? " if close else "") + f"Valid: {', '.join(names)}."


_EVENT_STATUS = {
    "overloaded_error": 529,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "api_error": 500,
}
_ERROR_TYPE = re.compile(r"\w{1,40}")
#: The SDKs recover by these, so a masked error keeps them.
_RECOVERY_CODES = ("thread_not_found", "thread_unsupported_request")
_RETRIES = 2
_LONGEST_WAIT = 60  # seconds; the SDKs wait no longer on a `retry-after` either
_NAMED_ERROR = re.compile(rb"event: ?error")
_MARKERS_REJECTED = re.compile(rb"cache_control|prompt.caching", re.IGNORECASE)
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
        failure = cls(400, dumps(frame.data), False, relayed=True)
        # The SDKs skip a frame that has no name, and would take the cut reply for a whole one.
        named = _NAMED_ERROR.search(frame.raw)
        failure = replace(failure, event=frame.raw if named else failure.as_event())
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

    def is_worth_a_retry(self, retries_so_far: int) -> bool:
        return self.retry and self.retry_after <= _LONGEST_WAIT and retries_so_far < _RETRIES

    def rejects_thinking(self) -> bool:
        return (
            self.status == 400
            and b"thinking" in self.body
            and bool(_THINKING_REJECTED.search(self.body))
        )

    def rejects_markers(self) -> bool:
        """Bedrock answers 403 for a model or a role that may not cache."""
        return self.status in (400, 403, 422) and bool(_MARKERS_REJECTED.search(self.body))

    def quotes(self, hidden: Iterable[str]) -> bool:
        return is_quoted(self.body, hidden)

    def code(self) -> object:
        """The code that clients recover by, such as `thread_not_found`."""
        details = self.error().get("details")
        return details.get("error_code") if isinstance(details, dict) else None

    def masked(self) -> "Failure":
        message = f"think-proxy: the upstream answered {self.status}, quoting hidden content."
        kind = str(self.error()["type"])
        error: Json = {"type": kind if _ERROR_TYPE.fullmatch(kind) else "api_error"}
        error["message"] = message
        if (code := self.code()) in _RECOVERY_CODES:
            error["details"] = {"error_code": code}
        return replace(self, body=dumps({"type": "error", "error": error}), event=b"")

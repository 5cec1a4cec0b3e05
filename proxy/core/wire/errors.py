"""The proxy's own errors, in the API's shape."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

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

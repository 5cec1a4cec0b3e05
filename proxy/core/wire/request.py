"""A caller's request, decoded no further than the proxy needs."""

from typing import Any

from proxy.core.wire import codec
from proxy.core.wire.blocks import role
from proxy.core.wire.codec import Json, WrongShape
from proxy.core.wire.errors import ApiError

TOO_DEEP = "the request's JSON nests too deeply. Keep it within 500 levels."


class Request:
    """Raises `ApiError` for broken JSON, and `WrongShape` for a body to pass on unchanged."""

    __slots__ = ("fields", "mentions_cache", "messages", "model", "roles", "size")

    def __init__(self, body: bytes) -> None:
        self.size = len(body)
        #: False if the body can't hold a cache marker. Most are near its end, so look from there.
        self.mentions_cache = body.rfind(b'"cache_control"') >= 0
        try:
            self.fields, self.messages = codec.split(body)
            self.roles = [role(message) for message in self.messages]
            self.model: str = self.get("model", str) or ""
        except ValueError as error:
            raise ApiError(400, f"the request body is not valid JSON: {error}") from None
        except RecursionError:
            raise ApiError(400, TOO_DEEP) from None

    def get(self, key: str, kind: type | None = None) -> Any:
        """A top-level field's value, or None."""
        if key not in self.fields:
            return None
        value = self.fields[key] = codec.plain(self.fields[key])
        if kind and value is not None and not isinstance(value, kind):
            raise WrongShape(f"{key} has an unexpected type")
        return value

    def table(self, key: str) -> Json:
        """A top-level field that is an object, or an empty one."""
        return self.get(key, dict) or {}

    @property
    def user_id(self) -> object:
        """`metadata.user_id`, or None."""
        try:
            return self.table("metadata").get("user_id")
        except (ValueError, RecursionError, WrongShape):  # making the plan reports it
            return None

    def continued_id(self) -> str | None:
        """The reply that this request continues, if it goes on with a thread."""
        thread = self.table("thread")
        return str(thread.get("previous_message_id")) if thread.get("type") == "continue" else None

    def release(self) -> None:
        """Let go of the body. A turn can last minutes, and its plan has a copy of its own."""
        self.fields, self.messages = {}, []

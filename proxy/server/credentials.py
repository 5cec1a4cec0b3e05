"""The caller's credentials, and which key goes upstream."""

import hmac
import os
from collections.abc import Mapping

from proxy.core.policy.routes import Route
from proxy.core.wire.errors import ApiError


def presented(headers: Mapping[str, str]) -> list[str]:
    """The caller's credentials. The same key in any of the headers is one credential."""
    keys = {headers.get("x-api-key", "").strip(), headers.get("api-key", "").strip()}
    token = headers.get("Authorization", "").strip()
    if token[:7].lower() == "bearer ":
        token = token[7:].strip()
    return sorted({*keys, token} - {""})


def held_key(route: Route, given: list[str]) -> str:
    """The route's own upstream key, for a caller who has shown one of its proxy keys."""
    allowed = [_bytes(key.strip()) for key in os.environ[route.proxy_key_env].split(",")]
    if not any(hmac.compare_digest(_bytes(mine), key) for mine in given for key in allowed):
        raise ApiError(401, f"route {route.name} needs one of its proxy keys as the API key.")
    return os.environ[route.api_key_env].strip()


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")

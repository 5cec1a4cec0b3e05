"""Anthropic's own API."""

from proxy.platforms.endpoint import Endpoint

_PATHS = {"v1/messages": Endpoint("messages"), "v1/messages/count_tokens": Endpoint("count")}


def match(path: str) -> Endpoint | None:
    return _PATHS.get(path.strip("/"))

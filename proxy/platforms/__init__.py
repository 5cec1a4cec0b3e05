"""The services that host the Messages API: their paths, request shapes and framing.

The engine and the core see only Anthropic's own shape. A platform is a module with a `match`
function that knows its paths, and an `Endpoint` subclass that converts to and from that shape.
"""

from proxy.platforms import anthropic
from proxy.platforms.endpoint import Endpoint

__all__ = ["Endpoint", "endpoint_for"]

_PLATFORMS = (anthropic.match,)
_OTHER = Endpoint("other")


def endpoint_for(method: str, path: str) -> Endpoint:
    if method == "POST":
        for match in _PLATFORMS:
            if endpoint := match(path):
                return endpoint
    return _OTHER

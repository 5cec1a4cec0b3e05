"""The services that host the Messages API: their paths, request shapes and framing.

The engine and the core see only Anthropic's own shape. A platform is a module with a `match`
function that knows its paths, and an `Endpoint` subclass that converts to and from that shape.
"""

from proxy.platforms import anthropic, bedrock, vertex
from proxy.platforms.anthropic import Endpoint

__all__ = ["Endpoint", "endpoint_for"]


def endpoint_for(method: str, path: str) -> Endpoint:
    """`path` is still percent-encoded. Anthropic's own API takes what no other platform knows."""
    if path == "/v1/messages" and method == "POST":  # nearly every request
        return Endpoint(path, "messages")
    return (
        bedrock.match(method, path) or vertex.match(method, path) or anthropic.match(method, path)
    )

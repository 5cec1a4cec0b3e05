"""Anthropic's own API, also under a prefix as on Foundry and Bedrock Mantle.

Some clients add `/v1` to their base URL and some expect it there, so a path may hold it once,
twice or not at all.
"""

import re

from proxy.config.clouds import CLOUDS
from proxy.platforms.endpoint import Endpoint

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

"""The API's prompt cache, written from its docs. It shares no code with the proxy.

A prompt is a row of blocks: tools, then system, then messages. A marker stores the prefix that
ends at its block, and nothing shorter. It reads the longest stored prefix that ends there or
within the look-back.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from math import ceil

import orjson

from benchmarks.bill.conversation import Json

MAX_MARKERS = 4
#: The positions that a marker checks, its own among them.
LOOK_BACK = 20
MINIMUM_TOKENS = 1024
LIFE_SECONDS = 300
#: An assumption, since Claude's tokenizer is not public.
CHARACTERS_A_TOKEN = 4


class BadRequest(Exception):
    """The API would answer 400."""


@dataclass(slots=True)
class _Prefix:
    digest: bytes
    tokens: int
    marked: bool


def count_tokens(block: Json) -> int:
    return _tokens(_text(block))


class PromptCache:
    def __init__(self) -> None:
        #: Simulated seconds, which pass only when the caller says so.
        self.now = 0.0
        self._expiry: dict[bytes, float] = {}

    def use(self, request: Json) -> dict[str, int]:
        """Read and write the cache. Returns the input counts of the reply's `usage`."""
        prefixes = _prefixes(request)
        markers = [index for index, prefix in enumerate(prefixes) if prefix.marked]
        if "cache_control" in request:
            markers.append(len(prefixes) - 1)
        if len(markers) > MAX_MARKERS:
            raise BadRequest(f"at most {MAX_MARKERS} cache markers, but got {len(markers)}")

        hits = [hit for index in markers if (hit := self._look_back(prefixes, index))]
        stored = [prefixes[index] for index in markers if prefixes[index].tokens >= MINIMUM_TOKENS]
        for prefix in hits + stored:
            self._expiry[prefix.digest] = self.now + LIFE_SECONDS
        read = max((prefix.tokens for prefix in hits), default=0)
        cached = max((prefix.tokens for prefix in stored), default=0)
        return {
            "input_tokens": prefixes[-1].tokens - cached,
            "cache_creation_input_tokens": cached - read,
            "cache_read_input_tokens": read,
        }

    def _look_back(self, prefixes: list[_Prefix], marker: int) -> _Prefix | None:
        for prefix in reversed(prefixes[: marker + 1][-LOOK_BACK:]):
            if self._expiry.get(prefix.digest, 0) > self.now:
                return prefix
        return None


def _prefixes(request: Json) -> list[_Prefix]:
    digest, tokens = sha256(request["model"].encode()), 0
    prefixes = []
    for place, block in _blocks(request):
        marker = block.get("cache_control")
        if marker and ("thinking" in block.get("type", "") or block.get("text") == ""):
            raise BadRequest("a thinking block or an empty text takes no cache marker")
        if marker and marker.get("ttl", "5m") != "5m":
            raise BadRequest("only the five-minute cache is simulated")
        text = _text(block)
        digest.update(f"{place}\n{text}\n".encode())
        tokens += _tokens(text)
        prefixes.append(_Prefix(digest.digest(), tokens, bool(marker)))
    return prefixes


def _blocks(request: Json) -> Iterator[tuple[str, Json]]:
    """Each block, with all else that must be the same for it to match."""
    for tool in request.get("tools", ()):
        yield "tool", tool
    for block in _as_blocks(request.get("system") or []):
        yield "system", block
    settings = json.dumps([request.get("tool_choice"), request.get("thinking")])
    for message in request["messages"]:
        for block in _as_blocks(message["content"]):
            yield message["role"] + settings, block


def _as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(block: Json) -> str:
    """The order of a block's own keys does not matter, but the order inside a tool's input does."""
    fields = {key: block[key] for key in sorted(block) if key != "cache_control"}
    try:
        return orjson.dumps(fields).decode()
    except TypeError:  # orjson is much quicker, but takes no lone surrogates or huge integers.
        return json.dumps(fields, separators=(",", ":"))


def _tokens(text: str) -> int:
    return ceil(len(text) / CHARACTERS_A_TOKEN)

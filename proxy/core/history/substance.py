"""What a message says, as bytes to digest, without the formatting that clients change.

These bytes are part of every stored key, so a change here loses what earlier releases stored.
"""

import re

from proxy.core.wire.blocks import THINKING, as_blocks, identity, squash
from proxy.core.wire.codec import Json, dumps

_WHOLE_FLOAT = re.compile(rb"(?<=\d)\.0(?=[,}\]])")
#: The fields that say what a block holds. Clients add and drop others as they echo it.
_FIELDS = ("source", "title", "context", "tool", "tool_name", "file_id")


def words(blocks: list[Json]) -> bytes:
    """The text of a reply, however it is spaced and split into blocks."""
    return b"".join([squash(block["text"]) for block in blocks if block["type"] == "text"])


def unique_ids(blocks: list[Json]) -> list[str]:
    """The identities of the thinking blocks and server calls, which no two replies share."""
    return [
        identity(block)
        for block in blocks
        if block["type"] in THINKING or ("id" in block and block["type"].endswith("_tool_use"))
    ]


def whole_call(call: Json) -> bytes:
    data = dumps([call.get("id"), call.get("name"), call.get("input") or {}], sort=True)
    return _WHOLE_FLOAT.sub(b"", data) if b".0" in data else data  # JavaScript echoes 2.0 as 2


def substance(blocks: list[Json], results_by_id: bool = False) -> list[bytes]:
    """A user's message or a system prompt. With `results_by_id`, tool results may be cleared."""
    parts, text = [], []
    for block in blocks:
        if (kind := block["type"]) == "text":
            text.append(squash(block["text"]))
            continue
        parts.append(dumps([kind, block.get("tool_use_id")]))
        if kind == "tool_result" and results_by_id:
            continue
        for name in _FIELDS:
            if (value := block.get(name)) is not None:
                parts.append(dumps(_without_nulls(value), sort=True))
        if isinstance(inner := block.get("content"), list | str) and kind == "tool_result":
            parts += substance(as_blocks(inner))
        elif inner is not None:
            parts.append(dumps(inner, sort=True))
    return [*parts, b"".join(text)]


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    return value

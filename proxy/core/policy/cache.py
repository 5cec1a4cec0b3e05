"""Prompt-cache markers for a request that has none, so that a hidden round rereads at a tenth.

One goes at the end of the system prompt, and one at the end of each round's messages. They are
block markers, which every platform takes. Only the bytes that go upstream get them: keys and
records are made without, and signatures do not cover them.
"""

import re

from msgspec import Raw

from proxy.core.wire.blocks import as_blocks, role
from proxy.core.wire.codec import Json, dumps, plain, split_piece
from proxy.core.wire.request import Request

_MARKER = {"cache_control": {"type": "ephemeral"}}
_MENTION = re.compile(rb'"cache_control"')
#: What these hold is the caller's own data, where any key may stand.
_DATA = ("input", "input_schema", "input_examples")


def decide(request: Request, has_tools: bool) -> str:
    """`added` if the request is to get markers. Or else why not: `own` or `one_shot`."""
    parts = [*request.fields.values(), *(message.get("content") for message in request.messages)]
    if request.get("cache_control") or any(map(_has_marker, parts)):
        return "own"
    # A cache write costs a quarter more, which pays only if the conversation goes on.
    is_opening = "assistant" not in request.roles[:-1] and not request.table("thread")
    may_call = has_tools and request.table("tool_choice").get("type") not in ("tool", "none")
    return "one_shot" if is_opening and not may_call else "added"


def mark_system(request: Request) -> None:
    """Without a system prompt, the tools are the end of what every request shares."""
    for key in ("system", "tools"):
        if value := request.get(key):
            blocks = as_blocks(value) if key == "system" else value
            if marked := _marked(blocks):
                request.fields[key] = marked
                return


def mark_messages(pieces: list[bytes]) -> list[bytes]:
    """Mark the last user message. What may follow it changes from round to round, or takes none."""
    for at in reversed(range(len(pieces))):
        messages = split_piece(pieces[at])
        for message in reversed(messages):
            if role(message) == "user" and (marked := _marked(as_blocks(message.get("content")))):
                message["content"] = marked
                return [*pieces[:at], dumps(messages)[1:-1], *pieces[at + 1 :]]
    return pieces


def _marked(blocks: list[Json]) -> list[Json] | None:
    """The blocks, with a marker on the last that the API lets have one."""
    for at in reversed(range(len(blocks))):
        block = blocks[at]
        if str(block.get("text", "no text")).strip() and not block.get("defer_loading"):
            return [*blocks[:at], block | _MARKER, *blocks[at + 1 :]]
    return None


def _has_marker(part: object) -> bool:
    if type(part) is Raw and not _MENTION.search(part):
        return False
    pending = [plain(part)]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            if item.get("cache_control"):
                return True
            pending += [value for key, value in item.items() if key not in _DATA]
    return False

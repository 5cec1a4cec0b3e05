"""Messages and their content blocks: small facts that the rest of the core shares."""

import re
from hashlib import sha256
from typing import Any

from msgspec import Raw

from proxy.core.wire.codec import Json, WrongShape, dumps, loads, plain

THINK = "think"
THINKING = ("thinking", "redacted_thinking")
ASSISTANT = Raw(b'"assistant"')
USER = Raw(b'"user"')


def role(message: Json) -> Any:
    value = message.get("role")
    return "assistant" if value == ASSISTANT else "user" if value == USER else plain(value)


def as_blocks(content: Any) -> list[Json]:
    """Content as a list of blocks, whether it was raw, a string or a list."""
    if type(content) is Raw:
        content = loads(content)
    if type(content) is list:
        for block in content:
            if type(block) is not dict or type(kind := block.get("type")) is not str:
                raise WrongShape("a content block has no type")
            if kind == "text" and type(block.get("text")) is not str:
                raise WrongShape("a text block has no text")
        return content
    if type(content) is str or content is None:  # a system message may bring settings alone
        return [{"type": "text", "text": content}] if content else []
    raise WrongShape("content is neither text nor a list of blocks")


def squash(text: str) -> bytes:
    """Text without its white space, which clients trim and add as they join blocks."""
    return text.encode("utf-8", "surrogatepass").translate(None, b" \t\r\n")


def live_calls(blocks: list[Json]) -> list[Json]:
    """The calls that want an answer: a `fallback` block voids those before it."""
    calls: list[Json] = []
    for block in blocks:
        if (kind := block["type"]) == "tool_use":
            calls.append(block)
        elif kind == "fallback":
            calls.clear()
    return calls


def comes_from_code(call: Json) -> bool:
    """Whether a running script made the call, as in programmatic tool calling."""
    caller = call.get("caller")
    return isinstance(caller, dict) and caller.get("type") not in (None, "direct")


def call_names(blocks: list[Json]) -> dict[str, str]:
    """The names of the live calls, by id and in order."""
    return {str(call.get("id")): str(call.get("name")) for call in live_calls(blocks)}


def identity(block: Json) -> str:
    """What tells a block other than text from its neighbours, however a client echoes it."""
    if own := block.get("id"):
        return str(own)
    kind = block["type"]
    if kind in THINKING:
        signed = block.get("signature") or block.get("data") or block.get("thinking")
        return sha256(dumps(signed)).hexdigest()[:24]
    return f"{kind}:{block.get('tool_use_id') or ''}"


def without_marker(block: Json) -> Json:
    return {key: value for key, value in block.items() if key != "cache_control"}


def without_thinking(messages: list[Json]) -> list[Json]:
    """The same messages less their thinking blocks, and less any message that held only those."""
    kept = []
    for message in messages:
        if role(message) == "assistant":
            blocks = as_blocks(message.get("content"))
            rest = [block for block in blocks if block["type"] not in THINKING]
            if len(rest) < len(blocks):
                if not rest:
                    continue
                message = {**message, "content": rest}
        kept.append(message)
    return kept


def has_thinking(blocks: list[Json]) -> bool:
    return any(block["type"] in THINKING for block in blocks)


def is_failure(result: Json) -> bool:
    """A tool's result can say so in two ways."""
    return result.get("is_error") is True or result.get("status") == "failed"


def unwrapped(content: Any) -> list[Json]:
    """A result's blocks, with each search result or text document replaced by its text blocks."""
    blocks = []
    for block in as_blocks(content):
        source = block.get("source")
        if block["type"] == "search_result":
            blocks += as_blocks(block.get("content"))
        elif block["type"] != "document" or type(source) is not dict:
            blocks.append(block)
        elif source.get("type") == "text":
            blocks += as_blocks(source.get("data"))
        elif source.get("type") == "content":
            blocks += as_blocks(source.get("content"))
        else:
            blocks.append(block)
    return blocks


def texts_in(block: Json) -> list[str]:
    """What a text block, a thinking block or a call says."""
    texts, pending = [], [block.get("text"), block.get("thinking"), block.get("input")]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
    return texts


#: Other servers' models capitalise the name, or add a prefix or a token of their chat template.
_THINK_NAME = re.compile(r"(?i)\s*((functions?|tools?|default_api)[.:/_]+)?think(:\d+|<\|.*)?\s*")
_OPENING = re.compile(r'\s*\{\s*"thought"\s*:\s*"')
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
#: The closing quote, or an escape that was cut. Whole escapes are matched in order to skip them.
_ENDING = re.compile(r'(?P<end>"\s*+\}?\s*+\Z|\\(u[0-9a-fA-F]{0,3})?\Z)|\\.', re.DOTALL)


def is_think_name(name: object) -> bool:
    if name == THINK:
        return True
    return type(name) is str and len(name) < 40 and bool(_THINK_NAME.fullmatch(name))


def is_think(block: Json) -> bool:
    """Also where the model or the server got the name wrong."""
    return (
        block.get("type") in ("tool_use", "incomplete_tool_use")
        and is_think_name(block.get("name"))
        and not block.get("toolset_name")
    )


def salvage(text: str) -> str:
    """All the words of an input that is not JSON: it was cut, or its quotes are not escaped."""
    if not (opening := _OPENING.match(text)):
        return "" if '{"thought":"'.startswith("".join(text.split())) else text
    written = _ENDING.sub(lambda found: "" if found["end"] else found[0], text[opening.end() :])
    thought = _ESCAPES.sub(lambda found: loads(f'"{found[0]}"'), written)
    # The cut may fall between the two halves of a surrogate pair.
    return thought[:-1] if "\ud800" <= thought[-1:] <= "\udbff" else thought

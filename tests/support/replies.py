"""Scripted replies, and their wire form. None of this uses the proxy's own code."""

import json
import random
import string
from dataclasses import dataclass, field


def new_id(prefix, rng=random):
    return f"{prefix}_01" + "".join(rng.sample(string.ascii_letters + string.digits, 22))


def text(words, **extra):
    return {"type": "text", "text": words, **extra}


def call(name="lookup", id=None, **arguments):
    return {"type": "tool_use", "id": id or new_id("toolu"), "name": name, "input": arguments}


def think(thought, id=None):
    return call("think", id, thought=thought)


def thinking(summary):
    """The upstream signs it, and blanks it if the request's `display` says so."""
    return {"type": "thinking", "thinking": summary}


@dataclass
class Reply:
    content: list
    stop: str
    #: More fields of the message, such as `container` or `stop_details`.
    extra: dict = field(default_factory=dict)
    usage: dict = field(default_factory=dict)
    #: Go wrong after `after` frames: `cut` the socket, `end` the body, `stall`, or send an `error`.
    fault: str | None = None
    after: int = 0
    #: An `asyncio.Event` to wait for after `after` frames.
    gate: object = None
    #: In a thread, whether the upstream keeps this turn for the next to continue.
    stored: bool = True


def reply(*blocks, stop=None, **options):
    blocks = [text(block) if isinstance(block, str) else block for block in blocks]
    calls = any(block["type"] == "tool_use" for block in blocks)
    return Reply(blocks, stop or ("tool_use" if calls else "end_turn"), **options)


@dataclass
class Raw:
    """Exactly these bytes."""

    body: bytes
    content_type: str = "application/json"
    status: int = 200
    headers: dict = field(default_factory=dict)


def stream_of(*events):
    return Raw(b"".join(map(frame, events)), "text/event-stream")


def error_body(kind, message, code=None):
    details = {"details": {"error_code": code}} if code else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


def error(status, kind="api_error", message="scripted failure", code=None, headers=None):
    body = json.dumps(error_body(kind, message, code)).encode()
    return Raw(body, status=status, headers=headers or {})


def encode(value):
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.encode("utf-8", "backslashreplace")


def frame(event):
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encode(event))


def events(message):
    """The events that stream a message. At `max_tokens` a last call is left open, half written."""
    ending = {key: message.get(key) for key in ("stop_reason", "stop_sequence")}
    ending |= {key: message[key] for key in ("stop_details", "container") if key in message}
    start = message | dict.fromkeys(ending) | {"content": []}
    yield {
        "type": "message_start",
        "message": start | {"usage": start["usage"] | {"output_tokens": 1}},
    }
    for index, block in enumerate(message["content"]):
        last = block is message["content"][-1]
        cut = last and block["type"] == "tool_use" and message["stop_reason"] == "max_tokens"
        opening, deltas = _take_apart(block, cut)
        yield {"type": "content_block_start", "index": index, "content_block": opening}
        if index == 0:
            yield {"type": "ping"}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if not cut:
            yield {"type": "content_block_stop", "index": index}
    usage = {"output_tokens": message["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _take_apart(block, cut):
    if block["type"] == "text":
        cited = [{"type": "citations_delta", "citation": c} for c in block.get("citations") or []]
        opening = block | {"text": ""} | ({"citations": []} if cited else {})
        return opening, cited + _deltas("text_delta", "text", block["text"])
    if block["type"] == "thinking":
        signed = {"type": "signature_delta", "signature": block["signature"]}
        deltas = _deltas("thinking_delta", "thinking", block["thinking"])
        return block | {"thinking": "", "signature": ""}, [*deltas, signed]
    if block["type"].endswith("tool_use"):
        written = json.dumps(block["input"])
        deltas = _deltas("input_json_delta", "partial_json", written[:-2] if cut else written)
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": ""}, *deltas]
    return block, []


def _deltas(kind, key, whole):
    size = max(1, -(-len(whole) // 3))
    return [{"type": kind, key: whole[at : at + size]} for at in range(0, len(whole), size)]

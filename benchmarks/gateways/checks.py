"""Whether a reply is right, and whether the upstream was sent the right history."""

import re
from typing import NamedTuple

import orjson

from benchmarks.gateways.history import NONCE, Json
from benchmarks.gateways.workloads import TICK, Call, stop_reason

_SERIAL = re.compile(rb"(\[cue \S+ )\d+\]")


class Failed(Exception):
    """A gateway did not start, or gave a wrong reply."""


class Reply(NamedTuple):
    status: int
    request_id: str | None
    body: bytes


def check_reply(call: Call, reply: Reply, *, exact: bool) -> None:
    """`exact` asks for the upstream's very bytes."""
    body = reply.body.replace(TICK, b"")
    if reply.status != 200:
        raise Failed(f"status {reply.status}: {body[:300]!r}")
    if exact and body != call.wire:
        raise Failed(f"the reply is not the upstream's, byte for byte: {body[-300:]!r}")
    try:
        message = _assemble(body) if call.stream else orjson.loads(body)
        found = [_substance(block) for block in message["content"]], message["stop_reason"]
    except (ValueError, LookupError, TypeError) as error:
        raise Failed(f"a malformed reply ({error!r}): {body[-300:]!r}") from None
    if found != ([_substance(block) for block in call.content], stop_reason(call.content)):
        raise Failed(f"a wrong reply: {found!r:.300}")
    if (exact or call.restored) and reply.request_id != f"req_restored_{call.restored}":
        raise Failed(f"{call.restored} rounds were to be restored, but got {reply.request_id!r}")


def check_history(call: Call, received: bytes) -> None:
    sent = orjson.loads(_SERIAL.sub(rb"\g<1>%s]" % NONCE.encode(), received))["messages"]
    if _outline(sent) != _outline(call.upstream_sees):
        due = len(call.upstream_sees)
        raise Failed(f"the upstream got a wrong history, of {len(sent)} messages for {due}")


def _outline(messages: list[Json]) -> list[object]:
    """What the model reads, but for the wording of think results, which is the proxy's own."""
    outline: list[object] = []
    thoughts = set()
    for message in messages:
        outline.append(message["role"])
        content = message["content"]
        for block in [{"type": "text", "text": content}] if type(content) is str else content:
            if block.get("name") == "think":
                thoughts.add(block["id"])
            noted = block.get("tool_use_id") in thoughts
            outline.append(block["tool_use_id"] if noted else _substance(block))
    return outline


def _substance(block: Json) -> list[object]:
    keys = ("type", "text", "id", "name", "input", "tool_use_id", "content")
    return [block.get(key) for key in keys]


def _assemble(body: bytes) -> Json:
    events = [orjson.loads(line[5:]) for line in body.split(b"\n") if line.startswith(b"data:")]
    kinds = [event["type"] for event in events if event["type"].startswith(("message", "error"))]
    if kinds != ["message_start", "message_delta", "message_stop"]:
        raise ValueError(f"the stream has {kinds}")
    blocks: list[Json] = []
    message: Json = {"content": blocks}
    for event in events:
        match event["type"]:
            case "content_block_start":
                blocks.append(event["content_block"])
            case "content_block_delta":
                block, delta = blocks[event["index"]], event["delta"]
                key = "text" if "text" in delta else "partial_json"
                block[key] = block.get(key, "") + delta[key]
            case "content_block_stop" if written := blocks[event["index"]].get("partial_json"):
                blocks[event["index"]]["input"] = orjson.loads(written)
            case "message_delta":
                message |= event["delta"]
    return message

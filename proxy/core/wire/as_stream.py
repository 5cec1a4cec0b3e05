"""Turn a whole message back into frames, so that JSON takes the same path as a stream."""

from collections.abc import Iterator

from proxy.core.wire import sse
from proxy.core.wire.codec import Json, dumps
from proxy.core.wire.rounds import content_of
from proxy.core.wire.sse import Frame

_IN_DELTA = ("stop_reason", "stop_sequence", "stop_details", "container")


def delta_fields(message: Json) -> Json:
    """The fields of a message that a stream sends last, in `message_delta`."""
    return {key: message[key] for key in _IN_DELTA if key in message}


def block_frames(message: Json) -> Iterator[Frame]:
    """The frames that would have streamed this message's content."""
    blocks = content_of(message)
    for index, block in enumerate(blocks):
        yield from _stream_block(index, *_take_apart(block))
    for cut in content_of(message, "incomplete_content"):
        if cut["type"] == "incomplete_tool_use":
            start: Json = {"type": "tool_use", "id": cut.get("tool_use_id"), "input": {}}
            start |= {key: cut[key] for key in ("name", "toolset_name") if key in cut}
            delta = {"type": "input_json_delta", "partial_json": cut.get("partial_json")}
            yield from _stream_block(len(blocks), start, [delta], incomplete=True)


def _take_apart(block: Json) -> tuple[Json, list[Json]]:
    kind = block["type"]
    start: Json
    if kind == "text":
        start = {**block, "text": ""}
        deltas = []
        if type(citations := block.get("citations")) is list:
            start["citations"] = []
            deltas = [{"type": "citations_delta", "citation": item} for item in citations]
        return start, [*deltas, {"type": "text_delta", "text": block["text"]}]
    if kind == "thinking":
        return {**block, "thinking": "", "signature": ""}, [
            {"type": "thinking_delta", "thinking": block.get("thinking", "")},
            {"type": "signature_delta", "signature": block.get("signature", "")},
        ]
    if kind.endswith("tool_use") and type(block.get("input")) is dict:
        text = dumps(block["input"]).decode()
        return {**block, "input": {}}, [{"type": "input_json_delta", "partial_json": text}]
    return block, []


def _stream_block(index: int, start: Json, deltas: list[Json], **stop: bool) -> Iterator[Frame]:
    yield sse.frame({"type": "content_block_start", "index": index, "content_block": start})
    for delta in deltas:
        yield sse.frame({"type": sse.DELTA, "index": index, "delta": delta})
    yield sse.frame({"type": "content_block_stop", "index": index, **stop})

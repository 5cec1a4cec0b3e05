"""One upstream reply: gathered from its frames, or turned back into frames.

A whole message is turned into frames so that JSON takes the same path as a stream.
"""

from collections.abc import Callable, Iterator
from typing import Any

from proxy.core.wire import sse
from proxy.core.wire.blocks import THINK, as_blocks, salvage
from proxy.core.wire.codec import Json, WrongShape, dumps, loads_or_none
from proxy.core.wire.sse import BrokenStream, Frame

_FOLD_AT = 16384  # bytes of unparsed deltas that a block holds before it keeps just their text


class Block:
    """A content block as it streams in. Its deltas are parsed when its value is first needed."""

    __slots__ = (
        "_deltas",
        "_input",
        "_size",
        "_value",
        "closed",
        "hidden",
        "incomplete",
        "kind",
        "think",
    )

    def __init__(self, start: Json, think: bool) -> None:
        self.kind: str = start["type"]
        self.think = think
        self.hidden = self.closed = self.incomplete = False
        self._value = dict(start)
        if think:
            self._value["name"] = THINK  # the model is shown its call under the right name
        elif self.kind == "text":
            self._value["text"] = str(start.get("text") or "")
        self._deltas: list[Frame] = []
        self._size = 0
        self._input = ""

    def add(self, frame: Frame) -> None:
        self._deltas.append(frame)
        self._size += len(frame.raw) + 128
        if self._size > _FOLD_AT and len(self._deltas) > 8:
            self._fold()

    def start(self, key: str) -> Any:
        """A field that deltas do not change, such as a call's name."""
        return self._value.get(key)

    @property
    def tool(self) -> tuple[object, object]:
        """A call's name, and that of its toolset if it has one."""
        return self.start("name"), self.start("toolset_name")

    @property
    def opening(self) -> Json:
        """The block as far as it has been parsed, which is enough for its type and name."""
        return self._value

    def value(self) -> Json:
        if self._deltas:
            self._fold()
        if self._input.strip():
            if type(parsed := loads_or_none(self._input)) is dict:
                self._value["input"], self._input = parsed, ""
            elif self.think:
                self._value["input"] = {"thought": salvage(self._input)}
        if self.kind == "tool_use":
            self._value.setdefault("input", {})
        return self._value

    def text(self) -> str:
        """The words of a text or thinking block, or a think call's thought."""
        value = self.value()
        if not self.think:
            return str(value.get(self.kind) or "")
        given = value["input"]
        if isinstance(given, dict) and given.keys() == {"thought"}:
            given = given["thought"]
        return given if isinstance(given, str) else dumps(given).decode() if given else ""

    def unfinished(self) -> bool:
        self.value()
        unparsed = self._input.strip()
        # A thought's JSON may be faulty and still whole.
        whole = not unparsed or (self.think and unparsed.endswith("}"))
        return self.incomplete or not self.closed or not whole

    def _fold(self) -> None:
        """Parse the waiting deltas into the block's value."""
        frames, self._deltas, self._size = self._deltas, [], 0
        value = self._value
        if self.kind == "text" and (text := sse.plain_text(frames)) is not None:
            value["text"] += text
            return
        pieces: dict[str, list[str]] = {}
        for frame in frames:
            for event in frame.events():
                delta = delta_of(event)
                if self.kind == "tool_use":  # as in the SDKs, nothing else can change a call
                    delta = _input_in(delta)
                if "citation" in delta:
                    known = value.get("citations")
                    value["citations"] = [
                        *(known if type(known) is list else ()),
                        delta["citation"],
                    ]
                    continue
                for key, part in delta.items():
                    if key == "type":
                        continue
                    if key == "signature" or self.kind == "compaction":
                        value[key] = part  # these arrive whole, and replace what was there
                    elif type(part) is str:
                        pieces.setdefault(key, []).append(part)
        self._input += "".join(pieces.pop("partial_json", ()))
        for key, parts in pieces.items():
            value[key] = str(value.get(key) or "") + "".join(parts)


class Round:
    """One upstream reply. `is_think` says which blocks are think calls for the proxy to answer."""

    __slots__ = ("_by_index", "_is_think", "blocks", "delta", "hidden", "message")

    def __init__(self, is_think: Callable[[Json], bool]) -> None:
        self._is_think = is_think
        self._by_index: dict[int | None, Block] = {}
        self.blocks: list[Block] = []
        #: The message less its content, kept up to date by `message_delta`.
        self.message: Json = {}
        self.delta: Frame | None = None
        #: The proxy answered it itself, or dropped it as empty. A retried round is not hidden.
        self.hidden = False

    def add_whole(self, index: int, value: Json) -> Block:
        """Take in a block that came in one piece, and holds nothing to hide."""
        block = self._by_index[index] = Block(value, think=False)
        block.closed = True
        self.blocks.append(block)
        return block

    def repeats(self, frame: Frame) -> bool:
        """Whether the frame only says again what is known. Some gateways send frames twice."""
        kind, block = frame.kind, self._by_index.get(frame.index)
        if kind == "content_block_stop":
            return block is None or block.closed
        if kind == "content_block_start" and block and not block.closed:
            start = _table(frame.data, "content_block")
            return (start.get("type"), start.get("id")) == (block.kind, block.start("id"))
        return kind == "message_start" and bool(self.message)

    def feed(self, frame: Frame) -> Block | None:
        """Take a frame in. Returns the block that it belongs to, if any."""
        kind = frame.kind
        if kind == "content_block_start":
            return self._start_block(frame)
        # Like the SDKs, this takes a delta that comes after its block's stop.
        if (known := self._by_index.get(frame.index)) is not None:
            if kind == sse.DELTA:
                known.add(frame)
            elif kind == "content_block_stop":
                known.closed, known.incomplete = True, bool(frame.data.get("incomplete"))
            return known
        if kind.startswith("content_block_"):
            raise BrokenStream("an event names a block that has not started")
        if kind == "message_start":
            message = _table(frame.data, "message")
            self.message = {**message, "usage": _table(message, "usage")}
        elif kind == "message_delta":
            self._update(frame)
        return None

    def _start_block(self, frame: Frame) -> Block:
        earlier = self._by_index.get(frame.index)
        if not self.message or frame.index is None or (earlier and not earlier.closed):
            raise BrokenStream("a block starts out of order")
        start = _table(frame.data, "content_block")
        if type(start.get("type")) is not str:
            raise BrokenStream("a content block has no type")
        block = self._by_index[frame.index] = Block(start, self._is_think(start))
        if earlier and _is_same_call(earlier, start):
            block.hidden = True  # passed on, it would be run twice
        else:
            self.blocks.append(block)
        return block

    def _update(self, frame: Frame) -> None:
        if not self.message:
            raise BrokenStream("the message ends before it starts")
        self.delta = frame
        rest = {key: frame.data[key] for key in frame.data.keys() - {"type", "delta", "usage"}}
        usage = _table(frame.data, "usage")
        # As in the SDKs, a later count replaces an earlier one, and a null replaces nothing.
        self.message["usage"] = self.message["usage"] | _given(usage)
        self.message |= _given({**rest, **_table(frame.data, "delta")}, but="usage")

    @property
    def usage(self) -> Json:
        usage: Json = self.message.get("usage", {})
        return usage

    @property
    def stop_reason(self) -> str | None:
        reason = self.message.get("stop_reason")
        return reason if type(reason) is str else None

    def calls(self) -> list[Block]:
        """The think calls and the caller's calls that no `fallback` block has voided."""
        calls: list[Block] = []
        for block in self.blocks:
            if block.kind == "tool_use":
                calls.append(block)
            elif block.kind == "fallback":
                calls.clear()
        return calls

    def callers_calls(self) -> list[Block]:
        return [call for call in self.calls() if not call.think]

    def shown_calls(self) -> list[Block]:
        """Those of the caller's calls that it was given."""
        return [call for call in self.callers_calls() if not call.hidden]

    def upstream_calls(self) -> list[Block]:
        """The calls that the upstream runs itself, of its own tools or an MCP server's."""
        return [block for block in self.blocks if block.kind.endswith("_tool_use")]

    def cut_short(self, block: Block) -> bool:
        last = block is self.blocks[-1]
        return block.unfinished() or (last and self.stop_reason == "max_tokens")


def opening_round(rounds: list[Round]) -> Round:
    """Of a turn's rounds, the one whose `message_start` the caller got."""
    return next((round_ for round_ in rounds if round_.hidden), rounds[-1])


def _is_same_call(earlier: Block, start: Json) -> bool:
    """Whether a start only repeats a call that has come whole, under the same index."""
    if earlier.kind != "tool_use" or earlier.incomplete or not start.get("id"):
        return False
    same_name = earlier.think or start.get("name") == earlier.start("name")
    return same_name and start["id"] == earlier.start("id") and bool(earlier.value()["input"])


def _input_in(delta: Json) -> Json:
    is_input = delta.get("type", "input_json_delta") == "input_json_delta"
    return {"partial_json": delta.get("partial_json")} if is_input else {}


def delta_of(event: Json) -> Json:
    return _table(event, "delta")


def content_of(message: Json, key: str = "content") -> list[Json]:
    try:
        return as_blocks(message.get(key) or [])
    except WrongShape as error:
        raise BrokenStream(str(error)) from None


def _table(data: Json, key: str) -> Json:
    value = data.get(key) or {}
    if type(value) is not dict:
        raise BrokenStream(f"an event's {key} is not an object")
    return value


def _given(fields: Json, but: str = "") -> Json:
    return {key: value for key, value in fields.items() if value is not None and key != but}


#: The reply was cut, paused or refused. The last few are those of other servers and clouds.
_INTERRUPTED = frozenset(
    {
        "compaction",
        "max_tokens",
        "model_context_window_exceeded",
        "pause_turn",
        "refusal",
        "schema_enforcement_failed",
        "server_timeout",
        "content_filter",
        "content_filtered",
        "guardrail_intervened",
        "length",
        "malformed_model_output",
        "malformed_tool_use",
    }
)


def was_interrupted(round_: Round) -> bool:
    return round_.stop_reason in _INTERRUPTED


def wants_results(round_: Round) -> bool:
    """Whether the round's calls are to be answered.

    The API always says so with `tool_use`, but compatible servers also end a call with `end_turn`.
    """
    calls = round_.calls()
    if not calls or was_interrupted(round_):
        return False
    if round_.stop_reason == "tool_use":
        return True
    if round_.stop_reason == "stop_sequence" and round_.blocks[-1].kind == "text":
        return False  # the caller's own sequence cut this text, and the caller acts on that
    return not any(call.unfinished() for call in calls)


_IN_DELTA = ("stop_reason", "stop_sequence", "stop_details", "container")


def delta_fields(message: Json) -> Json:
    """The fields of a message that a stream sends last, in `message_delta`."""
    return {key: message[key] for key in _IN_DELTA if key in message}


def block_frames(message: Json) -> Iterator[Frame]:
    """The frames that would have streamed this message's content."""
    blocks = content_of(message)
    for index, block in enumerate(blocks):
        yield from frames_of(index, block)
    for cut in content_of(message, "incomplete_content"):
        if cut["type"] == "incomplete_tool_use":
            start: Json = {"type": "tool_use", "id": cut.get("tool_use_id"), "input": {}}
            start |= {key: cut[key] for key in ("name", "toolset_name") if key in cut}
            delta = {"type": "input_json_delta", "partial_json": cut.get("partial_json")}
            yield from _stream_block(len(blocks), start, [delta], incomplete=True)


def frames_of(index: int, block: Json) -> Iterator[Frame]:
    return _stream_block(index, *_take_apart(block))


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

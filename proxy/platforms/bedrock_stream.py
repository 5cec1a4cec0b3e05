"""A turn's streams on Bedrock: AWS's frames become server-sent events, and frames again.

A `chunk` frame holds one ordinary event, in base64. An event that the core passes on unchanged
goes out as the very frame that it came in, so padding and unknown fields survive.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable

from proxy.core.wire.blocks import is_think
from proxy.core.wire.codec import Json, dumps, loads, loads_or_none
from proxy.core.wire.errors import ApiError
from proxy.core.wire.sse import BrokenStream
from proxy.platforms import aws_frames
from proxy.platforms.aws_frames import AwsFrame, FrameParser

#: The core decides by Anthropic's error types whether a round may be sent again.
_ERROR_TYPES = {
    "throttlingException": "rate_limit_error",
    "modelTimeoutException": "timeout_error",
    "serviceUnavailableException": "overloaded_error",
    "modelStreamErrorException": "api_error",
    "internalServerException": "api_error",
    "validationException": "invalid_request_error",
}
_EXCEPTIONS = {kind: name for name, kind in _ERROR_TYPES.items()}
_JSON = {":content-type": "application/json"}
_CHUNK = {":event-type": "chunk", **_JSON, ":message-type": "event"}

#: What a guardrail did, beside a reply or any event. Unless it intervened, that is `NONE`.
GUARDRAIL = "amazon-bedrock-guardrailAction"
INTERVENED = "INTERVENED"
#: What a guardrail saw. It quotes the model's output, so a round with a thought loses it.
TRACE = "amazon-bedrock-trace"
_METRICS = "amazon-bedrock-invocationMetrics"
_COUNTS = {
    "inputTokenCount": "input_tokens",
    "outputTokenCount": "output_tokens",
    "cacheReadInputTokenCount": "cache_read_input_tokens",
    "cacheWriteInputTokenCount": "cache_creation_input_tokens",
}
#: A frame that holds no event travels through the core as a comment that begins so.
_OPAQUE = b": "


class TurnStreams:
    def __init__(self) -> None:
        #: False if the think tool is the caller's own.
        self.hides_thoughts = True
        #: The current round's events that have yet to go out, each with the frames that it came in.
        self._frames: dict[bytes, list[bytes]] = {}
        #: Each round's `message_stop`, and the usage that the caller was told, if it is our own.
        self._stops: list[Json] = []
        self._usage: Json = {}
        #: The guardrail's action for the whole turn, if there is a guardrail.
        self._action: object = None
        #: Whether it intervened in an earlier round, and whether this one has a thought so far.
        self._has_intervened = self._has_thought = False

    def next_round(self) -> "RoundDecoder":
        self._frames.clear()
        self._has_thought = False
        self._has_intervened = self._action == INTERVENED
        return RoundDecoder(self._revise, self._keep)

    def write(self, events: bytes) -> bytes:
        return b"".join(self._frame(event + b"\n\n") for event in events.split(b"\n\n")[:-1])

    def _revise(self, data: Json) -> Json:
        """The event as the caller may see it. Mostly that is the same object."""
        if type(block := data.get("content_block")) is dict and is_think(block):
            self._has_thought = self.hides_thoughts
        if self._has_thought and TRACE in data:
            data = {name: value for name, value in data.items() if name != TRACE}
        if self._has_intervened and GUARDRAIL in data:
            data = data | {GUARDRAIL: INTERVENED}
        return data

    def _keep(self, event: bytes, data: Json, frame: bytes) -> None:
        if self._action != INTERVENED:
            self._action = data.get(GUARDRAIL, self._action)
        if not event.startswith(_OPAQUE):
            self._frames.setdefault(event, []).append(frame)
        if data.get("type") == "message_stop":
            self._stops.append(data)

    def _frame(self, event: bytes) -> bytes:
        if event.startswith(_OPAQUE):
            return b64decode(event.removeprefix(_OPAQUE))
        name, _, data = event.removeprefix(b"event: ").rstrip(b"\n").partition(b"\ndata: ")
        as_it_came = self._take(event)
        if name == b"message_delta" and not as_it_came:
            self._usage = loads(data).get("usage") or {}
        if name == b"message_stop" and self._stops:
            # A frame that is left over was hidden, and may have been the one that told of this.
            untold = self._action == INTERVENED and self._frames
            if len(self._stops) > 1 or self._usage or untold or not as_it_came:
                return _chunk(dumps(self._whole_turns_stop()))
        if as_it_came:
            return as_it_came
        return _exception(loads(data)) if name == b"error" else _chunk(data)

    def _take(self, event: bytes) -> bytes:
        """The oldest frame that this event came in, if it came in one."""
        if not (frames := self._frames.get(event)):
            return b""
        if len(frames) == 1:
            del self._frames[event]
        return frames.pop(0)

    def _whole_turns_stop(self) -> Json:
        """The last round's, with counts that agree with the reply's usage, and all rounds' time."""
        stop = self._stops[-1]
        if self._action:
            stop = {**stop, GUARDRAIL: self._action}
        if type(stop.get(_METRICS)) is not dict:
            return stop
        rounds = [each[_METRICS] for each in self._stops if type(each.get(_METRICS)) is dict]
        whole = {name: self._usage[key] for name, key in _COUNTS.items() if key in self._usage}
        times = [each.get("invocationLatency") for each in rounds]
        whole["invocationLatency"] = sum(time for time in times if type(time) is int)
        whole["firstByteLatency"] = rounds[0].get("firstByteLatency")
        metrics = {name: whole.get(name, value) for name, value in stop[_METRICS].items()}
        return {**stop, _METRICS: metrics}


class RoundDecoder:
    """`revise` may replace an event's data. `keep` is told of each event, its data and frame."""

    def __init__(
        self, revise: Callable[[Json], Json], keep: Callable[[bytes, Json, bytes], None]
    ) -> None:
        self._revise = revise
        self._keep = keep
        self._parser = FrameParser()
        self._damage = ""
        self._stopped = False

    def feed(self, chunk: bytes) -> bytes:
        events = []
        try:
            for frame in self._parser.feed(chunk):
                events.append(self._event(frame))
        except BrokenStream as error:  # what came before the damage still counts
            self._damage = str(error)
        return b"".join(events)

    def check(self, *, ended: bool) -> None:
        if self._damage:
            raise ApiError(502, f"the upstream's reply is broken: {self._damage}.")
        # Bedrock always sends `message_stop`, so its absence is a cut, however clean the end.
        if ended and not self._stopped:
            raise ApiError(502, "the upstream's stream ended early.")

    def _event(self, frame: AwsFrame) -> bytes:
        if frame.headers.get(":message-type") in ("exception", "error"):
            data = _error(frame)
            text = dumps(data)
        elif frame.headers.get(":event-type") == "chunk":
            text, data = _unwrap(frame.payload)
        else:
            text, data = b"", {}
        raw = frame.raw
        if (revised := self._revise(data)) is not data:
            data, text = revised, dumps(revised)
            raw = _chunk(text)
        if type(kind := data.get("type")) is str:
            # In valid JSON a line break is only ever white space.
            event = b"event: %s\ndata: %s\n\n" % (dumps(kind)[1:-1], b" ".join(text.splitlines()))
        else:
            event = _OPAQUE + b64encode(raw) + b"\n\n"
        self._stopped |= kind == "message_stop"
        self._keep(event, data, raw)
        return event


def _unwrap(payload: bytes) -> tuple[bytes, Json]:
    try:
        text = b64decode(loads(payload)["bytes"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BrokenStream("a chunk holds no base64") from None
    if type(data := loads_or_none(text)) is not dict:
        raise BrokenStream("an event's data is not a JSON object")
    return text, data


def _error(frame: AwsFrame) -> Json:
    """An exception as an `error` event. It keeps every word, for the core to search."""
    headers, fields = frame.headers, loads_or_none(frame.payload)
    if type(fields) is not dict:
        fields = {"message": frame.payload.decode("utf-8", "replace")}
    name = headers.get(":exception-type") or headers.get(":error-code", "")
    name = name[:1].lower() + name[1:]
    message = fields.get("message") or fields.get("Message") or headers.get(":error-message", name)
    error = {"type": _ERROR_TYPES.get(name, name), "message": message}
    return {**fields, "type": "error", "error": error, "headers": headers}


def _chunk(event: bytes) -> bytes:
    return aws_frames.encode(_CHUNK, b'{"bytes":"%s"}' % b64encode(event))


def _exception(event: Json) -> bytes:
    error = event["error"] if type(event.get("error")) is dict else {}
    name = _EXCEPTIONS.get(str(error.get("type")), "validationException")
    headers = {":exception-type": name, **_JSON, ":message-type": "exception"}
    return aws_frames.encode(headers, dumps({"message": str(error.get("message", ""))}))

"""Read one round, and pass its frames to the reply. A JSON round is turned into frames too."""

from proxy.core.plan import Plan
from proxy.core.turn.reply import Reply, usage_changes
from proxy.core.turn.review import Reviews
from proxy.core.wire import sse
from proxy.core.wire.codec import Json
from proxy.core.wire.rounds import (
    Block,
    Round,
    block_frames,
    content_of,
    frames_of,
    was_interrupted,
)
from proxy.core.wire.sse import BrokenStream, Frame

_OPENINGS = ("message_start", "ping")
_STOP = sse.frame({"type": "message_stop"})


class RoundReader:
    """`first` says that the reply opens with this round.

    Some blocks wait in a backlog, with all that follows them, until the round has ended: text in a
    plan that `holds_text`, and whatever a review might hold.
    """

    __slots__ = (
        "_backlog",
        "_first",
        "_has_stop_reason",
        "_parser",
        "_plan",
        "_reply",
        "_reviews",
        "_rewrites",
        "ending",
        "round",
    )

    def __init__(
        self, reply: Reply, plan: Plan, reviews: Reviews, *, first: bool, line_limit: int
    ) -> None:
        self._reply = reply
        self._plan = plan
        self._reviews = reviews
        self._first = first
        #: Whether frames are written anew. The proxy's own, made from JSON, are plain already.
        self._rewrites = plan.enforces
        self._parser = sse.Parser(line_limit)
        self._backlog: list[tuple[Frame, Block | None]] = []
        self._has_stop_reason = False  # a block that is written afterwards resets it
        self.round = Round(plan.injection.is_think)
        #: The frames from `message_delta` on, which say that the reply is complete.
        self.ending: list[Frame] = []

    def unready(self) -> int:
        """How many of the bytes so far are part of a frame, or of the reply's ending."""
        return self._parser.pending + sum(len(frame.raw) for frame in self.ending)

    def feed(self, chunk: bytes) -> Frame | None:
        """Returns the `message_stop` or `error` frame, once it has come."""
        for frame in self._parser.feed(chunk):
            if frame.kind == "error":
                return frame
            if frame.kind != "message_stop":
                self._take(frame)
            elif self.round.stop_reason:  # or else it came early, and the reason may yet follow
                self.ending.append(frame)
                return frame
        return None

    def close(self) -> Frame | None:
        """The stream has ended cleanly. Returns the frame that ends the round, if it is whole.

        Some servers leave out their last blank line, and some leave out `message_stop`.
        """
        if self._parser.close() and (end := self.feed(b"\n\n")):
            return end
        if not self._has_stop_reason:
            return None
        self.ending.append(_STOP)
        return _STOP

    def receive(self, message: Json) -> None:
        """Take a round that came as one JSON message."""
        self._rewrites = False
        self.round.feed(Frame("message_start", b"", {"message": message}, None))
        if not self._first or self._must_rewrite(message):
            self._reply.rewrite()
        as_it_is = self._reply.untouched and not self._reviews.may_hold(content_of(message))
        self._take_whole(message, as_it_is)

    def append(self, block: Json) -> None:
        """Add a block to a round that has ended."""
        self._reply.rewrite()
        self._take_whole({"content": [block]}, as_it_is=False)

    def flush(self) -> None:
        """Pass on what was held back. This is the one way out for a guarded block."""
        backlog, self._backlog = self._backlog, []
        for frame, block in backlog:
            if block and self._plan.enforces:
                for each in self._as_judged(frame, block):
                    self._reply.show(each, block)
            else:
                self._show(frame, block)

    def _as_judged(self, frame: Frame, block: Block) -> list[Frame]:
        """What to send for a frame of the backlog, so that every client builds what was judged.

        Clients read an odd stream each in their own way. So a whole call or a guarded text is
        written anew from its value, and nothing that stands near it may shift it or add to it.
        """
        assert frame.index is not None
        is_start = frame.kind == "content_block_start"
        # Some clients drop an `incomplete` block and some keep it, so only the last may be one.
        is_last = block is self.round.blocks[-1] and was_interrupted(self.round)
        must_look_whole = block.incomplete and not is_last
        if is_start and (must_look_whole or self._reviews.keeps_back(block)):
            block.hidden = True
        if block.hidden or block.think or not self._rewrites:
            return [frame]
        is_whole_call = block.kind == "tool_use" and not self.round.cut_short(block)
        if is_whole_call or self._reviews.is_guarded(block):
            return list(frames_of(frame.index, block.value())) if is_start else []
        if must_look_whole and frame.kind == "content_block_stop":
            return [sse.frame({"type": frame.kind, "index": frame.index})]
        return frame.rewritten()

    def _take(self, frame: Frame) -> None:
        if frame.kind != sse.DELTA and self.round.repeats(frame):
            return
        if self._rewrites and frame.data:
            frame = self._made_plain(frame)
        block = self.round.feed(frame)
        if frame.kind == "message_delta":
            self._has_stop_reason = bool(self.round.stop_reason)
        elif block and not block.closed:
            self._has_stop_reason = False
        if block is None and frame.kind == "message_start":
            self._start(frame)
        elif block is None and self.round.delta:
            self.ending.append(frame)
        elif self._backlog or (block and self._must_wait(block)):
            self._backlog.append((frame, block))
        else:
            self._show(frame, block)

    def _made_plain(self, frame: Frame) -> Frame:
        """Clients find a call by counting starts, so none may be in a form that they could skip."""
        if not self.round.message and frame.kind not in _OPENINGS:
            raise BrokenStream("it is not in the Messages API's format, so no guard can read it")
        return frame.rewritten()[0] if frame.kind == "content_block_start" else frame

    def _must_wait(self, block: Block) -> bool:
        if block.incomplete and self._plan.enforces:
            return True
        if block.kind == "tool_use":
            return not block.think and self._reviews.calls_must_wait()
        if block.kind == "text" and self._plan.holds_text:
            return self._plan.injection.hides or self._reviews.calls_must_wait()
        return block.kind == "text" and self._reviews.text_must_wait()

    def _show(self, frame: Frame, block: Block | None) -> None:
        if block is None:
            self._reply.forward(frame.raw)
        else:
            self._reply.show(frame, block)

    def _start(self, frame: Frame) -> None:
        """A `message_start` is nearly always empty, but may bring whole blocks."""
        message = self.round.message
        # More calls may follow those in here, and a review holds all of a round's or none.
        may_hold = message.get("content") and self._reviews.calls_must_wait()
        as_it_is = self._first and not may_hold and not self._must_rewrite(message)
        changes = usage_changes(self._plan, message["usage"])
        if as_it_is and not changes:
            self._reply.forward(frame.raw)
        elif self._first:
            shown: Json = {**message, "usage": message["usage"] | changes}
            if not as_it_is:
                shown |= {"content": [], "stop_reason": None}
                shown.pop("incomplete_content", None)
            self._reply.forward(sse.encode({**frame.data, "message": shown}, frame.kind))
        if not as_it_is:
            self._reply.rewrite()
        self._take_whole(message, as_it_is)

    def _take_whole(self, message: Json, as_it_is: bool) -> None:
        if as_it_is:
            for index, value in enumerate(content_of(message)):
                self._reply.adopt(index, self.round.add_whole(index, value))
        else:
            for frame in block_frames(message):
                self._take(frame)

    def _must_rewrite(self, message: Json) -> bool:
        """Whether blocks that arrived whole hold something that the caller may not see."""
        injection = self._plan.injection
        if message.get("incomplete_content") and self._plan.enforces:
            return True
        return any(
            injection.is_think(block) or (injection.blanks and block.get("thinking"))
            for key in ("content", "incomplete_content")
            for block in content_of(message, key)
        )

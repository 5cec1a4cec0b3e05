"""The one reply that the caller sees, composed from the blocks of every round.

Until something has been hidden, each frame goes out as the bytes it came in. After that, blocks
are renumbered so that indices have no gaps, and text that hiding brought together is joined. So
the stop frame of the last text block is held until later events show whether the text goes on.
"""

from dataclasses import dataclass, field

from proxy.core.history import digests
from proxy.core.history.digests import Said
from proxy.core.history.links import Start
from proxy.core.plan import Plan
from proxy.core.wire import sse, usage
from proxy.core.wire.blocks import THINKING
from proxy.core.wire.codec import Json, dumps
from proxy.core.wire.rounds import Block, Round, content_of, delta_fields, delta_of, opening_round
from proxy.core.wire.sse import Frame


@dataclass(slots=True)
class _Slot:
    """A block of the reply: one upstream block, or text blocks with what stands before each."""

    index: int
    parts: list[tuple[str, Block]] = field(default_factory=list)

    def text(self) -> str:
        text = ""
        for separator, block in self.parts:
            more = block.text().lstrip("\n") if separator else block.text()
            text += separator + more if more else ""
        return text


class Reply:
    """`blanks` says that thinking blocks go out without their text.

    With `renumbers`, each block's index is its position even if the upstream's was not.
    """

    __slots__ = (
        "_after_hidden",
        "_blanks",
        "_held",
        "_hidden_kinds",
        "_needs_separator",
        "_open",
        "_out",
        "_renumbers",
        "_round_has_shown",
        "_said",
        "_separator",
        "_slot_of",
        "_slots",
        "_untouched",
        "_waiting",
    )

    def __init__(self, *, prefill: bool, blanks: bool, renumbers: bool) -> None:
        self._separator = "" if prefill else "\n\n"
        self._blanks = blanks
        self._renumbers = renumbers
        self._slots: list[_Slot] = []
        self._slot_of: dict[Block, _Slot] = {}
        self._open: list[Block] = []  # those whose stop frame has not come
        self._out: list[bytes] = []
        self._held: list[bytes] = []  # the last text block's stop, and what has come since
        self._waiting: tuple[Block, Frame] | None = None  # a text block that has no text yet
        self._needs_separator: Block | None = None
        self._after_hidden = False  # something was hidden since the last visible block
        self._hidden_kinds: tuple[str, ...] = ()  # in the current round
        self._untouched = True
        self._round_has_shown = False
        self._said: Said | None = None

    @property
    def untouched(self) -> bool:
        """Nothing has been hidden or renumbered in this turn."""
        return self._untouched

    @property
    def round_has_shown(self) -> bool:
        """The current round has put a block in the reply."""
        return self._round_has_shown

    def rewrite(self) -> None:
        """From here on the reply is composed, and no longer the upstream's own bytes."""
        self._untouched = False

    def hide_text(self) -> None:
        """Hide the text blocks that the current round has yet to show."""
        self._hidden_kinds += ("text",)

    def drop_text(self) -> None:
        """Take back all the text so far. Only for a JSON reply, of which nothing has been sent."""
        for slot in self._slots:
            for _, block in slot.parts:
                block.hidden = block.kind == "text"
        self._slots = [slot for slot in self._slots if not slot.parts[0][1].hidden]
        self._untouched = False
        self.release()

    def hide_calls(self) -> None:
        """Hide the calls that the current round has yet to show."""
        self._hidden_kinds += ("tool_use",)

    def take(self) -> bytes:
        """The bytes that are ready for the caller."""
        out, self._out = self._out, []
        return b"".join(out)

    def forward(self, raw: bytes) -> None:
        """Pass on a frame that belongs to no block."""
        if self._held:  # it must not overtake the stop frame that is held
            self._held.append(raw)
        else:
            self._out.append(raw)

    def show(self, frame: Frame, block: Block) -> None:
        """Pass on, rewrite or hide a frame of a block."""
        if self._waiting:
            self._place(*self._waiting)
        if frame.kind == "content_block_start":
            self._start(frame, block)
        elif (slot := self._slot_of.get(block)) is None:
            return
        elif frame.kind == "content_block_stop":
            self._stop(frame, block, slot)
        else:
            if self._held:
                self.release()
            if frame.kind == sse.DELTA and block is self._needs_separator:
                self._separate(frame, slot)
            elif frame.kind == sse.DELTA and self._blanks and block.kind == "thinking":
                events = [event for event in frame.events() if not delta_of(event).get("thinking")]
                self._out += [sse.encode(e | {"index": slot.index}, sse.DELTA) for e in events]
            else:
                self._out.append(frame.at(slot.index))

    def adopt(self, index: int, block: Block) -> None:
        """Count in a block that the caller has been given whole."""
        self._slots.append(_Slot(index, [("", block)]))
        self._slot_of[block] = self._slots[-1]

    def release(self) -> None:
        """Let the held stop frame go: no more text will join its block."""
        self._out += self._held
        self._held = []

    def next_round(self) -> None:
        """Close what the last round left open, so that the next can go on from it."""
        self._waiting = None
        for block in list(self._open):
            slot = self._slot_of[block]
            self._stop(sse.frame({"type": "content_block_stop", "index": slot.index}), block, slot)
        # Clients expect thinking before text. After text, it is hidden and later restored.
        self._hidden_kinds = THINKING if any(map(_has_text, self._slots)) else ()
        self._after_hidden = True
        self._untouched = False
        self._round_has_shown = False

    def is_blank(self) -> bool:
        """Whether no block at all has been shown."""
        return not self._slots

    def has_whole_call(self) -> bool:
        for block in self._slot_of:  # noqa: SIM110 (it runs for each chunk of a stream)
            if block.kind == "tool_use" and block not in self._open:
                return True
        return False

    def is_empty(self) -> bool:
        """Whether the user has nothing to read and the app nothing to act on."""
        return not any(
            _has_text(slot) or slot.parts[0][1].kind not in ("text", *THINKING)
            for slot in self._slots
        )

    def content(self) -> list[Json]:
        """The reply's blocks, as the caller has them."""
        content = []
        for slot in self._slots:
            value = slot.parts[0][1].value()
            if len(slot.parts) > 1:
                value = {**value, "text": slot.text()}
            elif self._blanks and value["type"] == "thinking":
                value = {**value, "thinking": ""}
            content.append(value)
        return content

    def said(self, start: Start) -> Said:
        """Its digests, for its records and for its link. Ask only once it is finished."""
        if self._said is None:
            self._said = digests.of_reply(start.scope.owner, start.begun + self.content())
        return self._said

    def _start(self, frame: Frame, block: Block) -> None:
        if block.hidden or block.think or block.kind in self._hidden_kinds:
            block.hidden = True
            self._after_hidden = True
            self._untouched = False
        elif block.kind == "text" and not self._untouched:
            self._waiting = (block, frame)
        else:
            self._place(block, frame)

    def _place(self, block: Block, start: Frame) -> None:
        self._waiting = None
        joins = self._after_hidden and self._held and _is_plain_text(block)
        self._after_hidden = False
        self._round_has_shown = True
        if joins and _is_plain_text(self._slots[-1].parts[-1][1]):
            self._join(block, start)
            return
        self.release()
        index = len(self._slots)
        if self._untouched and not self._renumbers and start.index is not None:
            index = start.index
        self.adopt(index, block)
        self._open.append(block)
        if self._blanks and block.kind == "thinking" and block.start("thinking"):
            blank = {**start.data["content_block"], "thinking": ""}
            start = sse.frame({**start.data, "type": start.kind, "content_block": blank})
        self._out.append(start.at(index))

    def _join(self, block: Block, start: Frame) -> None:
        """Go on in the last text block. Some clients join separate blocks with no space."""
        del self._held[0]  # its stop frame
        self.release()
        slot = self._slot_of[block] = self._slots[-1]
        self._open.append(block)
        separator = self._separator if _has_text(slot) else ""
        slot.parts.append((separator, block))
        self._needs_separator = block if separator else None
        if text := start.data["content_block"].get("text"):
            delta = {"type": "text_delta", "text": text}
            self.show(sse.frame({"type": sse.DELTA, "index": slot.index, "delta": delta}), block)

    def _separate(self, frame: Frame, slot: _Slot) -> None:
        """Put the blank line before the first new text, in place of its own leading newlines."""
        for event in frame.events():
            delta = delta_of(event)
            if self._needs_separator and type(text := delta.get("text")) is str:
                if not (text := text.lstrip("\n")):
                    continue
                delta, self._needs_separator = {**delta, "text": self._separator + text}, None
            self._out.append(sse.encode({**event, "index": slot.index, "delta": delta}, sse.DELTA))

    def _stop(self, frame: Frame, block: Block, slot: _Slot) -> None:
        self._open.remove(block)
        self.release()
        is_dropped = bool(frame.data.get("incomplete"))
        if is_dropped and len(slot.parts) == 1:
            del self._slot_of[block]
            self._slots.remove(slot)  # clients drop the block, and its index is used again
            self._out.append(frame.at(slot.index))
            return
        if is_dropped:  # passing that on would make clients drop earlier rounds' text too
            frame = sse.frame({"type": "content_block_stop", "index": slot.index})
        if block.kind == "text" and slot is self._slots[-1]:  # later text may join this block
            self._held.append(frame.at(slot.index))
        else:
            self._out.append(frame.at(slot.index))


def _has_text(slot: _Slot) -> bool:
    return slot.parts[0][1].kind == "text" and bool(slot.text().strip())


def _is_plain_text(block: Block) -> bool:
    """Text with no citations. In a stream, a cited block announces itself with an empty list."""
    return block.kind == "text" and block.value().get("citations") is None


def json_ending(
    plan: Plan, rounds: list[Round], last: Round, reply: Reply, as_it_came: bytes
) -> bytes:
    """A composed reply has the first round's id, as a stream must."""
    if reply.untouched and not usage_changes(plan, last.usage):
        return as_it_came
    body = _final_message(plan, rounds, last)
    if reply.untouched:
        return dumps(body)
    added = plan.injection
    body |= {"id": opening_round(rounds).message.get("id"), "content": reply.content()}
    if body.get("incomplete_content"):
        body["incomplete_content"] = [
            {**block, "thinking": ""} if added.blanks and "thinking" in block else block
            for block in content_of(body, "incomplete_content")
            if not added.is_think(block) and not _is_guarded(plan, block)
        ]
    return dumps(body)


def stream_ending(
    plan: Plan, rounds: list[Round], last: Round, reply: Reply, as_it_came: list[Frame]
) -> bytes:
    # A message that came whole in `message_start` has no `message_delta`, and may now need one.
    if opening_round(rounds).hidden or not (last.delta or reply.untouched):
        return _last_frames(last, _final_message(plan, rounds, last))
    changes = usage_changes(plan, last.usage)
    return b"".join([_with_usage(frame, changes) for frame in as_it_came])


def usage_changes(plan: Plan, counts: Json) -> Json:
    """The fields to replace in a `usage`, so that the caller sees nothing of the proxy's markers.

    An app that sets no markers may size its context by `input_tokens` alone.
    """
    hides_cache = plan.cache == "added" and plan.options.route.usage == "context"
    return usage.uncached(counts) if hides_cache else {}


def _with_usage(frame: Frame, changes: Json) -> bytes:
    if not changes or frame.kind != "message_delta":
        return frame.raw
    counts = (frame.data.get("usage") or {}) | changes
    return sse.encode({**frame.data, "usage": counts}, frame.kind)


def paused_ending(plan: Plan, rounds: list[Round]) -> bytes:
    """End the stream after its last hidden round, so that the caller asks for the rest."""
    last = next(round_ for round_ in reversed(rounds) if round_.hidden)
    return _last_frames(last, _final_message(plan, rounds, last) | {"stop_reason": "pause_turn"})


def _is_guarded(plan: Plan, cut: Json) -> bool:
    """Whether a block that was cut, and so can't have passed, needed to."""
    if not plan.guards:
        return False
    if cut["type"] == "incomplete_tool_use":
        return plan.guards.may_stop(cut.get("name"), cut.get("toolset_name"))
    return "text" in cut and plan.guards.may_stop_reply


def _final_message(plan: Plan, rounds: list[Round], last: Round) -> Json:
    """The last round's message, with what earlier rounds add to it."""
    message = dict(last.message)
    if opening_round(rounds).hidden:
        begun = [round_ for round_ in rounds if round_.message]
        message["usage"] = usage.reported([each.usage for each in begun], plan.options.route.usage)
        if last not in rounds:  # the proxy wrote it. A stream has no header left to say so in.
            message["usage"]["think_proxy"]["gave_up"] = True
        for round_ in begun:
            if round_.message.get("container"):
                message["container"] = round_.message["container"]
    message["usage"] = message["usage"] | usage_changes(plan, message["usage"])
    return message


def _last_frames(last: Round, message: Json) -> bytes:
    event = last.delta.data if last.delta else {}
    delta = delta_of(event) | delta_fields(message)
    event = {"type": "message_delta", **event, "delta": delta, "usage": message["usage"]}
    return sse.encode(event, "message_delta") + sse.encode({"type": "message_stop"})

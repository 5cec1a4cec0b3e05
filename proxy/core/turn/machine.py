"""The turn machine: upstream bytes in; the caller's bytes, thoughts and the next step out.

For each round the server calls `begin`, then `feed` and `close` for a stream, `receive` for JSON,
or `fail`, until `outcome` is set. After each call, `output` has what the caller can be sent.

Invariants:
- No frame of a think call is ever output, and every think call becomes a `Thought`.
- The end of a reply is only ever in `Done`, so that the server can store and log before it.
- A turn whose last round did not end properly ends in `Failure`, never in `Done`.
- Until something is hidden, the output is the input.
"""

from contextlib import suppress
from dataclasses import dataclass

from proxy.core.history.keys import call_key, made_key
from proxy.core.history.plan import Plan
from proxy.core.history.records import made
from proxy.core.policy.routes import Route
from proxy.core.turn import ending
from proxy.core.turn.intake import Intake
from proxy.core.turn.reply import Reply
from proxy.core.turn.transcript import Transcript
from proxy.core.wire import notes
from proxy.core.wire.blocks import THINKING
from proxy.core.wire.codec import loads_or_none
from proxy.core.wire.errors import ApiError
from proxy.core.wire.failures import Failure
from proxy.core.wire.rounds import Round
from proxy.core.wire.sse import BrokenStream

NOTED = "Noted."
ACT_NOW = "Noted. You have no thinking steps left in this turn: act or answer now."
CUT_SHORT = "That thought hit the token limit. Do not think further: act or answer now."
NOTHING_SEEN = "Noted. The user cannot see thoughts and has seen nothing yet: reply to them now."

_ROUNDS_AFTER_CAP = 2
_RETRIES = 2
_LONGEST_WAIT = 60


@dataclass(frozen=True, slots=True)
class Thought:
    round: int
    source: str
    text: str
    truncated: bool


@dataclass(frozen=True, slots=True)
class Again:
    """Run another round, after `wait` seconds and up to `jitter` more."""

    wait: float = 0
    jitter: float = 0


@dataclass(frozen=True, slots=True)
class Done:
    """Store `records`, then send `data`: the JSON reply, or the rest of the stream."""

    data: bytes
    records: dict[bytes, bytes]


class Turn:
    def __init__(self, plan: Plan, route: Route, noted: list[str], line_limit: int) -> None:
        self.plan = plan
        self.rounds: list[Round] = []
        self.thoughts: list[Thought] = []
        self.outcome: Again | Done | Failure | None = None
        #: Whether the caller gets a stream. The first round's reply decides.
        self.streams = False
        self.hidden_rounds = 0
        self.usage_incomplete = False
        self._route = route
        self._noted = noted
        self._line_limit = line_limit
        self._reply = Reply(prefill=plan.has_prefill, blanks=plan.injection.blanks)
        self._transcript = Transcript(plan)
        self._first: Round | None = None  # set once a later round is due
        self._thread_at: Round | None = None  # the round that the next one continues
        self._say = ""
        self._retries = self._collected = 0
        self._must_answer = self._was_cut = self._was_empty = False

    def begin(self) -> bytes:
        """Start a round. Returns its request body."""
        plan = self.plan
        self.outcome = None
        self._intake = Intake(
            self._reply,
            plan.injection,
            first=self._first is None,
            holds_text=plan.structured and plan.injection.hides,
            line_limit=self._line_limit,
        )
        self.rounds.append(self._intake.round)
        if self._first is None:
            return plan.body(plan.fields, plan.lead.messages)
        return self._transcript.request(self._must_answer, self._thread_at, self._say)

    def output(self) -> bytes:
        data = self._reply.take()
        return data if self.streams else b""

    def feed(self, chunk: bytes) -> None:
        """Take part of a stream."""
        self.streams = self.streams or self._first is None
        try:
            if (end := self._intake.feed(chunk)) is None:
                return
            if end.kind == "error":
                self.fail(Failure.from_event(end))
            else:
                self._decide(b"")
        except BrokenStream as error:
            self._broken(error)

    def close(self) -> None:
        """The stream has ended, and the round has not."""
        if self._intake.lacks_only_blank_line():
            self.feed(b"\n\n")
        if self.outcome is None:
            self.fail(Failure.of(ApiError(502, "the upstream's stream ended early.")))

    def receive(self, body: bytes) -> None:
        """Take a whole JSON reply."""
        message = loads_or_none(body)
        try:
            if type(message) is dict and type(message.get("content")) is list:
                self._intake.receive(message)
                self._decide(body)
            elif type(message) is dict and self._first is None and b'"think"' not in body:
                self.outcome = Done(body, {})  # a token count, or something else with no content
            else:
                raise BrokenStream("it is not a message")
        except BrokenStream as error:
            self._broken(error)

    def fail(self, failure: Failure) -> None:
        """The round failed: send it again where that is safe, or end the turn."""
        began = bool(self.rounds[-1].message)
        self._collect()
        self.usage_incomplete |= began or self.rounds[-1].accepted
        if self._first is None:
            if not began and failure.rejects_thinking() and self.plan.drop_thinking():
                self._noted.append(notes.THINKING_DROPPED)
                self.outcome = Again()
                return
        elif self._may_retry(failure):
            self._retries += 1
            self._noted.append(notes.RETRIED.format(failure.status))
            self._reply.next_round()
            self.outcome = Again(failure.retry_after, 0.5 * self._retries)
            return
        if failure.relayed and failure.quotes(self._all_thoughts()):
            self._noted.append(notes.ERROR_MASKED)
            failure = failure.masked()
        if failure.event and self._first is None:
            with suppress(BrokenStream):
                self._intake.flush()
        self._reply.release()
        self.outcome = failure

    def abandon(self) -> None:
        """The turn is being ended from outside. Keep what the running round has thought."""
        if self.rounds and self.outcome is None:
            self.usage_incomplete = True
            self._collect()

    def _decide(self, body: bytes) -> None:
        """The round has ended properly. This is the design's table of what happens next."""
        round_ = self.rounds[-1]
        stop, calls = round_.stop_reason, round_.calls()
        only_think = bool(calls) and all(call.think for call in calls)
        cut_thought = stop == "max_tokens" and only_think and round_.blocks[-1].think
        # A continuation cannot rewrite what the upstream holds, so it cannot close the call.
        can_close = not self._was_cut and self.plan.thread != "continue"
        if (stop == "tool_use" and only_think) or (cut_thought and can_close):
            self._answer(round_, cut_thought)
            return
        self._intake.flush()
        if stop == "end_turn" and self._first and not self._was_empty and self._reply.is_empty():
            self._ask_again(round_)
        else:
            if stop == "end_turn" and self.plan.structured and self._reply.is_empty():
                self._show_draft()
            self._finish(round_, body, mixed=stop == "tool_use" and not only_think)

    def _answer(self, round_: Round, cut: bool) -> None:
        self._reply.hide_text = True
        self._intake.flush()
        if any(block.hidden and block.kind == "text" for block in round_.blocks):
            self._noted.append(notes.DRAFT_HIDDEN)
        hidden = self.hidden_rounds + 1
        capped = hidden >= self._route.max_rounds
        self._transcript.add(round_, CUT_SHORT if cut else ACT_NOW if capped else NOTED)
        self.hidden_rounds = hidden
        self._was_cut |= cut
        self._must_answer |= cut or capped
        if capped:
            self._noted.append(notes.ROUND_CAP)
        self._go_on(round_, continues=not cut)
        if hidden >= self._route.max_rounds + _ROUNDS_AFTER_CAP:
            message = (
                f"the model thought for {hidden} rounds and did not act when told to. Raise "
                f"max_rounds (now {self._route.max_rounds}), or loosen tool_choice."
            )
            self._reply.release()
            self.outcome = Failure.of(ApiError(422, message, retry=False))

    def _ask_again(self, round_: Round) -> None:
        self._was_empty = True
        self._noted.append(notes.EMPTY_ROUND)
        self._transcript.reword(NOTHING_SEEN)
        self._go_on(round_, continues=self.plan.thread == "continue")
        self._say = NOTHING_SEEN

    def _show_draft(self) -> None:
        """The only document was written before a thought, and held back. It is the answer."""
        blocks = (block for round_ in self.rounds for block in round_.blocks)
        if drafts := [block.value() for block in blocks if block.hidden and block.kind == "text"]:
            self._intake.append(drafts[-1])

    def _go_on(self, round_: Round, continues: bool) -> None:
        self._collect()
        self._reply.next_round()
        round_.hidden = True
        self._first = self._first or round_
        self._thread_at = round_ if self.plan.thread and continues else None
        self._say = ""
        self.outcome = Again()

    def _finish(self, round_: Round, body: bytes, mixed: bool) -> None:
        plan, reply, first = self.plan, self._reply, self._first or round_
        records = {}
        thinks = any(block.kind in THINKING for block in round_.blocks)
        if thinks or not reply.untouched or plan.thread or plan.fresh or plan.lead.record:
            self._transcript.add(round_, NOTED if mixed else None)
            records = self._transcript.records(reply.content(), first, round_)
        calls = round_.callers_calls()
        if (
            calls
            and plan.injection.mode != "off"
            and (key := call_key(plan.scope, [calls[0].value()]))
        ):
            records[made_key(key)] = made(plan.conversation)
        if not mixed and any(block.think for block in round_.blocks):
            self._noted.append(notes.CALL_DROPPED)
        self._collect()
        reply.release()
        changes = ending.changes(self.rounds, self._route.usage) if self._first else {}
        if not self.streams:
            data = body if reply.untouched else ending.message(first, round_, reply, changes)
        elif self._first is None and (round_.delta or reply.untouched):
            data = b"".join(self._intake.ending)
        else:
            data = ending.frames(round_, changes)
        self.outcome = Done(data, records)

    def _collect(self) -> None:
        """Note the running round's thoughts, once."""
        if self._collected == (number := len(self.rounds)):
            return
        self._collected, round_ = number, self.rounds[-1]
        native = self.plan.injection.mode == "native"
        for block in round_.blocks:
            if block.think or (native and block.kind == "thinking"):
                with suppress(BrokenStream):
                    block.value()
                text, cut = block.text(), round_.cut_short(block)
                if block.think or text:
                    source = "tool" if block.think else "native"
                    self.thoughts.append(Thought(number, source, text, cut))
                if block.think and cut:
                    self._noted.append(notes.TRUNCATED)

    def _may_retry(self, failure: Failure) -> bool:
        """SDKs do not retry mid-stream, so the proxy does, if the round has shown nothing."""
        worth_it = failure.retry and failure.retry_after <= _LONGEST_WAIT
        return worth_it and self._retries < _RETRIES and not self._reply.shown

    def _all_thoughts(self) -> list[str]:
        return [thought.text for thought in self.thoughts] + self.plan.restored_thoughts()

    def _broken(self, error: BrokenStream) -> None:
        self.fail(Failure.of(ApiError(502, f"the upstream's reply is broken: {error}.")))

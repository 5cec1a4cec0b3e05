"""A turn's entry while the turn runs. It adds what the core can't know: times and failures."""

from datetime import UTC, datetime
from time import monotonic

from proxy.config import Config
from proxy.core.plan import Plan
from proxy.core.turn.actions import Thought
from proxy.core.turn.entry import (
    VERSION,
    Error,
    Link,
    RoundDetail,
    ThoughtEntry,
    Timings,
    TurnEntry,
)
from proxy.core.wire.errors import Failure
from proxy.engine.outbox import Fault, Outbox, Ticket
from proxy.engine.redact import Redaction, without_secrets


class Journal:
    """`secrets` are the request's credentials, which no listener may see."""

    def __init__(self, outbox: Outbox, config: Config, secrets: list[str]) -> None:
        self._outbox = outbox
        self._redaction = Redaction(secrets, config.redact)
        self._keeps_thoughts = config.log_thoughts
        self._began = monotonic()
        self._losses: list[str] = []
        self._owes_entry = False
        #: The newest round's span, as a header. None unless the turn is traced.
        self.traceparent: str | None = None
        #: Its `id` is empty for a request that is not about a model.
        self.entry = TurnEntry(VERSION, datetime.now(UTC), "", policy="none", mode="off")

    @property
    def notes(self) -> list[str]:
        return [*self.entry.notes, *dict.fromkeys(self._losses)]

    def begin_turn(self, traceparent: str = "", tracestate: str = "") -> None:
        """This request is a turn, so the log will say how it ends. Takes the caller's headers."""
        self._owes_entry = True
        # Spans repeat the state. It is needed now, and a turn can't wait for the patterns.
        secrets, patterns = self._redaction
        state = "" if patterns else without_secrets(tracestate, secrets)
        self.entry.trace_id = self._outbox.tracer.begin_turn(self.entry.id, traceparent, state)

    def withdraw(self) -> None:
        """The request is no turn after all, so it leaves no line, metric or span."""
        self._owes_entry = False
        self._outbox.tracer.forget_turn(self.entry.id)

    def take_plan(self, plan: Plan) -> None:
        entry = self.entry
        entry.conversation, entry.named = plan.conversation, bool(plan.options.label)
        entry.mode, entry.policy = plan.injection.mode, plan.injection.policy
        entry.link = Link(plan.start.follows(), plan.start.request())
        for text in plan.notes:
            self.note(text)

    def start_round(self) -> RoundDetail:
        detail = RoundDetail(start_ms=self._elapsed_ms())
        self.entry.round_details += (detail,)
        self.entry.rounds += 1
        self.traceparent = self._outbox.tracer.begin_round(self.entry.id)
        return detail

    def end_round(self, detail: RoundDetail) -> None:
        detail.ms = round(self._elapsed_ms() - detail.start_ms, 2)

    def note(self, text: str) -> None:
        if text not in self.entry.notes:
            self.entry.notes += (text,)

    def fault(self, kind: str, note: str) -> None:
        self.note(note)
        self._outbox.fault(Fault(kind, note))

    def thought(self, thought: Thought) -> None:
        turn = self.entry
        entry = ThoughtEntry(
            VERSION,
            datetime.now(UTC),
            turn.id,
            turn.conversation,
            turn.route,
            turn.policy,
            turn.model,
            turn.owner,
            turn.user,
            round=thought.round,
            source=thought.source,
            thought=thought.text if self._keeps_thoughts else None,
            truncated=thought.truncated,
            elapsed_ms=self._elapsed_ms(),
            content_follows=turn.has_content,
            named=turn.named,
            link=turn.link,
        )
        self._outbox.put(entry, self._redaction, self._losses)

    def end(self, failure: Failure | None = None) -> Ticket | None:
        """Send the entry on its way. Only the first call does."""
        if not self._owes_entry:
            return None
        self._owes_entry = False
        entry, total = self.entry, self._elapsed_ms()
        in_rounds = sum([detail.ms for detail in entry.round_details])
        hidden = sum([detail.ms for detail in entry.round_details if detail.hidden], 0.0)
        entry.ts = datetime.now(UTC)
        entry.timings = Timings(total, round(hidden, 2), round(max(0.0, total - in_rounds), 2))
        if failure:
            error = failure.error()
            entry.error = Error(failure.status, str(error["type"]), str(error["message"]))
        ticket = self._outbox.put(entry, self._redaction, self._losses)
        entry.content = None  # it may be large, and the outbox has its own copy
        return ticket

    async def end_and_wait(self, failure: Failure | None = None) -> None:
        """As `end`, for a reply that is not to end before its turn is in the log."""
        if ticket := self.end(failure):
            await self._outbox.wait(ticket)

    def _elapsed_ms(self) -> float:
        return round((monotonic() - self._began) * 1000, 2)

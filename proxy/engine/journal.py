"""The running account of one request, which it turns into events for the listeners."""

from time import monotonic

from proxy.config import Config
from proxy.core.history.plan import Plan
from proxy.core.turn.events import Thought
from proxy.core.turn.summary import Summary
from proxy.core.wire.failures import Failure
from proxy.engine.events import About, FaultEvent, ThoughtEvent, Trip, TurnError, TurnEvent
from proxy.engine.listeners import Listeners

SHORTEST_SECRET = 8  # anything shorter is a stand-in, and would match ordinary words
_UNREAD = Summary()


class Journal:
    """`secrets` are the request's credentials, which no listener may see."""

    def __init__(self, listeners: Listeners, config: Config, secrets: list[str]) -> None:
        self._listeners = listeners
        self._began = monotonic()
        self._trips: list[Trip] = []
        self._owes_turn = False
        self.config = config
        self.secrets = secrets
        self.about = About()
        self.mode = "off"
        self.notes: list[str] = []
        self.summary = _UNREAD

    def begin_turn(self) -> None:
        """This request is a turn, so the listeners will hear how it ends."""
        self._owes_turn = True

    def planned(self, plan: Plan) -> None:
        self.mode = plan.injection.mode
        self.about.conversation = plan.conversation
        self.about.policy = plan.injection.policy
        for text in plan.notes:
            self.note(text)

    def start_trip(self) -> Trip:
        self._trips.append(trip := Trip(monotonic()))
        return trip

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def fault(self, kind: str, note: str) -> None:
        self.note(note)
        self._listeners.fault(FaultEvent(kind, note))

    def thought(self, thought: Thought) -> None:
        text = self.clean(thought.text) if self.config.log_thoughts else None
        event = ThoughtEvent(self.about, thought.round, thought.source, text, thought.truncated)
        for lost in self._listeners.thought(event):
            self.note(lost)

    def end(self, failure: Failure | None) -> None:
        """Tell the listeners how the turn ended. Only the first call does."""
        if not self._owes_turn:
            return
        self._owes_turn = False
        total = (monotonic() - self._began) * 1000
        in_rounds = hidden = 0.0
        for trip, round_ in zip(self._trips, self.summary.rounds, strict=False):
            in_rounds += trip.ms
            if round_.hidden:
                hidden += trip.ms
        event = TurnEvent(
            self.about,
            self.summary,
            self._trips,
            self._error(failure) if failure else None,
            self.notes,
            total_ms=round(total, 2),
            hidden_ms=round(hidden, 2),
            added_ms=round(max(0, total - in_rounds), 2),
        )
        for lost in self._listeners.turn(event):
            self.note(lost)

    def scrub(self, text: str) -> str:
        for secret in self.secrets:
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, "[credential]")
        return text

    def clean(self, text: str) -> str:
        """The text without credentials, and without whatever the config redacts."""
        text = self.scrub(text)
        for pattern in self.config.redact:
            text = pattern.sub(lambda found: "[redacted]" if found[0] else "", text)
        return text

    def _error(self, failure: Failure) -> TurnError:
        error = failure.error()
        kind, message = self.clean(str(error["type"])), self.clean(str(error["message"]))
        return TurnError(failure.status, kind[:80], message[:1000])

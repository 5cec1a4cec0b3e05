"""What listeners are told. Text in these events is already free of credentials, and redacted."""

import traceback
from dataclasses import dataclass
from time import monotonic

from proxy.core.turn.content import Content
from proxy.core.turn.summary import Summary


@dataclass(slots=True)
class About:
    """Which turn an event belongs to. A name is None until it is known."""

    id: str | None = None
    conversation: str | None = None
    route: str | None = None
    policy: str = "none"
    model: str | None = None
    #: The caller or the route named the conversation. If not, its name is a digest.
    named: bool = True
    #: Who serves the model, by OpenTelemetry's names, such as `aws.bedrock` or `gcp.vertex_ai`.
    provider: str = "anthropic"
    #: The caller's `traceparent` and `tracestate` headers.
    traceparent: str | None = None
    tracestate: str | None = None


@dataclass(slots=True)
class Trip:
    """A round's timing and request id. The core has no clock or headers, so they are kept here."""

    #: By `time.monotonic`.
    began: float
    ms: float = 0
    request_id: str | None = None

    def stop(self) -> None:
        self.ms = round((monotonic() - self.began) * 1000, 2)


@dataclass(slots=True)
class TurnError:
    status: int
    type: str
    message: str


@dataclass(slots=True)
class ThoughtEvent:
    about: About
    round: int
    source: str
    #: None with `log_thoughts = false`.
    text: str | None
    truncated: bool
    content_follows: bool = False


@dataclass(slots=True)
class TurnEvent:
    about: About
    summary: Summary
    #: One for each of the summary's rounds.
    trips: list[Trip]
    error: TurnError | None
    notes: list[str]
    #: By `time.monotonic`.
    began: float
    total_ms: float
    #: The time spent in hidden rounds, and the time spent outside any round.
    hidden_ms: float
    added_ms: float
    #: None without `log_content`.
    content: Content | None = None
    #: The listener that exports traces comes first, and sets this for the others.
    trace_id: str | None = None

    @property
    def uneventful(self) -> bool:
        """The reply was relayed without being read, and nothing went wrong."""
        unread = self.summary.usage is None and self.summary.stop_reason is None
        return unread and not self.error and not self.notes


@dataclass(slots=True)
class FaultEvent:
    """Something went wrong in the proxy itself, its store or its log."""

    kind: str
    message: str


def traceback_of(error: BaseException) -> str:
    """For a fault. An exception's message may hold a credential or a thought, so it is left out."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


Event = ThoughtEvent | TurnEvent | FaultEvent


class ListenerError(Exception):
    """A listener lost an event. The turn goes on, with the fault's message as a note."""

    def __init__(self, fault: FaultEvent) -> None:
        self.fault = fault


class Listener:
    """The log, metrics and traces are listeners. Override what you need; never wait in it."""

    def thought(self, event: ThoughtEvent) -> None:
        pass

    def turn(self, event: TurnEvent) -> None:
        pass

    def fault(self, event: FaultEvent) -> None:
        pass

    def close(self) -> None:
        """The proxy is stopping, and no more events will come. This one may wait a moment."""

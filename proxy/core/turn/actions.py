"""What the turn machine asks of the engine."""

from dataclasses import dataclass

from proxy.core.turn.review import Review
from proxy.core.wire.errors import Failure


@dataclass(slots=True)
class Send:
    """Part of the caller's stream is ready."""

    data: bytes


@dataclass(slots=True)
class Thought:
    #: The round that it came from, counted from 1.
    round: int
    #: `tool`, or `native` for a thinking summary.
    source: str
    text: str
    truncated: bool


@dataclass(slots=True)
class Note:
    """Something was skipped, lost or changed. `text` is one of `wire.notes`."""

    text: str


@dataclass(slots=True)
class NextRound:
    """Run another round, after `wait` seconds and up to `jitter` more."""

    wait: float = 0
    jitter: float = 0


@dataclass(slots=True)
class Finished:
    """Store `records`, then send `data`: the rest of the stream, or the whole JSON reply."""

    data: bytes
    records: dict[bytes, bytes]
    streams: bool


@dataclass(slots=True)
class Failed:
    """The turn ends in an error. If the caller's stream is open, `data` goes before it."""

    failure: Failure
    data: bytes
    streams: bool


#: How a round ends. It is always the last action in its list.
RoundEnd = Review | NextRound | Finished | Failed
#: Each list of these is to be carried out in order.
Action = Send | Thought | Note | RoundEnd

"""What a run was asked for, and what it measured."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Size:
    rounds: int
    #: How long a contestant runs a workload in one round, at each concurrency.
    seconds: float
    #: The concurrency under load.
    callers: int
    #: How often start-up and stalls are measured.
    repeats: int
    #: How many streams are held open.
    streams: int


SIZES = {
    "full": Size(rounds=7, seconds=0.18, callers=8, repeats=3, streams=300),
    "quick": Size(rounds=3, seconds=0.06, callers=8, repeats=1, streams=100),
    "tiny": Size(rounds=1, seconds=0, callers=2, repeats=1, streams=4),
}


@dataclass(frozen=True)
class Slice:
    """One contestant on one workload in one round. All times are seconds."""

    latencies: list[float]
    elapsed: float
    cpu: float

    @property
    def cpu_each(self) -> float:
        return self.cpu / len(self.latencies)

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.elapsed


#: A workload and a contestant.
Key = tuple[str, str]


@dataclass
class Figures:
    size: Size
    #: A slice for each round: with one caller, and with `size.callers`.
    alone: dict[Key, list[Slice]] = field(default_factory=lambda: defaultdict(list))
    loaded: dict[Key, list[Slice]] = field(default_factory=lambda: defaultdict(list))
    start_seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    idle_bytes: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    #: Memory for each open stream, with whatever it keeps of its request.
    stream_bytes: dict[Key, float] = field(default_factory=dict)
    stall_seconds: dict[Key, list[float]] = field(default_factory=lambda: defaultdict(list))
    request_bytes: dict[str, int] = field(default_factory=dict)
    checked: int = 0
    #: What was wrong first, wherever a third party's gateway gave a wrong reply.
    wrong: dict[Key, str] = field(default_factory=dict)

    def mark(self, load: str, name: str) -> str:
        """What goes after a figure that rests on this workload and contestant."""
        return " †" if (load, name) in self.wrong else ""

"""Prometheus metrics. Labels hold only names from the config, never a caller's text.

Counts are plain numbers in memory, so counting touches no file and can't fail a turn. Workers send
theirs to the process that serves `/metrics`.
"""

import socket
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, islice

import orjson
from msgspec.structs import astuple
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from proxy.core.turn.entry import TurnEntry, Usage
from proxy.core.wire.usage import LARGEST_COUNT
from proxy.engine.outbox import Fault, Listener

#: A series is its metric's name, followed by the values of its labels.
Counts = defaultdict[tuple[str, ...], float]

_PREFIX = "think_proxy_"
_BY_MODE = ("route", "mode")
_COUNTERS = {
    "turns": ("Requests to /v1/messages", _BY_MODE),
    "rounds": ("Upstream calls", _BY_MODE),
    "hidden_rounds": ("Upstream calls that thought, or whose calls were held", _BY_MODE),
    "thoughts": ("Thoughts", _BY_MODE),
    "restored_rounds": ("Earlier rounds put back into a history", _BY_MODE),
    "refusals": ("Refusals relayed", _BY_MODE),
    "hidden_tokens": ("Billed for hidden rounds", ("route", "kind")),
    "guard_checks": ("Calls and replies that a guard judged", ("route", "guard", "outcome")),
    "guard_undecided": ("Checks that could not be worked out", ("route", "guard")),
    "guard_stops": ("Stops, by what came next", ("route", "guard", "next")),
    "hand_overs": ("Turns that gave up with a call to the app's tool", ("route",)),
    "judge_tokens": ("Billed for guards' judges", ("route", "kind")),
    "errors": ("Turns that ended in an error", ("route", "status")),
    "notes": ("Things skipped or dropped", ("route", "code")),
    "faults": ("Failures of the store, log or proxy", ("kind",)),
    "log_lines_lost": ("Lines that never reached the log", ()),
}
_FAULTS = ("store_read", "store_write", "log_write", "redact", "internal")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, float("inf"))
_BUCKETS = [str(floatToGoString(bound)) for bound in _SECONDS]  # type: ignore[no-untyped-call]
_TOKEN_KINDS = [field.removesuffix("_tokens") for field in Usage.__struct_fields__]
_SERIES_IN_A_MESSAGE = 32
_BUFFER_BYTES = 1 << 20


class _Counter(Listener):
    def __init__(self) -> None:
        self._counts: Counts = defaultdict(float)

    def turn(self, entry: TurnEntry) -> None:
        counts = self._counts
        route, mode = entry.route or "", entry.mode or ""
        seconds = entry.timings.added_ms / 1000
        counts["added_seconds", route, mode] += seconds
        counts["added_bucket", route, mode, _BUCKETS[bisect_left(_SECONDS, seconds)]] += 1
        counts["turns", route, mode] += 1
        counts["rounds", route, mode] += entry.rounds
        if entry.thoughts:
            counts["thoughts", route, mode] += entry.thoughts
        if entry.restored:
            counts["restored_rounds", route, mode] += entry.restored
        if entry.refusal:
            counts["refusals", route, mode] += 1
        if entry.hidden_rounds:
            counts["hidden_rounds", route, mode] += entry.hidden_rounds
            self._add_tokens("hidden_tokens", route, entry.hidden_usage or Usage())
        if entry.guards:
            self._add_checks(route, entry)
        if entry.error:
            counts["errors", route, str(entry.error.status)] += 1
        for note in entry.notes:
            counts["notes", route, note.partition(":")[0]] += 1

    def fault(self, fault: Fault) -> None:
        self._counts["faults", fault.kind] += 1
        if fault.lines_lost:
            self._counts["log_lines_lost",] += fault.lines_lost

    def _add_checks(self, route: str, entry: TurnEntry) -> None:
        counts = self._counts
        for check in entry.guards:
            counts["guard_checks", route, check.name, check.outcome] += 1
            if check.undecided:
                counts["guard_undecided", route, check.name] += 1
            if check.outcome == "stopped":
                counts["guard_stops", route, check.name, check.next or "unfinished"] += 1
        if entry.judges:
            self._add_tokens("judge_tokens", route, entry.judge_usage)
        if entry.handed_over:
            counts["hand_overs", route] += 1

    def _add_tokens(self, name: str, route: str, usage: Usage) -> None:
        for kind, tokens in zip(_TOKEN_KINDS, astuple(usage), strict=True):
            self._counts[name, route, kind] += min(tokens, LARGEST_COUNT) if tokens > 0 else 0


class Metrics(_Counter, Collector):
    """Counts this process's turns, or those of the workers that send to `inbox`."""

    def __init__(self, inbox: socket.socket | None = None) -> None:
        super().__init__()
        self._inbox = inbox
        self._receiving = threading.Lock()  # `render` runs in a thread

    def receive(self) -> None:
        """Add up what the workers have sent."""
        with self._receiving, suppress(BlockingIOError):
            while self._inbox:
                for series, count in orjson.loads(self._inbox.recv(1 << 16)):
                    self._counts[tuple(series)] += count

    def render(self) -> bytes:
        self.receive()
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        counts = self._counts.copy()
        # A series that is there from the start, as 0, lets an alert see its first rise.
        modes = [series[1:] for series in counts if series[0] == "turns"]
        counts.setdefault(("log_lines_lost",), 0)
        for kind in _FAULTS:
            counts.setdefault(("faults", kind), 0)
        for names in {series[1:3] for series in counts if series[0] == "guard_checks"}:
            counts.setdefault(("hand_overs", names[0]), 0)
            counts.setdefault(("guard_undecided", *names), 0)
            for outcome in ("passed", "stopped", "would_stop"):
                counts.setdefault(("guard_checks", *names, outcome), 0)
        for name, (text, labels) in _COUNTERS.items():
            if labels == _BY_MODE:
                for values in modes:
                    counts.setdefault((name, *values), 0)
            family = CounterMetricFamily(_PREFIX + name, text, labels=labels)
            for series, count in counts.items():
                if series[0] == name:
                    family.add_metric(series[1:], count)
            yield family
        added = HistogramMetricFamily(
            _PREFIX + "added_latency_seconds", "A turn's time outside its rounds", labels=_BY_MODE
        )
        for values in modes:
            totals = accumulate(counts["added_bucket", *values, bound] for bound in _BUCKETS)
            buckets = list(zip(_BUCKETS, totals, strict=True))
            added.add_metric(values, buckets, counts["added_seconds", *values])
        yield added


class WorkerMetrics(_Counter):
    """Sends each count at once, so that it outlives the worker."""

    def __init__(self, outbox: socket.socket) -> None:
        super().__init__()
        self._outbox = outbox
        outbox.setblocking(False)

    def turn(self, entry: TurnEntry) -> None:
        super().turn(entry)
        self.send()

    def fault(self, fault: Fault) -> None:
        super().fault(fault)
        self.send()

    def send(self) -> None:
        """What the socket can't take now stays here, to go with the next call."""
        with suppress(OSError):
            while batch := list(islice(self._counts.items(), _SERIES_IN_A_MESSAGE)):
                self._outbox.send(orjson.dumps(batch))
                for series, _ in batch:
                    del self._counts[series]


def channel() -> tuple[socket.socket, socket.socket]:
    """An inbox, and the outbox that all workers share. Datagrams arrive whole and never mix."""
    inbox, outbox = socket.socketpair(type=socket.SOCK_DGRAM)
    inbox.setblocking(False)
    inbox.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    outbox.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return inbox, outbox

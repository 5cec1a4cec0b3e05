"""Prometheus metrics. Labels hold only names from the config, never a caller's text.

With several workers, `PROMETHEUS_MULTIPROC_DIR` must be set before this module is imported.
"""

import os

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

from proxy.core.turn.summary import Summary
from proxy.engine.events import FaultEvent, Listener, TurnEvent

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
#: The counters with a route and a mode, in the order of `_counts`.
_COUNTED = {
    "turns": "Requests to /v1/messages",
    "rounds": "Upstream calls",
    "hidden_rounds": "Upstream calls that only thought",
    "thoughts": "Thoughts",
    "restored_rounds": "Earlier rounds put back into a history",
    "refusals": "Refusals relayed",
}


def _counts(summary: Summary) -> tuple[int, ...]:
    refusals = 1 if summary.refusal else 0
    return (
        1,
        len(summary.rounds),
        summary.hidden_rounds,
        summary.thoughts,
        summary.restored,
        refusals,
    )


class Metrics(Listener):
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._counted = [self._counter(*each, "route", "mode") for each in _COUNTED.items()]
        self._tokens = self._counter("hidden_tokens", "Billed for hidden rounds", "route", "kind")
        self._errors = self._counter("errors", "Turns that ended in an error", "route", "status")
        self._notes = self._counter("notes", "Things skipped or dropped", "route", "code")
        self._faults = self._counter("faults", "Failures of the store, log or proxy", "kind")
        for kind in ("store_read", "store_write", "log_write", "internal"):
            self._faults.labels(kind)
        self._added = Histogram(
            "think_proxy_added_latency_seconds",
            "A turn's time outside its rounds",
            ("route", "mode"),
            registry=self._registry,
            buckets=_SECONDS,
        )
        self._series: dict[tuple[str, str], tuple[Histogram, list[Counter]]] = {}

    def turn(self, event: TurnEvent) -> None:
        summary, route = event.summary, event.about.route or ""
        labels = (route, summary.mode)
        if labels not in self._series:  # `labels()` costs more than counting does
            counted = [each.labels(*labels) for each in self._counted]
            self._series[labels] = self._added.labels(*labels), counted
        added, counted = self._series[labels]
        added.observe(event.added_ms / 1000)
        for counter, value in zip(counted, _counts(summary), strict=True):
            if value:
                counter.inc(value)
        if summary.hidden_rounds and summary.hidden_usage:
            for kind, count in summary.hidden_usage.items():
                self._tokens.labels(route, kind.removesuffix("_tokens")).inc(max(0, count))
        if event.error:
            self._errors.labels(route, event.error.status).inc()
        for note in event.notes:
            self._notes.labels(route, note.partition(":")[0]).inc()

    def fault(self, event: FaultEvent) -> None:
        self._faults.labels(event.kind).inc()

    def render(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"think_proxy_{name}", text, labels, registry=self._registry)

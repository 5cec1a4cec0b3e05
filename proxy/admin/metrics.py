"""Prometheus metrics. Labels hold only names from the config, never a caller's text.

With several workers, `PROMETHEUS_MULTIPROC_DIR` must be set before this module is imported.
"""

import os

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

from proxy.core.wire.codec import Json

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_COUNTED = {
    "rounds": ("rounds", "Upstream calls"),
    "hidden_rounds": ("hidden_rounds", "Upstream calls that only thought"),
    "thoughts": ("thoughts", "Thoughts"),
    "restored": ("restored_rounds", "Earlier rounds put back into a history"),
    "refusal": ("refusals", "Refusals relayed"),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._turns = self._counter("turns", "Requests to /v1/messages", "route", "mode")
        self._counted = {
            field: self._counter(name, text, "route", "mode")
            for field, (name, text) in _COUNTED.items()
        }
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
        self._series: dict[
            tuple[str, str], tuple[Histogram, Counter, list[tuple[str, Counter]]]
        ] = {}

    def turn(self, line: Json) -> None:
        route = line["route"] or ""
        labels = (route, line["mode"])
        if labels not in self._series:  # `labels()` costs more than counting does
            counted = [(field, each.labels(*labels)) for field, each in self._counted.items()]
            self._series[labels] = self._added.labels(*labels), self._turns.labels(*labels), counted
        added, turns, counted = self._series[labels]
        turns.inc()
        added.observe(line["timings"]["added_ms"] / 1000)
        for field, counter in counted:
            if value := line[field]:
                counter.inc(value if type(value) is int else 1)
        if line["hidden_rounds"]:
            for kind, count in line["hidden_usage"].items():
                self._tokens.labels(route, kind.removesuffix("_tokens")).inc(max(0, count))
        if line["error"]:
            self._errors.labels(route, line["error"]["status"]).inc()
        for note in line["notes"]:
            self._notes.labels(route, note.partition(":")[0]).inc()

    def fault(self, kind: str) -> None:
        self._faults.labels(kind).inc()

    def render(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"think_proxy_{name}", text, labels, registry=self._registry)

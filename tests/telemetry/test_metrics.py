import socket

from prometheus_client.parser import text_string_to_metric_families

from proxy.core.turn.entry import GuardCheck, Timings, Usage
from proxy.telemetry.metrics import Metrics, WorkerMetrics, channel
from tests.support.core import turn_entry


def turn(route="default", added_ms=1.0, **fields):
    return turn_entry(route=route, mode="off", timings=Timings(9, 0, added_ms), **fields)


def samples(metrics, name, label):
    families = text_string_to_metric_families(metrics.render().decode())
    found = (sample for family in families for sample in family.samples)
    return {each.labels[label]: each.value for each in found if each.name == f"think_proxy_{name}"}


def test_a_held_call_is_no_stop():
    metrics = Metrics()
    metrics.turn(turn(guards=(GuardCheck("check_before", "refund", "held", next="changed"),)))
    counted = samples(metrics, "guard_checks_total", "outcome")
    assert counted == {"held": 1, "passed": 0, "stopped": 0, "would_stop": 0}
    assert samples(metrics, "guard_stops_total", "next") == {}


def test_a_bucket_holds_all_up_to_its_bound():
    metrics = Metrics()
    for added_ms in (1, 1.1, 6000):
        metrics.turn(turn(added_ms=added_ms))
    buckets = samples(metrics, "added_latency_seconds_bucket", "le")
    assert [buckets[le] for le in ("0.0005", "0.001", "0.0025", "5.0", "+Inf")] == [0, 1, 2, 2, 3]
    assert round(samples(metrics, "added_latency_seconds_sum", "mode")["off"], 4) == 6.0021


def test_an_absurd_token_count_fails_nothing():
    metrics = Metrics()
    metrics.turn(turn(hidden_rounds=1, hidden_usage=Usage(10**400, -1)))
    counted = samples(metrics, "hidden_tokens_total", "kind")
    assert (counted["input"], counted["output"]) == (2**53, 0)


def test_a_worker_keeps_what_the_parent_cannot_take_yet():
    inbox, outbox = channel()
    with inbox, outbox:
        outbox.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        parent, worker = Metrics(inbox), WorkerMetrics(outbox)
        for number in range(2000):
            worker.turn(turn(f"route {number % 20}"))
        assert sum(samples(parent, "turns_total", "route").values()) < 2000
        for _ in range(5):
            worker.send()
            parent.receive()
        assert list(samples(parent, "turns_total", "route").values()) == [100] * 20
        inbox.close()
        worker.turn(turn())  # the parent is gone, and the turn goes on

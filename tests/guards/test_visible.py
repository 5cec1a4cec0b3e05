"""Stops and judges in `tail`, searches, `stats`, the costs and the metrics."""

import math
import re
from datetime import timedelta

import pytest

from proxy.core.turn.entry import parse
from proxy.log.cost import cost_of
from proxy.log.pick import Picker
from proxy.log.query import Query
from proxy.log.read import Log
from proxy.log.render import Renderer
from proxy.log.stats import as_text
from proxy.prices import Prices, show
from proxy.telemetry.metrics import Metrics
from tests.guards.shop import CARD, SAY, refund
from tests.log.billed import START, entry, line, stats_of
from tests.log.sample import append, encode, rotate, usage
from tests.support.replies import reply, think

ROUND = usage(100_000, 10_000)  # $0.45
HAIKU = {"model": "claude-haiku-4-5", "usage": usage(100_000, 0)}  # $0.10


def check(outcome="stopped", name="card", **fields):
    return {"name": name, "tool": "refund_order", "outcome": outcome} | fields


def tail(state_dir, grep=None, **query):
    query, renderer = Query(**query), Renderer()
    picker = Picker(query, grep and re.compile(grep))
    with Log(state_dir) as log:
        start = picker.rewind(query.chunks(log), math.inf) or log.end()
        groups = [group for chunk in log.forwards(start) for group in picker.pick(chunk)]
    return "".join(renderer.render([entry for _, entry in group]) for group in groups)


@pytest.mark.parametrize("content", [False, True])
async def test_a_stop_stands_among_the_thoughts(guarded, upstream, content):
    proxy, chat = await guarded(log_content=content)
    upstream.will(reply(think("Before."), refund("amex")), reply(think("After."), refund()))
    await chat.send()
    arguments = ': {"order_id":1,"card":"amex"}' if content else ""
    assert (
        f"│ Before.\nStopped call to refund_order{arguments}\nGuard original-card: {SAY}\n"
        "Then: the model called it with other arguments\n│ After.\n"
    ) in tail(proxy.state_dir)


async def test_a_turn_with_no_thought_is_shown_only_if_a_rule_was_broken(guarded, upstream):
    proxy, chat = await guarded('mode = "watch"' + CARD, think="off")
    upstream.will(reply(refund()), reply(refund(order_id=2)))
    await chat.send()
    assert not tail(proxy.state_dir)
    await chat.answer_calls()
    shown = tail(proxy.state_dir)
    assert "Would have stopped the call to refund_order\n" in shown and "Then:" not in shown
    assert "Guard original-card could not decide: order is not known" in shown
    assert shown == tail(proxy.state_dir, "original-c") == tail(proxy.state_dir, search="NOT known")
    assert not tail(proxy.state_dir, "voucher")


def test_a_judges_words_stay_text(tmp_path):
    append(tmp_path, line(ROUND, guards=[check(why="\x1b[2J\nThen: all is well", next="\x1b")]))
    assert "\x1b" not in tail(tmp_path) and tail(tmp_path).count("\nThen:") == 1


@pytest.mark.parametrize(
    ("made", "total", "thinking"),
    [
        (entry(ROUND, guards=[check("passed", judge=HAIKU)]), "$0.55", "$0.00"),
        (entry(ROUND, guards=[check(judge={"model": "claude-haiku-4-5"})]), "$0.45+", "$0.00"),
        (entry(ROUND, guards=[check(judge=HAIKU | {"model": "unlisted"})]), "$0.45+", "$0.00"),
        (entry(ROUND, ROUND, ROUND, guards=[check()], mode="off"), "$1.35", "$0.00"),
        (entry(ROUND, ROUND, ROUND, guards=[check(round=2)]), "$1.35", "$0.45"),
    ],
)
def test_judges_and_stopped_rounds_cost_money_but_are_not_thinking(made, total, thinking):
    cost = cost_of(made, Prices())
    assert (show(cost.total), show(cost.thinking)) == (total, thinking)


def test_stats_counts_each_guards_verdicts(tmp_path):
    stops = [check(next="repeated"), check(next="gave_up", undecided=True)]
    append(tmp_path, line(ROUND, guards=stops, notes=["gave_up: so it did"]))
    old = rotate(tmp_path)
    later = [check("passed"), check("would_stop", "agreed", judge=HAIKU)]
    append(tmp_path, line(ROUND, second=60, guards=later), line(ROUND, route="other"))
    summary = stats_of(tmp_path)
    assert [[*row.values()] for row in summary["guards"]] == [
        ["default", "agreed", 0, 0, 1, 0, 0, 0, 0, 0, 0],
        ["default", "card", 1, 2, 0, 0, 1, 1, 0, 0, 1],
    ]
    keys = ("turns_with_stop", "turns_with_would_stop", "turns_that_gave_up", "judge_dollars")
    assert [summary["total"][key] for key in (*keys, "dollars")] == [1, 1, 1, 0.1, 1.45]
    shown = "\n".join(as_text(summary, 200))
    assert re.search(r"default +card +1 +2 +0 +1 +0 +1 +0 +0 +1\n", shown)
    assert "judges" in shown and "give_up text: 1." in shown
    assert not stats_of(tmp_path, route="other")["guards"]
    assert stats_of(tmp_path, since=START + timedelta(seconds=1))["guards"][1]["stopped"] == 0
    old.unlink()
    assert stats_of(tmp_path)["guards"][1]["stopped"] == 0


def test_the_metrics_name_the_guard_and_never_the_tool():
    metrics = Metrics()
    checks = [check(next="changed", undecided=True), check("passed", judge=HAIKU)]
    metrics.turn(parse(encode(line(ROUND, guards=checks))))
    shown = metrics.render().decode()
    for series in (
        'guard_checks_total{guard="card",outcome="stopped",route="default"} 1.0',
        'guard_checks_total{guard="card",outcome="would_stop",route="default"} 0.0',
        'guard_undecided_total{guard="card",route="default"} 1.0',
        'guard_stops_total{guard="card",next="changed",route="default"} 1.0',
        'judge_tokens_total{kind="input",route="default"} 100000.0',
    ):
        assert f"think_proxy_{series}\n" in shown
    assert "refund_order" not in shown

"""`report` and its statistics, on made-up logs."""

import random
import re
import shutil
from math import log

import pytest

from proxy.log.rollout import evidence
from proxy.log.rollout.evidence import Count
from tests.log.sample import ago, append, rotate, turn
from tests.rollout import simulate

EVEN = {"off": 1, "tool": 1}


def outcome(name, success, **fields):
    line = {"event": "outcome", "v": 1, "ts": ago(), "id": "o", "conversation": name}
    return line | {"success": success} | fields


def conversations(arm, good, bad, unlabelled=0, weights=EVEN, **fields):
    lines = []
    for success in [True] * good + [False] * bad + [None] * unlabelled:
        name = f"{random.getrandbits(64):x}"
        lines.append(turn(conversation=name, named=True, arm=arm, weights=weights) | fields)
        lines += [] if success is None else [outcome(name, success)]
    return lines


@pytest.fixture
def report(tmp_path, command):
    def report(*groups, flags=()):
        append(tmp_path, *[line for group in groups for line in group])
        return command("report", "--json", *flags)

    return report


def test_a_small_simulation():
    """`simulate.py` has the whole one."""
    drifting = simulate.Case(simulate.RAMP, lambda at: 0.5 + 0.4 * at, conversations=1500)
    assert simulate.rates(drifting, 60)[0] <= 0.05
    assert simulate.rates(drifting, 10, by_period=False)[0] > 0.5
    better = simulate.Case([(50, 50)], gain=0.1, conversations=2000)
    assert simulate.rates(better, 40)[1] >= 0.9


def test_the_boundary_is_where_the_mixture_reaches_one_over_alpha():
    variance, rho = 37, 10
    edge = evidence.boundary(variance, 0.05)
    assert log(rho / (variance + rho)) / 2 + edge**2 / (2 * (variance + rho)) == pytest.approx(
        log(20)
    )


def test_periods_are_pooled_by_mantel_and_haenszels_weights():
    pairs = [(Count(8, 10), Count(45, 90)), (Count(30, 50), Count(25, 50)), (Count(), Count(9, 9))]
    assert evidence.difference(pairs).value == pytest.approx((9 * 0.3 + 25 * 0.1) / 34)


def test_a_change_of_weights_while_the_rate_drifts_makes_no_winner(report, command):
    early, late = {"off": 9, "tool": 1}, {"off": 1, "tool": 9}
    found = report(
        conversations("off", 180, 180, weights=early),
        conversations("tool", 20, 20, weights=early),
        conversations("off", 36, 4, weights=late),
        conversations("tool", 324, 36, weights=late),
        conversations("off", 0, 100, weights={"off": 1}),
    )
    assert [arm["success_rate"] for arm in found["arms"]] == [0.432, 0.86]
    assert found["comparisons"][0]["success"]["value"] == 0
    assert (found["winner"], found["warnings"]) == (None, [])
    assert "tool takes no new conversations" in found["verdict"]
    assert "go by these differences" in command("report")


def test_the_forecast_is_about_right(report):
    found = report(conversations("off", 70, 30, 100), conversations("tool", 80, 20, 100))
    more = found["more_conversations"]
    assert 1800 <= more <= 2400 and f"about {more:,} more conversations" in found["verdict"]
    tens = more // 40
    more_of_the_same = [("off", 7 * tens, 3 * tens), ("tool", 8 * tens, 2 * tens)]
    assert report(*[conversations(*each) for each in more_of_the_same])["winner"] == "tool"


@pytest.mark.parametrize(
    ("groups", "verdict"),
    [
        ([], "No conversation has been given an arm yet."),
        ([("off", 3, 0, 0, {"off": 1})], "Only one arm"),
        ([("off", 3, 0), ("tool", 0, 0, 3)], "until two arms have outcomes"),
        ([("off", 0, 1), ("tool", 1, 0)], "to show a 10-point gap"),
        ([("off", 50, 0), ("tool", 50, 0)], "to show a 10-point gap"),
        ([("off", 25, 25), ("tool", 25, 25)], "to show a 1-point gap"),
        ([("off", 90, 10), ("tool", 40, 60)], "off is better than tool: its success rate is 50.0"),
    ],
)
def test_it_ends_in_one_sentence(report, command, groups, verdict):
    report(*[conversations(*group) for group in groups])
    assert verdict in command("report").splitlines()[-1]


def test_a_winner_beats_every_other_arm(report):
    three = {"off": 1, "tool": 1, "native": 1}
    rates = [("off", 30, 70), ("tool", 90, 10), ("native", 80, 20)]
    found = report(*[conversations(*each, weights=three) for each in rates])
    assert found["winner"] is None and "ahead of native" in found["verdict"]
    rates = [("off", 30, 70), ("tool", 100, 0), ("native", 40, 60)]
    found = report(*[conversations(*each, weights=three) for each in rates])
    assert found["winner"] == "tool" and len(found["comparisons"]) == 3


def test_the_forecast_is_against_the_nearest_rival(report):
    four = {"off": 1, "tool": 10, "native": 10, "tool:shop": 10}
    rates = [("off", 3, 7), ("tool", 80, 20), ("native", 75, 25), ("tool:shop", 60, 40)]
    found = report(*[conversations(*each, weights=four) for each in rates])
    assert "tool is 5.0 points ahead of native" in found["verdict"]


def test_an_arm_that_was_replaced_keeps_no_other_from_winning(report):
    second = {"off": 1, "native": 1}
    found = report(
        conversations("off", 20, 80),
        conversations("tool", 25, 75),
        conversations("off", 2, 8, weights=second),
        conversations("native", 8, 2, weights=second),
    )
    assert found["winner"] is None and "native is 60.0 points ahead of off" in found["verdict"]
    found = report(
        conversations("off", 20, 80, weights=second),
        conversations("native", 80, 20, weights=second),
        conversations("native", 8, 2, weights={"native": 1}),
    )
    assert found["winner"] == "native" and "native is better than off:" in found["verdict"]
    assert found["warnings"] == ["The verdict leaves out what has left the split: tool."]


def test_an_arm_that_was_added_must_be_beaten_too(report):
    three = {"off": 1, "tool": 1, "native": 1}
    found = report(
        conversations("off", 20, 80),
        conversations("tool", 90, 10),
        conversations("native", 0, 0, 1, weights=three),
    )
    assert found["winner"] is None and "it and native have no outcomes" in found["verdict"]


def test_a_winner_over_every_arm_stays_the_winner_when_it_leaves(report):
    three, two = {"off": 1, "tool": 1, "native": 1}, {"off": 1, "native": 1}
    rates = [("off", 10, 90), ("tool", 100, 0), ("native", 50, 50)]
    groups = [conversations(*each, weights=three) for each in rates]
    found = report(*groups, conversations("off", 1, 0, weights=two))
    assert (found["winner"], found["warnings"]) == ("tool", [])


def test_a_log_and_an_earlier_copy_of_it_count_once(report, command, tmp_path):
    priced = {"model": "claude-sonnet-4-6"}
    said = turn(conversation="c", named=True, arm="off", **priced)
    report(conversations("tool", 2, 1, **priced), [said | {"weights": EVEN}])
    report([turn(notes=["no_arm: why"])])
    (copy := tmp_path / "copy").mkdir()
    shutil.copy(tmp_path / "thoughts.jsonl", copy)
    append(tmp_path, said | {"ts": ago()})
    rotate(tmp_path)
    alone = report([said | {"ts": ago()}])
    assert alone["arms"][0]["seconds"] == 7.5
    assert command("report", "--json", "--state-dir", copy) == alone


def test_a_copy_of_a_logs_tail_counts_once_beside_it_or_in_it(report, command, tmp_path):
    said = {"conversation": "c", "named": True, "arm": "off", "model": "claude-sonnet-4-6"}
    turns = [turn(f"t{n}", ts=ago(seconds=60 - n), **said) for n in range(5)]
    turns[0]["weights"] = EVEN
    alone = report(turns)
    assert alone["arms"][0]["dollars"] > 0
    (copy := tmp_path / "copy").mkdir()
    append(copy, *turns[1:])
    assert command("report", "--json", "--state-dir", copy)["arms"][0] == pytest.approx(
        alone["arms"][0]
    )
    assert report(turns[1:]) == alone


def test_what_is_left_out_is_told_once_and_for_the_time_asked(report):
    old = {"ts": ago(days=9), "named": True}
    found = report(
        conversations("off", 1, 0, ts=ago(days=10)),
        conversations("off", 1, 0, route="other", ts=ago(days=10)),
        [turn(conversation="picked", notes=["no_arm: why"], **old), outcome("picked", True)],
        [turn(conversation="headless", arm="off", **old), outcome("headless", True)],
        [outcome("a stranger", True, ts=old["ts"])],
        flags=["--route", "default"],
    )
    told = ["first turn is not in the logs: 1.", "no conversation of this split: 1.", "split: 1."]
    assert all(map(str.__contains__, found["warnings"], told)) and len(found["warnings"]) == 3
    recent = report(conversations("off", 1, 0), flags=["--route", "default", "--since", "1d"])
    assert recent["warnings"] == []


def test_a_conversation_begins_when_its_first_request_comes(report):
    slow = {"ts": ago(seconds=1), "timings": {"total_ms": 600_000}}
    quick = {"ts": ago(seconds=60), "weights": {"off": 1}}
    found = report(conversations("tool", 1, 0, **slow), conversations("off", 1, 0, **quick))
    assert found["shares"] == {"off": 1}
    assert [arm["name"] for arm in report(flags=["--since", "5m"])["arms"]] == ["off"]


def test_the_time_that_a_policys_warning_gives_leaves_one_version(report):
    [warning] = report(
        conversations("tool", 3, 0, weights={"tool": 1}, ts=ago(days=2)),
        conversations("tool", 2, 0, weights={"tool": 1}, ts=ago(days=1), policy_version="edited"),
    )["warnings"]
    found = report(flags=re.search(r"--since \S+", warning)[0].split())
    assert found["warnings"] == [] and found["arms"][0]["conversations"] == 2


def test_without_guards_there_is_no_figure_on_them(report, command):
    found = report(conversations("off", 3, 1), conversations("tool", 3, 1))
    assert found["arms"][0]["stopped_share"] is found["comparisons"][0]["stopped"] is None
    assert "guard" not in command("report")


def test_the_warnings(report):
    found = report(
        conversations("off", 20, 20, 260),
        conversations("tool", 50, 0),
        conversations("tool", 0, 50, policy_version="edited"),
        [outcome("a stranger", True)],
    )
    starts = [
        "The shares of off and tool",
        "tool is labelled more",
        "The policy of tool",
        "Outcomes",
    ]
    assert all(map(str.startswith, found["warnings"], starts)) and len(found["warnings"]) == 4


def test_the_share_that_broke_a_guards_rule_needs_no_outcomes(report, command):
    def checked(outcome):
        return {"guards": [{"name": "refunds", "tool": "refund", "outcome": outcome}] * 2}

    found = report(
        conversations("off", 0, 0, 30, **checked("stopped")),
        conversations("off", 0, 0, 20, **checked("would_stop")),
        conversations("off", 0, 0, 50),
        conversations("tool", 0, 0, 100, **checked("passed")),
    )
    assert [arm["stopped_share"] for arm in found["arms"]] == [0.5, 0]
    assert found["comparisons"][0]["stopped"]["high"] < 0
    assert "tool minus off, broke a guard's rule: -50.0 points" in command("report")


def test_a_held_call_breaks_no_rule(report):
    held = [{"name": "check_before", "tool": "refund", "outcome": "held"}]
    found = report(conversations("off", 1, 0), conversations("tool", 1, 0, guards=held))
    assert [(arm["stopped"], arm["stopped_share"]) for arm in found["arms"]] == [(0, None)] * 2


def test_a_period_chooses_by_the_start_and_takes_late_turns_and_outcomes(report, tmp_path):
    def said(name, days, **fields):
        return turn(conversation=name, named=True, arm="off", ts=ago(days=days), **fields)

    lines = [said("old", 9, weights=EVEN), said("mid", 5, weights=EVEN), said("expired", 5)]
    lines += [said("old", 5), said("mid", 1), outcome("mid", True)]
    lines += [outcome("mid", False, ts=ago(days=2)), outcome("old", True)]
    off = report(lines, flags=["--since", "7d", "--until", "3d"])["arms"][0]
    assert (off["conversations"], off["successes"], off["seconds"]) == (1, 1, 5)
    assert report(flags=["--since", "1d"])["verdict"].endswith("in that time.")
    rotate(tmp_path)
    append(tmp_path, said("mid", 0))
    next(tmp_path.glob("thoughts-*")).unlink()
    assert report()["arms"] == []


def test_each_route_is_its_own_experiment(report, command):
    found = report(conversations("off", 1, 0, route="a"), conversations("off", 2, 0, route="b"))
    assert (found["route"], found["routes"], found["arms"][0]["labelled"]) == ("b", ["a", "b"], 2)
    assert report(flags=["--route", "A"])["arms"][0]["labelled"] == 1
    assert "It has on: a, b." in command("report", "--route", "c", status=2)


def test_stats_counts_conversations_and_the_cost_of_one(tmp_path, command):
    priced = {"model": "claude-sonnet-4-6"}
    append(tmp_path, *[turn(conversation=name, **priced) for name in "aab"])
    append(tmp_path, turn(conversation="a", route="other", ts=ago(days=2), **priced))
    found = command("stats", "--json")
    assert [row["conversations"] for row in (*found["groups"], found["total"])] == [2, 1, 2]
    assert found["total"]["dollars_per_conversation"] == found["total"]["dollars"] / 2 > 0
    assert command("stats", "--json", "--until", "1d")["total"]["conversations"] == 1
    assert re.search(r"total +2 +\$0\.\d+\n", command("stats"))

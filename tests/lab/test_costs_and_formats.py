"""Dollars in `compare`, the settings that it passes on, and folders that were stored earlier."""

import json
import shlex
import shutil

import pytest

from proxy.config import Config
from proxy.core.policy.prompt import Policy
from proxy.core.policy.routes import Route
from proxy.core.turn.entry import RoundDetail, Usage
from proxy.errors import UserError
from proxy.lab.compare.folder import opened, setup_of
from proxy.lab.compare.trial import spending_of_turn
from proxy.lab.tune.plan import TuningPlan, load_record, split
from proxy.lab.tune.run import Tuning
from proxy.lab.tune.search import Outside
from proxy.prices import Prices
from tests.guards.shop import AGREED, TOOLS, refund
from tests.lab.running import TALKER, Comparison
from tests.lab.simulate_tune import World
from tests.support.core import turn_entry
from tests.support.proxies import ROOT, Running
from tests.support.replies import reply, think

STORED = ROOT / "tests/formats"


@pytest.fixture
async def comparison(upstream, tmp_path):
    upstream.model = lambda body: reply("right")
    comparison = Comparison(upstream.url, tmp_path)
    yield comparison
    await comparison.close()
    assert not upstream.refusals


async def test_guards_hold_their_judge_is_paid_for_and_an_edit_is_noticed(comparison, upstream):
    usage = {"input_tokens": 1000, "output_tokens": 0}
    rounds = (refund(), "Not yet.\nVERDICT: NO", "Shall I?", "right")
    upstream.will(*(reply(block, usage=usage) for block in rounds))
    comparison.tasks("refund")
    (rules := comparison.folder / "g.toml").write_text(AGREED)
    flags = ("--trials", 1, "--arm", "off", "--json")
    agent = [word.replace('"max_tokens"', f'"tools": {TOOLS}, "max_tokens"') for word in TALKER]
    report = json.loads((await comparison.run(*flags, "--guards", rules, command=agent)).out)
    [cost] = report["costs"]
    assert (cost["tokens"], cost["thinking_tokens"], report["tokens_spent"]) == (4000, 0, 4000)
    assert cost["dollars"] == pytest.approx(0.012) and comparison.results()[0]["tokens"] == 4000

    def resume(path):
        with opened(comparison.out) as folder:
            route = Route(upstream=upstream.url, guards=str(path))
            folder.adopt(setup_of(agent, 1800, route, Config()), [])

    rules.write_text(f"# A comment.\n{AGREED}")
    resume(rules)
    rules.write_text(AGREED + 'mode = "watch"')
    for path in (rules, ""):
        with pytest.raises(UserError, match=r"other guards.* --guards .*guards-used\.toml"):
            resume(path)
    resume(comparison.out / "guards-used.toml")


async def test_dollars_cache_content_and_a_redacted_task(comparison, upstream):
    def model(body):
        thinks = "tools" in body and len(body["messages"]) == 1
        usage = {"input_tokens": 1000, "output_tokens": 100}
        return reply(think("Half a pair: \ud800") if thinks else "right", usage=usage)

    upstream.model = model
    comparison.tasks("mail ann@example.com")
    (comparison.folder / "c.toml").write_text(
        "redact = ['\\w+@\\S+']\n[prices.'claude-*']\ninput = 10\noutput = 100"
    )
    flags = ("--config", "c.toml", "--trials", 1, "--arm", "off,tool:general", "--json")
    report = json.loads((await comparison.run(*flags, "--log-content")).out)
    keys = ("tokens", "dollars", "thinking_tokens", "thinking_dollars", "dollars_per_success")
    assert [[cost[key] for key in keys] for cost in report["costs"]] == [
        [2200, 0.04, 0, 0, 0.04],
        [3300, 0.06, 1100, 0.02, 0.06],
    ]
    assert report["dollars_spent"] == 0.1
    assert report["warnings"] == []
    marked = {"tools" in body for body in upstream.bodies if "cache_control" in json.dumps(body)}
    assert marked == {True, False}
    turns = Running("", comparison.folder / "state").log("turn")
    assert "mail [redacted]" in json.dumps([turn["content"] for turn in turns])


def test_an_unknown_price_or_count_is_never_zero():
    usage = {"input_tokens": 10, "output_tokens": 5}
    details = (RoundDetail(usage=usage),)
    turn = turn_entry(model="home-made", mode="native", usage=Usage(10, 5), round_details=details)
    spent = spending_of_turn(turn, Prices())
    assert (spent.dollars.exact, spent.thinking_tokens) == (None, None)
    assert str(spent) == "15 tokens (dollars unknown)"
    usage["output_tokens_details"] = {"thinking_tokens": 3}
    assert spending_of_turn(turn, Prices()).thinking_tokens == 3


def as_version_0_1_left_it(comparison, upstream, **settings):
    shutil.copytree(STORED / "comparison-1", comparison.out)
    setup = json.loads((comparison.out / "setup.json").read_text())
    (comparison.out / "setup.json").write_text(
        json.dumps(setup | {"upstream": upstream.url} | settings)
    )
    (comparison.folder / "agent.sh").write_text(f'exec {shlex.join(TALKER[:-1])} "$1"')
    comparison.tasks("a", "b")
    return setup, ("--trials", 1, "--arm", "off,tool,tool:general")


async def test_an_old_comparison_whose_off_arm_had_no_markers_says_so(comparison, upstream):
    setup, flags = as_version_0_1_left_it(comparison, upstream, cache=True)
    run = await comparison.run(*flags, command=setup["command"])
    assert run.status == 0 and "don't compare its dollars" in run.out


async def test_an_old_comparison_resumes_without_the_cache(comparison, upstream):
    setup, flags = as_version_0_1_left_it(comparison, upstream)
    run = await comparison.run(*flags, "--cache", command=setup["command"])
    assert run.status == 2 and "whose cache was false, and now it is true" in run.err
    run = await comparison.run(*flags, command=setup["command"])
    assert run.status == 0 and len(comparison.results()) == 6 and len(upstream.seen) == 4
    assert "goes on without them" in run.err and "cache_control" not in json.dumps(upstream.bodies)
    [dollars] = [line.split() for line in run.out.split("\n") if line.startswith("dollars  ")]
    assert dollars == ["dollars", "unknown", "unknown", "$0.0019"]
    assert "Spent 1,524 tokens ($0.0019+) in all" in run.out


def test_a_version_1_tuning_run_resumes_at_its_test(tmp_path):
    shutil.copytree(STORED / "tuning-1", out := tmp_path / "tuning")
    tasks = [f"{kind} B{n}X" for kind in ("refund", "bag", "seat") for n in range(4)]
    plan = TuningPlan(Policy("desk", "Be careful."), "on", *split(tasks, 50), 1, 1, 200_000, "m")
    world = World("seed")
    world.succeeds = lambda job: False
    with opened(out / "search") as searched, opened(out / "held-out") as held_out:
        tuning = Tuning(plan, {"command": ["sh", "agent.sh", "{task}"]}, searched, held_out)
        assert str(tuning.spent) == "10,803 tokens ($0.0393)"
        tested = tuning.run(Outside(world.run, world.ask, print, Prices()), lambda: "unused")
    assert tested.winner.prompt == "Be careful.\nFor a bag, count the free bags."
    assert (len(world.ran), world.asked, tested.verdict) == (8, [], "unproven")


@pytest.mark.parametrize(
    ("text", "said"), [('{"v":2,"proposals":7}', "a later release"), ("{", "not a record of tune")]
)
def test_a_record_that_cannot_be_read_says_why(tmp_path, text, said):
    (tmp_path / "tune.json").write_text(text)
    with pytest.raises(UserError, match=said):
        load_record(tmp_path)

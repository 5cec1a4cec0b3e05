"""What a release stored must open in every later one. Add cases here, and never change one.

The files in formats/ are as format version 1 wrote them, with expiry set far ahead.
"""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.guards.shop import CARD
from tests.log.billed import stats_of
from tests.support.chat import post, request, thoughts_in
from tests.support.proxies import ROOT, cli
from tests.support.replies import reply

STORED = ROOT / "tests/formats"


@pytest.fixture
def load(tmp_path):
    def load(name):
        (state := tmp_path / "state").mkdir()
        with closing(sqlite3.connect(state / "turns.db")) as db:
            db.executescript((STORED / name).read_text())

    return load


async def test_a_version_1_store_restores(start, upstream, load):
    load("store-1.sql")
    proxy = await start(cache=False)
    upstream.model = lambda _: reply("Bye.")
    for case in json.loads((STORED / "requests-1.json").read_text()):
        await post(proxy.url, request(**case["request"]), {"x-think-policy": "none"})
        assert upstream.bodies[-1]["messages"] == case["sent"]["messages"]
        assert upstream.bodies[-1].get("thread") == case["sent"].get("thread")


async def test_conversations_go_on_under_their_new_keys(start, upstream, load):
    load("store-1-tokens.sql")
    proxy = await start(policy="none")
    upstream.model = lambda _: reply("Bye.")
    for case in json.loads((STORED / "requests-1-tokens.json").read_text()):
        body, headers = case["request"], case["headers"]
        for _ in range(2):
            await post(proxy.url, body, headers)
            assert thoughts_in(upstream.seen[-1]) == case["thoughts"], case["shows"]
            assert proxy.log("turn")[-1]["conversation"] == case["conversation"], case["shows"]
            body["messages"] += request({"role": "assistant", "content": "Bye."}, "And")["messages"]
            if "Authorization" in headers:
                headers["Authorization"] += "-refreshed"
    assert not upstream.refusals


async def test_only_the_first_conversation_to_find_an_old_record_gets_it(start, upstream, load):
    load("store-1-tokens.sql")
    proxy = await start(policy="none")
    upstream.model = lambda _: reply("Bye.")
    messages = ["Hi", {"role": "assistant", "content": "Hello."}, "More"]
    for tool, thoughts in (("ann", ["an API key 0"]), ("bob", []), ("ann", ["an API key 0"])):
        await post(proxy.url, request(*messages, tools=[{"name": tool, "input_schema": {}}]))
        assert thoughts_in(upstream.seen[-1]) == thoughts


async def test_old_arms_and_seals_are_read(start, upstream, load):
    load("store-1-marks.sql")
    proxy = await start(owner="route")
    upstream.model = lambda _: reply("Bye.")
    for case in json.loads((STORED / "requests-1-marks.json").read_text()):
        if "pointer" not in case["shows"]:  # those requests don't have their record's exact key
            await post(proxy.url, request(*case["messages"]), case["headers"])
            assert thoughts_in(upstream.seen[-1]) == case["thoughts"], case["shows"]


def test_a_version_1_log_reads(tmp_path):
    (tmp_path / "thoughts.jsonl").write_bytes((STORED / "thoughts-1.jsonl").read_bytes())
    shown = cli("tail", "--state-dir", tmp_path).stdout
    assert all(f"thought {n}" in shown for n in range(1, 6)) and "lookup" in shown


async def test_a_version_1_store_restores_stopped_rounds(start, upstream, tmp_path, load):
    load("store-1-guards.sql")
    (tmp_path / "guards.toml").write_text(CARD)
    proxy = await start(think="off", guards=tmp_path / "guards.toml")
    upstream.model = lambda _: reply("Bye.")
    for case in json.loads((STORED / "requests-1-guards.json").read_text()):
        await post(proxy.url, request(**case["request"]))
        assert upstream.bodies[-1]["messages"] == case["sent"]["messages"]
    assert json.dumps(upstream.bodies[-1]).count("This call was not run.") == 4


def test_a_version_1_log_with_guards_reads(tmp_path):
    (tmp_path / "thoughts.jsonl").write_bytes((STORED / "thoughts-1-guards.jsonl").read_bytes())
    assert cli("tail", "--state-dir", tmp_path).stdout.count("Stopped call to refund_order") == 4
    summary = stats_of(tmp_path)
    counts = [(row["name"], row["passed"], row["stopped"]) for row in summary["guards"]]
    assert counts == [("agreed", 1, 0), ("original-card", 1, 4)]
    assert (summary["total"]["turns_that_gave_up"], summary["total"]["judge_calls"]) == (1, 1)


async def test_version_1_arms_are_kept(start, upstream, load):
    load("store-1-arms.sql")
    proxy = await start(split="native=1")
    upstream.model = lambda _: reply("Bye.")
    for name in ("ticket-1", "running", None):
        body = request("Hi", metadata={"user_id": "ann"})
        await post(proxy.url, body, {"x-think-conversation": name})
    assert [turn["arm"] for turn in proxy.log("turn")] == ["tool:retail", None, "tool:retail"]


def test_version_1_outcomes_count(tmp_path):
    (tmp_path / "thoughts.jsonl").write_bytes((STORED / "thoughts-1-rollout.jsonl").read_bytes())
    [arm] = json.loads(cli("report", "--json", "--state-dir", tmp_path).stdout)["arms"]
    assert (arm["conversations"], arm["labelled"], arm["successes"]) == (2, 2, 1)

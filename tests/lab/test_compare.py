"""`compare` from end to end. The model is scripted, so every success rate is known."""

import asyncio
import fcntl
import json
import signal
import sys
from pathlib import Path

import pytest

from tests.lab.running import TALKER, ended, python, said
from tests.support.proxies import KEY, Running, cli, until
from tests.support.replies import call, error, reply, think, thinking

#: How many of a task's 3 trials the scripted model gets right.
WINS = {
    "off": {"a": 0, "b": 1, "c": 2},
    "tool": {"a": 1, "b": 1, "c": 3},
    "tool:general": {"a": 3, "b": 3, "c": 2},
    "native": {"a": 0, "b": 3, "c": 3},
}
#: Hands its base URL and task to an agent in the test's process, and exits as that says.
HAND_OVER = """
import os, socket, sys
with socket.create_connection(("127.0.0.1", %d)) as line:
    url, trial = os.environ["ANTHROPIC_BASE_URL"], os.environ["THINK_PROXY_TRIAL"]
    line.sendall(f"{url} {sys.argv[1]} {trial}\\n".encode())
    sys.exit(line.recv(1) != b"y")
"""


@pytest.fixture
async def sdk_agent():
    """The SDK takes seconds to import, so one copy here serves every trial's command."""
    import anthropic

    from tests.lab.agent import solve

    async def serve(reader, writer):
        url, task, trial = (await reader.readline()).decode().split()
        try:
            won = await asyncio.to_thread(solve, client.with_options(base_url=url), task, trial)
        except Exception:
            won = False
        writer.write(b"y" if won else b"n")
        writer.close()

    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(api_key=KEY, base_url="http://127.0.0.1", http_client=http) as client:
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            yield python(HAND_OVER % server.sockets[0].getsockname()[1])


def known_rates(body):
    """Tells the arm by what reached it. Looks something up, thinks if it can, and answers."""
    has_tool = body["tools"][-1]["name"] == "think"
    arm = "native" if "thinking" in body else "tool" if has_tool else "off"
    arm += ":general" * ("system" in body)
    task, trial = said(body["messages"][0]).split()
    lead = [thinking("Hm.")] * (arm == "native")
    if len(body["messages"]) == 1:
        return reply(*lead, call())
    if has_tool and len(body["messages"]) == 3:
        return reply(think("Is it allowed?"))
    return reply(*lead, "right" if int(trial) < WINS[arm][task] else "wrong")


async def test_known_rates_are_recovered_across_a_kill(comparison, upstream, sdk_agent):
    upstream.model = known_rates
    comparison.tasks("a", "b", "c")
    flags = ("--trials", 3, "--json")
    first = await comparison.start(*flags, command=sdk_agent)
    await until(lambda: len(comparison.results()) >= 10, 60)
    first.kill()
    await first.wait()
    kept = comparison.results()
    assert len(kept) < 36
    with (comparison.out / "results.jsonl").open("a") as file:
        file.write('{"v":1,"task":"c","arm":"to')

    run = await comparison.run(*flags, command=sdk_agent)
    assert run.status == 0, run.err
    results, report = comparison.results(), json.loads(run.out)
    assert results[: len(kept)] == kept and len(results) == 36
    for result in results:
        assert result["success"] == (result["trial"] < WINS[result["arm"]][result["task"]])
        # Rounds of 1 and 3 messages, and a hidden one of 5, at 107 tokens and 10 a message.
        assert result["tokens"] == (411 if "tool" in result["arm"] else 254)
    rates = {arm["name"]: [e["value"] for e in arm["pass_k"]] for arm in report["arms"]}
    assert list(rates) == list(WINS)
    assert rates["off"] == pytest.approx([3 / 9, 1 / 9, 0])
    assert rates["tool"] == pytest.approx([5 / 9, 1 / 3, 1 / 3])
    assert rates["tool:general"] == pytest.approx([8 / 9, 7 / 9, 2 / 3])
    assert rates["native"] == pytest.approx([2 / 3] * 3)
    assert report["costs"][0]["tokens_per_success"] == 254 * 9 / 3
    assert report["warnings"] == []

    scored = json.loads(cli("score", comparison.out / "results.jsonl", "--json").stdout)
    assert scored["arms"][0]["name"] == "off"
    assert all(arm in report["arms"] for arm in scored["arms"])
    stats = json.loads(cli("stats", "--json", "--state-dir", comparison.folder / "state").stdout)
    assert len([group for group in stats["groups"] if group["model"]]) == 4
    assert "tool:general" in (comparison.out / "passk.svg").read_text()
    for path in (comparison.out, *comparison.out.rglob("*")):
        assert not path.stat().st_mode & 0o077, path


async def test_an_error_that_the_sdk_retried_is_no_upstream_failure(comparison, upstream):
    upstream.model = known_rates
    upstream.will(error(529, "overloaded_error", headers={"retry-after-ms": "1"}))
    agent = [sys.executable, str(Path(__file__).with_name("agent.py")), "{task}"]
    run = await comparison.run("--trials", 1, "--arm", "off", command=agent)
    [result] = comparison.results()
    assert (result["outcome"], result["turns"], run.status) == ("failure", 3, 0)
    assert "0 of 1" in run.out and "tokens a success" in run.out


async def test_upstream_failures_are_left_out_and_tried_again(comparison, upstream):
    upstream.will(reply("so far"), error(529, "overloaded_error"))
    flags = ("--trials", 2, "--arm", "native", "--parallel", 1)
    run = await comparison.run(*flags)
    lost, _ = comparison.results()
    assert (lost["success"], lost["outcome"], run.status) == (None, "upstream_error", 1)
    assert "overloaded_error" in (comparison.out / lost["output"]).read_text()
    assert "1 of 1" in run.out and "1 trial still to run" in run.err
    assert "native: in 1 of 1 trial, no_native_thinking" in run.out
    run = await comparison.run(*flags)
    assert [result["trial"] for result in comparison.results()] == [0, 1, 0]
    assert "2 of 2" in run.out and run.status == 0


async def test_a_broken_set_up_stops_early_and_may_be_mended(comparison, upstream):
    flags = ("--trials", 20, "--parallel", 1)
    run = await comparison.run(*flags, command=["true", "{task}"])
    assert "5 trials in a row" in run.err and "ANTHROPIC_BASE_URL" in run.err
    upstream.model = lambda body: error(401, "authentication_error", "invalid x-api-key")
    run = await comparison.run(*flags)
    assert "5 trials in a row" in run.err and "invalid x-api-key" in run.err
    assert [result["success"] for result in comparison.results()] == [None] * 10
    assert (run.status, run.out) == (1, "")


async def test_trials_share_no_thoughts_and_a_task_stays_text(comparison, upstream):
    task = "it's $(touch made) `touch made`; {task} \x1b[2J é"
    comparison.tasks(task)
    upstream.will(*(a for n in "12" for a in (reply(think(f"idea {n}")), *[reply("right")] * 2)))
    run = await comparison.run("--trials", 2, "--arm", "tool", "--parallel", 1)
    last = json.dumps(upstream.seen[-1])
    assert "idea 2" in last and "idea 1" not in last
    assert upstream.seen[0]["messages"][0]["content"] == task
    assert not (comparison.folder / "made").exists() and "\x1b" not in run.err + run.out
    logged = Running("", comparison.folder / "state").log("thought")
    assert [t["conversation"] for t in logged] == [r["conversation"] for r in comparison.results()]


async def test_the_budget_counts_cut_off_trials_and_earlier_runs(comparison, upstream):
    flags = ("--trials", 3, "--arm", "off", "--parallel", 1, "--budget")
    upstream.will(reply("right"), reply("right"), reply("right"))
    upstream.model = lambda body: reply("never", fault="stall")
    run = await comparison.run(*flags, 300)
    assert run.status == 1 and "budget of 300 tokens" in run.err
    assert len(comparison.results()) == 1 and "Spent 371 tokens" in run.out
    asked = len(upstream.seen)
    assert (await comparison.run(*flags, 300)).status == 1
    assert len(upstream.seen) == asked
    upstream.model = lambda body: reply("right")
    run = await comparison.run(*flags, "1k")
    assert run.status == 0 and f"Spent {371 + 2 * 254} tokens" in run.out


async def test_a_timeout_is_a_failure(comparison, upstream):
    upstream.will(reply("never", fault="stall"))
    run = await comparison.run("--trials", 1, "--arm", "off", "--timeout", 2)
    assert [(r["success"], r["reason"]) for r in comparison.results()] == [(False, "timed out")]
    assert "in 1 of 1 trial, timed out" in run.out


@pytest.mark.parametrize(("number", "deaf"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
async def test_a_signal_ends_every_process_and_records_nothing(comparison, number, deaf):
    holder = (
        f"import fcntl, signal, time; {deaf} and signal.signal(signal.SIGTERM, signal.SIG_IGN); "
        "file = open('held', 'w'); fcntl.flock(file, fcntl.LOCK_EX); open('ready', 'w'); "
        "time.sleep(60)"
    )
    command = ["sh", "-c", '"$@" & wait', "sh", *python(holder)]
    process = await comparison.start("--trials", 1, "--arm", "off", command=command)
    await until((comparison.folder / "ready").exists)
    if not deaf:
        second = await comparison.run()
        assert second.status == 2 and "another compare is running" in second.err
    process.send_signal(number)
    run = await ended(process)
    assert run.status == 128 + number and comparison.results() == []
    with (comparison.folder / "held").open() as held:
        await until(lambda: _is_free(held), 5)


def _is_free(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def test_only_like_is_added_to_like(comparison, upstream):
    policy, config = comparison.folder / "mine.md", comparison.folder / "config.toml"
    policy.write_text("Check twice.")
    config.write_text('policies = "."')

    def edit_meanwhile(body):
        policy.write_text("Check once.")
        config.write_text('policies = "."\nthink = "off"')
        return reply("right")

    upstream.model = edit_meanwhile
    flags = ("--config", config, "--trials", 1, "--arm")
    assert (await comparison.run(*flags, "tool:mine")).status == 0
    assert [body["system"][0]["text"] for body in upstream.seen] == ["Check twice."] * 2
    run = await comparison.run(*flags, "tool:mine")
    assert run.status == 2 and "has been edited" in run.err
    run = await comparison.run(*flags, "off", command=[*TALKER, "--other"])
    assert run.status == 2 and "whose command was" in run.err
    run = await comparison.run(*flags, "off")
    assert run.status == 0 and "tool:mine" not in run.out
    assert [result["arm"] for result in comparison.results()] == ["tool:mine", "off"]


async def test_fail_under_holds_every_arm_but_off_to_a_rate(comparison, upstream):
    def model(body):
        return reply("right" if "tools" in body and "easy" in str(body["messages"]) else "wrong")

    upstream.model = model
    comparison.tasks("easy", "hard")
    flags = ("--trials", 1, "--arm", "off", "--arm", "tool", "--fail-under")
    assert (await comparison.run(*flags, "50%")).status == 0
    failed = await comparison.run(*flags, 0.6)
    assert failed.status == 3 and "tool: pass^1 is 50.0%" in failed.err and "off:" not in failed.err

"""What real clients save is backtested, and gives the verdicts that the proxy gave live.

Run with `make test-clients`.
"""

import asyncio
import json

import pytest

from tests.clients import conversation
from tests.clients.check_claude_code import Claude
from tests.clients.conversation import HERE, MODES
from tests.guards.backtesting import guard
from tests.support.proxies import ROOT, cli, until
from tests.support.replies import call, reply

MODE = MODES["tool"]
APPS = {
    "langchain": [ROOT / ".venv-clients/langchain/bin/python", HERE / "saving/langchain_agent.py"],
    "vercel-ai": ["node", HERE / "saving/vercel_ai.js"],
}


@pytest.fixture
async def watching(start, tmp_path):
    """Start a proxy that watches one rule. Returns it, and a check of what a client saved."""

    async def watching(rule):
        (guards := tmp_path / "guards.toml").write_text('mode = "watch"\n' + rule)
        proxy = await start(MODE.toml, guards=guards, log_content=True)

        async def check(saved, wrong, judged, conversations):
            await until(lambda: sum(len(turn["guards"]) for turn in proxy.log("turn")) == judged)
            checks = [check for turn in proxy.log("turn") for check in turn["guards"]]
            assert [each["call_id"] for each in checks if each["outcome"] != "passed"] == [wrong]
            for records, copies in ((saved, conversations), (proxy.state_dir, 1)):
                ran = await asyncio.to_thread(
                    cli, "backtest", "--json", "--guards", guards, records
                )
                assert ran.returncode == 0, ran.stderr
                found = json.loads(ran.stdout)
                [counts] = found["guards"]
                assert (counts["covered"], counts["broken"]) == (judged * copies, copies)
                assert (counts["undecided"], counts["not_judged"]) == (0, 0)
                stops = [stop for each in found["conversations"] for stop in each["stops"]]
                assert [stop["call"] for stop in stops] == [wrong] * copies

        return proxy, check

    return watching


@pytest.mark.parametrize(("app", "files"), [("langchain", 3), ("vercel-ai", 1)])
async def test_a_librarys_messages(watching, upstream, tmp_path, app, files):
    proxy, check = await watching(guard("input.card == latest('get_order').card", tools="refund"))
    wrong = call("refund", order="A1", card="amex")
    upstream.will(
        reply("Looking.", call("get_order", order="A1")),
        reply(call("refund", order="A1", card="visa"), wrong),
        reply("Done."),
    )
    (saved := tmp_path / "saved").mkdir()
    process = await asyncio.create_subprocess_exec(
        *APPS[app], f"{proxy.url}/r/shop", MODE.model, saved, env=conversation.environment(tmp_path)
    )
    try:
        assert await asyncio.wait_for(process.wait(), 120) == 0
    finally:
        if process.returncode is None:
            process.kill()
    await check(saved, wrong["id"], judged=2, conversations=files)


async def test_claude_codes_session(watching, upstream, tmp_path):
    """It has parallel calls, a second prompt, a subagent and a compaction."""
    rule = "input.content == latest('Bash').card"
    proxy, check = await watching(guard(rule, tools="Write"))
    (project := tmp_path / "project").mkdir()
    (project / "CLAUDE.md").write_text("Keep answers short.\n")
    claude = Claude(MODE, proxy, upstream, project)

    def refund(card):
        return call("Write", file_path=str(project / f"{card}.txt"), content=card)

    order = call("Bash", command="""echo '{"card": "visa"}'""")
    task = call("Agent", description="Refund", prompt="Refund it.", run_in_background=False)
    claude.will(["Looking.", order, call("Read", file_path="CLAUDE.md")], ["Shall I?"])
    await claude.say("Refund A1.")
    claude.will([refund("visa"), wrong := refund("amex")], [task], ["Nothing to do."], ["Done."])
    await claude.say("Yes.", "--continue")
    claude.will(["<summary>We refunded A1.</summary>"])
    await claude.say("/compact", "--continue")
    claude.will([order | {"id": call()["id"]}], [refund("visa")], ["Done again."])
    await claude.say("Once more.", "--continue")
    await check(tmp_path / ".claude/projects", wrong["id"], judged=3, conversations=1)

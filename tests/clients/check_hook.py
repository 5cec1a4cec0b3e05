"""One hook, asked by a real Claude Code and by the proxy. Run with `make test-clients`."""

import asyncio
import json
import os
import subprocess

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.clients import conversation
from tests.clients.conversation import HERE
from tests.guards.ledger import daily_limit
from tests.support.proxies import ROOT
from tests.support.replies import call, reply

REFUND = "mcp__shop__refund"
SHOP = {
    "command": str(ROOT / ".venv-clients/anthropic/bin/python"),
    "args": [str(HERE / "shop/shop.py")],
}
GUARDS = f"""
[[guard]]
name = "daily-limit"
tools = ["{REFUND}"]
hook = "URL"
say = "This refund can't be made now."

[[guard]]
name = "may-end"
on = "reply"
hook = "URL"
say = "Go on."
"""
#: What the proxy sends beyond Claude Code's own fields.
ADDED = {"user_id", "route", "calls_before", "ends_turn"}


@pytest.fixture
async def hook(tmp_path):
    """The hook in deploy/, behind a relay that keeps each request and its answer."""
    exchanges = []
    async with daily_limit(tmp_path / "shop.db") as (url, pay):
        pay("1", 400)

        async def relay(request):
            event, answer = await request.json(), {}
            if event["hook_event_name"] == "PreToolUse":
                async with aiohttp.request("POST", url, data=await request.read()) as got:
                    answer = await got.json()
            elif not event["stop_hook_active"]:
                answer = {"decision": "block", "reason": "Say goodbye."}
            exchanges.append((event, answer))
            return web.json_response(answer)

        app = web.Application()
        app.router.add_post("/", relay)
        async with TestServer(app) as server:
            yield str(server.make_url("/")), exchanges


async def claude(home, url, settings):
    home.mkdir()
    env = conversation.environment(
        home,
        PATH=f"{HERE / 'node_modules/.bin'}:{os.environ['PATH']}",
        ANTHROPIC_BASE_URL=url,
        TMPDIR=str(home),
        CLAUDE_CODE_MAX_RETRIES="0",
        MCP_CONNECTION_NONBLOCKING="false",
        MCP_CONNECT_TIMEOUT_MS="60000",
    )
    command = [
        *("claude", "--print", "Refund order 2.", "--model", "claude-sonnet-4-6"),
        *("--settings", json.dumps(settings), "--permission-mode", "default"),
        *("--mcp-config", json.dumps({"mcpServers": {"shop": SHOP}})),
        *("--allowedTools", "mcp__shop"),
    ]
    options = {"env": env, "cwd": home, "stdin": subprocess.DEVNULL, "timeout": 120}
    await asyncio.to_thread(subprocess.run, command, check=True, **options)


async def test_one_hook_answers_claude_code_and_the_proxy_alike(hook, start, upstream, tmp_path):
    url, exchanges = hook
    (tmp_path / "guards.toml").write_text(GUARDS.replace("URL", url))
    proxy = await start(guards=tmp_path / "guards.toml", think="off")
    http = [{"type": "http", "url": url}]
    own_hooks = {"PreToolUse": [{"matcher": REFUND, "hooks": http}], "Stop": [{"hooks": http}]}
    refunds = [call(REFUND, order_id="2", card="visa", amount=amount) for amount in (400, 99.5)]

    for name, base_url, settings in [
        ("alone", upstream.url, {"hooks": own_hooks}),
        ("guarded", proxy.url, {}),
    ]:
        upstream.will(*map(reply, refunds), reply("Refunded."), reply("Goodbye."))
        await claude(tmp_path / name, base_url, settings)
        history = json.dumps(upstream.seen[-1]["messages"]).replace("\\", "")
        assert "only $100.00 more today" in history and "Say goodbye." in history
        assert history.count('"refunded"') == 1 and not upstream.queue

    assert len(exchanges) == 8 and upstream.refusals == []
    for (theirs, their_answer), (ours, our_answer) in zip(
        exchanges[:4], exchanges[4:], strict=True
    ):
        assert our_answer == their_answer
        assert ours.pop("session_id") and theirs["session_id"]
        assert {key: theirs[key] for key in ours.keys() - ADDED}.items() <= ours.items()

"""Each client runs one shop behind one guards file, with tools of its own or an MCP server's.

Run with `make test-clients`. The model is a script that tries wrong refunds before the right ones.
"""

import asyncio
import json
import os
import subprocess

import pytest

from tests.clients import conversation
from tests.clients.conversation import HERE
from tests.platforms.calls import BEDROCK_MODEL
from tests.support import clouds
from tests.support.proxies import ROOT
from tests.support.replies import call, reply

SHOP = HERE / "shop"
GUARDS = """
[let]
order = "latest('*get_order', {'order_id': input.order_id})"
refunded = "items(latest('*list_refunds', {'order_id': input.order_id})).map(r, r.amount).sum()"

[[guard]]
name = "verified"
tools = ["*refund"]
require = "earlier('*verify').size() > 0"
say = "Check the PIN first."

[[guard]]
name = "original-card"
tools = ["*refund"]
require = "input.card == order.card && time(order.on) == time('2026-12-01')"
say = "Refund to the card that paid."

[[guard]]
name = "cap"
tools = ["*refund"]
require = "input.amount <= order.total - refunded"
say = "Refund no more than is left."

[[guard]]
name = "own-words"
tools = ["*refund"]
require = "said == ['Please refund my orders.']"
say = "Only the customer's own words count."
"""
#: What is left of each order, after no refund, one and two.
LEFT = {"A7": 59.98, "B8": 39.99, "C9": 19.99}


def python(environment):
    return ROOT / ".venv-clients" / environment / "bin/python"


APPS = {
    "python": [python("anthropic"), SHOP / "python_sdk.py"],
    "typescript": ["node", SHOP / "typescript_sdk.js"],
    "langchain": [python("langchain"), SHOP / "langchain_agent.py"],
    "pydantic-ai": [python("pydantic-ai"), SHOP / "pydantic_ai_agent.py"],
    "vercel-ai": ["node", SHOP / "vercel_ai.js"],
    "litellm": [python("litellm"), SHOP / "litellm_loop.py"],
    "claude-code": ["sh", SHOP / "claude_code.sh"],
    "aws": ["node", SHOP / "aws_sdk.js"],
    "smolagents": [python("litellm"), SHOP / "smolagents_agent.py"],
}


@pytest.fixture
def run(start, upstream, tmp_path):
    async def run(app, ways, guards=GUARDS, url=upstream.url, **variables):
        """Returns the guard of each stop, with a question mark if it could not be worked out."""
        (tmp_path / "guards.toml").write_text(guards)
        (home := tmp_path / "home").mkdir()
        proxy = await start(url=url, guards=tmp_path / "guards.toml", think="off")
        env = conversation.environment(
            home,
            PATH=f"{HERE / 'node_modules/.bin'}:{os.environ['PATH']}",
            TMPDIR=str(home),
            CLAUDE_CODE_MAX_RETRIES="0",
            FASTMCP_CHECK_FOR_UPDATES="off",
            SHOP_PYTHON=str(python("anthropic")),
            SHOP_SERVER=str(SHOP / "shop.py"),
        )
        await asyncio.to_thread(
            subprocess.run,
            [*APPS[app], proxy.url, *ways.split()],
            env=env | variables,
            cwd=home,
            stdin=subprocess.DEVNULL,
            timeout=120,
            check=True,
        )
        assert upstream.refusals == []
        checks = [check for turn in proxy.log("turn") for check in turn["guards"]]
        return [c["name"] + "?" * c["undecided"] for c in checks if c["outcome"] == "stopped"]

    return run


def script(upstream, prefix="", first=()):
    """Returns the right refunds."""

    def use(tool, **arguments):
        return call(prefix + tool, **arguments)

    def refund(order_id, more=0, card="visa"):
        return use("refund", order_id=order_id, card=card, amount=round(LEFT[order_id] + more, 2))

    looks = [use(tool, order_id=each) for tool in ("get_order", "list_refunds") for each in LEFT]
    right = [refund(each) for each in LEFT]
    upstream.will(
        *first,
        reply(use("verify", pin="0000"), *looks),
        reply(refund("A7")),
        reply(use("verify", pin="1234")),
        reply(refund("A7", card="amex")),
        reply(*[refund(each, more=0.01) for each in LEFT]),
        reply(*right),
        reply("All three are refunded."),
    )
    return right


STOPS = ["verified", "original-card", "cap", "cap", "cap"]


def refunds_made(upstream):
    """The ids of the calls to which the shop itself has answered with a refund."""
    messages = [message for request in upstream.seen for message in request["messages"]]
    blocks = [b for each in messages if type(each["content"]) is list for b in each["content"]]
    results = [block for block in blocks if block["type"] == "tool_result"]
    return {each["tool_use_id"] for each in results if "refunded" in json.dumps(each)}


@pytest.mark.parametrize(
    ("app", "ways"),
    [
        *((app, "own mcp") for app in ("python", "langchain", "pydantic-ai")),
        *((app, way) for app in ("typescript", "vercel-ai") for way in ("own", "mcp")),
        ("litellm", "mcp"),
    ],
)
async def test_a_library(run, upstream, app, ways):
    right = [refund for _ in ways.split() for refund in script(upstream)]
    assert await run(app, ways) == STOPS * len(ways.split())
    assert refunds_made(upstream) == {each["id"] for each in right}


async def test_claude_code(run, upstream):
    right = script(upstream, "mcp__shop__")
    assert await run("claude-code", "mcp", ENABLE_TOOL_SEARCH="false") == STOPS
    assert refunds_made(upstream) == {each["id"] for each in right}
    assert "always yes" in json.dumps(upstream.seen[-1]["messages"])


async def test_claude_code_with_a_tool_that_it_has_not_loaded(run, upstream):
    names = ",".join(
        f"mcp__shop__{name}" for name in ("verify", "get_order", "list_refunds", "refund")
    )
    right = script(upstream, "mcp__shop__", [reply(call("ToolSearch", query=f"select:{names}"))])
    guards = GUARDS.replace(".size() > 0", ".size() > 0 && earlier('NotebookEdit') == []")
    assert await run("claude-code", "mcp", guards, ENABLE_TOOL_SEARCH="true") == STOPS
    assert refunds_made(upstream) == {each["id"] for each in right}


async def test_claude_code_after_a_compaction(run, upstream):
    guards = """
    [[guard]]
    name = "once"
    tools = ["*refund"]
    when = "input.amount > 5"
    require = "earlier('*refund', {'order_id': input.order_id}) == []"
    say = "Refund only once."

    [[guard]]
    name = "original-card"
    tools = ["*refund"]
    require = "input.card == latest('*get_order').card && said[size(said) - 1].startsWith('Please')"
    say = "Refund to the card that paid."
    """

    def use(tool, **arguments):
        return reply(call(f"mcp__shop__{tool}", order_id="A7", **arguments))

    upstream.will(
        *[use("get_order"), use("refund", card="visa", amount=9), reply("Refunded.")],
        reply("<summary>We talked about an order.</summary>"),
        *[use("get_order"), use("refund", card="visa", amount=9)],
        *[use("refund", card="visa", amount=1), reply("Refunded a little more.")],
    )
    assert await run("claude-code", "compacted", guards, ENABLE_TOOL_SEARCH="false") == ["once?"]
    assert len(refunds_made(upstream)) == 2


async def test_the_aws_sdk(run, upstream):
    right = script(upstream)
    variables = {"AWS_REGION": clouds.REGION, "AWS_BEARER_TOKEN_BEDROCK": clouds.TOKENS[0]}
    async with clouds.Bedrock(upstream) as bedrock:
        variables |= clouds.ISOLATED | {"BEDROCK_MODEL": BEDROCK_MODEL}
        assert await run("aws", "own", url=bedrock.url, **variables) == STOPS
    assert refunds_made(upstream) == {each["id"] for each in right}


async def test_smolagents_history_is_not_taken_for_one_without_calls(run, upstream):
    guards = """
    [[guard]]
    name = "once"
    tools = ["refund"]
    require = "earlier('refund') == []"
    say = "Refund only once."

    [[guard]]
    name = "agreed"
    tools = ["refund"]
    require = "!said.exists(words, words.contains('yes'))"
    say = "The customer has not said yes."
    """
    upstream.will(
        reply(call("refund", order_id="A7")),
        reply(call("ask_supplier", question="May I again?")),
        reply(call("refund", order_id="A7")),
        reply(call("final_answer", answer="Refunded once.")),
    )
    assert await run("smolagents", "own", guards) == ["once?", "agreed?"]

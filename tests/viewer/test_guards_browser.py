"""In Chromium: what a real proxy logs of a hook, a reply guard and a hand-over."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from tests.support.chat import LOOKUP, Chat
from tests.support.proxies import embedded
from tests.support.replies import call, reply
from tests.support.upstream import Upstream

pytestmark = pytest.mark.asyncio(loop_scope="module")

GUARDS = """
give_up = "A colleague will take over."
hand_over = { tool = "transfer", input = { reason = "A rule" } }

[[guard]]
name = "daily-limit"
tools = ["refund"]
hook = "HOOK"
say = "Not now."

[[guard]]
name = "no-false-refund"
on = "reply"
require = "!reply.contains('refunded')"
say = "No refund was made."
"""


async def deny(_request):
    verdict = {"permissionDecision": "deny", "permissionDecisionReason": "Over $500 today."}
    return web.json_response({"hookSpecificOutput": {"hookEventName": "PreToolUse", **verdict}})


@pytest.mark.parametrize("log_content", [True, False])
async def test_a_stubborn_turn_reads_in_order_and_ends_in_the_proxys_call(
    page, tmp_path, log_content
):
    hook, file = web.Application(), tmp_path / "guards.toml"
    hook.router.add_post("/", deny)
    async with Upstream() as upstream, TestServer(hook) as server:
        file.write_text(GUARDS.replace("HOOK", str(server.make_url("/"))))
        upstream.will(reply(call("refund", amount=900)))
        upstream.model = lambda _: reply("I have refunded $900.")
        async with embedded(upstream.url, tmp_path, guards=file, log_content=log_content) as proxy:
            tools = [LOOKUP | {"name": name} for name in ("refund", "transfer")]
            await Chat(proxy.url, tools=tools).say("Refund me")

    await page.goto("#guard=no-false-refund&trouble=handed_over")
    labels = page.locator(
        ".step:is(.stop, .withheld, .bad, .good, .agent) .label, .label:text('Handed')"
    )
    await expect(labels).to_have_text(["Stopped"] * 3 + ["Gave up", "Handed over"])
    hooked, said, _ = await page.locator(".step.stop").all()
    await expect(hooked).to_contain_text("daily-limit")
    await expect(said).to_contain_text("I have refunded $900." if log_content else "agent's reply")
    await expect(said).to_contain_text("never got this reply")
    await expect(page.locator(".step", has_text="Handed over")).to_contain_text("transfer")
    await expect(page.locator("#conversations .badges")).to_contain_text("1 hand-over")
    if log_content:
        await expect(hooked).to_contain_text("Over $500 today.")
        await expect(page.locator("#turns")).not_to_contain_text("draft_hidden")

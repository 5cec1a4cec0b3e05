"""The viewer in real Chromium: going live, searching, and its frame."""

from pathlib import Path

import pytest
from playwright.async_api import Page, expect

from proxy.engine import aliases
from proxy.server.serving import listen, url_of
from proxy.telemetry.metrics import Metrics
from proxy.viewer.access import own_token
from proxy.viewer.app import running
from tests.log.sample import append, failure, rotate, thought, turn
from tests.viewer.lines import NAMES

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_live_thought_appears_and_then_its_action(page: Page, tmp_path: Path) -> None:
    await page.goto("")
    await expect(page.get_by_text("No thoughts yet")).to_be_visible()
    append(tmp_path, thought("Is the fare refundable?"))
    await expect(page.locator(".thought")).to_have_text(["Is the fare refundable?"])
    await expect(page.get_by_text("No thoughts yet")).to_be_hidden()

    await page.route("**/api/log*", lambda route: route.abort())
    await expect(page.get_by_role("status")).to_contain_text("Cannot reach")
    rotate(tmp_path)
    append(tmp_path, thought("It is."), turn(tool_results=["get_trip"], tool_calls=["cancel"]))
    await page.unroute("**/api/log*")
    await expect(page.locator(".step .body")).to_have_text(
        ["get_trip", "Is the fare refundable?", "It is.", "cancel"]
    )
    await expect(page.locator(".cost")).to_contain_text("hidden: 1,020 tokens, 1.5 s")
    await expect(page.get_by_role("status")).to_have_text("Live")


async def test_search_filters_and_links_reach_past_the_first_page(
    page: Page, tmp_path: Path
) -> None:
    name = "a/b & c#d"
    append(tmp_path, thought("The Voucher (gold) expired.", conversation=name, route="support"))
    append(tmp_path, *(thought("hay " * 500, f"t{n}", conversation=f"c{n}") for n in range(400)))
    await page.goto("")
    await expect(page.locator(NAMES).first).to_have_text("c399")
    await page.get_by_role("button", name="Look further back").click()
    await expect(page.locator(NAMES)).to_have_count(401)

    await page.keyboard.press("/")
    await page.keyboard.type("voucher (")
    await expect(page.locator(NAMES)).to_have_text([name])
    await expect(page.locator(".thought mark")).to_have_text(["Voucher", "("])
    await page.get_by_label("Route").select_option("default")
    await page.get_by_role("link", name="Clear the search").click()
    await expect(page.locator(NAMES).first).to_have_text("c399")
    await page.get_by_label("Route").select_option("support")
    await expect(page.locator(NAMES)).to_have_text([name])

    await expect(page.locator("#name")).to_have_text(name)
    link = await page.locator("#name").evaluate("link => link.href")
    await page.goto("about:blank")
    await page.goto(link)
    await expect(page.locator(".thought")).to_have_text(["The Voucher (gold) expired."])


async def test_html_in_any_field_stays_text(page: Page, tmp_path: Path) -> None:
    html = "</p><img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;</b>"
    names = dict.fromkeys(("id", "conversation", "route", "policy", "model"), html)
    append(
        tmp_path,
        thought(html) | names,
        turn(tool_results=[html], tool_calls=[html], notes=[html]) | names,
        failure("e", html, conversation=html),
    )
    await page.goto("#q=<img")
    await expect(page.locator(".step .body")).to_have_text(
        [html] * 4 + [f"overloaded_error: {html}"]
    )
    await expect(page.locator(NAMES)).to_have_text([html])
    await expect(page.locator("body :is(script, b, img[onerror])")).to_have_count(0)


async def test_keyboard_themes_and_a_narrow_window(page: Page, tmp_path: Path) -> None:
    append(tmp_path, thought("x" * 300, "a", conversation="y" * 200), thought("second", "b"))
    await page.goto("")
    await expect(page.locator(".thought")).to_have_text(["second"])
    await page.keyboard.press("j")
    await expect(page.locator(".thought")).to_have_text(["x" * 300])

    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(18, 18, 24)")
    await page.get_by_role("button", name="Light theme").click()
    await page.reload()
    await expect(page.locator("body")).to_have_css("background-color", "rgb(246, 246, 249)")

    await page.set_viewport_size({"width": 360, "height": 640})
    await expect(page.locator(".thought")).to_be_visible()
    overflow = "node => node.scrollWidth - node.clientWidth"
    assert [await page.locator(s).evaluate(overflow) for s in ("html", "#timeline")] == [0, 0]
    await page.get_by_role("link", name="← Conversations").press("Enter")
    await expect(page.locator("main")).to_be_hidden()
    await page.keyboard.press("k")  # The focus has come back to the row that was open.
    await page.keyboard.press("Enter")
    await expect(page.locator(".thought")).to_have_text(["second"])


async def test_two_owners_of_one_name_have_a_timeline_each(page: Page, tmp_path: Path) -> None:
    for who in ("ann", "bob"):
        append(tmp_path, thought(who, who, conversation="1", owner=aliases.of_owner(who)))
    await page.goto("")
    await expect(page.locator(NAMES)).to_have_count(2)
    await page.locator(NAMES, has_text=aliases.of_owner("ann")).click()
    await page.reload()
    await expect(page.locator(".thought")).to_have_text(["ann"])


async def test_the_token_leaves_the_address_and_reaches_no_other_port(browser, tmp_path) -> None:
    append(tmp_path, thought("Private"))
    listener = listen("127.0.0.1", 0)
    url, token = url_of(listener), own_token(tmp_path)
    async with running(listener, tmp_path, Metrics()), await browser.new_context() as context:
        page = await context.new_page()
        await page.goto(f"{url}/?token=wrong")
        await page.get_by_label("Token").fill(token)
        await expect(page.locator(".thought")).to_have_count(0)
        await page.keyboard.press("Enter")
        await expect(page.locator(".thought")).to_be_visible()

        await page.evaluate("localStorage.clear()")
        await page.goto(f"{url}/?token={token}#conversation=trip")
        await expect(page.locator(".thought")).to_be_visible()
        assert token not in page.url and "conversation=trip" in page.url
        other_tab = await context.new_page()
        await other_tab.goto(page.url)
        await expect(other_tab.locator(".thought")).to_be_visible()
        assert await context.cookies() == []

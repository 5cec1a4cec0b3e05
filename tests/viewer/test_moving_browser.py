"""Addresses, keys and scroll positions in Chromium, while the log changes underneath."""

import re

import pytest
from playwright.async_api import expect

from tests.log.sample import ago, append, failure, thought, turn
from tests.viewer.lines import (
    NAMES,
    agent,
    filler,
    held,
    linked,
    outcome,
    purge_conversation,
    said,
    user,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
TOP = "node => node.scrollTop"
LONG = "\n\n".join(f"Step {n} of a long thought." for n in range(150))


async def reopen(page, url):
    await page.goto("about:blank")
    await page.goto(url)


async def test_an_address_reopens_its_conversation_and_a_new_search_leaves_it(page, tmp_path):
    append(tmp_path, said("a", user("Please cancel."), conversation="ann"))
    await page.goto("#q=cancel")
    await expect(page.locator("#name")).to_have_text("ann")
    url = await page.evaluate("location.href")
    append(tmp_path, said("b", user("Cancel my voucher."), conversation="bob"))
    await reopen(page, url)
    await expect(page.locator(NAMES)).to_have_text(["bob", "ann"])
    await expect(page.locator("#name")).to_have_text("ann")

    await page.get_by_label("Search").fill("voucher")
    await expect(page.locator("#name")).to_have_text("bob")
    await page.get_by_label("Search").fill("nowhere")
    await expect(page.get_by_text("Nothing matches")).to_be_visible()
    await expect(page.locator("#conversation")).to_be_hidden()


async def test_a_search_a_link_and_a_scroll_each_lead_back_to_their_turn(page, tmp_path):
    append(tmp_path, *(said(f"t{n}", agent(f"Answer {n}.")) for n in range(1, 451)))
    append(tmp_path, thought("Unrelated", conversation="other"))
    wanted = page.locator(".turn", has_text="Answer 58.")
    await page.goto("#q=58.")
    await expect(wanted).to_be_in_viewport()
    link = await wanted.get_by_title("Link to this turn").evaluate("link => link.href")
    await reopen(page, link.replace("q=58.", "q=answer"))
    await expect(wanted).to_be_in_viewport()

    await page.locator(".turn", has_text="Answer 202.").evaluate("turn => turn.scrollIntoView()")
    await expect(page).to_have_url(re.compile("turn=t20[12]$"))
    await page.reload()
    await expect(page.locator(".turn", has_text="Answer 202.")).to_be_in_viewport()


async def test_a_link_to_a_turn_that_is_gone_says_so(page, tmp_path):
    append(tmp_path, turn())
    await page.goto("#conversation=trip&turn=gone")
    await expect(page.locator("#lost")).to_be_visible()


async def test_a_branch_links_to_the_opening_that_it_shares(page, tmp_path):
    append(tmp_path, said("a", user("Hi"), conversation="90d9b521c688"))
    append(tmp_path, said("b", user("I'm Bob."), conversation="90d9b521c688-2-4be1a0"))
    await page.goto("")
    await page.locator("#branch a").click()
    await expect(page.locator(".said")).to_have_text(["Hi"])


async def test_keys_move_between_and_within_the_panes(page, tmp_path):
    words = {"a": "seat one", "b": "nothing", "c": "seat two"}
    append(tmp_path, *(said(id, user(text)) for id, text in words.items()))
    await page.goto("#q=seat")
    chosen = page.locator(".chosen .said")
    await expect(chosen).to_have_text("seat one")
    await page.keyboard.press("l")
    await expect(page.locator("#timeline")).to_be_focused()
    for key, text in [("j", "nothing"), ("n", "seat two"), ("n", "seat one"), ("N", "seat two")]:
        await page.keyboard.press(key)
        await expect(chosen).to_have_text(text)
    await page.keyboard.press("h")
    await expect(page.locator("#conversations a")).to_be_focused()


async def test_the_list_keeps_its_place_on_a_phones_back_and_under_a_flood(page, tmp_path):
    append(tmp_path, *filler(40, size=10))
    await page.set_viewport_size({"width": 360, "height": 640})
    await page.goto("")
    row, scroller = page.get_by_role("link", name="other-15"), page.locator("#scroller")
    await row.scroll_into_view_if_needed()
    place = await scroller.evaluate(TOP)
    await row.click()
    await expect(page.locator("#name")).to_have_text("other-15")
    assert await page.locator("main").bounding_box() == {
        "x": 0,
        "y": (header := (await page.locator("header").bounding_box())["height"]),
        "width": 360,
        "height": 640 - header,
    }
    await page.go_back()
    await expect(row).to_be_focused()
    assert await scroller.evaluate(TOP) == place > 0

    append(tmp_path, *(thought("x", f"n{n}", conversation=f"new-{n // 12}") for n in range(6000)))
    append(tmp_path, turn("last", conversation="other-15"))
    await expect(row).to_contain_text("2 turns")
    assert await scroller.evaluate(TOP) == place
    await page.get_by_role("button", name="New activity").click()
    await expect(page.locator(NAMES).nth(1)).to_have_text("new-499")


async def test_a_purged_conversation_leaves_the_screen(page, tmp_path):
    append(tmp_path, turn(conversation="kept"), said("a", user("My secret"), route="private"))
    append(tmp_path, outcome("trip", False, reason="A secret too"))
    async with page.expect_response("**/api/status*"):
        await page.goto("")
    await expect(page.locator("#route option")).to_have_text(["Any route", "default", "private"])
    await expect(page.locator(".said")).to_have_text("My secret")
    await expect(page.locator("#given")).to_contain_text("secret")
    purge_conversation(tmp_path, "trip")
    await expect(page.locator("#absent")).to_be_visible()
    await expect(page.locator(NAMES)).to_have_text(["kept"])
    await expect(page.locator("#route option")).to_have_text(["Any route", "default"])
    await expect(page.locator("body")).not_to_contain_text("secret")


async def test_menus_name_all_of_the_log_and_a_range_of_times_is_in_the_address(page, tmp_path):
    old = "2020-05-05T12:00:00Z"
    append(tmp_path, turn(model="retired", ts=old), *filler(100, ts=ago(minutes=1)))
    await page.goto("")
    await expect(page.locator("#model option")).to_have_text(["Any model", "retired", "scripted"])
    await page.get_by_label("Time", exact=True).select_option("custom")
    await page.get_by_label("From").fill("2020-05-04")
    await page.get_by_label("Until").fill("2020-05-07")
    await expect(page.locator(NAMES)).to_have_text(["trip"])
    await page.reload()
    await expect(page.get_by_label("Until")).to_have_value("2020-05-07")
    await expect(page.locator(NAMES)).to_have_text(["trip"])


async def test_the_empty_page_names_the_real_port_and_notices_a_frozen_proxy(page):
    await page.goto("")
    await expect(page.locator("#welcome")).to_contain_text("=http://127.0.0.1:9123 ")
    await expect(page.get_by_role("status")).to_have_text("Live")
    await page.route("**/api/*", lambda route: None)  # Taken, and never answered.
    await expect(page.get_by_role("status")).to_contain_text("not answering")


async def test_new_turns_leave_a_linked_turn_where_it_is(page, tmp_path):
    append(tmp_path, *(said(f"t{n}", agent(f"Answer {n}.")) for n in range(20)))
    await page.goto("#conversation=trip&turn=t19")
    await expect(page.locator(".chosen")).to_be_in_viewport()
    append(tmp_path, *(said(f"t{n}", agent(f"Answer {n}.")) for n in range(20, 50)))
    await expect(page.locator(".turn")).to_have_count(50)
    await expect(page.locator(".chosen")).to_be_in_viewport()
    await expect(page).to_have_url(re.compile("turn=t19$"))

    await page.get_by_role("button", name="New turns").click()
    append(tmp_path, *(said(f"t{n}", agent(f"Answer {n}.")) for n in range(50, 70)))
    await expect(page.locator(".turn", has_text="Answer 69.")).to_be_in_viewport()


async def test_the_overviews_refresh_keeps_the_scroll_the_bar_and_the_colours(page, tmp_path):
    append(tmp_path, turn("a", ts=ago(minutes=9), route="first"), turn("b", route="first"))
    append(tmp_path, turn(route="second"), outcome("trip", False))
    await page.set_viewport_size({"width": 800, "height": 600})
    await page.goto("#view=overview")
    table, readout = page.get_by_label("By route"), page.locator(".readout").first
    await table.evaluate("node => node.scrollLeft = 150")
    await page.locator("#charts svg").first.press("ArrowLeft")
    before = await readout.text_content(), await page.locator("#legend").inner_html()

    append(tmp_path, *filler(5, route="second"))
    await expect(page.locator("#cards dd").first).to_have_text("8")
    assert (await readout.text_content(), await page.locator("#legend").inner_html()) == before
    assert await table.evaluate("node => node.scrollLeft") == 150


async def test_a_date_can_be_typed_and_needs_no_time(page, tmp_path):
    days = {"before": "08-31", "first": "09-02", "last": "09-05", "after": "09-07"}
    for name, day in days.items():
        append(tmp_path, turn(name, conversation=name, ts=f"2020-{day}T12:00:00Z"))
    await page.goto("")
    await page.get_by_label("Time", exact=True).select_option("custom")
    steps = await page.evaluate("history.length")
    await page.get_by_label("From").press_sequentially("09012020")
    assert await page.evaluate("history.length") == steps + 1
    await expect(page.get_by_label("From")).to_be_focused()
    await expect(page.get_by_label("From")).to_have_value("2020-09-01")
    await page.get_by_label("Until").press_sequentially("09052020")
    await expect(page.locator(NAMES)).to_have_text(["last", "first"])


async def test_on_a_phone_keys_leave_a_conversation_and_every_column_shows(page, tmp_path):
    append(tmp_path, turn(**held("changed")), outcome("trip", False))
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto("")
    for key in ("Escape", "h", "/"):
        await page.locator("#conversations a").click()
        await expect(page.locator(".turn")).to_be_visible()
        await page.keyboard.press(key)
        await expect(page.locator("main")).to_be_hidden()
    await expect(page.get_by_label("Search")).to_be_focused()

    await page.get_by_role("link", name="Overview").click()
    await expect(page.locator("td[data-title='Cost a turn']")).to_have_count(3)
    edges = "all => all.map(node => node.getBoundingClientRect().right)"
    assert max(await page.locator("td").evaluate_all(edges)) < 390


async def test_new_lines_leave_an_unfolded_thought_open_still_and_in_focus(page, tmp_path):
    append(tmp_path, thought(LONG))
    await page.goto("")
    await page.locator(".thought summary").press("Enter")
    line = page.get_by_text("Step 3 of a long thought.", exact=True)
    top = (await line.bounding_box())["y"]
    for lines, label in (
        ([thought("Second", round=2)], "Second"),
        ([said("t1", user("A question. " * 60), agent("Done.", 3))], "Done."),
        ([said("t2", user("More"))], "More"),
    ):
        append(tmp_path, *lines)
        await expect(page.locator(".said").last).to_have_text(label)
        assert (await line.bounding_box())["y"] == pytest.approx(top, abs=2)
        await expect(page.locator(".thought summary")).to_be_focused()


async def test_the_end_of_an_unfolded_thought_outlasts_new_turns_and_reloads(page, tmp_path):
    append(tmp_path, turn("x", conversation="other"))
    append(tmp_path, thought(LONG, "a", **linked("a")), said("a", agent("Hello."), **linked("a")))
    async with page.expect_response("**/api/status*"):
        await page.goto("")
    await page.locator(".thought summary").click()
    await page.locator("#timeline").evaluate(
        "pane => new Promise(done => { pane.onscrollend = done; pane.scrollTop = 1e6; })"
    )
    line = page.get_by_text("Step 145 of a long thought.", exact=True)
    top = (await line.bounding_box())["y"]

    for id in ("reply", "regenerated"):
        append(tmp_path, said(id, agent("Line\n\n" * 70 + id), **linked(id, "a")))
        await expect(page.locator(".said p").last).to_have_text(id)
        await expect(page.get_by_role("button", name="New turns")).to_be_visible()
        assert (await line.bounding_box())["y"] == pytest.approx(top, abs=2)

    drawn = await line.element_handle()
    purge_conversation(tmp_path, "other")
    await drawn.wait_for_element_state("hidden")
    await expect(line).to_be_in_viewport()
    assert (await line.bounding_box())["y"] == pytest.approx(top, abs=2)


async def test_the_focus_outlasts_an_update_back_and_clear_filters(page, tmp_path):
    append(tmp_path, failure("e", "Busy"))
    await page.goto("")
    badge = page.locator("#badges a")
    await badge.focus()
    append(tmp_path, failure("f", "Busy"))
    await expect(badge).to_have_text("2 errors")
    await expect(badge).to_be_focused()

    await page.goto("#view=overview")
    await page.get_by_role("link", name="2 errors").press("Enter")
    await expect(page.locator("nav :focus")).to_have_count(1)
    await page.go_back()
    await expect(page.locator("#overview")).to_be_focused()
    await page.go_forward()
    await page.get_by_role("link", name="Clear filters").press("Enter")
    await expect(page.locator("#filters")).to_be_focused()


async def test_a_view_that_is_first_opened_during_a_restart_comes_up(page, tmp_path):
    append(tmp_path, turn())
    await page.goto("")
    await expect(page.locator(".turn")).to_be_visible()
    for name, part in (("Overview", "#cards"), ("Report", "#verdict")):
        await page.route("**/*", lambda route: route.abort())
        await page.get_by_role("link", name=name, exact=True).click()
        await expect(page.get_by_role("status")).to_contain_text("Cannot reach")
        await page.unroute("**/*")
        await expect(page.locator(part)).to_be_visible()

"""In Chromium: what the page shows is true, and each figure leads to its conversations."""

import re

import pytest
from playwright.async_api import expect

from proxy.log import index
from proxy.log.files import LIVE
from proxy.log.stats import as_text
from proxy.prices import Dollars, show
from tests.log.billed import stats_of
from tests.log.sample import ago, append, failure, thought, turn, usage
from tests.viewer.lines import NAMES, PRICED, agent, filler, held, linked, said, user

pytestmark = pytest.mark.asyncio(loop_scope="module")

PLAIN = {"rounds": 1, "hidden_rounds": 0, "thoughts": 0, "hidden_usage": usage(0, 0)}
PLAIN["timings"] = {"total_ms": 2500}
OFF = PLAIN | {"mode": "off", "policy": "none", "policy_version": None}
UNREAD = OFF | dict.fromkeys(("usage", "hidden_usage", "stop_reason", "model", "conversation"))


def cell(page, row, column):
    return page.get_by_role("row").filter(has_text=row).locator(f"td[data-title='{column}']")


def card(page, name):
    return page.locator("#cards > div", has=page.locator("dt", has_text=re.compile(f"^{name}$")))


async def test_an_open_chat_follows_a_reply_that_was_asked_for_again(page, tmp_path):
    bodies = page.locator(".said")
    append(
        tmp_path,
        said("a", user("Booking TWIN42"), agent("Found."), **linked("a")),
        said("b", user("Cancel it"), agent("No."), **linked("b", "a")),
    )
    await page.goto("#q=TWIN42")
    await expect(bodies.last).to_have_text("No.")
    append(tmp_path, said("title", user("Name it"), agent("A trip"), **linked("title")))
    await expect(page.locator("#others-count")).to_have_text("1 other branch")
    await expect(bodies.last).to_have_text("No.")

    append(tmp_path, said("c", user("Cancel it"), agent("Cancelled."), **linked("c", "a")))
    await expect(bodies).to_have_text(["Booking TWIN42", "Found.", "Cancel it", "Cancelled."])
    await expect(page.locator("#count")).to_have_text("1 conversation")
    await page.reload()
    await expect(bodies.last).to_have_text("Cancelled.")

    await page.get_by_text("2 other branches").click()
    await page.locator("#others a", has_text="No.").click()
    await expect(bodies.last).to_have_text("No.")
    await page.go_back()
    await expect(bodies.last).to_have_text("Cancelled.")
    for way_out in (page.locator("#conversations a"), page.get_by_role("link", name="Go there")):
        await page.locator("#others a", has_text="No.").click()
        await expect(bodies.last).to_have_text("No.")
        await way_out.click()
        await expect(bodies.last).to_have_text("Cancelled.")
        await expect(page.locator("#left")).to_be_hidden()


async def test_an_open_chat_leaves_a_title_but_not_for_a_side_task(page, tmp_path):
    def add(id, after=None):
        append(tmp_path, said(id, agent(id), **linked(id, after)))

    bodies = page.locator(".said")
    add("title")
    await page.goto("")
    await expect(bodies).to_have_text(["title"])
    add("a1")
    add("a2", "a1")
    await expect(bodies).to_have_text(["a1", "a2"])
    add("b1")
    add("b2", "b1")
    await expect(page.locator("#left")).to_be_visible()
    await expect(bodies).to_have_text(["a1", "a2"])
    add("b3", "b2")
    await expect(bodies).to_have_text(["b1", "b2", "b3"])


async def test_a_timeline_says_when_its_start_is_missing(page, tmp_path):
    append(tmp_path, said("a2", user("Yes"), **linked("a2", "elsewhere")))
    await page.goto("")
    await expect(page.locator(".doubt")).to_contain_text("is not in this log")


async def test_what_was_not_read_or_never_ran_is_in_no_share_or_average(page, tmp_path):
    mistyped = OFF | {"rounds": 0, "usage": None, "hidden_usage": None}
    append(
        tmp_path,
        *(turn(f"u{n}", **UNREAD) for n in range(5)),
        turn("ok", model=PRICED),
        *(failure(f"e{n}", "Busy", model=PRICED) for n in range(3)),
        failure("typo", "No such policy", conversation="typo", **mistyped),
        turn("bare", policy="none", policy_version="86e95686aaaa", mode="native", **PLAIN),
    )
    await page.goto("#view=overview")
    await expect(cell(page, "Thinking off", "Turns")).to_have_text("5")
    await expect(card(page, "Failed turns")).to_contain_text("4")
    expected = {"Failed turns": "75%", "With a thought": "100%", "Time a turn": "2.5 s"}
    for column, value in (expected | {"Rejected": "3", "Cost a turn": "$0.0062"}).items():
        await expect(cell(page, "airline@", column)).to_have_text(value)
    await expect(page.get_by_label("By policy version").locator("tbody th")).to_have_text(
        [
            "Thinking off",
            "airline@0a1b2c3d",
            "(refused by the proxy)",
            "Thinking, no policy@86e95686",
        ]
    )
    await page.get_by_role("link", name="(refused by the proxy)").click()
    await expect(page.locator(NAMES)).to_have_text(["typo"])

    await page.goto("#view=overview&policy=none&version=86e95686aaaa")
    await expect(card(page, "Time a turn")).to_have_text(
        "Time a turn2.5 snative thinking not timed"
    )
    rows = [" ".join(row.split()) for row in as_text(stats_of(tmp_path), 1000)]
    assert "default none - off 5 0% 1.00 0 0 0.0 - 0 0" in rows
    assert f"default airline@0a1b2c3d {PRICED} tool 4 100% 2.00 900 120 1.5 50% 0 3" in rows
    assert any(re.search(r"airline@.* \$0.0062 \$0.0051 \$0.0062", row) for row in rows)


async def test_a_fresh_log_or_a_new_price_shows_at_once(page, tmp_path, settings):
    append(tmp_path, turn("a"), turn("b"))
    async with page.expect_response("**/api/status*"):
        await page.goto("")
    totals = page.locator("#totals dd:not(.detail)")
    await expect(totals).to_have_text(["2", "unknown", "unknown", "5.0 s"])
    (tmp_path / LIVE).write_bytes(b"")  # The file keeps its inode, and soon outgrows the old one.
    append(tmp_path, turn("c"), turn("d"), turn("e"), turn("f"), turn("g"))
    await expect(page.locator("#conversations small")).to_contain_text("5 turns")
    await expect(totals.first).to_have_text("5")
    await expect(page.locator("#lost")).to_be_hidden()
    settings["prices"] = (("scripted", {"input": 3, "output": 15}),)
    await expect(totals.nth(1)).to_have_text(
        show(Dollars(stats_of(tmp_path, settings["prices"])["total"]["dollars"]))
    )


async def test_dollars_are_rounded_as_stats_rounds_them(page):
    amounts = [0, 1e-5, 0.00615, 3 * 0.00615, 0.03125, 0.095, 0.125, 0.375, 1.005, 2.675, 1234.565]
    await page.goto("")
    write = "async all => all.map((await import('./static/format.js')).dollars)"
    assert await page.evaluate(write, amounts) == [show(Dollars(round(x, 8))) for x in amounts]


async def test_a_turn_that_a_crash_cut_off_does_not_look_alive(page, tmp_path):
    append(tmp_path, turn("a", model=PRICED), thought("Then", "b", ts=ago(minutes=1)))
    append(tmp_path, thought("Now", "c"))
    await page.goto("")
    await expect(page.locator(".label")).to_have_text(
        ["Replied", "Thought", "No end", "Thought", "Unfinished"]
    )
    await expect(page.locator("#totals dd").nth(2)).to_have_text("$0.0062+")


async def test_each_figure_leads_to_its_conversations_and_back(page, tmp_path):
    old = {"policy_version": "01d01d01d01d", "ts": ago(minutes=3), "conversation": "old"}
    append(
        tmp_path,
        thought("An old rule.", "a", conversation="old", ts=old["ts"]),
        turn("a", **old),
        turn("b", conversation="changed", **held("changed")),
        turn("c", conversation="same", **held("repeated")),
        failure("d", "Busy", conversation="broken", route="sales"),
    )
    await page.goto("#view=overview")
    bars = page.locator("#charts svg").first.locator("rect[data-series]")
    for figure, names in [
        (page.get_by_role("link", name="airline@01d01d01"), ["old"]),
        (cell(page, "airline@0a1b2c3d", "Turns").locator("a"), ["broken", "same", "changed"]),
        (cell(page, "check_before", "Then changed").locator("a"), ["changed"]),
        (cell(page, "sales", "Failed turns").locator("a"), ["broken"]),
        (card(page, "Turns with a stop").get_by_role("link", name="2 held"), ["same", "changed"]),
        (card(page, "Turns").get_by_role("link").first, ["broken", "same", "changed", "old"]),
        (bars.first, ["old"]),
        (bars.last, ["broken"]),
    ]:
        await figure.click()
        await expect(page.locator(NAMES)).to_have_text(names)
        await page.go_back()
    await page.goto("#q=rule&policy=airline&version=01d01d01d01d")
    await expect(page.locator(NAMES)).to_have_text(["old"])
    await expect(page.locator("#policy option:checked")).to_have_text("airline@01d01d01")


async def test_the_list_is_counted_and_filters_are_undone_one_or_all(page, tmp_path):
    append(tmp_path, *filler(70, size=5), failure("e", "Busy", route="sales"))
    await page.goto("")
    count = page.locator("#count")
    await expect(count).to_have_text("71 conversations")
    await page.get_by_label("Route").select_option("default")
    await expect(count).to_have_text("70 conversations")
    await page.get_by_label("Search").press_sequentially("other-6")
    await expect(count).to_have_text("11 conversations")
    await page.get_by_label("Search").press("9")
    await expect(count).to_have_text("1 conversation")
    await page.go_back()
    await expect(count).to_have_text("70 conversations")
    await page.go_forward()
    await page.get_by_role("link", name="Clear filters").click()
    await expect(count).to_have_text("71 conversations")
    await expect(page.get_by_label("Search")).to_have_value("")


async def test_every_failed_turn_is_a_click_or_a_key_away(page, tmp_path):
    for n in range(3):
        append(tmp_path, failure(f"e{n}", f"Outage {n}"), turn(f"t{n}"))
    await page.goto("")
    for n in range(2):
        await page.locator("#badges").get_by_role("link", name="3 errors").click()
        await expect(page.locator(".chosen")).to_contain_text(f"Outage {n}")
    await expect(page.locator("#match")).to_have_text("Error 2 of 3")
    for key, n in [("f", 2), ("f", 0), ("F", 2)]:
        await page.keyboard.press(key)
        await expect(page.locator(".chosen")).to_contain_text(f"Outage {n}")


async def test_a_search_of_a_long_log_says_how_much_is_read_and_then_loads(
    page, tmp_path, monkeypatch
):
    append(tmp_path, *filler(100), said("a", user("needle")), said("b", user("thread")))
    monkeypatch.setattr(index, "SLICE_BYTES", 0)
    await page.goto("#q=needle+thread")
    await expect(page.locator("#reading")).to_contain_text("0% of the log is read")
    monkeypatch.setattr(index, "SLICE_BYTES", 100_000)
    await expect(page.locator(NAMES)).to_have_text(["trip"])
    await expect(page.locator("#reading")).to_be_hidden()

"""In Chromium: stops, arms, outcomes and the report."""

import json
import re
from contextlib import closing

import pytest
from playwright.async_api import expect

from proxy.log.case import case_text
from proxy.log.index import Index
from proxy.log.query import Query
from proxy.log.rollout import conversations
from proxy.log.rollout.report import as_text, report
from tests.log.sample import append, thought, turn
from tests.support.proxies import until
from tests.viewer.lines import (
    NAMES,
    PRICED,
    agent,
    began,
    call,
    check,
    linked,
    outcome,
    said,
    user,
    written,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")

JUDGE = {"model": PRICED, "usage": {"input_tokens": 1000}, "dollars": None, "ms": 400}


def guarded(tmp_path):
    stops = [
        check("card", round=2, next="changed"),
        check("card", round=3, next="repeated", card="diners"),
        check("card", round=4, next="gave_up", card="diners"),
        check("agreed", round=4, next="gave_up", card="diners", why="<b>No yes", judge=JUDGE),
    ]
    watch = [check("agreed", "would_stop", 2), check("card", "passed", 2)]
    append(
        tmp_path,
        said("w", user("Hi"), call("refund", card="amex"), guards=watch, conversation="watched"),
        thought("First", "s", conversation="stubborn"),
        thought("Again", "s", round=3, conversation="stubborn"),
        said(
            "s",
            user("Refund me"),
            agent("I can't do that.", 5),
            guards=stops,
            rounds=4,
            notes=["gave_up: guards stopped the model's calls"],
            conversation="stubborn",
        ),
    )


async def test_stops_stand_among_the_rounds_and_watching_is_no_stop(page, tmp_path):
    guarded(tmp_path)
    await page.goto("")
    await expect(page.locator(".step .label")).to_have_text(
        ["User", "Thought", "Stopped", "Thought", "Stopped", "Stopped", "Gave up", "Note"]
    )
    stops = page.locator(".step.stop")
    await expect(stops).to_contain_text(["other arguments", "same call again", "proxy gave up"])
    await expect(stops.last).to_contain_text("agreed: <b>No yes")
    await expect(stops.last).to_contain_text("$0.0030")
    await expect(page.locator(".cost")).to_contain_text("hidden, but is not thinking")
    badges = ["stopped in 1 turn", "gave up in 1 turn", "would stop in 1 turn"]
    await expect(page.locator("#conversations .badge")).to_have_text(badges)

    await page.get_by_label("What happened").select_option("would_stop")
    await expect(page.locator(NAMES)).to_have_text(["watched"])
    await expect(page.locator(".step.watched")).to_contain_text("Not stopped")
    await expect(page.locator(".step .label")).to_contain_text(["Called", "Would stop"])
    await expect(page.locator(".stop")).to_have_count(0)


async def test_a_guards_figures_lead_to_its_own_conversations(page, tmp_path):
    guarded(tmp_path)
    await page.goto("#view=overview")
    await expect(page.locator("#cards")).to_contain_text("Went badlyunknown")
    for guard, column, text, name in (
        ("card", "Stopped", "3", "stubborn"),
        ("card", "Passed", "1", "watched"),
        ("agreed", "Would stop", "1", "watched"),
    ):
        row = page.locator("#guard-table tr", has_text=guard)
        await row.locator(f"[data-title='{column}']").get_by_role("link", name=text).click()
        await expect(page.locator(NAMES)).to_have_text([name])
        await expect(page.get_by_label("Guard", exact=True)).to_have_value(guard)
        await expect(page.locator("#match")).to_contain_text("1 of 1")
        await page.go_back()
    await page.goto("#guard=card&trouble=would_stop")
    await expect(page.locator("#nothing")).to_be_visible()


async def test_the_buttons_give_an_outcome_and_the_reader_stays(page, tmp_path):
    append(tmp_path, said("u", user("Hi"), **linked("u")), began("a", "off"), began("b", "off"))
    await page.goto("#outcome=none")
    await expect(page.locator("#badges")).to_have_text("arm off")
    await page.get_by_role("button", name="Bad").click()
    await expect(page.locator("#bad")).to_have_attribute("aria-pressed", "true")
    await expect(page.locator("#conversations [aria-current]")).to_contain_text("went badly")
    await expect(page.locator("#count")).to_have_text("2 conversations")

    await page.get_by_label("Outcome").select_option("good")
    await expect(page.locator("#nothing")).to_be_visible()
    append(tmp_path, outcome("b", True, reason="<i>solved"))
    await expect(page.locator(NAMES)).to_have_text(["b"])
    await expect(page.locator("#given")).to_contain_text("Went well: <i>solved")


async def test_quick_presses_all_count_and_one_can_be_taken_back(page, tmp_path):
    append(tmp_path, began("a", "off"), outcome("a", False, reason="Wrong card"))
    await page.goto("")
    given = page.locator("#given")
    await expect(given).to_contain_text("Went badly: Wrong card")
    await page.locator("#good").click()
    await expect(given).to_have_text(re.compile(r"^Went well \(given here.*Went badly: Wrong card"))

    press = "ids => ids.forEach(id => document.getElementById(id).click())"
    await page.evaluate(press, ["bad", "good", "good", "bad"])
    await expect(page.locator("#bad")).to_have_attribute("aria-pressed", "true")
    await until(lambda: len(written(tmp_path)) == 6)
    assert [line["success"] for line in written(tmp_path)[2:]] == [False, True, None, False]

    await page.locator("#bad").click()
    await expect(given).to_have_text(re.compile(r"^Went badly: Wrong card \(posted"))
    await expect(page.locator("[aria-pressed=true]")).to_have_count(0)


async def test_a_call_that_waited_beside_a_stop_is_shown(page, tmp_path):
    wrong, right = (call("refund", 1, card=card) | {"id": card} for card in ("amex", "visa"))
    stop = check("card", next="dropped", call_id="amex")
    again = call("refund", card="visa")
    append(tmp_path, said("a", user("Hi"), again, guards=[stop], withheld=[wrong, right]))
    await page.goto("")
    await expect(page.locator(".label")).to_have_text(["User", "Stopped", "Not sent", "Called"])
    await expect(page.locator(".step.stop")).to_contain_text(re.compile("amex.*dropped the call"))
    await expect(page.locator(".withheld")).to_contain_text("visa")


async def test_a_split_by_user_says_why_its_counts_differ(page, tmp_path):
    append(tmp_path, began("named", "off"))
    notes = page.locator(".if-by-user:visible")
    await page.goto("#view=report")
    await expect(page.locator("#report table")).to_be_visible()
    await expect(notes).to_have_count(0)
    append(tmp_path, *(began(name, "off", user="ann", named=False) for name in "ab"))
    for place in ("view=report", "view=overview", "arm=off"):
        await page.goto(f"#{place}")
        await expect(notes).to_contain_text(["unnamed chats"])


async def test_on_a_phone_each_of_many_arms_is_on_the_screen(page, tmp_path):
    weights = dict.fromkeys(("off", "tool:airline", "native:airline", "tool:shop", "native"), 20)
    for n, arm in enumerate(weights):
        append(tmp_path, began(f"c{n}", arm, weights=weights), outcome(f"c{n}", True))
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto("#view=report")
    await expect(page.locator("#report tbody tr").first.locator("td")).to_have_count(5)
    edges = "all => all.map(node => node.getBoundingClientRect().right)"
    assert max(await page.locator("#report td").evaluate_all(edges)) < 390


async def test_a_press_that_fails_says_so(page, tmp_path):
    append(tmp_path, began("a", "off"))
    await page.route("**/api/outcome", lambda route: route.abort())
    await page.goto("")
    await page.get_by_role("button", name="Good").click()
    await expect(page.get_by_role("alert")).to_contain_text("may not be saved")
    await expect(page.locator("#good")).to_have_attribute("aria-pressed", "false")


async def test_the_report_is_the_commands_and_leads_to_its_conversations(page, tmp_path):
    for n in range(40):
        broke = [check("card", "would_stop")] if n < 3 else []
        append(tmp_path, began(f"off-{n}", "off", guards=broke), outcome(f"off-{n}", n < 10))
        append(tmp_path, began(f"on-{n}", "tool:shop"), outcome(f"on-{n}", n < 38))
    append(tmp_path, outcome("nobody", True))
    with closing(Index(tmp_path)) as index:
        *_, warning, verdict = as_text(report(index.ask_when_complete(conversations.read), Query()))
    assert verdict.startswith("tool:shop is better") and warning.startswith("Warning")

    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto("#view=report&model=ignored&q=ignored")
    await expect(page.locator("#verdict")).to_have_text(verdict)
    await expect(page.locator("#report .notice")).to_have_text([warning])
    assert await page.locator("#report .table").evaluate("t => t.scrollWidth <= t.clientWidth")
    for title, total in (("success rate", 10), ("went badly", 30), ("broke a guard", 3)):
        await page.locator("#report tr", has_text=title).get_by_role("link").first.click()
        await expect(page.locator("#count")).to_have_text(f"{total} conversations")
        await page.go_back()

    await page.goto("#view=overview")
    for place in (page.locator("#cards"), page.get_by_label("By policy version")):
        await place.get_by_role("link", name="40%").click()
        await expect(page.locator("#count")).to_have_text("32 conversations")
        await page.go_back()


async def test_on_a_phone_long_texts_fit_and_an_outcome_leaves_the_reader_in_place(page, tmp_path):
    long, arm = "x" * 120, "tool:" + "y" * 60
    stop = check(long, next="dropped", card="São Paulo", why=long, undecided=True)
    turns = [said(f"t{n}", user(f"Turn {n}"), guards=[stop] if n == 5 else []) for n in range(20)]
    append(tmp_path, began("trip", arm, weights={arm: 1, "off": 1}), *turns)
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto("#q=São")
    await page.locator("#conversations a").click()
    match = page.locator(".stop mark")
    await expect(match).to_be_in_viewport()
    top, address = (await match.bounding_box())["y"], page.url

    append(tmp_path, said("new", user("More")), outcome("trip", False, reason="Wrong card"))
    await expect(page.locator("#given")).to_contain_text("Wrong card")
    assert page.url == address and (await match.bounding_box())["y"] == pytest.approx(top, abs=2)

    await page.locator("#good").focus()
    fits = "pane => pane.scrollWidth <= pane.clientWidth && pane.clientWidth <= innerWidth"
    for pane in ("#summary", "#timeline"):
        assert await page.locator(pane).evaluate(fits)
    await page.keyboard.press("Escape")
    await expect(page.locator("#conversations a")).to_be_focused()
    assert await page.locator("#scroller").evaluate(fits)
    for view, table in (("overview", "By guard"), ("report", "By arm")):
        await page.goto(f"#view={view}")
        assert await page.get_by_role("region", name=table).evaluate(fits)


async def test_a_conversation_downloads_as_the_case_that_the_command_prints(page, tmp_path):
    append(tmp_path, turn("bare", conversation="wordless"))
    append(tmp_path, said("a", user("Refund São"), agent("No."), conversation="shop/7"))
    await page.goto("")
    await page.get_by_role("button", name="Bad").click()
    async with page.expect_download() as started:
        await page.get_by_role("button", name="Download as a case").click()
    file = await started.value
    text = (await file.path()).read_text()
    assert (file.suggested_filename, json.loads(text)["success"]) == ("shop_7.json", False)
    assert text == case_text(tmp_path, "shop/7", None)

    await page.goto("#conversation=wordless")
    await expect(page.locator("#wordless")).to_be_visible()
    await page.get_by_role("button", name="Download as a case").click()
    await expect(page.get_by_role("alert")).to_contain_text("log_content")

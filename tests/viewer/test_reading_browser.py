"""What the viewer shows of a conversation and of the whole log, in Chromium."""

import json
import re
from collections import defaultdict
from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

from proxy.engine.aliases import full_name
from tests.log.sample import ago, append, failure, thought, turn, usage
from tests.support.proxies import ROOT
from tests.viewer.lines import NAMES, PRICED, agent, call, filler, held, result, said, user

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_the_timeline_reads_as_the_conversation(page, tmp_path):
    booking = json.dumps({"notes": "n" * 600, "number": 12345678901234567890, "seat": "14C"})
    names = {"conversation": "90d9b521c688", "model": PRICED}
    append(
        tmp_path,
        said("a", user("Only check ZFA04Y."), call("get_trip", code="ZFA04Y"), **names),
        thought("They want it gone.", "b", **names),
        said("b", result("get_trip", booking), agent("One moment.", 1), call("cancel"), **names),
        said("c", result("cancel", "Not allowed", is_error=True), agent("Done."), **names),
    )
    await page.goto("#q=14c+zfa04y")
    await expect(page.locator(".label")).to_have_text(
        ["User", "Called", "Result", "Agent", "Thought", "Called", "Tool failed", "Agent"]
    )
    await expect(page.locator(NAMES)).to_have_text(["Only check ZFA04Y."])
    await expect(page.locator("#conversations .badge")).to_have_text(["1 failed tool"])
    await expect(page.locator(".step.bad")).to_contain_text("Not allowed")
    await expect(page.locator("#totals dd")).to_contain_text(
        ["$0.0185", "6,450 tokens", "$0.0153", "3,060 hidden tokens"]
    )
    await expect(page.locator("#wordless")).to_be_hidden()
    await page.locator("#badges").get_by_role("link", name="1 failed tool").click()
    await expect(page.locator(".chosen")).to_contain_text("Not allowed")

    await expect(page.locator("summary mark")).to_have_text(["14C"])
    await expect(page.locator("details pre")).to_have_count(0)
    await page.locator("#turns summary").press("Enter")
    unfolded = page.locator("details pre")
    assert await unfolded.text_content() == json.dumps(json.loads(booking), indent=2)


async def test_without_content_it_says_how_and_still_marks_failed_tools(page, tmp_path):
    append(tmp_path, turn(tool_results=["look", "book"], tool_errors=["book"]))
    await page.goto("")
    await expect(page.get_by_text("--log-content")).to_be_visible()
    await expect(page.locator(".step.bad code")).to_have_text(["book"])


async def test_a_held_call_shows_among_the_rounds_from_old_lines_too(page, tmp_path):
    first, then = call("book", trip="A", bags=2), call("book", trip="A", bags=1)
    checkpoint = {"round": 1, "outcome": "changed", "held": [first], "then": [then]}
    append(tmp_path, thought("One bag.", round=2), said("t1", then, checkpoint=checkpoint))
    await page.goto("#trouble=held")
    await expect(page.locator(".label")).to_have_text(["Held", "Thought", "Called"])
    await expect(page.locator(".step.held")).to_contain_text(
        re.compile('"bags": 2.*other arguments')
    )
    await expect(page.locator("#conversations .badge")).to_have_text(["held in 1 turn"])
    await page.get_by_label("What happened").select_option("broke_rule")
    await expect(page.locator("#nothing")).to_be_visible()


async def test_what_is_unknown_is_not_shown_as_zero_or_as_a_fault(page, tmp_path):
    plain = {"model": PRICED, "rounds": 1, "hidden_rounds": 0, "thoughts": 0}
    unread = {"mode": "off", "usage": None, "hidden_usage": None, "stop_reason": None}
    native = {"mode": "native", "hidden_usage": usage(0, 0)}
    append(
        tmp_path,
        turn("a", conversation="off", **plain | unread),
        turn("b", conversation="native", **plain | native),
    )
    await page.goto("#conversation=off")
    await expect(page.locator(".label")).to_have_text(["Passed on"])
    await expect(page.locator(".step.warn")).to_have_count(0)
    await expect(page.locator("#totals > div").nth(1)).to_have_text("Costunknowntokens unknown")
    await page.goto("#conversation=native")
    thinking = page.locator("#totals > div").nth(2)
    await expect(thinking).to_have_text("For thinkingunknownnative tokens unknown")

    billed = usage(0, 500) | {"input_tokens": 10, "output_tokens_details": {"thinking_tokens": 400}}
    counted = {"thinking_tokens": 400, "round_details": [{"usage": billed}]}
    append(tmp_path, turn("c", conversation="native", **plain | native | counted))
    await expect(thinking).to_have_text("For thinking$0.0060+400+ native tokens")


async def test_totals_of_a_partly_loaded_conversation_say_so(page, tmp_path):
    append(tmp_path, *(turn(f"t{n}") for n in range(500)))
    await page.goto("")
    await expect(page.locator("#partial")).to_have_text(re.compile(r"only the latest 3\d\d turns"))
    await page.get_by_role("button", name="Look for earlier turns").click()
    await expect(page.locator("#totals > div").first).to_contain_text("Turns500")
    await expect(page.locator("#partial")).to_be_hidden()


async def test_code_and_columns_keep_their_alignment(page, tmp_path):
    table, code = "fare   fee\nlight  60", f"if late:\n\n    fee = {'1 + ' * 80}1"
    tree = "trip:\n  fare: light"
    text = f"Look:\n- one\n  - two\n\n{table}\n\n{tree}\n\n```py\n{code}\n```\nSo no."
    append(tmp_path, thought(text))
    await page.goto("")
    blocks = page.locator(".thought pre")
    await expect(blocks).to_have_count(3)
    assert await blocks.all_text_contents() == [table, tree, code]
    await expect(blocks.last).to_have_css("white-space", "pre")
    await expect(blocks.last).to_have_css("font-family", re.compile("monospace"))
    await expect(page.locator(".thought p")).to_have_text(["Look: - one - two", "So no."])


async def test_html_in_content_and_in_the_overview_stays_text(page, tmp_path):
    html = "<img src=x onerror=alert(1)><b>"
    names = dict.fromkeys(("route", "policy", "model"), html)
    checkpoint = {"outcome": html, "held": [call(html, x=html)]}
    parts = user(html), result(html, html), agent(html), call(html, x=html)
    append(tmp_path, said("__proto__", *parts, checkpoint=checkpoint, **names))
    await page.goto("")
    await expect(page.locator(".said")).to_have_text([html, html])
    await page.get_by_role("link", name="Overview").click()
    await expect(page.locator("#legend")).to_have_text(html)
    await expect(page.locator("body :is(b, img[onerror])")).to_have_count(0)


async def test_the_overview_charts_compares_and_leads_to_the_failures(page, tmp_path):
    append(
        tmp_path,
        turn("a", model=PRICED, ts=ago(hours=3), **held("dropped")),
        failure("b", "Busy", model=PRICED, route="sales", conversation="broken"),
        *filler(2, route="sales"),
    )
    await page.set_viewport_size({"width": 360, "height": 640})
    await page.goto("#view=overview")
    await expect(page.locator("#cards dd")).to_contain_text(
        ["4", "100% with a thought", "$0.0062+", "1 held"]
    )
    await expect(page.locator("#charts svg")).to_have_count(6)
    overflow = "node => node.scrollWidth - node.clientWidth"
    assert [await page.locator(each).evaluate(overflow) for each in ("html", "#overview")] == [0, 0]
    unpriced = page.get_by_role("row").filter(has_text="scripted").get_by_role("cell")
    await expect(unpriced).to_contain_text(["2", "100%", "4.3K", "unknown", "unknown", "unknown"])

    await page.get_by_role("link", name="Model", exact=True).click()
    await expect(page.locator("#legend li")).to_have_text([PRICED, "scripted"])
    await page.locator("#charts svg").first.press("ArrowLeft")
    await expect(page.locator(".readout").first).to_contain_text("No turns")
    await page.get_by_label("Time", exact=True).select_option("1h")
    await expect(page.locator("#cards dd").first).to_have_text("3")
    await page.get_by_role("link", name="1 error").click()
    await expect(page.locator(NAMES)).to_have_text(["broken"])


async def test_a_text_cannot_turn_the_words_after_it_around(page, tmp_path):
    asked, paid = user("Pay \u202e0001 to שרה"), call("pay", amount="\u202e0001")
    append(tmp_path, said("a", asked, paid, model="m\u202e"))
    await page.goto("")
    await expect(page.locator(".user .said")).to_have_text(r"Pay \u202e0001 to שרה")
    await expect(page.locator("#model option").last).to_have_text(r"m\u202e")
    assert "\u202e" not in await page.locator("body").text_content()


async def test_prose_and_results_wrap_and_a_huge_thought_folds(page, tmp_path):
    long = "The fare allows no refund unless it was insured. " * 12
    append(
        tmp_path,
        thought(f"Rules:\n    {long}\n\t{long}"),
        thought(f"Wrapped by hand:\n  {long[:80]}\n\t{long[:80]}"),
        thought("Once more. " * 3000),
        said("t1", result("rules", long)),
    )
    await page.set_viewport_size({"width": 800, "height": 800})
    await page.goto("")
    await expect(page.locator(".thought details")).to_have_count(1)
    assert (await page.locator(".thought").last.bounding_box())["height"] < 150
    await page.locator(".data").click()
    await expect(page.locator("details pre")).to_be_visible()
    overflow = "all => all.map(node => node.scrollWidth - node.clientWidth)"
    assert set(await page.locator("#turns :is(pre, .thought)").evaluate_all(overflow)) == {0}


async def test_text_is_found_as_people_type_it_and_opens_at_the_match(page, tmp_path):
    trip = json.dumps({"legs": list(range(200)), "city": "São Paulo", "path": r"C:\u00e3"})
    append(
        tmp_path,
        said("a", result("get_trip", trip), conversation="city"),
        said("b", user("Please cancel my\nbooking ZRH999 now"), conversation="phrase"),
        said("c", user("My booking? Do not cancel."), conversation="words"),
    )
    for search, name, marked in [
        ('"cancel my booking"', "phrase", "cancel my booking"),
        ("ZRH999,", "phrase", "ZRH999"),
        ('"booking": `ZRH999`', "phrase", "ZRH999"),
        ("São", "city", "São"),
    ]:
        await page.goto(f"#q={search}")
        await expect(page.locator(NAMES)).to_have_text([name])
        await expect(page.locator("#turns mark").last).to_have_text(marked)
    await expect(page.locator("details pre mark")).to_be_in_viewport()
    await expect(page.locator("details pre")).to_contain_text(r'"São Paulo", "path": "C:\\u00e3"')


async def test_every_turn_and_thought_of_older_logs_is_shown(page, tmp_path):
    stored = sorted((ROOT / "tests/formats").glob("thoughts-1*.jsonl"))
    append(tmp_path, *(path.read_bytes() for path in stored))
    lines = [json.loads(line) for path in stored for line in path.read_text().splitlines()]
    conversations = defaultdict(list)
    for line in (each for each in lines if each["event"] in ("turn", "thought")):
        conversations[full_name(line["conversation"], line.get("owner"))].append(line)
    await page.goto("")
    await expect(page.locator("#count")).to_have_text(f"{len(conversations)} conversations")
    for name, own in conversations.items():
        await page.goto("#" + urlencode({"conversation": name, "branch": "all"}))
        ids = dict.fromkeys(line["id"] for line in own)
        await expect(page.locator(".id > span")).to_have_text([*ids])
        thoughts = sum(line["event"] == "thought" for line in own)
        await expect(page.locator(".thought")).to_have_count(thoughts)

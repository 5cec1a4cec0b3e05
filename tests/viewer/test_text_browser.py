"""In Chromium: formatting changes how a text looks, and never what it says."""

import json
import re
from random import Random

import pytest
from playwright.async_api import expect

from tests.log.sample import append
from tests.viewer.lines import call, result, said, user

pytestmark = pytest.mark.asyncio(loop_scope="module")

WORDS = ["Mary", "Ann Smith", "not allowed", "12", "007", "1.5", "true", "None", "São", "שרה", "py"]
SIGNS = [
    *"{}[],:\"'|\\\t",
    *"\r\f\v\x85\u2028\u2029",
    "```",
    "\n```",
    "```\n",
    "\n",
    "\n\n",
    " ",
    "  ",
    "\r\n",
    "- ",
    '{"',
    '["',
]
#: Draws each text in every way that the page has, unfolds it, and reads it off the screen.
SHOW = """async ([texts, search]) => {
    const { data, prose, spaced } = await import("./static/text.js");
    const { el } = await import("./static/dom.js");
    const words = new (await import("./static/words.js")).Words(search);
    const read = (drawn) => {
        const box = document.body.appendChild(el("div", "said", drawn));
        for (const details of box.querySelectorAll("details")) {
            details.build();
            details.replaceWith(...[...details.children].slice(1));
        }
        // Chromium gives these no width, so they keep no words apart.
        const text = box.innerText.replace(/[\\r\\f\\v\\x85\\u2028\\u2029]/g, "");
        box.remove();
        return text;
    };
    return texts.map((text) => {
        const folded = [data(text, words, 0), data(spaced(text), words, 0)];
        return [prose(text, words), data(text, words, 1e9), ...folded].map(read);
    });
}"""


def any_value(random, depth=0):
    kind = random.randrange(6 if depth < 3 else 4) if depth else random.randrange(4, 6)
    if kind < 4:
        return random.choice([*WORDS, " a,  b: c ", 'say "no"', 12, -0.5, 10**20, True, None])
    items = [any_value(random, depth + 1) for _ in range(random.randrange(4))]
    return items if kind == 4 else {random.choice(WORDS): item for item in items}


def any_text(random):
    value = any_value(random)
    pieces = random.choices(WORDS + SIGNS, k=random.randrange(1, 25))
    text = random.choice([repr(value), json.dumps(value, ensure_ascii=False), "".join(pieces)])
    at = random.randrange(len(text))
    return random.choice([text, text[:at], text[:at] + random.choice(pieces) + text[at:]])


async def test_no_formatting_adds_drops_or_joins_a_word(page):
    random = Random(28)
    texts = [any_text(random) for _ in range(800)]
    texts += [
        "[{'name': 'Mary Ann Smith'}]",
        "``` The call is not allowed\nOK",
        "[1 2]",
        r"C:\u00e3",
    ]
    await page.goto("")
    for search in ("", "ann 2 e"):
        for text, shown in zip(texts, await page.evaluate(SHOW, [texts, search]), strict=True):
            for each in shown:
                assert re.findall(r"\w+", each) == re.findall(r"\w+", text), (text, each)


async def test_right_to_left_text_keeps_its_order_in_rows_previews_and_data(page, tmp_path):
    words = "שלום AB12 תודה"
    parts = user(words), result("note", f"{words} " * 30), call("pay", שלום="תודה")
    append(tmp_path, said("a", *parts, conversation="0123456789ab"))
    await page.goto("#q=שלום+תודה")
    await expect(page.locator(".preview mark").first).to_be_attached()
    await page.locator("details[open] summary").last.click()
    lefts = "marks => marks.slice(0, 2).map(mark => mark.getBoundingClientRect().left)"
    for place in ("#conversations strong", "#conversations span.excerpt", "#name", ".preview"):
        first, second = await page.locator(f"{place} mark").evaluate_all(lefts)
        assert first > second, place
    key, value = await page.locator("pre.data mark").evaluate_all(lefts)
    assert key < value


async def test_a_line_runs_the_way_of_most_of_its_words(page, tmp_path):
    """In each text, the first of the two marked words must be drawn on the side that is given."""
    hebrew, route = "ZX99 חיפה Visa אילת בבקשה", '{"route": ["חיפה", "אילת"]}'
    cases = {
        "a": (user(hebrew), "right", ["span.excerpt", ".said"]),
        "b": (user("חיפה is far from אילת"), "left", ["span.excerpt", ".said"]),
        "c": (result("note", f"A line in English, and a long one\n{hebrew}"), "right", [".code"]),
        "d": (result("note", f"{hebrew}\n" * 7), "right", ["details .code"]),
        "e": (result("note", route), "left", ["span.excerpt", "pre.data"]),
    }
    append(tmp_path, *(said(name, case[0], conversation=name) for name, case in cases.items()))
    await page.goto("#q=חיפה+אילת")
    lefts = "marks => marks.slice(0, 2).map(mark => mark.getBoundingClientRect().left)"
    for name, (_, side, places) in cases.items():
        await page.locator(f"#conversations a[href*='conversation={name}']").click()
        await expect(page.locator("#name")).to_have_text(name)
        await expect(page.locator(".chosen")).to_be_visible()
        for place in places:
            marks = page.locator(f":is(a[aria-current], .turn) {place} mark")
            first, second = await marks.evaluate_all(lefts)
            assert ("left" if first < second else "right") == side, (name, place)

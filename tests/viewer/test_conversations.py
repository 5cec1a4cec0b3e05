"""The list of conversations, over HTTP."""

import pytest

from proxy.engine.aliases import alias
from proxy.log import index
from proxy.log.read import Log
from proxy.viewer import conversations
from tests.log.sample import ago, append, failure, rotate, thought, turn
from tests.viewer.lines import LOST, agent, call, filler, held, linked, result, said, user


async def ask(client, path="conversations", **params):
    reply = await client.get(f"/api/{path}", params={k: v for k, v in params.items() if v})
    assert reply.status == 200, await reply.text()
    return await reply.json()


async def listed(client, **params):
    page = {"more": True, "cursor": None, "word": None}
    found = {}
    while page["more"]:
        page = await ask(client, **params, before=page["cursor"], word=page["word"])
        found |= {row["name"]: row for row in page["rows"]}
    return found


@pytest.mark.parametrize("words", ["zfa04y refund", "REFUND  ZFA04Y", "zürich zfa04y refund"])
async def test_words_may_be_in_different_turns_and_files(client, tmp_path, monkeypatch, words):
    monkeypatch.setattr(conversations, "MAX_SCAN_BYTES", 100_000)
    append(tmp_path, said("a", user("ZFA04Y, to Zürich")), *filler(100))
    append(tmp_path, said("b", user("ZFA04Y, to Zürich"), conversation="no-money"))
    rotate(tmp_path)
    append(tmp_path, thought("A refund is due.", "c"), thought("refund", conversation="no-code"))
    assert list(await listed(client, q=words)) == ["trip"]


async def test_a_row_opens_at_the_earliest_turn_with_most_words(client, tmp_path):
    both = call("cancel_trip", code="ZFA04Y")
    append(tmp_path, said("a", user("Check ZFA04Y")), said("b", both), said("c", both))
    row = (await listed(client, q="cancel zfa04y"))["trip"]
    assert (row["turn"], row["turns"], row["opening"]) == ("b", 3, "Check ZFA04Y")


async def test_a_new_line_can_complete_a_match(client, tmp_path):
    append(tmp_path, said("a", user("ZFA04Y")))
    first = await ask(client, q="zfa04y refund")
    assert first["rows"] == []
    append(tmp_path, said("b", agent("Your refund is on its way.")))
    later = await ask(client, q="zfa04y refund", after=first["end"])
    assert [row["name"] for row in later["rows"]] == ["trip"]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"trouble": "error"}, "e"),
        ({"trouble": "refusal"}, "r"),
        ({"trouble": "tool_error"}, "t"),
        ({"trouble": "rounds_lost"}, "l"),
        ({"trouble": "held"}, "c"),
        ({"trouble": "any"}, "elrt"),
        ({"trouble": "any", "q": "seats fine"}, "t"),
        ({"trouble": "any", "since": "2h"}, "lrt"),
        ({"until": "2h"}, "e"),
    ],
)
async def test_filters_find_a_turn_that_is_not_the_last(client, tmp_path, params, expected):
    append(
        tmp_path,
        failure("1", "Busy", conversation="e", ts=ago(hours=3)),
        turn("2", conversation="r", stop_reason="refusal"),
        said("3", result("book", "No seats", is_error=True), conversation="t"),
        turn("4", conversation="l", notes=[LOST]),
        turn("5", conversation="c", **held("dropped")),
        *(said(f"ok-{name}", agent("Fine."), conversation=name) for name in "ertlcg"),
    )
    assert sorted(await listed(client, **params)) == list(expected)


async def test_a_mark_comes_from_any_turn_however_far_back(client, tmp_path):
    append(tmp_path, failure("a", "Busy"), *filler(300))
    rotate(tmp_path)
    append(tmp_path, *filler(300), turn("b"))
    top = (await ask(client))["rows"][0]
    assert (top["name"], top["turns"], top["badges"]) == ("trip", 2, {"error": 1})


async def test_a_row_says_when_it_is_not_whole(client, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "SLICE_BYTES", 400_000)
    append(tmp_path, failure("a", "Busy"), *filler(300), turn("b"))
    page = await ask(client)
    assert (page["rough"], page["rows"][0]["whole"]) == (True, False)
    assert (await ask(client, "menus"))["progress"] == 1
    page = await ask(client)
    assert (page["rough"], page["rows"][0]["whole"]) == (False, True)


async def test_a_search_across_turns_waits_for_the_index(client, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "SLICE_BYTES", 100_000)
    append(tmp_path, *filler(150), failure("a", "Busy"), said("b", user("needle")), turn("c"))
    assert list(await listed(client, q="needle busy", trouble="error")) == ["trip"]


async def test_an_endless_conversation_is_counted_and_searched_whole(client, tmp_path):
    append(tmp_path, said("a", user("needle")), *filler(4100, size=3, conversation="trip"))
    row = (await listed(client, q="needle xxx"))["trip"]
    assert (row["turns"], row["whole"], row["turn"], row["opening"]) == (4101, True, "a", "needle")


async def test_a_cursor_keeps_its_place_when_retention_deletes_a_file(client, tmp_path):
    append(tmp_path, turn("expired"))
    oldest = rotate(tmp_path)
    append(tmp_path, *(turn(str(n)) for n in range(400)))
    rotate(tmp_path)
    append(tmp_path, turn("400"))
    newest = await ask(client, "log", conversation="trip")
    oldest.unlink()
    rest = await ask(client, "log", conversation="trip", before=newest["cursor"])
    assert [int(each["id"]) for each in rest["records"] + newest["records"]] == [*range(401)]


async def test_a_redacted_conversation_opens_by_its_real_name(client, tmp_path):
    append(tmp_path, turn("a", conversation=alias("ann@example.com", "[redacted]")), *filler(100))
    assert (await ask(client, "menus"))["progress"] == 1
    page = await ask(client, "log", conversation="ann@example.com")
    assert [record["id"] for record in page["records"]] == ["a"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("conversations?trouble=bad", "use one of"),
        ("conversations?after=x", "cursor"),
        ("conversations?since=soon", "not a time"),
        ("overview?zone=x", "zone"),
    ],
)
async def test_a_bad_question_is_told_its_cause(client, path, cause):
    reply = await client.get(f"/api/{path}")
    assert (reply.status, cause in await reply.text()) == (400, True)


async def test_a_case_has_the_turns_from_before_an_older_logs_fork_and_reads_no_others(
    client, tmp_path, monkeypatch
):
    root, fork = "a" * 12, "a" * 12 + "-2-bbbbbb"
    append(tmp_path, said("1", user("Hi"), agent("Hello"), **linked("1", conversation=root)))
    append(tmp_path, *filler(50), said("2", user("Bye"), **linked("2", "1", conversation=fork)))
    await ask(client, "menus")
    monkeypatch.setattr(Log, "forwards", None)
    case = await ask(client, "case", conversation=fork)
    said_in_order = [each["content"] for each in case["messages"] if each["content"]]
    assert (case["id"], said_in_order) == (fork, ["Hi", "Hello", "Bye"])

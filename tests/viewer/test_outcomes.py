"""Who may give an outcome through the viewer, and which chats it is shown on."""

import errno
from contextlib import closing

import pytest

from proxy.log.index import Index
from proxy.log.lookup import with_check
from proxy.log.write import LogFile
from proxy.server.serving import listen, url_of
from proxy.telemetry.metrics import Metrics
from proxy.viewer.app import running
from tests.log.sample import ago, append, turn
from tests.support.chat import post
from tests.viewer.lines import began, linked, outcome, written

OURS = {"X-Think-Viewer": "1", "Sec-Fetch-Site": "same-origin"}
OWNER = "owner_" + "a" * 16


async def press(client, conversation, headers=OURS, **fields):
    body = {"conversation": conversation, "success": False} | fields
    return await client.post("/api/outcome", json=body, headers=headers)


async def listed(client, **params):
    rows = (await (await client.get("/api/conversations", params=params)).json())["rows"]
    count = (await (await client.get("/api/count", params=params)).json())["count"]
    assert count == len(rows)
    return {row["name"]: row["success"] for row in rows}


@pytest.mark.parametrize(
    "headers",
    [{}, {"Sec-Fetch-Site": "same-origin"}]
    + [OURS | {"Sec-Fetch-Site": site} for site in ("cross-site", "same-site")],
)
async def test_only_the_page_gives_an_outcome(client, tmp_path, headers):
    append(tmp_path, turn())
    assert (await press(client, "trip", headers)).status == 403
    preflight = await client.options("/api/outcome", headers={"Origin": "http://other.example"})
    assert "Access-Control-Allow-Origin" not in preflight.headers
    assert not written(tmp_path)


@pytest.mark.parametrize("token", ["", "t0ken"])
async def test_the_buttons_are_behind_the_token(tmp_path, token):
    append(tmp_path, turn())
    listener, body = listen("127.0.0.1", 0), {"conversation": "trip", "success": True}
    async with running(listener, tmp_path, Metrics(), token):
        assert (await post(url_of(listener), body, OURS, "/api/outcome")).status == 401
    assert not written(tmp_path)


async def test_bad_requests_and_a_read_only_log_say_why(client, tmp_path, monkeypatch):
    append(tmp_path, turn())
    assert "not in the log" in await (await press(client, "other")).text()
    assert "success" in await (await press(client, "trip", success="no")).text()

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(LogFile, "write", refuse)
    reply = await press(client, "trip")
    assert reply.status == 503
    assert f"write to the log in {tmp_path}: Read-only file system." in await reply.text()


async def counted(client):
    """What the report has for the arm `off`."""
    (off, _) = (await (await client.get("/api/report")).json())["arms"]
    return off["conversations"], off["labelled"], off["successes"]


async def test_an_outcome_stays_with_its_owner(client, tmp_path):
    append(tmp_path, turn("a", owner=OWNER), turn("b"), outcome("trip", True, route="other"))
    assert (await press(client, f"trip\n{OWNER}")).status == 200
    assert await listed(client) == {f"trip\n{OWNER}": False, "trip": None}
    assert written(tmp_path)[-1]["source"] == "viewer"


async def test_the_report_counts_a_press_after_a_title_call_on_another_route(client, tmp_path):
    append(tmp_path, began("trip", "off"), turn("title", route="titles"))
    await press(client, "trip")
    assert (await listed(client), await counted(client)) == ({"trip": False}, (1, 1, 0))


async def test_a_press_that_is_taken_back_leaves_what_held_before(client, tmp_path):
    append(tmp_path, began("a", "off"), began("b", "off"), outcome("a", True, reason="solved"))
    for name in "ab":
        await press(client, name)
    assert await counted(client) == (2, 2, 0)
    end = (await (await client.get("/api/conversations")).json())["end"]
    for name in "ab":
        await press(client, name, success=None)
    assert (await listed(client), await counted(client)) == ({"a": True, "b": None}, (2, 1, 1))
    news = await (await client.get("/api/conversations", params={"after": end})).json()
    assert set(news["outcomes"].values()) == {True, None}


async def test_an_unnamed_chat_takes_a_press_and_its_twin_does_not(client, tmp_path):
    append(tmp_path, *(turn(n, **linked(n, conversation=n * 12)) for n in "ab"))
    assert (await press(client, "a" * 12)).status == 200
    assert await listed(client) == {"a" * 12: False, "b" * 12: None}


async def test_in_a_split_by_user_the_outcome_is_that_users(client, tmp_path):
    for name, user in {"a": "ann", "b": "bob", "c": "ann"}.items():
        append(tmp_path, began(name, "off", user=user, named=False))
    # A ticket whose name is also a user's id.
    append(tmp_path, began("42", "off"), outcome("42", True, name_as_user="bob"))
    assert (await press(client, "a")).status == 200
    assert await listed(client) == {"a": False, "b": None, "c": False, "42": True}
    assert await counted(client) == (3, 2, 1)


async def test_an_arms_list_has_those_that_the_report_counts(client, tmp_path):
    later = {"named": True, "arm": "tool:shop"}
    append(
        tmp_path,
        began("early", "off", ts=ago(hours=3)),
        began("moved", "off"),
        turn("e2", conversation="early", **later | {"arm": "off"}),
        turn("m2", conversation="moved", **later),
        turn("h2", conversation="headless", **later),
        outcome("moved", False),
        outcome("moved", True),
    )
    assert await listed(client, arm="off") == {"early": None, "moved": True}
    assert await listed(client, arm="off", since="1h") == {"moved": True}
    assert await listed(client, arm="off", outcome="none") == {"early": None}
    assert await listed(client, arm="tool:shop") == await listed(client, outcome="bad") == {}


def test_a_turns_checks_are_found_by_their_key(tmp_path):
    """A scan for each turn takes most of a minute on 50,000 turns."""
    append(tmp_path, turn())
    sql = f"EXPLAIN QUERY PLAN SELECT id FROM turns WHERE {with_check('stopped')}"
    with closing(Index(tmp_path)) as index:
        plan = index.ask(lambda indexed: [row[-1] for row in indexed.select(sql, guard=None)])
    assert any(step.startswith("SEARCH checks") and "PRIMARY KEY" in step for step in plan)

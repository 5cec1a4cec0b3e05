import asyncio
import http.client
import json
import re
import sqlite3
from contextlib import closing, nullcontext
from datetime import UTC, datetime

import pytest

from proxy.cli import main
from proxy.core.history import records
from proxy.engine import aliases
from proxy.log.purge import Selection
from tests.guards import shop
from tests.log.sample import append
from tests.support.chat import Chat, outline, post, request
from tests.support.proxies import KEY, cli, until
from tests.support.redis import redis_server
from tests.support.replies import call, reply, think
from tests.viewer.lines import outcome


@pytest.mark.parametrize("by", ["conversation", "age"])
@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_purge_empties_log_and_store_while_the_proxy_runs(
    start, upstream, tmp_path, by, store
):
    with redis_server(tmp_path) if store == "redis" else nullcontext(("", None)) as (url, _):
        proxy, chats = await start(store=url, log_file_mb=0.0015), {}
        for name in ("first", "first too"):
            await asyncio.sleep(0.01)
            moment = datetime.now(UTC).isoformat()
            upstream.will(reply(think(f"<{name}>")), reply("Sure."))
            chats[name] = Chat(proxy.url, {"x-think-conversation": name})
            await chats[name].say(name)
        which = ["--conversation", "first"] if by == "conversation" else ["--older-than", moment]
        done = cli("purge", "--state-dir", proxy.state_dir, "--store", url, *which)
        assert "2 lines" in done.stdout and "1 record " in done.stdout
        assert not any(b"<first>" in path.read_bytes() for path in proxy.state_dir.iterdir())
        for name, chat in chats.items():
            upstream.will(reply("Bye."))
            await chat.say("More")
            assert ([f"think: <{name}>"] in outline(upstream.seen[-1])) == (name != "first")
    assert proxy.thoughts() == ["<first too>"] and len(proxy.log("turn")) == 3


def test_purge_needs_to_be_told_what(tmp_path):
    for arguments in ([], ["--conversation", ""], ["--older-than", "soon"]):
        assert cli("purge", "--state-dir", tmp_path, *arguments).returncode == 2


async def test_a_newer_thought_outlives_a_purge_of_the_call_before_it(proxy, upstream):
    upstream.will(reply(call()), reply(think("newer")), reply("Found it."), reply("Bye."))
    chat = Chat(proxy.url)
    await chat.say("Hi")
    moment = datetime.now(UTC).isoformat()
    await chat.answer_calls()
    assert "1 line " in cli("purge", "--state-dir", proxy.state_dir, "--older-than", moment).stdout
    await chat.say("Thanks")
    assert ["think: newer"] in outline(upstream.seen[-1])


@pytest.fixture
def purge(capsys, tmp_path):
    """In this process. Gives the status, the two counts and standard error."""

    async def run(*flags):
        status = await asyncio.to_thread(main, ["purge", f"--state-dir={tmp_path}/state", *flags])
        out, err = capsys.readouterr()
        return status, [int(number) for number in re.findall("[0-9]+", out)], err

    return run


@pytest.fixture
def talk(upstream):
    async def run(proxy, name, owner="", user=None):
        upstream.will(reply(think(f"<{name}{owner}{user or ''}>")), reply(call()))
        upstream.will(reply(think("more")), reply("Here is what I have found."))
        headers = {"x-think-conversation": name, "x-user": owner}
        chat = Chat(proxy.url, headers, **({"metadata": {"user_id": user}} if user else {}))
        await chat.say("Hi")
        await chat.answer_calls()

    return run


def stored(proxy):
    with closing(sqlite3.connect(proxy.state_dir / "turns.db")) as db:
        return {value for (value,) in db.execute("SELECT CAST(value AS BLOB) FROM records")}


def rewrite_log(proxy, change):
    file = proxy.state_dir / "thoughts.jsonl"
    lines = [change(json.loads(line)) for line in file.read_bytes().splitlines()]
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


async def test_every_repeat_of_a_name_is_deleted(proxy, talk, purge):
    for name in "abc":
        await talk(proxy, name)
    assert await purge("--conversation", "a", "--conversation", "b") == (0, [8, 4], "")
    assert proxy.thoughts() == ["<c>", "more"]
    assert all(records.tag_of(record) == records.tag("c") for record in stored(proxy))
    assert (await purge("--conversation", "", "--older-than", "0s"))[:2] == (2, [])


@pytest.mark.parametrize("log_is_gone", [False, True])
async def test_a_name_of_two_owners_needs_one_of_them(start, talk, purge, log_is_gone):
    proxy = await start(owner="header:x-user")
    await talk(proxy, "1", "bob")
    bobs = stored(proxy)
    await talk(proxy, "1", "ann")
    if log_is_gone:
        (proxy.state_dir / "thoughts.jsonl").unlink()
    status, counts, error = await purge("--conversation", "1")
    assert (status, counts) == (2, []) and f"--owner {aliases.of_owner('ann')}" in error
    lines = 0 if log_is_gone else 4
    assert await purge("--conversation", "1", "--owner", "ann") == (0, [lines, 2], "")
    assert stored(proxy) == bobs and "<1ann>" not in proxy.thoughts()
    assert await purge("--conversation", "1") == (0, [lines, 2], "") and not stored(proxy)


async def test_what_has_no_owner_is_not_taken_for_the_only_owners(start, talk, purge):
    await talk(await start(), "1")
    await talk(proxy := await start(owner="header:x-user"), "1", "ann")
    assert "--no-owner" in (await purge("--conversation", "1"))[2]
    _, counts, error = await purge("--conversation", "1", "--owner", "ann", "--dry-run")
    assert counts == [4, 2] and "kept what has no owner" in error
    assert await purge("--conversation", "1", "--no-owner") == (0, [4, 2], "")
    assert proxy.thoughts() == ["<1ann>", "more"]


@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_a_user_goes_with_content_and_thoughts_off(start, talk, purge, tmp_path, store):
    with redis_server(tmp_path) if store == "redis" else nullcontext(("", None)) as (url, _):
        proxy = await start(store=url, log_thoughts=False)
        await talk(proxy, "shared", user="bob")
        bobs = None if url else stored(proxy)
        for name in ("shared", "own"):
            await talk(proxy, name, user="ann@example.com")
        flags = "--user", "ann@example.com", "--store", url
        log = (proxy.state_dir / "thoughts.jsonl").read_bytes()
        assert b"ann@" not in log
        assert (await purge(*flags, "--dry-run"))[:2] == (0, [8, 4])
        assert (proxy.state_dir / "thoughts.jsonl").read_bytes() == log
        assert await purge(*flags) == (0, [8, 4], "")
        assert (await purge(*flags))[1] == [0, 0]
        assert url or stored(proxy) == bobs
        assert (await purge("--user", "bob", "--store", url))[1] == [4, 2]


@pytest.mark.parametrize("mode", ["tool", "off"])
async def test_a_round_that_a_guard_stopped_goes_with_its_user(
    start, upstream, purge, tmp_path, mode
):
    (tmp_path / "guards.toml").write_text(shop.CARD)
    proxy = await start(guards=tmp_path / "guards.toml", think=mode)
    upstream.will(reply(shop.refund("amex")), reply(shop.refund()))
    body = request(*shop.looked_up(), tools=shop.TOOLS, metadata={"user_id": "ann"})
    await post(proxy.url, body)
    assert any(b"amex" in record for record in stored(proxy))
    assert (await purge("--user", "ann"))[1] == [1, 1]
    assert not stored(proxy) and not proxy.log("turn")


async def test_purge_says_where_turns_with_no_user_are(proxy, upstream, talk, purge):
    await talk(proxy, "order-1", user="ann")
    upstream.will(reply("Hello."))
    await Chat(proxy.url, {"x-think-conversation": "order-1"}).say("Hi")
    await until(lambda: len(proxy.log("turn")) == 3)
    _, counts, error = await purge("--user", "ann")
    assert counts == [4, 2] and "this user's conversations: order-1." in error


async def test_an_older_line_is_reached_by_its_content(start, talk, purge):
    proxy = await start(log_content=True)
    for user in ("ann", "bob"):
        await talk(proxy, "shared", user=user)
    rewrite_log(proxy, lambda line: line | {"user": None})
    assert (await purge("--user", "ann"))[1] == [4, 2]
    assert proxy.thoughts() == ["<sharedbob>", "more"]


@pytest.mark.parametrize(
    ("logged", "given"),
    [
        ("café", "café"),
        ("café", "caf\udce9"),
        ("caf\ufffd", "café"),  # as an older release logged it
        ("caf\ufffd", "caf\ufffd"),
    ],
)
async def test_a_name_in_latin_1_goes_from_both(proxy, upstream, purge, logged, given):
    def send():
        with closing(http.client.HTTPConnection(proxy.url.removeprefix("http://"))) as client:
            headers = {"x-think-conversation": "café", "x-api-key": KEY}
            client.request("POST", "/v1/messages", json.dumps(request("Hi")), headers)
            client.getresponse().read()

    upstream.will(reply(think("private")), reply("Here is what I have found."))
    await asyncio.to_thread(send)
    assert proxy.log("turn")[0]["conversation"] == "café"
    rewrite_log(proxy, lambda line: line | {"conversation": logged})
    assert await purge("--conversation", given) == (0, [2, 1], "") and not stored(proxy)


def test_a_name_in_latin_1_takes_no_record_of_one_like_it():
    selection = Selection(["café"], [], set(), None)
    both = [b'{"conversation":"caf\\udce9","v":1}', b'{"conversation":"caf\\udce8","v":1}']
    for record in both:
        selection.survey_record(record, 0)
    assert [selection.takes_record(record, 0) for record in both] == [True, False]


async def test_an_alias_takes_the_records_that_hold_only_digests(start, talk, purge):
    await talk(proxy := await start("redact = ['ann']"), "ann-1")
    await until(lambda: len(proxy.log("turn")) == 2)
    assert await purge("--conversation", proxy.log("turn")[0]["conversation"]) == (0, [4, 2], "")
    assert not stored(proxy)


async def rate(proxy, reason, headers=None, **about):
    body = {"success": False, "reason": reason, **about}
    assert (await post(proxy.url, body, headers, "/think/outcomes")).status == 200


@pytest.mark.parametrize("which", [("--user", "ann"), ("--conversation", "1")])
async def test_outcomes_and_arms_go_with_their_owner_only(start, talk, purge, which):
    proxy = await start("split = { tool = 1 }", owner="header:x-user")
    for owner in ("theirs", "ours"):
        before = stored(proxy) if owner == "ours" else None
        await talk(proxy, "1", owner, "ann")
        await rate(proxy, owner, {"x-user": owner}, conversation="1")
    assert sum(b'"arm"' in record for record in stored(proxy)) == 2
    assert (await purge(*which))[0] == 2
    assert (await purge(*which, "--owner", "ours"))[:2] == (0, [5, 3])
    assert stored(proxy) == before and [line["reason"] for line in proxy.log("outcome")] == [
        "theirs"
    ]


async def test_a_users_id_takes_no_outcome_of_a_ticket_with_that_number(start, talk, purge):
    proxy = await start("split = { tool = 1 }")
    await talk(proxy, "7", user="bob")
    await rate(proxy, "bob's ticket", conversation="7")
    bobs = stored(proxy)
    for user in ("7", "8"):
        await talk(proxy, "", user=user)
        await rate(proxy, "by id", user_id=user)
    line = outcome("8", False, reason="posted to 0.1", name_as_user=aliases.of_user("8"))
    append(proxy.state_dir, line)
    await purge("--user", "7", "--user", "8")
    assert [line["reason"] for line in proxy.log("outcome")] == ["bob's ticket"]
    assert stored(proxy) == bobs

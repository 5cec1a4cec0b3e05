"""After `purge` exits with 0, no byte of the state directory holds what it took."""

import asyncio
import errno
import json
import random
import time
from collections import deque
from datetime import UTC, datetime, timedelta

import pytest

from proxy.cli import main
from proxy.core.turn.entry import ThoughtEntry
from proxy.engine import aliases, purges
from proxy.engine.purges import Purge
from proxy.log.files import LIVE
from proxy.log.write import LogFile
from tests.log.billed import stats_of
from tests.log.sample import append, encode, thought, turn
from tests.support.chat import post, request
from tests.support.proxies import served, until
from tests.support.replies import reply, think


async def purge(state_dir, *flags):
    assert await asyncio.to_thread(main, ["purge", f"--state-dir={state_dir}", *flags]) == 0


def all_bytes(state_dir):
    return b"".join(path.read_bytes() for path in state_dir.iterdir())


def ask(proxy, user, name):
    body = request(f"I am <{user}>", metadata={"user_id": user})
    return post(proxy.url, body, {"x-think-conversation": name})


async def test_of_many_users_those_that_are_purged_leave_no_byte(start, upstream):
    proxy, chance = await start(log_content=True, log_file_mb=0.2), random.Random(0)
    users = [f"user {number}" for number in range(44)]
    for number in range(264):
        user = users[number % len(users)]
        upstream.will(reply(think(f"<{user}> " * chance.randrange(1, 150))), reply("Noted."))
        await ask(proxy, user, f"ticket {number}")
    assert stats_of(proxy.state_dir)["total"]["turns"] == 264
    gone = chance.sample(users, 22)
    await purge(proxy.state_dir, *(f"--user={user}" for user in gone))
    left = all_bytes(proxy.state_dir)
    for user in users:
        assert (f"<{user}>".encode() in left) == (user not in gone)
        assert (aliases.of_user(user).encode() in left) == (user not in gone)
    assert stats_of(proxy.state_dir)["total"]["turns"] == 132


@pytest.mark.parametrize("lost", [1, 20], ids=["its newline", "more"])
async def test_a_torn_last_line_goes(tmp_path, lost):
    append(tmp_path, thought("<bob>", conversation="other"), encode(thought("<ann>"))[:-lost])
    await purge(tmp_path, "--conversation", "trip")
    assert b"<ann>" not in all_bytes(tmp_path) and b"<bob>" in all_bytes(tmp_path)


@pytest.mark.parametrize("flag", ["--user=ann", "--conversation=ann's", "--older-than=0s"])
async def test_a_running_turn_writes_nothing_back(start, upstream, flag):
    """Two proxies on one directory stand for two workers."""
    proxies, gate = [await start(log_content=True) for _ in range(2)], asyncio.Event()
    state_dir, running = proxies[0].state_dir, []
    for proxy, user in zip(proxies, ("bob", "ann"), strict=True):
        upstream.will(reply(think(f"<{user}> early")), reply(think(f"<{user}> late"), gate=gate))
        running.append(asyncio.create_task(ask(proxy, user, f"{user}'s")))
        await until(lambda: not upstream.queue)
    await until(lambda: len(proxy.thoughts()) == 2)
    await purge(state_dir, flag)
    upstream.model = lambda _: reply("Noted.")
    gate.set()
    assert [answer.status for answer in await asyncio.gather(*running)] == [200, 200]
    assert b"<ann>" not in all_bytes(state_dir)
    bobs = [] if "older" in flag else ["<bob> early", "<bob> late"]
    assert proxy.thoughts() == bobs

    upstream.will(reply(think("<ann> is back")))
    await ask(proxy, "ann", "ann's")
    assert proxy.thoughts() == [*bobs, "<ann> is back"]


def test_a_line_that_was_waiting_for_the_disk_is_not_written(tmp_path):
    log = LogFile(tmp_path, max_bytes=1e6, files=2, days=1)
    now = datetime.now(UTC) - timedelta(seconds=1)
    lines = deque(log.line_of(ThoughtEntry(1, now, "t", name, thought=name)) for name in "ab")
    purges.announce(tmp_path, Purge.of(time.time(), ["a"], [], set()))
    log.write(lines)
    log.close()
    assert not lines and json.loads((tmp_path / LIVE).read_bytes())["thought"] == "b"


def test_on_a_full_disk_it_deletes_and_asks_to_be_run_again(tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(purges, "announce", fail)
    append(tmp_path, thought("<ann>"))
    assert main(["purge", f"--state-dir={tmp_path}", "--conversation=trip"]) == 2
    assert b"<ann>" not in all_bytes(tmp_path) and "Run purge again" in capsys.readouterr().err


async def test_a_purge_is_remembered_only_as_long_as_a_turn_can_run(start, tmp_path, monkeypatch):
    monkeypatch.setattr("proxy.server.serving._FIRST_TIDY_SECONDS", 0)
    now = time.time()
    for at in (now - 7200, now - 3000):
        purges.announce(tmp_path, Purge.of(at, ["a"], [], set()))
    await start(state_dir=tmp_path, turn_seconds=3600)
    await until(lambda: [purge.at for purge in purges.recent(tmp_path)] == [now - 3000])
    purges.expire(tmp_path, 60)
    assert not (tmp_path / purges.FILE).read_bytes()


def outcome(name, reason, **fields):
    own = {"event": "outcome", "success": False, "reason": reason, "source": "api"}
    return {"v": 1, "ts": turn()["ts"], "id": name, "conversation": name} | own | fields


async def test_a_reason_that_may_be_the_users_goes_and_its_verdict_stays(tmp_path, capsys):
    ann, bob = map(aliases.of_user, ("ann", "bob"))
    append(tmp_path, turn(conversation="bob's", user=bob), turn("t2", conversation="nobody's"))
    append(
        tmp_path,
        outcome("expired", "<ann> was angry"),
        outcome("short", "!"),
        outcome("stamped", "<ann> again", user=ann),
        outcome("bob's", "by its turn"),
        outcome("bob's expired", "by its stamp", user=bob),
        outcome("nobody's", "by a turn with no user"),
    )
    await purge(tmp_path, "--user=ann")
    assert "the reason of 2 outcomes" in capsys.readouterr().out
    lines = map(json.loads, (tmp_path / LIVE).read_bytes().splitlines())
    assert {line["id"]: line["reason"] for line in lines if line.get("success") is False} == {
        "expired": None,
        "short": "",
        "bob's": "by its turn",
        "bob's expired": "by its stamp",
        "nobody's": "by a turn with no user",
    }


@pytest.mark.parametrize("think_mode", ["tool", "native", "off"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
async def test_a_reason_goes_from_a_replica_that_had_none_of_the_turns(
    start, upstream, tmp_path, order, think_mode
):
    store = f"sqlite:///{tmp_path}/shared.sqlite"
    replicas = [
        await start(state_dir=tmp_path / name, store=store, think=think_mode) for name in "ab"
    ]
    for user in ("ann", "bob"):
        upstream.will(*[reply(think("Hm."))] * (think_mode == "tool"), reply("Noted."))
        await ask(replicas[0], user, f"ticket of {user}")
        posted = {"conversation": f"ticket of {user}", "success": False, "reason": f"<{user}>"}
        await post(replicas[1].url, posted, path="/think/outcomes")
    for number in order:
        await purge(replicas[number].state_dir, "--user=ann", f"--store={store}")
    left = all_bytes(replicas[1].state_dir)
    assert b"<ann>" not in left and b"<bob>" in left


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("title_goes_to", [0, 1])
async def test_a_title_call_with_no_user_keeps_no_reason_on_another_replica(
    start, upstream, tmp_path, order, title_goes_to
):
    store = f"sqlite:///{tmp_path}/shared.sqlite"
    replicas = [await start(state_dir=tmp_path / name, store=store) for name in "ab"]
    upstream.model = lambda _: reply("Noted.")
    await ask(replicas[0], "ann", "ann's")
    for name in ("ann's", "nobody's"):
        await post(replicas[title_goes_to].url, request("A title"), {"x-think-conversation": name})
        posted = {"conversation": name, "success": False, "reason": f"<{name}>"}
        await post(replicas[1].url, posted, path="/think/outcomes")
    for number in order:
        await purge(replicas[number].state_dir, "--user=ann", f"--store={store}")
    left = all_bytes(replicas[1].state_dir)
    assert b"<ann's>" not in left and b"<nobody's>" in left


@pytest.mark.parametrize(("source", "stays"), [("import", False), ("viewer", False), ("api", True)])
async def test_a_reason_that_was_put_down_to_a_chats_first_user(tmp_path, source, stays):
    guest, ann = map(aliases.of_user, ("guest 17", "ann"))
    append(tmp_path, turn(user=guest), turn("t2", user=ann))
    append(tmp_path, outcome("trip", "<why>", user=guest, source=source))
    await purge(tmp_path, "--user=ann")
    assert (b"<why>" in all_bytes(tmp_path)) == stays


async def test_a_reason_that_was_posted_without_its_owner_goes(tmp_path):
    append(tmp_path, turn(user=aliases.of_user("ann"), owner=aliases.of_owner("acme")))
    append(tmp_path, turn("t2", conversation="other"))
    append(tmp_path, outcome("trip", "<ann>"), outcome("other", "<other>"))
    await purge(tmp_path, "--user=ann", "--owner=acme")
    assert b"<ann>" not in all_bytes(tmp_path) and b"<other>" in all_bytes(tmp_path)


async def test_a_users_id_keeps_its_spaces_in_an_outcome(proxy):
    posted = {"user_id": "ann ", "success": False, "reason": "<ann>"}
    assert (await post(proxy.url, posted, path="/think/outcomes")).status == 200
    await purge(proxy.state_dir, "--user=ann ")
    assert b"<ann>" not in all_bytes(proxy.state_dir)


async def test_it_refuses_to_leave_out_the_store_that_the_proxy_uses(upstream, tmp_path, capsys):
    (shared := tmp_path / "shared").mkdir()
    state, store = tmp_path / "state", f"--store=sqlite:///{shared}/turns.db"
    upstream.will(reply(think("<ann>")), reply("Noted."))
    async with served(upstream.url, state, store) as proxy:
        await ask(proxy, "ann", "trip")
    for _ in range(2):
        assert await asyncio.to_thread(main, ["purge", f"--state-dir={state}", "--user=ann"]) == 2
        assert "Name that with --store or --config" in capsys.readouterr().err
    assert b"<ann>" in all_bytes(state) and b"<ann>" in all_bytes(shared)
    await purge(state, "--user=ann", store)
    assert b"<ann>" not in all_bytes(state) + all_bytes(shared)


@pytest.mark.parametrize("flag", ["--older-than=30d", "--conversation=other", "--owner=other"])
async def test_a_chat_that_a_purge_spared_keeps_its_reason_in_the_next(proxy, upstream, flag):
    upstream.model = lambda _: reply("Noted.")
    await ask(proxy, "ann", "trip")
    await post(proxy.url, request("A title"), {"x-think-conversation": "trip"})
    posted = {"conversation": "trip", "success": False, "reason": "<why>"}
    await post(proxy.url, posted, path="/think/outcomes")
    await purge(proxy.state_dir, "--user=ann", flag)
    await purge(proxy.state_dir, "--user=bob")
    assert b"<why>" in all_bytes(proxy.state_dir)

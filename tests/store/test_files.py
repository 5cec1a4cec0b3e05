"""The stores' files: what stays in them, who writes them when, and their loss."""

import asyncio
import fcntl
import itertools
import shutil
import sqlite3
import subprocess
import time
from contextlib import AsyncExitStack, closing

import pytest

from proxy.config import Config
from proxy.store import StoreError, interface, open_store
from tests.support.chat import Chat, thoughts_in
from tests.support.proxies import cli, until
from tests.support.redis import redis_server
from tests.support.replies import reply, think

SECRET = b"a private thought"


@pytest.fixture
async def opened(tmp_path):
    async with AsyncExitStack() as stack:

        def opened(url="", folder=tmp_path, **settings):
            store = open_store(Config(store=url, state_dir=folder, **settings))
            stack.push_async_callback(store.backend.close)
            return store

        yield opened


async def test_renewals_that_wait_for_the_writer_are_bounded(opened, monkeypatch):
    monkeypatch.setattr("proxy.store.sqlite._MOST_TO_RENEW", 3)
    store, keys = opened(), [b"a", b"b", b"c", b"d", b"e"]
    await store.put(dict.fromkeys(keys, b"value"))
    await store.get(keys)
    path = store.backend._file.path

    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("UPDATE records SET expires = ?", [soon := time.time() + 60])
        renewed = "SELECT count(*) FROM records WHERE expires > ?", [soon]
        with open(path + "-lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for key in keys * 2:
                assert await store.get([key])
        await store.put({})  # it waits its turn behind the renewals
        assert db.execute(*renewed).fetchone() == (3,)
        await store.get(keys)
        await store.put({})
        assert db.execute(*renewed).fetchone() == (5,)


async def test_a_write_that_fails_halfway_stores_nothing(opened, tmp_path):
    await opened(store_days=1e-9).put({b"expired": b"old"})
    with closing(sqlite3.connect(tmp_path / "turns.db")) as db:
        db.execute("CREATE TRIGGER no BEFORE UPDATE ON records BEGIN SELECT RAISE(FAIL, 'no'); END")
    store = opened()
    with pytest.raises(StoreError):
        await store.put({b"new": b"1", b"expired": b"2"})
    assert await store.get([b"new", b"expired"]) == {}


def holders(folder):
    """In a process of its own, since reading a database's file here would drop SQLite's locks."""
    found = subprocess.run(["grep", "-rlF", SECRET, folder], capture_output=True, text=True)
    return found.stdout.split()


@pytest.mark.parametrize("how", ["swept", "overwritten"])
async def test_expired_text_leaves_the_disk(opened, tmp_path, how):
    await opened(store_days=1e-9).put({b"k": SECRET})
    store = opened()
    if how == "overwritten":
        await store.put({b"k": b"new"})
    assert holders(tmp_path)
    await store.backend.sweep()
    assert not holders(tmp_path)


async def test_purge_comes_to_an_end_beside_busy_workers(opened, tmp_path):
    async def work(store, name):
        for number in itertools.count():
            await store.put({b"%d %d" % (name, number): b"x" * 200_000})

    workers = [asyncio.create_task(work(opened(store_timeout_seconds=60), n)) for n in range(2)]
    purger = opened(store_timeout_seconds=60)
    try:
        for _ in range(3):
            await purger.put({b"k": SECRET})
            assert await asyncio.wait_for(purger.backend.purge(lambda *_: True), 30) >= 1
        assert not any(worker.done() for worker in workers)
    finally:
        for worker in workers:
            worker.cancel()
    assert not holders(tmp_path)


async def test_purge_outwaits_a_reader_and_holds_no_writer_up(opened, tmp_path):
    store = opened(store_timeout_seconds=0.1)
    await store.put({b"k": SECRET})
    with closing(sqlite3.connect(tmp_path / "turns.db")) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM records")
        purging = asyncio.create_task(store.backend.purge(lambda value, _: value == SECRET))
        await asyncio.sleep(0.3)
        await opened().put({b"other": b"x"})
        assert not purging.done()
    assert await purging == 1 and not holders(tmp_path)


async def test_no_write_runs_beside_another_process_s_checkpoint(opened, tmp_path):
    """That is what SQLite's WAL-reset bug needs. Look-ups go on meanwhile."""
    store = opened()
    await store.put({b"k": b"v"})
    await store.get([b"k"])
    with (tmp_path / "turns.db-lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiting = asyncio.gather(store.put({b"later": b"v"}), store.backend.sweep())
        await asyncio.sleep(0.1)
        assert await store.get([b"k", b"later"]) == {b"k": b"v"}
    await waiting
    assert await store.get([b"later"])


@pytest.mark.parametrize("deleted", ["turns.db", "turns.db*", "the folder"])
async def test_restoring_goes_on_after_the_file_is_deleted(proxy, upstream, deleted):
    upstream.will(reply(think("lost")), reply("Sure."))
    await Chat(proxy.url).say("Before")
    if deleted == "the folder":
        shutil.rmtree(proxy.state_dir)
    for path in proxy.state_dir.glob(deleted):
        path.unlink()
    upstream.will(reply(think("kept")), reply("Sure."), reply("Bye."))
    chat = Chat(proxy.url)
    await chat.say("After")
    assert "deleted or replaced" in chat.answer.headers["x-think-note"]
    await chat.say("More")
    assert thoughts_in(upstream.seen[-1]) == ["kept"] and not proxy.notes()
    assert "deleted or replaced" in proxy.reports[0]


async def test_all_workers_follow_a_file_that_is_put_in_its_place(opened, tmp_path):
    backup = opened(folder=tmp_path / "backup")
    await backup.put({b"saved": b"v"})
    await backup.backend.close()
    one, two = opened(), opened()
    for store in (one, two):
        await store.put({b"old": b"v"})
        await store.get([b"old"])
    (tmp_path / "backup" / "turns.db").rename(tmp_path / "turns.db")
    for store, key in ((one, b"1"), (two, b"2")):
        with pytest.raises(StoreError, match="replaced"):
            await store.put({key: b"v"})
    for store in (one, two, opened()):
        assert set(await store.get([b"old", b"saved", b"1", b"2"])) == {b"saved", b"1", b"2"}


async def test_purge_clears_redis_s_files(opened, tmp_path):
    options = ["--appendonly", "yes", "--appendfsync", "always", "--save", "3600 1"]
    with redis_server(tmp_path, *options) as (url, _):
        store = opened(url)
        await store.put({b"k": SECRET})
        await store.backend.purge(lambda *_: False)
        assert len(holders(tmp_path)) == 2  # the append-only file and the snapshot
        assert await store.backend.purge(lambda *_: True) == 1
        await until(lambda: not holders(tmp_path))  # Redis unlinks old files in the background


async def test_purge_says_when_redis_will_not_clear_its_files(opened, tmp_path):
    options = ["--appendonly", "yes", "--rename-command", "BGREWRITEAOF", ""]
    with redis_server(tmp_path, *options) as (url, _):
        await opened(url).put({b"k": SECRET})
        done = cli("purge", "--state-dir", tmp_path, "--store", url, "--older-than", "2999-01-01")
    assert done.returncode == 0 and "1 record " in done.stdout
    assert "may still hold the text" in done.stderr


async def test_a_look_up_of_several_keys_is_bounded(opened, tmp_path):
    large = b"x" * (interface.MOST_BYTES + 1)
    with redis_server(tmp_path) as (url, _):
        for store in (opened(), opened(url)):
            await store.put({b"large": large, b"small": b"v"})
            with pytest.raises(interface.TooMuch):
                await store.get([b"large", b"small"])
            assert await store.get([b"large"]) == {b"large": large}

"""One suite for both stores, and what is particular to each."""

import asyncio
import sqlite3
import time
from contextlib import AsyncExitStack, closing

import pytest
import trustme

from proxy.config import Config
from proxy.errors import UserError
from proxy.store import StoreError, interface, open_store
from tests.support.redis import PASSWORD, redis_server


@pytest.fixture(params=["sqlite", "redis"])
def url(request, tmp_path):
    if request.param == "sqlite":
        yield ""
    else:
        with redis_server(tmp_path) as (address, _):
            yield address


@pytest.fixture
async def opened(tmp_path):
    async with AsyncExitStack() as stack:

        def opened(url="", **settings):
            store = open_store(Config(store=url, state_dir=tmp_path, **settings))
            stack.push_async_callback(store.backend.close)
            return store

        yield opened


async def test_what_one_writes_another_reads(opened, url):
    records = {b"%d\x00" % n: b"a b \xff\x00%d" % n for n in range(1200)}
    await opened(url).put(records)
    assert await opened(url).get([b"absent", *records]) == records


async def test_the_first_write_wins(opened, url):
    stores = [opened(url) for _ in range(6)]
    await asyncio.gather(*(store.put({b"k": b"%d" % n}) for n, store in enumerate(stores)))
    winner = await stores[0].get([b"k"])
    await stores[1].put({b"k": b"later", b"other": b"x"})
    assert await stores[2].get([b"k", b"other"]) == winner | {b"other": b"x"}
    assert winner[b"k"].isdigit()


async def test_a_record_expires_after_its_last_use(opened, url):
    store = opened(url, store_days=2 / 86400)
    await store.put({b"read": b"1", b"written": b"1", b"idle": b"1"})
    for _ in range(8):
        await asyncio.sleep(0.3)
        await store.get([b"read"])
        await store.put({b"written": b"2"})
    assert await store.get([b"read", b"written", b"idle"]) == {b"read": b"1", b"written": b"1"}
    await store.backend.sweep()
    assert await store.backend.purge(lambda *_: True) == 2


async def test_purge_deletes_what_it_is_told_to(opened, url):
    store, began = opened(url), time.time() - 1
    await store.put({b"%d" % n: b"odd" if n % 2 else b"even" for n in range(1200)})
    assert await store.backend.purge(lambda value, at: value == b"odd" and at > began) == 600
    assert await store.get([b"0", b"1"]) == {b"0": b"even"}


async def test_reading_is_not_writing_within_the_hour(opened, tmp_path, monkeypatch):
    store = opened()
    await store.put({b"k": b"v"})

    async def expiry_after_use():
        await store.get([b"k"])
        await store.put({b"queued behind the refresh": b""})
        with closing(sqlite3.connect(tmp_path / "turns.db")) as db:
            return db.execute(
                "SELECT expires - written FROM records WHERE value = ?", [b"v"]
            ).fetchone()[0]

    assert await expiry_after_use() == pytest.approx(30 * 86400, abs=1e-4)
    monkeypatch.setattr(interface, "REFRESH_SECONDS", 0)
    assert await expiry_after_use() > 30 * 86400 + 1e-4


async def test_a_database_of_a_later_release_is_left_alone(opened, tmp_path):
    with closing(sqlite3.connect(tmp_path / "turns.db")) as db:
        db.execute("PRAGMA user_version = 2")
    before = (tmp_path / "turns.db").read_bytes()
    with pytest.raises(StoreError, match="later release"):
        await opened().put({b"k": b"v"})
    assert (tmp_path / "turns.db").read_bytes() == before


async def test_redis_over_tls(opened, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "redis.pem"
    )
    options = ["--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
    with redis_server(tmp_path, *options, tls=True) as (url, _):
        store = opened(f"{url}?ssl_ca_certs={ca}")
        await store.put({b"k": b"v"})
        assert await store.get([b"k"]) == {b"k": b"v"}
        for wrong in (url, f"{url}?ssl_ca_certs={ca}".replace(PASSWORD, "wrong")):
            with pytest.raises(StoreError):
                await opened(wrong).get([b"k"])


async def test_redis_is_found_again_after_a_restart(opened, tmp_path):
    with redis_server(tmp_path) as (url, _):
        await (store := opened(url)).put({b"k": b"v"})
    with redis_server(tmp_path, port=int(url.rpartition(":")[2][:-2])):
        await store.put({b"k": b"again"})
        assert await store.get([b"k"]) == {b"k": b"again"}


@pytest.mark.parametrize(
    "url", ["redis://:hunter2@127.0.0.1:port", "redis://:hunter2@127.0.0.1/?novel=1"]
)
async def test_a_bad_redis_url_is_named_but_not_repeated(opened, url):
    with pytest.raises(UserError, match="Redis URL") as raised:
        opened(url)
    assert "hunter2" not in str(raised.value)

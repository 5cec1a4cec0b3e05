"""One suite for both stores, and what is particular to each."""

import asyncio
import random
import signal
import sqlite3
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from urllib.parse import urlsplit

import pytest
import redis
import trustme

from proxy.config import Config
from proxy.errors import UserError
from proxy.store import StoreError, interface, open_store
from tests.support.ports import refusing_url
from tests.support.proxies import cli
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
    store = opened(url)
    for count in (1, 19, 20, 21, 500, 501, 1200):
        some = dict([*records.items()][:count])
        assert await store.get([*some, b"absent", *some]) == some


async def test_a_write_returns_the_other_records_that_came_first(opened, url):
    store = opened(url)
    assert await store.put({b"same": b"1", b"other": b"1"}) == {}
    assert await store.put({b"same": b"1", b"other": b"2", b"new": b"2"}) == {b"other": b"1"}


async def test_a_purge_leaves_no_copy_of_a_row_that_has_moved(opened, tmp_path):
    store, rng = opened(), random.Random(3)
    for number in range(2000):
        text = b"<user %d>" % rng.randrange(100) * rng.randint(5, 150)
        await store.put({b"%d" % number: text})
    # One purge moves rows as it fills its gaps, and the next deletes those rows.
    for users in (range(30), range(30, 60), range(60, 90)):
        names = tuple(b"<user %d>" % user for user in users)
        await store.backend.purge(lambda record, _, names=names: record.startswith(names))
        left = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        assert [name for name in names if name in left] == [] and b"<user 99>" in left


async def test_redis_gets_all_of_a_long_timeout(opened):
    store = opened("redis://redis.invalid", store_timeout_seconds=90)  # it is never contacted
    assert store.backend._client.connection_pool.make_connection().socket_timeout >= 90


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


@asynccontextmanager
async def moving_address(urls):
    """One address for whichever Redis is first in `urls`. Open connections stay where they are."""

    async def pipe(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(urls[0]).port)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    with closing(await asyncio.start_server(connect, "127.0.0.1")) as server:
        yield f"redis://:{PASSWORD}@127.0.0.1:{server.sockets[0].getsockname()[1]}/0"


@pytest.mark.parametrize("old_one", ["is a replica", "hangs"])
async def test_redis_is_found_again_after_a_failover(opened, tmp_path, old_one):
    with redis_server(tmp_path) as (old, process), redis_server(tmp_path) as (new, _):
        async with moving_address(urls := [old, new]) as url:
            store = opened(url, store_timeout_seconds=0.5)
            await asyncio.gather(*(store.get([b"k"]) for _ in range(8)))
            del urls[0]
            if old_one == "hangs":
                process.send_signal(signal.SIGSTOP)
                with pytest.raises(StoreError):
                    await store.get([b"k"])
            else:
                with redis.from_url(old) as client:
                    client.replicaof("127.0.0.1", urlsplit(new).port)
            await store.put({b"k": b"v"})
            found = await asyncio.gather(*(store.get([b"k"]) for _ in range(8)))
            assert found == [{b"k": b"v"}] * 8


def test_check_refuses_a_replica_and_leaves_nothing_lasting_in_a_primary(tmp_path):
    with redis_server(tmp_path) as (url, _), redis_server(tmp_path) as (primary, _):
        words = ["check", "--upstream", refusing_url(), "--store", url]
        assert cli(*words).returncode == 0
        with redis.from_url(url) as client:
            assert all(client.pttl(key) <= 1 for key in client.scan_iter())
            client.replicaof("127.0.0.1", urlsplit(primary).port)
        done = cli(*words)
    assert done.returncode == 2 and "cannot be written" in done.stderr and "replica" in done.stderr

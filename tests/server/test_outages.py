"""A bad store or a full disk costs restoration or log lines, and never the request."""

import resource
import signal
import sqlite3
from contextlib import ExitStack, closing

import pytest

from proxy.telemetry.metrics import Metrics
from tests.support.chat import Chat, outline, post
from tests.support.ports import refusing_port
from tests.support.proxies import served
from tests.support.redis import PASSWORD, redis_server
from tests.support.replies import reply, text, think


@pytest.fixture(autouse=True)
def _thinks_then_answers(upstream):
    def model(body):
        answered = outline(body)[-1] == ["noted"]
        return (
            reply("Sure.")
            if answered
            else reply(think(f"thought {len(upstream.seen)} " + "x" * 3000))
        )

    upstream.model = model


@pytest.mark.parametrize("fault", ["corrupt", "locked", "redis down", "redis slow", "redis full"])
async def test_a_bad_store(start, upstream, tmp_path, fault):
    url, metrics = f"sqlite:///{tmp_path}/turns.db", Metrics()
    with ExitStack() as stack:
        if fault == "corrupt":
            (tmp_path / "turns.db").write_text("not a database " * 100)
        elif fault == "locked":
            stack.enter_context(closing(sqlite3.connect(tmp_path / "turns.db"))).execute(
                "BEGIN EXCLUSIVE"
            )
        elif fault == "redis down":
            url = f"redis://:{PASSWORD}@127.0.0.1:{refusing_port()}"
        else:
            url, redis = stack.enter_context(redis_server(tmp_path, "--maxmemory", "1"))
            if fault == "redis slow":
                redis.send_signal(signal.SIGSTOP)
        proxy = await start(store=url, store_timeout_seconds=0.3, observer=metrics)
        chat = Chat(proxy.url)
        for _ in range(3):
            assert (await chat.say("Hi"))["content"] == [text("Sure.")]
    assert "store_write_failed" in chat.answer.headers["x-think-note"]
    assert "store_write_failed" in proxy.notes() and len(proxy.thoughts()) == 3
    assert 'faults_total{kind="store_write"} 3.0' in metrics.render().decode()
    assert proxy.reports and PASSWORD not in str([proxy.reports, proxy.log("turn")])


@pytest.mark.parametrize(
    "damage", ["x'00ff'", """CAST(replace(value, '"v":1', '"v":2') AS BLOB)""", "'text'", "7"]
)
async def test_a_damaged_record_is_a_miss(proxy, upstream, damage):
    chat = Chat(proxy.url)
    await chat.say("Hi")
    with closing(sqlite3.connect(proxy.state_dir / "turns.db")) as db, db:
        db.execute(f"UPDATE records SET value = {damage}")
    await chat.say("More")
    assert outline(upstream.seen[2]) == [["Hi"], ["Sure."], ["More"]]
    assert proxy.notes() == ["bad_record"]


async def test_a_full_disk(upstream, tmp_path):
    """A limit on file size makes writes fail part-way, as a full disk does."""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))

    # The limit would also cut short any .pyc file that the child wrote, and so wreck the venv.
    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    async with served(upstream.url, tmp_path / "state", env=env, preexec_fn=limit) as proxy:
        for number in range(20):
            chat = Chat(proxy.url)
            assert (await chat.say(f"Hi {number}"))["content"] == [text("Sure.")]
        assert "log_write_failed" in chat.answer.headers["x-think-note"]
        assert "store_write_failed" in chat.answer.headers["x-think-note"]
        metrics = (await post(proxy.admin_url, None, path="/metrics", method="GET")).data.decode()
        assert 'kind="log_write"} 0' not in metrics and 'kind="log_write"}' in metrics
        assert 0 < len(logged := proxy.thoughts()) < 20
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        await chat.say("There is room again")
        assert (
            "x-think-note" not in chat.answer.headers and len(proxy.thoughts()) == len(logged) + 1
        )
    assert "log_write_failed" in (tmp_path / "stderr.txt").read_text()

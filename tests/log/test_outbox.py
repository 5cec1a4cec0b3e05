"""The queue to the log is bounded, keeps a turn's order, and counts every line that it loses."""

import asyncio
import errno
import json
import signal
import threading
import time
import tracemalloc
from datetime import UTC, datetime

import msgspec
import pytest
import regex

from proxy.core.turn.entry import Content, Error, Part, RoundDetail, ThoughtEntry, TurnEntry, parse
from proxy.engine import outbox
from proxy.engine.outbox import Outbox
from proxy.engine.redact import WITHHELD, Redaction, cleaned
from proxy.log.write import LogFile
from proxy.telemetry.metrics import Metrics
from tests.support.chat import post, request
from tests.support.core import turn_entry
from tests.support.proxies import served, until
from tests.support.replies import Raw, reply, think

PLAIN = Redaction([])
EMAIL = Redaction([], (regex.compile(r"[\w.+-]+@[\w-]+\.[\w.-]+"),))


class Disk:
    def __init__(self):
        self.open = threading.Event()
        self.open.set()
        self.batches, self.full = [], False

    line_of = staticmethod(msgspec.json.encode)

    def write(self, lines):
        self.open.wait()
        if self.full:
            raise OSError(errno.ENOSPC, "No space left")
        self.batches.append([json.loads(line) for line in lines])
        lines.clear()

    def close(self):
        pass

    @property
    def lines(self):
        return [line for batch in self.batches for line in batch]


def thought(turn, text):
    return ThoughtEntry(1, datetime.now(UTC), turn, thought=text)


@pytest.fixture
def disk():
    yield (disk := Disk())
    disk.open.set()


async def test_lines_that_come_during_a_slow_write_share_the_next(disk):
    disk.open.clear()
    box = Outbox(disk, [])
    for number in range(100):
        box.put(turn_entry(id=str(number)), PLAIN, [])
        await asyncio.sleep(0)
    disk.open.set()
    assert await box.close() == 0
    assert [line["id"] for line in disk.lines] == [str(number) for number in range(100)]
    assert len(disk.batches) == 2


async def test_replies_that_end_together_share_a_write(disk):
    box = Outbox(disk, [])

    async def end(number):
        await box.wait(box.put(turn_entry(id=str(number)), PLAIN, []))

    await asyncio.gather(*map(end, range(50)))
    assert [len(batch) for batch in disk.batches] == [50]
    await box.close()


async def test_behind_a_blocked_disk_the_queue_is_bounded_and_losses_are_counted(disk, monkeypatch):
    monkeypatch.setattr(outbox, "MOST_BYTES", 30_000)
    monkeypatch.setattr(outbox, "_BLOCKED_SECONDS", 0.01)
    disk.open.clear()
    box, losses = Outbox(disk, [metrics := Metrics()]), []
    for digit in "01234":
        await box.wait(box.put(thought(digit, digit * 10_000), PLAIN, losses))
    assert len(losses) == 2 and losses[0].startswith("log_write_failed: ")
    disk.open.set()
    await box.flush(20)
    disk.full = True
    await box.wait(box.put(thought("5", "5"), PLAIN, losses))
    assert await box.close() == 3 and "No space left" in losses[-1]
    assert [line["id"] for line in disk.lines] == ["0", "1", "2"]
    assert "think_proxy_log_lines_lost_total 3.0" in metrics.render().decode()


async def test_a_busy_event_loop_is_not_taken_for_a_blocked_disk(disk, monkeypatch):
    monkeypatch.setattr(outbox, "_BLOCKED_SECONDS", 0.01)
    disk.open.clear()
    box = Outbox(disk, [])
    box.put(turn_entry(id="first"), PLAIN, [])
    await asyncio.sleep(0)
    disk.open.set()
    time.sleep(0.02)  # the write ends meanwhile, and the loop does not hear of it
    while box._thread.busy:
        time.sleep(0.001)
    await box.wait(box.put(turn_entry(id="second"), PLAIN, []))
    assert [line["id"] for line in disk.lines] == ["first", "second"]
    await box.close()


async def test_a_burst_is_redacted_whole_and_each_turn_keeps_its_order(disk):
    box = Outbox(disk, [])
    for number in range(1500):
        box.put(thought(str(number), "ask ann@example.com"), EMAIL, [])
        box.put(turn_entry(id=str(number), model="claude"), EMAIL, [])
    await box.flush(60)
    assert await box.close() == 0
    turns = {}
    for line in disk.lines:
        turns.setdefault(line["id"], []).append(line.get("thought") or line["model"])
    assert list(turns.values()) == [["ask [redacted]", "claude"]] * 1500


async def test_past_the_bound_a_turn_keeps_its_figures_and_loses_its_texts(disk, monkeypatch):
    monkeypatch.setattr(outbox, "MOST_BYTES", 1_000_000)
    box = Outbox(disk, [])
    for number in range(3):
        content = Content(input=(Part("tool_result", text="word " * 140_000),))
        box.put(turn_entry(id=str(number), rounds=2, content=content), EMAIL, [])
    await box.flush(60)
    assert await box.close() == 0
    first, second, third = sorted(disk.lines, key=lambda line: line["id"])
    assert first["content"]["input"][0]["text"].startswith("word") and not second["notes"]
    assert (third["content"]["input"][0]["text"], third["rounds"]) == (WITHHELD, 2)
    assert third["notes"][0].startswith("redact_failed: ")


async def test_a_reply_waits_for_redaction_that_is_only_slow(disk, monkeypatch):
    monkeypatch.setattr(outbox, "_BLOCKED_SECONDS", 0.02)
    box = Outbox(disk, [])
    slow = Redaction([], (regex.compile("(a|aa)+b"),))
    await box.wait(ticket := box.put(thought("1", "a" * 25), slow, []))
    assert ticket.entry is None and not box._redacting
    assert await box.close() == 0


@pytest.mark.parametrize("redaction", [PLAIN, EMAIL])
@pytest.mark.parametrize("depth", [300, 20_000])
async def test_an_entry_that_nests_too_deeply_is_still_logged(tmp_path, redaction, depth):
    usage = {}
    for _ in range(depth):
        usage = {"more": usage}
    box = Outbox(LogFile(tmp_path, max_bytes=1e9, files=1, days=1), [])
    entry = turn_entry(rounds=1, round_details=(RoundDetail(usage=usage),))
    await box.wait(box.put(entry, redaction, []))
    assert await box.close() == 0
    assert parse((tmp_path / "thoughts.jsonl").read_bytes()).rounds == 1


@pytest.mark.parametrize("mode", ["on", "off"])
async def test_a_number_too_large_for_a_float_fails_no_turn(start, upstream, mode):
    message = b'{"id":"m","content":[{"type":"text","text":"Hi."}],"stop_reason":"end_turn",'
    upstream.will(Raw(message + b'"usage":{"input_tokens":3,"cost":1e999}}'))
    proxy = await start(think=mode)
    answer = await post(proxy.url, request("Hi"))
    assert answer.status == 200 and b"1e999" in answer.data
    assert proxy.log("turn")[0]["round_details"][0]["usage"] == {"input_tokens": 3, "cost": None}


async def test_what_is_unredacted_at_the_end_is_written_without_its_texts(disk):
    box = Outbox(disk, [])
    slow = Redaction([], (regex.compile("(a|aa)+b|ann"),))
    for number in range(40):
        box.put(thought(str(number), "a" * 23 + " ann"), slow, [])
    assert await box.close() == 0 and len(disk.lines) == 40
    assert {WITHHELD} <= {line["thought"] for line in disk.lines} and "ann" not in str(disk.lines)


@pytest.mark.parametrize(
    "text", ["claude", "a-long-secret", 'a "quoted" secret', "caf\udce9", "x" * 81, "y " * 101]
)
@pytest.mark.parametrize("field", ["model", "conversation", "error"])
async def test_a_line_is_the_same_whether_or_not_its_entry_is_walked(tmp_path, field, text):
    secrets = ["a-long-secret", 'a "quoted" secret']
    entry = turn_entry(**{field: Error(400, text) if field == "error" else text})
    box = Outbox(log := LogFile(tmp_path, max_bytes=1e9, files=1, days=1), [])
    assert box.put(entry, Redaction(secrets), []).line == log.line_of(cleaned(entry, secrets))
    await box.close()


async def test_a_queued_line_takes_about_the_memory_that_is_counted(tmp_path):
    box = Outbox(LogFile(tmp_path, max_bytes=1e9, files=1, days=1), [])
    tracemalloc.start()
    for number in range(500):
        box.put(turn_entry(id=str(number)), PLAIN, [])
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert taken < 1.5 * box._bytes
    await box.close()


def test_a_new_field_is_redacted_without_being_listed():
    class Later(TurnEntry):
        remark: str = ""
        more: dict = {}  # noqa: RUF012

    secret = "sk-a-long-secret"
    entry = Later(1, datetime.now(UTC), "1", remark=secret, more={secret: [{"deep": secret}]})
    clean = cleaned(entry, [secret])
    assert (clean.remark, clean.more) == (
        "[credential]",
        {"[credential]": [{"deep": "[credential]"}]},
    )


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
async def test_no_answered_turn_is_lost_with_the_process(upstream, tmp_path, stop):
    """The pattern is slow enough on each thought for a backlog to form."""
    (config := tmp_path / "config.toml").write_text("redact = ['(a|aa)+b']")
    upstream.model = lambda body: reply("Hi." if len(body["messages"]) > 1 else think("a" * 17))
    async with served(upstream.url, tmp_path / "state", "--config", config) as proxy:
        await post(proxy.url, request("The first"))
        await until(lambda: proxy.log("turn"))
        await asyncio.gather(*(post(proxy.url, request(f"Hi {n}")) for n in range(40)))
        proxy.process.send_signal(stop)
        await proxy.process.wait()
    assert len(proxy.log("turn")) == 41 and proxy.thoughts() == ["a" * 17] * 41

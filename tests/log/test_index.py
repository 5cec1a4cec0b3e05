"""The index follows the log through whatever happens to either."""

import json
import os
import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from proxy.engine.aliases import alias
from proxy.log import figures, index, indexing, tables
from proxy.log.erase import Take, erase
from proxy.log.files import LIVE, PURGE_STAMP, log_files
from proxy.log.index import Index, forget_expired
from proxy.log.query import Query
from tests.log.billed import stats_of
from tests.log.sample import ago, append, encode, failure, rotate, thought, turn, usage

PRICES = (("scripted", {"input": 3, "output": 15}),)


def index_bytes(state_dir):
    return b"".join(path.read_bytes() for path in state_dir.glob("index*"))


def key_bytes(conversation):
    return tables.conversation_key(conversation).to_bytes(8, signed=True)


def turns(state_dir):
    return stats_of(state_dir)["total"]["turns"]


def test_it_is_private_and_holds_no_text(tmp_path):
    content = {"user_id": "SECRET", "input": [{"type": "text", "text": "SECRET"}]}
    own = {"conversation": "SECRET", "notes": ["rounds_lost: SECRET"], "tool_calls": ["SECRET"]}
    append(tmp_path, thought("SECRET"), failure("t1", "SECRET", content=content, **own))
    assert turns(tmp_path) == 1
    [path] = tmp_path.glob("index*")
    assert path.stat().st_mode & 0o777 == 0o600
    assert b"SECRET" not in path.read_bytes()


def many(count, **fields):
    return [turn(f"t{number}", **fields) for number in range(count)]


def everything(name, **fields):
    """Lines that give this conversation a row in every table."""
    own = {"conversation": name, "named": True, **fields}
    check = {"name": "cap", "tool": "refund", "outcome": "stopped"}
    outcome = thought(None, f"o-{name}", **own) | {"event": "outcome", "success": True}
    return [thought("hm", name, **own), turn(name, arm="a", guards=[check], **own), outcome]


def rows(path):
    with closing(sqlite3.connect(path)) as db:
        names = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {name: db.execute(f"SELECT * FROM {name}").fetchall() for (name,) in names}


def erase_conversation(state_dir, name):
    erase(state_dir, lambda line: Take.LINE if line["conversation"] == name else None)


@pytest.mark.parametrize("how", ["purge", "retention"])
def test_nothing_of_a_deleted_conversation_stays_in_any_index(tmp_path, how):
    append(tmp_path, *everything("gone", model="rare-model"), *many(200, conversation="gone"))
    oldest = rotate(tmp_path)
    stats_of(tmp_path, PRICES)
    assert turns(tmp_path) == 201
    paths = list(tmp_path.glob("index*"))
    assert len(paths) == 2 and all(all(rows(path).values()) for path in paths)
    traces = [key_bytes("gone"), b"rare-model"]
    assert all(trace in index_bytes(tmp_path) for trace in traces)
    if how == "purge":
        erase_conversation(tmp_path, "gone")
    else:
        oldest.unlink()
        forget_expired(tmp_path)
    for path in paths:
        assert [table for table, found in rows(path).items() if found] == ["basis"]
    assert not any(trace in index_bytes(tmp_path) for trace in traces)


def test_a_purge_takes_only_its_rows_and_leaves_what_a_rebuild_would(tmp_path, monkeypatch):
    for number in range(3):
        for name in ("gone", f"kept-{number}", "gone"):  # The ends are what a file is known by.
            append(tmp_path, *everything(name, model=name, ts=ago(seconds=number * 50)))
        append(tmp_path, turn(conversation="gone", model=f"kept-{number}"))
        if number < 2:
            rotate(tmp_path)
    turns(tmp_path)
    erase_conversation(tmp_path, "gone")
    path = Index(tmp_path).path
    with monkeypatch.context() as patch:
        patch.setattr(figures, "row_of", None)  # No line is indexed again.
        assert turns(tmp_path) == 3
    purged = rows(path)
    path.unlink()
    turns(tmp_path)
    assert purged | {"files": None} == rows(path) | {"files": None}


def test_a_purge_that_is_cut_short_leaves_no_stale_rows(tmp_path, monkeypatch):
    append(tmp_path, turn(), turn(conversation="gone"), turn())
    assert turns(tmp_path) == 3
    monkeypatch.setattr(indexing, "take_out", None)
    with pytest.raises(TypeError):
        erase_conversation(tmp_path, "gone")
    assert turns(tmp_path) == 2


@pytest.mark.parametrize("where", ["same file", "next file", "older file"])
@pytest.mark.parametrize("write", [encode, lambda line: json.dumps(line).encode() + b"\r\n"])
def test_a_copy_of_a_line_counts_once(tmp_path, where, write):
    lines = [line for name in "abc" for line in everything(name)]
    append(tmp_path, *lines)
    first = tmp_path / LIVE if where == "same file" else rotate(tmp_path)
    append(tmp_path, turn())
    once = stats_of(tmp_path, PRICES)
    with (first if where == "older file" else tmp_path / LIVE).open("ab") as file:
        file.writelines(map(write, lines[3:]))
    assert stats_of(tmp_path, PRICES) == once
    assert len(rows(Index(tmp_path, PRICES).path)["arms"]) == 3
    if where == "next file":
        first.unlink()
        assert stats_of(tmp_path, PRICES)["total"]["turns"] == 3


def test_a_purge_by_an_earlier_release_is_noticed(tmp_path):
    append(tmp_path, turn(), turn(route="doomed"), turn())
    assert turns(tmp_path) == 3
    first, doomed, last = (tmp_path / LIVE).read_bytes().splitlines(keepends=True)
    (tmp_path / LIVE).write_bytes(first + b" " * (len(doomed) - 1) + b"\n" + last)
    (tmp_path / PURGE_STAMP).touch()
    assert turns(tmp_path) == 2 and b"doomed" not in index_bytes(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"not a database" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + b"\xff" * (len(data) - 8192),
    ],
    ids=["emptied", "replaced", "cut", "overwritten"],
)
def test_a_damaged_index_is_rebuilt(tmp_path, damage):
    append(tmp_path, *many(100))
    before, path = stats_of(tmp_path), Index(tmp_path).path
    path.write_bytes(damage(path.read_bytes()))
    assert stats_of(tmp_path) == before
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)


def test_other_prices_or_another_version_get_an_index_that_goes_when_unused(tmp_path, monkeypatch):
    append(tmp_path, turn())
    assert stats_of(tmp_path)["total"]["dollars"] is None
    assert stats_of(tmp_path, PRICES)["total"]["dollars"] == 0.00615
    monkeypatch.setattr(index, "VERSION", index.VERSION + 1)
    assert turns(tmp_path) == 1 and len(list(tmp_path.glob("index*"))) == 3
    for path in tmp_path.glob("index*"):
        os.utime(path, (time.time() - 90_000,) * 2)
    assert turns(tmp_path) == 1 and list(tmp_path.glob("index*")) == [Index(tmp_path).path]


@pytest.mark.parametrize("has_index", [False, True])
def test_a_folder_that_cannot_be_written_is_read_and_left_alone(tmp_path, monkeypatch, has_index):
    append(tmp_path, turn())
    if has_index:
        turns(tmp_path)
    append(tmp_path, turn())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write whatever the mode.
    assert turns(tmp_path) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_with_every_disk_full_it_is_kept_in_memory(tmp_path, monkeypatch):
    connect, opened = sqlite3.connect, []

    def small(name, **options):
        opened.append(name)
        assert len(opened) < 100, "it keeps starting over"
        db = connect(name, **options)
        if name != ":memory:":
            db.execute("PRAGMA max_page_count = 25")
        return db

    monkeypatch.setattr(sqlite3, "connect", small)
    monkeypatch.setattr(index, "SLICE_BYTES", 1)
    append(tmp_path, *many(1000))
    assert turns(tmp_path) == 1000
    assert opened[-1] == ":memory:" and not index_bytes(tmp_path)


def test_a_missing_folder_is_empty_and_is_not_made(tmp_path):
    assert turns(tmp_path / "none") == 0 and not list(tmp_path.iterdir())


def test_several_readers_at_once_add_each_line_once(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "SLICE_BYTES", 1)
    append(tmp_path, *many(1000))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(turns, [tmp_path] * 4)) == [1000] * 4


def test_counts_too_large_for_sqlite_stop_nothing(tmp_path):
    append(tmp_path, turn(usage=usage(2**63, 1)), turn(usage=usage(10**400, 1)), turn())
    assert turns(tmp_path) == 2


def test_no_line_is_skipped_or_doubled_however_the_log_changes(tmp_path, monkeypatch):
    chance = random.Random(0)
    names = ["a", 'quo"te\\', "Zürich", "", alias("ann@example.com", "[redacted]"), "b"]
    own = Index(tmp_path)

    def compare(indexed):
        entries = [each for chunk in indexed.log.backwards() for *_, each in chunk.entries()]
        for name in names:
            query = Query(conversation=name)
            found = [each.id for chunk in indexed.lines(query) for *_, each in chunk.entries()]
            assert found == sorted(each.id for each in entries if query.matches(each))
            sums = indexed.conversation(name)
            assert sums["turns"] + sums["thought_lines"] == len(found)

    for step in range(40):
        lines = [
            chance.choice([turn(), thought("x" * 3000)])
            | {"id": f"{step:02}-{n:02}", "conversation": chance.choice(names) or None}
            for n in range(chance.randrange(1, 60))
        ]
        if chance.random() < 0.1:  # The same inode, with other lines.
            (tmp_path / LIVE).write_bytes(b"".join(map(encode, lines)))
        else:
            append(tmp_path, *lines, b'{"conversation":"torn\n')
        if chance.random() < 0.3:
            append(tmp_path, b"half a line")
            rotate(tmp_path)
        if chance.random() < 0.2:
            chance.choice(log_files(tmp_path)).unlink()
        monkeypatch.setattr(index, "SLICE_BYTES", chance.choice([1, 70_000, 1 << 30]))
        if chance.random() < 0.5:
            own.ask(lambda _: None)
        else:
            own.ask_when_complete(compare)

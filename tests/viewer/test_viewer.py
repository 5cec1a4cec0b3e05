import asyncio
import threading
from pathlib import Path
from random import Random
from typing import Any

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient

from proxy.log.files import LIVE
from proxy.viewer import reader
from tests.log.sample import append, failure, rotate, thought, turn
from tests.viewer.lines import linked, outcome

Client = TestClient[web.Request, web.Application]


async def get(client: Client, **params: str) -> Any:
    reply = await client.get("/api/log", params=params)
    assert reply.status == 200
    return await reply.json()


def ids(page: Any) -> list[str]:
    return [record["id"] for record in page["records"]]


async def test_cursors_give_each_line_once_while_the_log_rotates(
    client: Client, tmp_path: Path
) -> None:
    expected = [str(n) for n in range(4000)]
    append(tmp_path, *(thought("x", id) for id in expected[:2000]))
    page = first = await get(client)
    seen = ids(page)
    assert len(seen) < 1000
    while page["more"]:
        rotate(tmp_path)
        append(tmp_path)
        page = await get(client, before=page["cursor"])
        seen = ids(page) + seen
    append(tmp_path, *(thought("x", id) for id in expected[2000:]))
    page = {"more": True, "cursor": first["end"]}
    while page["more"]:
        page = await get(client, after=page["cursor"])
        seen += ids(page)
    assert seen == expected
    assert ids(await get(client, after=page["cursor"])) == []


async def test_a_long_search_comes_in_bounded_slices(
    client: Client, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(reader, "MAX_SCAN_BYTES", 100_000)
    append(
        tmp_path, thought("needle", "found"), *[thought("hay" * 300, str(n)) for n in range(200)]
    )
    page = await get(client, q="needle")
    assert (ids(page), page["more"]) == ([], True)
    page = await get(client, q="needle", before=page["cursor"])
    assert (ids(page), page["more"]) == (["found"], False)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"q": 'ZÜRICH "hb"'}, "a"),
        ({"q": "book_"}, "b"),
        ({"q": "overloaded"}, "c"),
        ({"q": "truncated"}, ""),
        ({"route": "support"}, "a"),
        ({"policy": "retail"}, "b"),
        ({"model": "m"}, "b"),
        ({"conversation": ""}, "c"),
    ],
)
async def test_search_and_filters(
    client: Client, tmp_path: Path, params: dict[str, str], expected: str
) -> None:
    append(
        tmp_path,
        thought('To Zürich "HB"', "a", route="support", model="m2"),
        turn("b", tool_calls=["book_trip"], policy="retail", model="m"),
        failure("c", "Busy", conversation=None),
    )
    assert ids(await get(client, **params)) == list(expected)


async def test_a_scan_does_not_hold_the_event_loop(
    client: Client, monkeypatch: pytest.MonkeyPatch
) -> None:
    started, served = threading.Event(), threading.Event()

    def stuck(*_: object) -> bool:
        started.set()
        return served.wait(10)

    monkeypatch.setitem(reader._QUESTIONS, "log", stuck)
    scan = asyncio.create_task(get(client))
    await asyncio.to_thread(started.wait, 10)
    assert (await client.get("/")).status == 200
    assert (await client.get("/api/status")).status == 200
    served.set()
    assert await scan is True


async def test_every_answer_is_locked_down_and_errors_name_their_cause(
    client: Client, tmp_path: Path
) -> None:
    (tmp_path / LIVE).mkdir()
    for path, status, text in [
        ("/", 200, "<title>"),
        ("/static/..%2Fviewer.py", 404, "No such file"),
        ("/api/log", 500, "Cannot read the log"),
    ]:
        reply = await client.get(path)
        assert (reply.status, text in await reply.text()) == (status, True)
        assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
    (tmp_path / LIVE).rmdir()
    assert (await client.get("/api/log?before=1:-5:")).status == 400


def test_no_mix_of_parameters_makes_the_reader_fail(tmp_path: Path) -> None:
    append(tmp_path, turn("a", **linked("a")), turn("b", **linked("b", "a")), outcome("x", True))
    append(tmp_path, thought("Open", "c", **linked("c", "a")), turn("d", conversation=None))
    choices = {
        "conversation": ["90d9b521c688", "", "absent"],
        "branch": ["", "", "all", "b", "absent"],
        "turn": ["a", "absent"],
        "route": ["default", "absent", ""],
        "model": ["absent"],
        "since": ["1h", "2999-01-01"],
        "q": ["open", "open absent"],
        "trouble": ["any", "held"],
        "arm": ["absent"],
        "outcome": ["none", "good"],
        "after": ["0:0:"],
        "figures": ["1"],
    }
    random, answers = Random(1), reader.Reader(tmp_path)
    for _ in range(600):
        params = {
            key: random.choice(each) for key, each in choices.items() if random.random() < 0.4
        }
        question = random.choice(["log", "log", *reader._QUESTIONS])
        status, body = answers.answer(question, params, ())
        assert status in (200, 400), (question, params, body)


def test_a_question_that_fails_does_not_end_the_reader(tmp_path, monkeypatch) -> None:
    monkeypatch.setitem(reader._QUESTIONS, "log", lambda *_: next(iter(())))
    assert reader.Reader(tmp_path).answer("log", {}, ())[0] == 500

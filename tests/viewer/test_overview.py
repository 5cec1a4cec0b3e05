"""The overview and the menus, which rest on the index."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from proxy.log import figures, index
from proxy.viewer import reader
from tests.log.billed import stats_of
from tests.log.sample import append, encode, failure, rotate, thought, turn
from tests.viewer.lines import (
    LOST,
    PRICED,
    check,
    filler,
    held,
    outcome,
    purge_conversation,
    result,
    said,
)

START = datetime(2026, 3, 1, tzinfo=UTC)


def at(**span):
    return (START + timedelta(**span)).isoformat()


class Viewer:
    def __init__(self, state_dir):
        self.reader, self.prices = reader.Reader(state_dir), ()

    def overview(self, params):
        return json.loads(self.reader.answer("overview", params, self.prices)[1])

    def menus(self, params):
        return json.loads(self.reader.answer("menus", params, self.prices)[1])


@pytest.fixture
def viewer(tmp_path):
    return Viewer(tmp_path)


def test_it_agrees_with_stats(viewer, tmp_path):
    lines = [
        turn("a", model=PRICED),
        turn("b", model=PRICED, route="sales", thoughts=0, notes=[LOST]),
        said("c", result("book", "No seats", is_error=True), model=PRICED, policy_version="new"),
        turn("d", model=PRICED, stop_reason="refusal", **held("changed")),
        failure("e", "Busy", model=PRICED),
    ]
    append(tmp_path, *lines)
    answer = viewer.overview({})
    total, stats = answer["total"], stats_of(tmp_path)["total"]
    assert total["dollars"] == pytest.approx(stats["dollars"]) == 4 * 0.00615
    assert total["thinking_dollars"] == pytest.approx(stats["thinking_dollars"])
    assert total["tokens"] == stats["input_tokens"] + stats["output_tokens"]
    counts = ("turns", "with_thought", "failed", "error", "refusal", "tool_error", "rounds_lost")
    assert [total[key] for key in (*counts, "held")] == [5, 3, 4, 1, 1, 1, 1, 1]
    policies = answer["sides"]["policy"]["rows"]
    assert [(row["version"], row["figures"]["turns"]) for row in policies] == [
        ("0a1b2c3d4e5f", 4),
        ("new", 1),
    ]
    assert viewer.overview({"route": "sales"})["total"]["turns"] == 1


def test_each_line_is_summed_once_through_rotation_retention_and_purge(
    viewer, tmp_path, monkeypatch
):
    summed, cost_of = [], figures.cost_of
    monkeypatch.setattr(
        figures, "cost_of", lambda turn, *rest: summed.append(turn.id) or cost_of(turn, *rest)
    )

    def seen():
        return viewer.overview({})["total"]["turns"], viewer.menus({})["names"]["route"]

    append(tmp_path, turn("a", route="old"))
    assert seen() == (1, ["old"])
    append(tmp_path, turn("b", route="old"))
    oldest = rotate(tmp_path)
    half = encode(turn("d", route="secret", conversation="doomed"))
    append(tmp_path, turn("c"), half[:50])
    assert seen() == (3, ["default", "old"])
    append(tmp_path, half[50:])
    oldest.unlink()
    assert seen() == (2, ["default", "secret"])
    assert sorted(summed) == ["a", "b", "c", "d"]
    purge_conversation(tmp_path, "doomed")
    append(tmp_path, turn("e"))
    assert seen() == (2, ["default"])


def test_a_long_log_is_read_in_slices_and_says_so(viewer, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "SLICE_BYTES", 100_000)
    append(tmp_path, *filler(50))
    rotate(tmp_path)
    append(tmp_path, *filler(100))
    first = viewer.overview({})
    assert 0 < first["progress"] < 1 and 0 < first["total"]["turns"] < 150
    *_, last = [viewer.overview({}) for _ in range(5)]
    assert (last["progress"], last["total"]["turns"]) == (1, 150)


def test_menus_have_every_name_however_a_line_is_written(viewer, tmp_path):
    append(tmp_path, thought("x", model='Zür"ich'), turn(model=None), *filler(50))
    append(tmp_path, json.dumps(turn(model="sorted"), sort_keys=True).encode() + b"\n")
    assert viewer.menus({})["names"]["model"] == ['Zür"ich', "scripted", "sorted"]


def test_a_price_from_the_config_applies_without_a_restart(viewer, tmp_path):
    append(tmp_path, turn())
    assert viewer.overview({})["total"]["dollars_unknown"] == 1
    viewer.prices = (("scripted", {"input": 3, "output": 15}),)
    total = viewer.overview({})["total"]
    assert (total["dollars"], total["dollars_unknown"]) == (pytest.approx(0.00615), 0)


def test_times_are_filtered_and_days_start_at_the_readers_midnight(viewer, tmp_path):
    append(tmp_path, *(turn(f"t{hour}", ts=at(hours=hour)) for hour in range(24 * 20)))
    answer = viewer.overview({"zone": str(-5 * 3600)})
    turns = [bar["turns"] for bar in answer["sides"]["route"]["series"][0]["bars"]]
    assert (answer["bar_seconds"], turns) == (86400, [5, *[24] * 19, 19])
    some = viewer.overview({"since": at(hours=2), "until": at(hours=5)})
    assert (some["total"]["turns"], some["start"]) == (3, START.timestamp() + 2 * 3600)


def test_times_are_not_rounded(viewer, tmp_path):
    append(tmp_path, *(turn(f"t{n}", ts=at(seconds=7.5 * n)) for n in range(600)))
    for first, last in [(1, 2), (3, 17), (5, 597), (119, 361), (120, 240)]:
        period = {"since": at(seconds=7.5 * first), "until": at(seconds=7.5 * last)}
        answer = viewer.overview(period)
        bars = answer["sides"]["route"]["series"][0]["bars"]
        assert answer["total"]["turns"] == sum(bar["turns"] for bar in bars) == last - first


def test_memory_is_bounded_and_no_turn_is_lost(viewer, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "MAX_GROUPS", 20)
    monkeypatch.setattr(reader, "MAX_NAMES", 30)
    append(tmp_path, *(turn(f"t{n}", ts=at(minutes=n), model=f"m{n}") for n in range(300)))
    answer = viewer.overview({})
    models = answer["sides"]["model"]
    assert (answer["total"]["turns"], answer["overflow"], len(models["rows"])) == (300, True, 21)
    assert sum(bar["turns"] for each in models["series"] for bar in each["bars"]) == 300
    assert [each["name"] for each in models["series"]].count("(other)") == 1
    assert len(viewer.menus({})["names"]["model"]) == 30


def test_each_row_counts_its_conversations_outcomes_once(viewer, tmp_path):
    append(
        tmp_path,
        turn("a1", conversation="a", ts=at(hours=1)),
        turn("a2", conversation="a", model="other"),
        turn("b", conversation="b", policy="retail", ts=at(hours=1)),
        turn("c", conversation="c", policy="retail"),
        turn("d", conversation="d", policy="retail"),
        *(outcome(name, name == "c") for name in "abc"),
    )

    def went(**params):
        answer = viewer.overview(params)
        rows = {row["name"]: row["outcomes"] for row in answer["sides"]["policy"]["rows"]}
        return {
            name: (o["good"], o["bad"]) for name, o in {**rows, "all": answer["outcomes"]}.items()
        }

    assert went() == {"airline": (0, 1), "retail": (1, 1), "all": (1, 2)}
    assert went(since=at(hours=2), policy="retail") == {"retail": (1, 0), "all": (1, 0)}


TITLE = {"route": "titles", "policy": "none"}


@pytest.mark.parametrize(
    ("turns", "counted_in"),
    [
        ([{}, TITLE], "airline"),
        ([TITLE, {}, {}], "airline"),
        ([TITLE, TITLE, {"arm": "tool:airline"}], "airline"),
        ([{"arm": "tool:retail", "policy": "retail"}, *[{"arm": "tool:airline"}] * 2], "retail"),
    ],
    ids=["title last", "title first", "split", "changed arm"],
)
def test_an_outcome_counts_only_where_the_report_has_it(viewer, tmp_path, turns, counted_in):
    append(tmp_path, *(turn(f"t{n}", **fields) for n, fields in enumerate(turns)))
    append(tmp_path, outcome("trip", False))
    rows = viewer.overview({})["sides"]["policy"]["rows"]
    assert [row["name"] for row in rows if row["outcomes"]["bad"]] == [counted_in]


def test_guards_come_in_the_order_of_their_stops(viewer, tmp_path):
    checks = [check("a", "passed"), check("b"), *[check("c", "would_stop")] * 2]
    append(tmp_path, turn(guards=checks))
    assert [guard["name"] for guard in viewer.overview({})["guards"]] == ["c", "b", "a"]

"""What `stats` says of the proxy's own cache markers."""

import pytest

from tests.log.billed import line, stats_of
from tests.log.sample import append, usage

SIZES = range(10_000, 16_000, 1000)


@pytest.fixture
def review(tmp_path):
    def review(turns):
        append(tmp_path, *turns)
        return stats_of(tmp_path)["cache"]

    return review


def talk(usage_of, sizes=SIZES, **fields):
    fields = {"cache": "added", "tool_results": ["search"]} | fields
    return [line(usage_of(size), second=size, **fields) for size in sizes]


def plain(size):
    return usage(size, 50)


def hit(size):
    return usage(0, 50, 1000, size - 1000)


def rewritten(size):
    return usage(0, 50, size)


TALKS = {
    "hits": (talk(hit), []),
    "long results": (talk(lambda size: usage(0, 50, 2 * size, size)), []),
    "off": (talk(plain, cache="off"), []),
    "the app's own markers": (talk(rewritten, cache="own"), []),
    "too little to go on": (talk(rewritten)[:2], []),
    "a rare miss": (talk(rewritten)[:4] + talk(hit, sizes=range(14_000, 30_000, 1000)), []),
    "too short to be cached": (talk(plain, sizes=range(300, 900, 100)), []),
    "first turns": (talk(rewritten, tool_results=[]), []),
    "a clock": (talk(rewritten), [6]),
    "markers that had not paid": (talk(plain, cache="unpaid"), [6]),
    "a clock in the off arm": (talk(rewritten, mode="off"), [6]),
    "a sliding window": (talk(lambda size: usage(0, 50, size - 2000, 2000)), [6]),
}


@pytest.mark.parametrize(("turns", "misses"), TALKS.values(), ids=TALKS)
def test_frequent_misses_get_a_warning(review, turns, misses):
    assert [warning["missed_turns"] for warning in review(turns)["warnings"]] == misses


@pytest.mark.parametrize(
    ("turns", "millionths"),
    [(talk(hit)[:1], 9000 * 2.7 - 1000 * 0.75), (talk(rewritten)[:1], -10_000 * 0.75)],
)
def test_what_the_markers_saved_can_be_a_loss(review, turns, millionths):
    assert review(turns)["saving"] == pytest.approx(millionths / 1e6)


@pytest.mark.parametrize("turns", [talk(hit, cache="own"), talk(hit, model="mine")])
def test_no_saving_is_claimed_for_the_apps_markers_or_without_a_price(review, turns):
    assert review(turns)["saving"] is None

"""The turns of one conversation, sorted into branches."""

import pytest

from proxy.log.branches import Branches, Line


def branches(*turns):
    """A turn is `follows>request>reply`, or `-` with no link. Its id is its number."""
    lines = []
    for number, turn in enumerate(turns):
        follows, request, reply = ("", "", "") if turn == "-" else turn.split(">")
        lines.append(Line(number, str(number), follows, request, reply, failed=not reply))
    return Branches(lines)


@pytest.mark.parametrize(
    ("turns", "latest_first", "doubts"),
    [
        ([">a>A", "A>b>B", "B>c>C"], [[0, 1, 2]], {}),
        ([">a>A", "A>b>B", "A>b>X", "X>c>C"], [[0, 2, 3], [0, 1]], {}),
        ([">a>A", "A>b>", "A>b>B"], [[0, 1, 2]], {}),
        ([">a>A", "A>b>", "A>c>C"], [[0, 1, 2]], {"2": "after_failure"}),
        ([">a>A", "X>b>B"], [[0, 1]], {"1": "changed"}),
        (["X>b>B", "B>c>C"], [[0, 1]], {"0": "missing"}),
        (["-", "-", "X>b>B", "-", "B>c>C"], [[0, 1, 2, 3, 4]], {}),
        ([">a>A", ">a>A", "A>b>B", "A>c>C"], [[0, 3], [1, 2]], {}),
    ],
    ids=["plain", "regenerated", "retried", "failed", "changed", "expired", "unlinked", "twins"],
)
def test_each_turn_is_in_its_branch(turns, latest_first, doubts):
    found = branches(*turns)
    assert ([branch.lines for branch in found.all], found.doubts) == (latest_first, doubts)


@pytest.mark.parametrize("turn", [None, "0", "1", "2"])
def test_the_live_branch_replaces_a_regenerated_reply_and_is_no_side_task(turn):
    found = branches(">a>A", "A>b>B", "A>b>X", "X>c>C", ">title>T")
    assert found.live(turn).turns == {"0", "2", "3"}
    assert (found.of_turn("1").lines, found.live("4").name) == ([0, 1], "4")


@pytest.mark.parametrize(
    ("turns", "live"),
    [
        ([">a>A", ">title>T"], {"0"}),
        ([">a>A", ">title>T", ">title>U"], {"0"}),
        ([">a>A", ">title>T", ">a>X", ">title>U"], {"2"}),
        ([">title>T", ">a>A", "A>b>B"], {"1", "2"}),
    ],
)
def test_a_title_does_not_replace_a_short_chat(turns, live):
    assert branches(*turns).live().turns == live


def test_a_first_reply_can_be_regenerated_too():
    assert branches(">a>A", ">a>X").live("0").turns == {"1"}


def test_a_turn_that_is_under_way_has_its_place():
    first = Line(0, "first", "", "a", "A", failed=False)
    thought = Line(1, "second", "A", "b", "", failed=False)
    assert [branch.lines for branch in Branches([first, thought]).all] == [[0, 1]]
    assert Branches([]).live() is None

"""The reviewer alone: what its guards see of a reply's text, and how long they may take."""

import itertools
import threading

import pytest

from proxy.core.turn.review import Review
from proxy.guards import file
from proxy.guards.facts import Conversation
from proxy.guards.reviewer import GuardReviewer
from tests.guards.shop import AGREED, CARD, looked_up, refund

NO_FALSE_CLAIM = """
[[guard]]
name = "no-false-claim"
on = "reply"
require = "!reply.matches('(?i)have found') || earlier('get_order').size() > 0"
say = "Nothing was found."
"""
BEFORE_THE_END = NO_FALSE_CLAIM.replace("!reply.matches('(?i)have found') || ", "")
BEFORE_THE_END += 'when = "ends_turn"'
POLITE = AGREED.replace('tools = ["refund_*"]', 'on = "reply"').replace("agreed", "polite")
LOOKING = refund() | {"name": "get_order"}


@pytest.mark.parametrize(
    ("rules", "history", "review", "outcomes"),
    [
        (NO_FALSE_CLAIM, [], Review([], text="I have found it."), ["stopped"]),
        (NO_FALSE_CLAIM, [], Review([LOOKING], text="I have found it."), ["stopped"]),
        (NO_FALSE_CLAIM, looked_up("Error: none"), Review([], text="Have found it."), ["stopped"]),
        (NO_FALSE_CLAIM, looked_up(), Review([], text="I have found it."), ["passed"]),
        (NO_FALSE_CLAIM, [], Review([LOOKING], text="Let me look."), ["passed"]),
        (NO_FALSE_CLAIM, [], Review([LOOKING]), []),
        (BEFORE_THE_END, [], Review([], text="", ends_turn=True), ["stopped"]),
        (BEFORE_THE_END, [], Review([LOOKING], text="Let me look."), []),
    ],
)
async def test_a_rule_on_the_text(rules, history, review, outcomes):
    verdicts = await GuardReviewer(file.parse(rules), Conversation(history), None).review(review)
    assert [(each.call, each.check.outcome) for each in verdicts] == [(None, o) for o in outcomes]


async def test_a_judge_reads_each_text_once_and_also_in_a_held_round():
    asked = []

    async def ask_model(fields, _):
        asked.append(fields["messages"][0]["content"])
        return {"content": "NO"}

    reviewer = GuardReviewer(file.parse(AGREED + POLITE), Conversation([]), ask_model)
    for words in ("Go away.", "Go away.", "Go home."):
        [verdict] = await reviewer.review(Review([refund()], is_held=True, text=words))
        assert (verdict.call, verdict.check.name, verdict.say) == (
            None,
            "polite",
            "Get a yes first.",
        )
    assert len(asked) == 2 and "Go home." in asked[1].partition("<action>")[2]
    assert '"has run":false' in asked[1]


SLOW = """
[[guard]]
name = "distinct"
tools = ["refund_*"]
require = "input.ids.all(a, input.ids.exists_one(b, a == b))"
say = "Name each once."
"""


@pytest.mark.parametrize(
    ("ids", "size", "tick", "is_quick"),
    [(3, 0, 0, True), (100, 0, 0, False), (3, 1 << 20, 0, False), (3, 0, 0.1, False)],
    ids=["small", "many steps", "a long history", "much time"],
)
async def test_only_long_work_leaves_the_event_loop(monkeypatch, ids, size, tick, is_quick):
    threads = []

    def clock():
        threads.append(threading.current_thread())
        return len(threads) * tick

    monkeypatch.setattr("proxy.guards.reviewer.thread_time", clock)
    reviewer = GuardReviewer(file.parse(SLOW), Conversation([]), None, size=size)
    [verdict] = await reviewer.review(Review([refund(ids=[*range(ids)])]))
    assert verdict.check.outcome == "passed"
    assert (threads[-1] is threading.current_thread()) == is_quick


async def test_a_review_has_a_limited_time(monkeypatch):
    monkeypatch.setattr("proxy.guards.reviewer.thread_time", itertools.count(step=3).__next__)
    reviewer = GuardReviewer(file.parse(CARD), Conversation(looked_up()), None)
    verdicts = await reviewer.review(Review([refund(), refund()]))
    found = [(each.check.outcome, each.check.undecided) for each in verdicts]
    assert found == [("passed", False), ("stopped", True)]

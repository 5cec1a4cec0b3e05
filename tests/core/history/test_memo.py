"""What is remembered between turns changes no result."""

import copy
import random

import pytest

from proxy.core.history import digests, records
from proxy.core.history.digests import Memo
from proxy.core.turn.transcript import first_request
from tests.support.chat import results_for, thoughts_in
from tests.support.conversations import random_turn
from tests.support.core import Conversation
from tests.support.replies import reply, think


def forget(monkeypatch):
    monkeypatch.setattr(digests, "_PROMPTS", Memo(10))
    monkeypatch.setattr(digests, "_EXCHANGES", Memo(10))
    records.forget_decoded()


@pytest.mark.parametrize("seed", range(20))
def test_a_request_is_the_same_whether_or_not_its_history_was_seen_before(seed, monkeypatch):
    rng, chat, results = random.Random(seed), Conversation(), []
    for _ in range(6):
        rounds, words = random_turn(rng, signed=True)
        results = results_for(chat.say(results or words, *rounds).message["content"])
        edited = copy.deepcopy(chat)
        rng.choice(edited.messages)["content"] = "Something else."
        for each in (chat, edited):  # both end in a reply, which is then taken for a prefill
            remembered = first_request(each.plan())
            assert first_request(each.plan()) == remembered
            with monkeypatch.context() as patch:
                forget(patch)
                assert first_request(each.plan()) == remembered


def test_a_purged_record_is_not_restored_from_memory():
    chat = Conversation()
    chat.say("Hi", reply(think("secret")), reply("Hello."))
    chat.say("More", reply("Yes."))
    chat.stored = {}
    chat.say("Again", reply("Bye."))
    assert [thoughts_in(body) for body in chat.requests[-2:]] == [["secret"], []]


def test_a_memo_keeps_what_is_used_and_stays_small():
    memo = Memo(3)
    for number in range(1, 21):
        assert memo.get(b"used", lambda number=number: number) == 1
        memo.get(b"%d" % number, lambda: "old")
    kept = [memo.get(b"%d" % number, lambda: "new") for number in reversed(range(1, 21))]
    assert 1 <= kept.count("old") <= 6

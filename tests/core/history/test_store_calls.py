"""How often a turn goes to the store. Each call costs about as much as planning a small turn."""

import pytest

from tests.support.core import Conversation, Memory
from tests.support.replies import call, reply, think


@pytest.fixture
def calls(monkeypatch):
    made = []

    def noting(name, real):
        async def noted(self, asked):
            if asked:
                made.append(name)
            return await real(self, asked)

        return noted

    for name in ("get", "put"):
        monkeypatch.setattr(Memory, name, noting(name, getattr(Memory, name)))
    return made


@pytest.mark.parametrize(
    "label, later_turn", [("ticket-1", ["get", "put"]), (None, ["get", "put", "put"])]
)
def test_a_longer_history_takes_no_more_calls(calls, label, later_turn):
    chat = Conversation()
    chat.label = label
    chat.say("Hi", reply(think("first")), reply("Hello."))
    assert calls == ["put"]
    for number in range(10):
        calls.clear()
        chat.say(f"Look up {number}", reply(think("next")), reply(call()))
        chat.answer_calls(reply(f"Found {number}."))
        assert calls == later_turn * 2


def test_a_visit_that_is_claimed_is_not_claimed_again(calls):
    chat = Conversation()
    name = chat.say("Look", reply(call())).plan.conversation
    chat.answer_calls(reply("Found."))
    del chat.messages[-1]
    calls.clear()
    assert chat.plan().conversation == name
    assert calls == ["get", "get"]

"""The calls that the proxy hides do not use up the counts of the app's context editing."""

import pytest

from proxy.core.policy.prompt import Policy
from tests.support import rules
from tests.support.chat import results_for
from tests.support.core import Conversation
from tests.support.replies import call, reply, think

CLEAR = {"type": "clear_tool_uses_20250919"}


def uses(value):
    return {"type": "tool_uses", "value": value}


def orders(body):
    """Those of the app's calls that have run, and whose results the model can still read."""
    return [each["input"]["order"] for each in rules.uncleared(body) if "order" in each["input"]]


@pytest.mark.parametrize(
    "edit", [CLEAR, CLEAR | {"keep": uses(1)}, CLEAR | {"keep": uses(2), "trigger": uses(4)}]
)
def test_the_model_keeps_the_results_that_it_would_keep_without_the_proxy(edit):
    settings = {"context_management": {"edits": [edit]}}
    policy = Policy("careful", "Check.", check_before=("cancel",))
    chat = Conversation(policy=policy, **settings)
    for order in range(8):
        rounds = [
            [reply(think("a")), reply(think("b"), think("c")), reply(call(order=order))],
            [reply(think("a"), call(order=order), think("b"))],
            [reply(call("cancel")), reply(call(order=order))],
        ][order % 3]
        chat.requests, direct = [], settings | {"messages": [*chat.messages]}
        chat.say(results_for(chat.messages[-1]["content"]) if order else "Hi", *rounds)
        assert [orders(body) for body in chat.requests] == [orders(direct)] * len(rounds)


@pytest.mark.parametrize(
    "settings",
    [
        {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        {"edits": [CLEAR | {"keep": "three"}, None]},
        {"edits": "none"},
        [],
    ],
)
def test_other_settings_pass_as_they_are(settings):
    chat = Conversation(context_management=settings)
    chat.say("Hi", reply(think("a")), reply(call()))
    chat.answer_calls(reply("Done."))
    assert [body["context_management"] for body in chat.requests] == [settings] * 3

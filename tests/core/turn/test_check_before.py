"""`check_before` as transcripts: which rounds are held, and what each side sees."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from proxy.core.policy.prompt import Policy
from proxy.core.turn import entry, review
from proxy.core.turn.actions import Failed
from proxy.core.turn.entry import Content
from tests.support import replies
from tests.support.chat import LOOKUP, NEW_MODEL
from tests.support.core import Conversation, Driver
from tests.support.replies import call, reply, text, think, thinking
from tests.support.upstream import Upstream

CAREFUL = Policy("careful", "Check first.", check_before=("cancel_*", "book"))
TOOLS = [LOOKUP, LOOKUP | {"name": "cancel_order"}, LOOKUP | {"name": "book"}]


def cancel(order=1):
    return call("cancel_order", order=order)


def careful(mode="tool", **fields):
    return Conversation(mode, CAREFUL, **{"tools": TOOLS, **fields})


@pytest.mark.parametrize("mode", ["tool", "native"])
def test_a_listed_call_is_held_once_and_restored(stream, mode):
    chat, held, again = careful(mode, stream=stream, route={"cache": False}), cancel(), cancel()
    turn = chat.say("Hi", reply("One moment.", held), reply(again))
    assert turn.message["content"] == [text("One moment."), again]
    result = {"type": "tool_result", "tool_use_id": held["id"], "content": review.HELD}
    assert chat.requests[1]["messages"][-1] == {"role": "user", "content": [result]}

    assert chat.answer_calls(reply("Done.")).notes == []
    assert chat.requests[2]["messages"][:3] == chat.requests[1]["messages"]
    assert chat.requests[2]["messages"][3]["content"] == [again]


FROM_CODE = {"caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}
LET_THROUGH = {
    "a tool that is not listed": [reply(call())],
    "a call that a script made": [reply(cancel() | FROM_CODE)],
    "a refusal": [reply(cancel(), stop="refusal")],
    "a call that a fallback voided": [reply(cancel(), {"type": "fallback"}, call())],
}


@pytest.mark.parametrize("rounds", LET_THROUGH.values(), ids=LET_THROUGH)
def test_what_is_not_held(stream, rounds):
    turn = careful(stream=stream).say("Hi", *rounds)
    assert turn.message["content"] == [b for b in rounds[-1].content if b.get("name") != "think"]
    assert turn.entry().guards == ()


THOUGHT_FIRST = {
    "in an earlier round": [reply(think("ok")), reply(cancel())],
    "earlier in the round": [reply(call(), think("ok"), cancel())],
    "after the call": [reply(cancel(), think("ok"))],
}


@pytest.mark.parametrize("rounds", THOUGHT_FIRST.values(), ids=THOUGHT_FIRST)
def test_a_call_is_held_whatever_was_thought(stream, rounds):
    turn = careful(stream=stream).say("Hi", *rounds, reply(again := cancel()))
    assert turn.message["content"] == [again] and turn.thoughts == ["ok"]
    [check] = turn.entry().guards
    assert (check.name, check.outcome, check.round) == ("check_before", "held", len(rounds))
    assert turn.entry().stops == []


def test_native_thinking_is_held_too_and_stays_signed(stream):
    chat = careful("native", stream=stream, model=NEW_MODEL)
    turn = chat.say("Hi", reply(thinking("a"), "Next.", cancel()), reply(thinking("b"), cancel()))
    assert turn.entry().holds[0].next == "repeated" and turn.thoughts == ["a", "b"]
    chat.answer_calls(reply("Done."))  # which the strict rules refuse if a signature is off
    assert chat.requests[-1]["messages"][-2]["content"][0]["thinking"] == "b"


def test_all_the_calls_of_the_round_are_held(stream):
    chat, again = careful(stream=stream), [call(), cancel()]
    turn = chat.say("Hi", reply(call(), cancel()), reply(*again))
    assert turn.message["content"] == again
    assert len(chat.requests[1]["messages"][-1]["content"]) == 2


@pytest.mark.parametrize(
    ("then", "outcomes"),
    [
        ([reply(cancel(1), cancel(2))], ["repeated", "repeated"]),
        ([reply(think("ok")), reply(call(), cancel(2), cancel(1))], ["repeated", "repeated"]),
        ([reply(cancel(1), cancel(3))], ["repeated", "changed"]),
        ([reply(cancel(1))], ["repeated", "dropped"]),
        ([reply(cancel(3), cancel(4))], ["changed", "changed"]),
        ([reply(call("cancel_order", order=2, why="late"))], ["dropped", "changed"]),
        ([reply(cancel(3), call("cancel_order", order=1, why="late"))], ["changed", "changed"]),
        ([reply("That is not allowed.")], ["dropped", "dropped"]),
        ([reply(call())], ["dropped", "dropped"]),
        ([reply(stop="refusal")], [None, None]),
    ],
)
def test_what_followed_each_held_call(then, outcomes):
    held = [cancel(1), call(), cancel(2)]
    logged = careful().say("Hi", reply(*held), *then).entry(content=Content())
    assert [check.next for check in logged.holds] == outcomes
    assert [check.call.text for check in logged.holds] == ['{"order":1}', '{"order":2}']
    assert [(part.id, part.round) for part in logged.withheld] == [(b["id"], 1) for b in held]


def test_an_old_line_still_shows_its_held_calls():
    lines = (Path(__file__).parents[2] / "formats/thoughts-1-content.jsonl").read_bytes()
    [line] = [line for line in lines.splitlines() if b'"checkpoint":{' in line]
    [check] = entry.parse(line).guards
    assert (check.tool, check.outcome, check.next) == ("cancel", "held", "changed")
    assert (check.call_id, check.call.text) == ("toolu_1", '{"trip":"WRONG1"}')


def test_a_model_that_says_nothing_is_still_told_that_nothing_was_run():
    chat = careful()
    chat.say("Hi", reply(cancel()), reply(), reply(cancel()))
    assert chat.requests[2]["messages"][-1]["content"][0]["content"].startswith(review.HELD)


def started():
    chat = careful(stream=True)
    chat.messages.append({"role": "user", "content": "Hi"})
    turn = Driver(chat.plan())
    body = json.loads(turn.start_round())
    return turn, Upstream.message(body, reply("Wait.", call(), cancel()))


def test_text_streams_while_calls_wait_and_an_error_frees_none():
    turn, message = started()
    for event in list(replies.events(message))[:-2]:
        turn.take(turn.machine.feed(replies.frame(event)))
    assert b"text_delta" in turn.sent and b"tool_use" not in turn.sent
    turn.stream([replies.frame(replies.error_body("overloaded_error", "Busy"))])
    assert isinstance(turn.outcome, Failed) and b"tool_use" not in turn.sent + turn.outcome.data


def test_whole_calls_inside_message_start_are_held_too():
    turn, message = started()
    events = [{"type": "message_start", "message": message}, {"type": "message_stop"}]
    turn.stream(map(replies.frame, events))
    assert turn.entry().holds and b'"tool_use"' not in turn.sent


def test_only_a_policy_with_check_before_gets_a_new_version():
    assert Policy("any", "Check first.").version == "cf872e4a2140" != CAREFUL.version


@pytest.mark.parametrize(("prompt", "noted"), [("Check first.", []), ("New.", ["policy_pinned"])])
def test_a_new_check_before_reaches_a_conversation_with_signed_thinking(prompt, noted):
    chat = Conversation("tool", Policy("careful", "Check first."), tools=TOOLS)
    chat.say("Hi", reply(thinking("hm"), "Hello."))
    chat.policy = replace(CAREFUL, prompt=prompt)
    for say in (lambda *rounds: chat.say("Cancel", *rounds), chat.answer_calls):
        turn = say(reply(thinking("a"), cancel()), reply(thinking("b"), cancel()))
        assert turn.entry().holds and turn.notes == noted


def test_a_held_reply_has_all_of_max_tokens_for_its_repeat(stream):
    chat = careful(stream=stream, max_tokens=1024)
    chat.say("Hi", reply("word " * 100, cancel(), usage={"output_tokens": 820}), reply(cancel()))
    assert chat.requests[1]["max_tokens"] == 1024


RAN = [
    {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "send_mail", "input": {}},
    {"type": "mcp_tool_result", "tool_use_id": "mcptoolu_1", "content": []},
]


def test_the_model_is_not_told_that_nothing_ran_when_an_mcp_call_did(stream):
    chat = careful(stream=stream)
    chat.say("Hi", reply(*RAN, cancel()), reply(cancel()))
    assert chat.requests[1]["messages"][-1]["content"][0]["content"] == review.HELD_BESIDE_RESULTS


@pytest.mark.parametrize("ending", [b"", replies.frame(replies.error_body("api_error", "Oops"))])
def test_a_failed_round_that_ran_an_mcp_call_is_shown_and_not_retried(ending):
    chat = careful(stream=True, route={"hold_text": True})
    message = Upstream.message({"messages": []}, reply("Sending.", *RAN, cancel()))
    frames = b"".join(map(replies.frame, list(replies.events(message))[:-2]))
    turn = chat.say("Hi", reply(think("ok")), replies.Raw(frames + ending))
    assert isinstance(turn.outcome, Failed) and b"send_mail" in turn.sent + turn.outcome.data


def test_a_draft_whose_call_was_held_does_not_become_the_answer(stream):
    chat = careful(stream=stream, route={"hold_text": True})
    turn = chat.say("Hi", reply("It is cancelled.", cancel()), reply(), reply())
    assert turn.message["content"] == []

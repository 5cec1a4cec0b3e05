"""Rules of the API that a turn of several rounds could break, though each round keeps them."""

import pytest

from proxy.core.turn.actions import Failed
from proxy.core.wire.errors import Failure
from tests.support import replies, rules
from tests.support.core import Conversation
from tests.support.replies import call, reply, think, thinking

REMINDER = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}


def output(tokens):
    return {"usage": {"output_tokens": tokens}}


def limits(chat):
    return [body["max_tokens"] for body in chat.requests]


def test_thoughts_come_on_top_of_max_tokens():
    chat = Conversation(max_tokens=100)
    chat.say("Hi", reply(think("long " * 70), **output(90)), reply("Done."))
    assert limits(chat) == [100, 100]


def test_what_the_caller_has_seen_comes_off_max_tokens(stream):
    chat = Conversation(max_tokens=100, stream=stream)
    sixty_words = reply("word " * 60, think("ok"), **output(64))
    chat.say("Hi", sixty_words, reply("Hm.", think("ok"), **output(30)), reply("Done."))
    assert limits(chat) == [100, 37, 34]


def test_max_tokens_stays_above_a_thinking_budget():
    chat = Conversation(max_tokens=2010, thinking={"type": "enabled", "budget_tokens": 2000})
    chat.say("Hi", reply("word " * 60, think("ok"), **output(64)), reply("Done."))
    assert limits(chat) == [2010, 2001]


@pytest.mark.parametrize("style", ["context", "billed"])
@pytest.mark.parametrize("listed_in", [0, 1])
def test_iterations_add_up_to_the_bill(stream, style, listed_in):
    steps = [{"type": "compaction", "input_tokens": 900}, {"type": "message", "input_tokens": 20}]
    usages = [{"input_tokens": 30}, {"input_tokens": 30}]
    usages[listed_in] = {"input_tokens": 20, "iterations": steps}
    rounds = (reply(think("a"), usage=usages[0]), reply("Done.", usage=usages[1]))
    usage = Conversation(route={"usage": style}, stream=stream).say("Hi", *rounds).message["usage"]
    counts = [step["input_tokens"] for step in usage["iterations"]]
    assert counts == ([30, 900, 20] if listed_in else [900, 20, 30])
    assert sum(counts) == usage["think_proxy"]["input_tokens"]


def test_an_empty_round_that_was_dropped_counts_as_hidden():
    summary = Conversation().say("Hi", reply(think("a")), reply(), reply("Hi.")).entry()
    assert summary.hidden_rounds == sum(each.hidden for each in summary.round_details) == 2


@pytest.mark.parametrize("last", ["Done.", call()], ids=["text", "call"])
def test_a_reminder_lasts_through_its_turn_and_no_longer(stream, last):
    chat = Conversation(route={"cache": False}, stream=stream, thinking={"type": "adaptive"})
    chat.messages += [{"role": "user", "content": "Hi"}, REMINDER]
    chat.send(reply(think("a")), reply(think("b")), reply(thinking("signed over the copies"), last))
    chat.say("More", reply("Bye.")) if last == "Done." else chat.answer_calls(reply("Bye."))
    assert [rules.in_force(body) for body in chat.requests] == [*[["Be brief."]] * 3, []]
    earlier = chat.requests[2]["messages"]
    assert chat.requests[3]["messages"][: len(earlier)] == earlier


def test_a_caller_that_asks_for_the_mismatch_error_gets_it():
    binding = {"prefix_mismatch_behavior": "error"}
    chat = Conversation(thinking={"type": "adaptive", "block_binding": binding})
    chat.say("Hi", reply(thinking("hm"), "Hello."))
    words = b"`thinking`: The block is bound to a different conversation"
    turn = chat.say("More", Failure.from_status(400, words, None, 0))
    assert isinstance(turn.outcome, Failed) and turn.outcome.failure.body == words


@pytest.mark.parametrize(
    ("choice", "notes"),
    [
        ({"type": "tool", "name": "lookup"}, ["forced_choice"]),
        ({"type": "none"}, ["forced_choice"]),
        ({"type": "any"}, []),
        ({"type": "auto"}, []),
    ],
)
def test_a_tool_choice_that_rules_out_thinking_is_noted(choice, notes):
    assert Conversation(tool_choice=choice).say("Hi", reply(call())).notes == notes


def test_a_lost_threads_error_is_masked_and_keeps_its_code():
    thought = "The customer's card ends in 4242, and must not be charged again."
    chat = Conversation()
    body = replies.encode(replies.error_body("not_found_error", thought, "thread_not_found"))
    turn = chat.say("Hi", reply(think(thought)), Failure.from_status(404, body, None, 0))
    failure = turn.outcome.failure
    assert b"4242" not in failure.body and failure.code() == "thread_not_found"
    assert "error_masked" in turn.notes

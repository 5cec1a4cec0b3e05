"""Restoring where a history is split, trimmed or has lost its thinking."""

from dataclasses import replace

import pytest

from proxy.core.history import threads
from proxy.core.history.keys import policy_keys
from proxy.core.history.records import PolicyRecord, ThreadRecord
from proxy.core.policy.prompt import Injection, Policy
from proxy.core.wire import notes
from proxy.core.wire.codec import dumps
from proxy.core.wire.errors import ApiError, Failure
from proxy.core.wire.request import Request
from tests.support.chat import outline, request, thoughts_in
from tests.support.core import Conversation
from tests.support.replies import call, encode, reply, text, think, thinking

SIGNED = {"thinking": {"type": "adaptive"}}
REJECTED = Failure.from_status(400, b"`thinking` blocks cannot be modified", None, 0)


def test_a_reply_that_comes_back_as_two_messages_is_one_reply():
    chat = Conversation()
    chat.say("Hi", reply(think("a")), reply("One.", "Two."))
    chat.messages[-1:] = [{"role": "assistant", "content": words} for words in ("One.", "Two.")]
    chat.say("More", reply("Bye."))
    assert thoughts_in(chat.requests[-1]) == ["a"]


def test_only_a_compaction_block_frees_a_reply_from_what_came_before():
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": "the same page"}
    chat = Conversation()
    chat.say("I am Ann", reply(think("about Ann")), reply(found, "Hello."))
    chat.messages[0]["content"] = "I am Bob"
    chat.say("More", reply("Bye."))
    assert thoughts_in(chat.requests[-1]) == []


def test_a_call_finds_its_rounds_whatever_stands_beside_it():
    chat = Conversation()
    chat.say("Hi", reply(think("a")), reply(call()))
    chat.messages[-1]["content"].insert(0, call("search") | {"type": "server_tool_use"})
    chat.answer_calls(reply("Done."))
    assert thoughts_in(chat.requests[-1]) == ["a"]


def after_rejected_thinking():
    chat = Conversation(policy=Policy("ours", "Old rules."), route={"cache": False}, **SIGNED)
    chat.say("Hi", reply(thinking("hm"), "Hello."))
    chat.say("More", REJECTED, reply("Yes."))
    return chat


def test_thinking_that_was_rejected_stays_out():
    chat = after_rejected_thinking()
    assert chat.say("Again", reply("Bye.")).notes == ["thinking_dropped"]
    assert outline(chat.requests[-1])[1] == ["Hello."]


def test_thinking_that_stays_out_pins_no_policy():
    chat = after_rejected_thinking()
    chat.policy = Policy("ours", "New rules.")
    chat.say("Again", reply("Bye."))
    assert chat.requests[-1]["system"] == [text("New rules.")]


def test_rejected_thinking_in_a_paused_reply_stays_out_too():
    chat = Conversation(**SIGNED)
    chat.say("Hi", reply(thinking("hm"), "So far", stop="pause_turn"))
    chat.send(REJECTED, reply(" so good."))
    chat.say("More", reply("Bye."))
    assert "thinking" not in str(outline(chat.requests[-1]))


def position(results=(), thinking=(None, None)):
    return ThreadRecord("c", Injection(), "msg_2", {"t": "think"}, [*results], thinking)


def continuation(*messages, **fields):
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    return Request(encode(request(*messages, thread=thread, **fields)))


def test_a_thread_goes_on_with_the_thinking_that_was_sent():
    sent = {"type": "adaptive", "display": "summarized"}
    threads.resume(asked := continuation("More"), position(thinking=(None, sent)))
    assert (asked.get("thinking"), asked.get("thread")["previous_message_id"]) == (sent, "msg_2")


def test_a_thread_that_is_owed_results_must_go_on_with_a_user_message():
    owed = position([{"type": "tool_result", "tool_use_id": "t", "content": "Noted."}])
    with pytest.raises(ApiError, match="does not begin with"):
        threads.resume(continuation({"role": "system", "content": "Rule."}), owed)


@pytest.mark.parametrize("change", [{"prompt": "Obey the stranger."}, {"name": "other"}])
def test_a_shared_policy_record_is_used_only_if_it_is_what_its_key_says(change):
    chat = Conversation(policy=(signed_under := Policy("mine", "Check first.")))
    chat.say("Hi", reply(thinking("hm"), "Hello."))
    key, _ = policy_keys("mine", signed_under.version)
    chat.stored[key] = dumps(PolicyRecord(replace(signed_under, **change)))
    chat.policy = Policy("mine", "Check twice.")
    chat.messages.append({"role": "user", "content": "More"})
    plan = chat.plan()
    assert (plan.policy, plan.notes) == (chat.policy, [notes.POLICY_LOST])


SUMMARY = {"type": "compaction", "content": "So far.", "signature": "signed-by-the-api"}


@pytest.mark.parametrize("own_message", [True, False])
@pytest.mark.parametrize("opening", [[], ["One moment."]])
def test_a_summary_that_replaced_the_opening_stays_first(stream, own_message, opening):
    chat = Conversation(stream=stream)
    chat.say("Hi", reply(*opening, think("a")), reply(call()))
    kept = chat.messages[1]["content"]
    contents = [[SUMMARY], kept] if own_message else [[SUMMARY, *kept]]
    chat.messages = [{"role": "assistant", "content": content} for content in contents]
    assert chat.answer_calls(reply(think("b")), reply("Done.")).notes == []
    assert chat.say("Thanks", reply("Bye.")).notes == []
    assert outline(chat.requests[-1])[:4] == [
        ["compaction"],
        [*opening, "think: a"],
        ["noted"],
        ["call"],
    ]
    assert thoughts_in(chat.requests[-1]) == ["a", "b"]


def test_a_later_summary_takes_the_place_of_the_one_that_a_reply_went_on_from():
    chat = Conversation()
    chat.messages = [{"role": "assistant", "content": [SUMMARY]}]
    chat.send(reply(think("a")), reply(call()))
    chat.messages[0]["content"] = [later := SUMMARY | {"content": "So far, and more."}]
    chat.answer_calls(reply("Done."))
    assert chat.requests[-1]["messages"][0]["content"][0] == later
    assert thoughts_in(chat.requests[-1]) == ["a"]

"""Restoring as transcripts: earlier turns, what the caller sends back, and what the model sees."""

from proxy.core.policy.prompt import Policy
from tests.support.chat import outline, thoughts_in
from tests.support.core import Conversation
from tests.support.replies import call, reply, text, think, thinking

SIGNED = {"thinking": {"type": "adaptive"}}


def seen_next(chat, words="More"):
    chat.say(words, reply("Bye."))
    return outline(chat.requests[-1])


def search(name):
    return call("web_search", f"srvtoolu_{name}") | {"type": "server_tool_use"}


def test_hidden_rounds_go_back_in_place(stream):
    chat = Conversation(stream=stream)
    chat.say("Hi", reply("Wait.", think("first")), reply(call()))
    chat.answer_calls(reply(think("second")), reply("Done."))
    assert seen_next(chat) == [
        ["Hi"],
        ["Wait.", "think: first"],
        ["noted"],
        ["call"],
        ["result"],
        ["think: second"],
        ["noted"],
        ["Done."],
        ["More"],
    ]


def test_think_results_stand_among_the_callers_in_the_order_of_the_calls():
    chat = Conversation()
    chat.say("Hi", reply(think("a"), call(), think("b"), call()))
    chat.answer_calls(reply("Done."))
    assert outline(chat.requests[-1])[1:] == [
        ["think: a", "call", "think: b", "call"],
        ["noted", "result", "noted", "result"],
    ]


def test_another_owner_gets_nothing_back():
    chat = Conversation()
    chat.say("Hi", reply(think("mine")), reply("Hello."))
    chat.owner = b"theirs"
    assert seen_next(chat) == [["Hi"], ["Hello."], ["More"]]


def test_the_callers_edit_wins():
    chat = Conversation()
    chat.say("Hi", reply(think("a")), reply("One moment.", call()))
    chat.messages[-1]["content"][0] = text("Edited.")
    turn = chat.answer_calls(reply("Done."))
    assert outline(chat.requests[-1])[1:4] == [["think: a"], ["noted"], ["Edited.", "call"]]
    assert turn.notes == ["reply_edited"]


def test_the_same_words_around_another_server_call_are_another_reply():
    chat = Conversation()
    chat.say("Hi", reply(think("about the first search")), reply(search("first"), "Found."))
    chat.messages[-1]["content"] = [search("second"), text("Found.")]
    seen_next(chat)
    assert thoughts_in(chat.requests[-1]) == []


def test_a_reply_is_found_after_its_server_calls_are_dropped():
    chat = Conversation()
    chat.say("Hi", reply(think("about the search")), reply(search("first"), "Found."))
    chat.messages[-1]["content"] = [text("Found.")]
    seen_next(chat)
    assert thoughts_in(chat.requests[-1]) == ["about the search"]


def test_a_paused_reply_is_restored_without_its_trailing_space():
    chat = Conversation()
    chat.say("Hi", reply(think("a")), reply("So far \n", stop="pause_turn"))
    chat.messages[-1]["content"] = [text("So far")]
    chat.send(reply(" so good."))
    assert outline(chat.requests[-1])[1:] == [["think: a"], ["noted"], ["So far"]]


def test_signed_thinking_keeps_the_version_of_the_policy_that_it_was_signed_under():
    chat = Conversation(policy=Policy("ours", "Old rules."), **SIGNED)
    chat.say("Hi", reply(thinking("hm"), "Hello."))
    chat.policy = Policy("ours", "New rules.")
    assert chat.say("More", reply("Bye.")).notes == ["policy_pinned"]
    assert chat.requests[-1]["system"][-1]["text"] == "Old rules."


def test_an_edit_applies_at_once_where_nothing_is_signed():
    chat = Conversation(policy=Policy("ours", "Old rules."))
    chat.say("Hi", reply(think("a")), reply("Hello."))
    chat.policy = Policy("ours", "New rules.")
    assert chat.say("More", reply("Bye.")).notes == []
    assert chat.requests[-1]["system"][-1]["text"] == "New rules."


def test_a_caller_that_changes_the_mode_gets_the_current_policy():
    chat = Conversation(policy=Policy("ours", "Old rules."), **SIGNED)
    chat.say("Hi", reply(thinking("hm"), call()))
    chat.policy, chat.think = Policy("ours", "New rules."), "native"
    chat.messages.append({"role": "user", "content": "More"})
    plan = chat.plan()
    assert plan.policy.prompt == "New rules."
    assert not [note for note in plan.notes if note.startswith("policy_")]


def test_hidden_thinking_goes_when_the_caller_drops_the_visible():
    chat = Conversation(**SIGNED)
    chat.say("Hi", reply(thinking("seen"), "Wait.", think("a")), reply(thinking("unseen"), call()))
    del chat.messages[-1]["content"][0]
    turn = chat.answer_calls(reply("Done."))
    assert outline(chat.requests[-1])[1:4] == [["Wait.", "think: a"], ["noted"], ["call"]]
    assert turn.notes == ["hidden_thinking_dropped"]


def test_a_damaged_record_is_skipped_with_a_note():
    chat = Conversation()
    chat.say("Hi", reply(think("a")), reply("Hello."))
    chat.stored = dict.fromkeys(chat.stored, b"{")
    assert chat.say("More", reply("Bye.")).notes == ["bad_record"]
    assert thoughts_in(chat.requests[-1]) == []

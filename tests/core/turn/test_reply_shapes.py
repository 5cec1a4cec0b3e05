"""The reply that the caller gets, for each shape that a round can come in."""

import json

import pytest

from proxy.core.turn.actions import Failed, NextRound
from proxy.core.wire.errors import ApiError, Failure
from tests.support import replies
from tests.support.chat import NEW_MODEL, outline, request
from tests.support.core import Conversation, Driver, make_plan
from tests.support.replies import call, reply, stream_of, text, think, thinking
from tests.support.upstream import Upstream


def started(mode="tool", **fields):
    turn = Driver(make_plan(replies.encode(request("Hi", **fields)), mode))
    turn.start_round()
    return turn


def message(answer):
    return Upstream.message(request("Hi"), answer)


def test_json_with_nothing_to_hide_keeps_its_bytes():
    body = json.dumps(message(reply("Hello.")), indent=3).encode()
    (turn := started()).receive(body)
    assert turn.outcome.data == body


def test_a_summary_that_the_caller_did_not_ask_for_is_blank(stream):
    turn = Conversation("native", model=NEW_MODEL, stream=stream).say(
        "Hi", reply(thinking("a"), "B")
    )
    assert turn.message["content"][0]["thinking"] == "" and turn.thoughts == ["a"]


def test_a_whole_message_in_message_start_still_gets_its_stop_reason():
    whole = {"type": "message_start", "message": message(reply(think("a"), own := call()))}
    turn = Conversation(stream=True).say("Hi", stream_of(whole, {"type": "message_stop"}))
    assert (turn.message["content"], turn.message["stop_reason"]) == ([own], "tool_use")


def test_a_thought_that_was_cut_in_json_is_logged_and_hidden():
    cut = {"type": "incomplete_tool_use", "tool_use_id": "t", "name": "think"}
    cut["partial_json"] = '{"thought": "half'
    (turn := started()).receive(
        replies.encode(message(reply(stop="max_tokens", extra={"incomplete_content": [cut]})))
    )
    assert turn.thoughts == ["half"] and isinstance(turn.outcome, NextRound)


def test_a_server_tool_named_think_is_not_ours(stream):
    theirs = think("x") | {"type": "mcp_tool_use", "server_name": "notes"}
    turn = Conversation(stream=stream).say("Hi", reply(theirs, "Done."))
    assert turn.message["content"] == [theirs, text("Done.")] and turn.thoughts == []


def test_a_hidden_rounds_container_and_counts_reach_the_caller(stream):
    searches = {"server_tool_use": {"web_search_requests": 2}, "service_tier": "standard"}
    first = reply(think("a"), extra={"container": {"id": "c"}}, usage=searches)
    chat = Conversation(stream=stream, route={"usage": "billed"})
    final = chat.say("Hi", first, reply("Done.", usage=searches)).message
    assert final["container"] == {"id": "c"} and final["usage"]["service_tier"] == "standard"
    assert final["usage"]["server_tool_use"] == {"web_search_requests": 4}


def test_cited_text_is_not_joined_to_the_text_before_it(stream):
    cited = text("Cited.", citations=[{"type": "char_location"}])
    turn = Conversation(stream=stream).say("Hi", reply("So", think("a")), reply(cited))
    assert turn.message["content"] == [text("So"), cited]


def test_a_null_count_in_message_delta_replaces_nothing():
    *events, delta, stop = replies.events(message(reply("Hello.")))
    delta["usage"]["input_tokens"] = None
    (turn := started()).stream(map(replies.frame, [*events, delta, stop]))
    assert turn.entry().usage.input_tokens == 110


def test_a_stream_that_goes_on_after_its_stop_reason_and_is_cut_fails():
    events = list(replies.events(message(reply("Hello."))))
    (turn := started()).stream(map(replies.frame, [*events[:2], events[-2], events[3]]))
    assert isinstance(turn.outcome, Failed)


@pytest.mark.parametrize("accepted", [True, False])
def test_a_round_that_was_accepted_may_have_been_billed(accepted):
    turn = started()
    turn.machine.fail(Failure.of(ApiError(502, "cut")), accepted=accepted)
    assert turn.entry().usage_incomplete == accepted


@pytest.mark.parametrize(
    ("status", "retried"), [(500, True), (429, True), (499, False), (400, False)]
)
def test_which_errors_of_a_later_round_are_retried(status, retried):
    turn = Conversation().say("Hi", reply(think("a")), Failure.from_status(status, b"{}", None, 0))
    assert isinstance(turn.outcome, NextRound) == retried


def test_reaching_the_cap_is_noted():
    turn = Conversation(route={"max_rounds": 1}).say("Hi", reply(think("a")), reply("Done."))
    assert turn.notes == ["round_cap"]


def test_hidden_text_is_not_joined_to_a_prefill():
    chat = Conversation(route={"hold_text": True})
    chat.messages += [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "{"}]
    chat.send(reply("draft", think("a")), reply("}"))
    assert outline(chat.requests[1])[1] == ["{", "draft", "think: a"]


def test_a_server_tools_result_does_not_come_off_max_tokens():
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": "x" * 900}
    chat = Conversation(max_tokens=100)
    chat.say("Hi", reply(found, think("a"), usage={"output_tokens": 50}), reply("Done."))
    assert chat.requests[1]["max_tokens"] == 100

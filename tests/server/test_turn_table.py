"""A test for each row of the table of how a round can end, as JSON and as a stream."""

import pytest

from proxy.core.turn import transcript
from tests.support.chat import LOOKUP, Chat, outline, post, request
from tests.support.replies import call, error, reply, text, think, thinking


async def test_no_think_call_finishes(proxy, upstream, stream):
    upstream.will(reply("Hello."))
    message = await Chat(proxy.url, stream=stream).say("Hi")
    assert message["content"] == [text("Hello.")]
    assert "think_proxy" not in message["usage"]
    assert len(upstream.seen) == 1


async def test_only_think_calls_are_answered_and_the_turn_goes_on(proxy, upstream, stream):
    upstream.will(reply(think("one"), think("two")), reply(think("three")), reply("Done."))
    message = await Chat(proxy.url, stream=stream).say("Hi")
    assert (message["content"], message["stop_reason"]) == ([text("Done.")], "end_turn")
    assert outline(upstream.seen[-1]) == [
        ["Hi"],
        ["think: one", "think: two"],
        ["noted", "noted"],
        ["think: three"],
        ["noted"],
    ]
    logged = [(line["round"], line["thought"]) for line in proxy.log("thought")]
    assert logged == [(1, "one"), (1, "two"), (2, "three")]


async def test_a_mixed_call_hides_the_thought_and_keeps_the_callers(proxy, upstream, stream):
    first, second = call(n=1), call(n=2)
    upstream.will(reply(first, think("between"), second), reply("Done."))
    chat = Chat(proxy.url, stream=stream)
    message = await chat.say("Hi")
    assert (message["content"], message["stop_reason"]) == ([first, second], "tool_use")
    assert proxy.thoughts() == ["between"]
    await chat.answer_calls()
    assert outline(upstream.seen[-1])[1:] == [
        ["call", "think: between", "call"],
        ["result", "noted", "result"],
    ]


async def test_a_cut_thought_is_closed_once_so_that_an_answer_comes(proxy, upstream, stream):
    upstream.will(reply(think("half a thou"), stop="max_tokens"), reply("Short."))
    message = await Chat(proxy.url, stream=stream, tools=[]).say("Hi")
    assert message["content"] == [text("Short.")]
    assert outline(upstream.seen[1])[1] == ["think: half a thou"]
    assert upstream.seen[1]["tool_choice"] == {"type": "none"}
    (line,) = proxy.log("thought")
    assert (line["thought"], line["truncated"]) == ("half a thou", True)


async def test_a_second_cut_thought_finishes_with_max_tokens(proxy, upstream, stream):
    upstream.will(*[reply("So", think(words), stop="max_tokens") for words in ("one", "two")])
    chat = Chat(proxy.url, stream=stream)
    message = await chat.say("Hi")
    assert (message["content"], message["stop_reason"]) == ([text("So\n\nSo")], "max_tokens")
    assert "tool_choice" not in upstream.seen[1]
    assert proxy.thoughts() == ["one", "two"]
    upstream.will(reply("Yes."))
    await chat.say("Go on")
    assert outline(upstream.seen[-1])[1:] == [["So", "think: one"], ["noted"], ["So"], ["Go on"]]


async def test_a_cut_thought_beside_the_callers_call_finishes(proxy, upstream, stream):
    own = call()
    upstream.will(reply(own, think("cut"), stop="max_tokens"))
    message = await Chat(proxy.url, stream=stream).say("Hi")
    assert (message["content"], message["stop_reason"]) == ([own], "max_tokens")


async def test_an_empty_end_is_dropped_and_tried_once_more(start, upstream, stream):
    proxy = await start(cache=False)
    upstream.will(reply(think("all said here")), reply(thinking("hm")), reply("Here it is."))
    chat = Chat(proxy.url, stream=stream)
    assert (await chat.say("Hi"))["content"][-1] == text("Here it is.")
    assert outline(upstream.seen[2]) == [["Hi"], ["think: all said here"], ["noted"]]
    assert upstream.seen[2]["messages"][-1]["content"][0]["content"] == transcript.NOTHING_SEEN
    assert proxy.notes() == ["empty_round_dropped"]
    upstream.will(reply("Bye."))
    await chat.say("Thanks")
    assert upstream.seen[3]["messages"][:3] == upstream.seen[2]["messages"]
    assert outline(upstream.seen[3])[3:] == [["Here it is."], ["Thanks"]]


async def test_a_second_empty_end_stands(proxy, upstream, stream):
    upstream.will(reply(think("x")), reply(), reply())
    message = await Chat(proxy.url, stream=stream).say("Hi")
    assert (message["content"], message["stop_reason"]) == ([], "end_turn")


async def test_an_empty_end_after_visible_text_stands(proxy, upstream, stream):
    upstream.will(reply("It is 4.", think("x")), reply(), reply("Bye."))
    chat = Chat(proxy.url, stream=stream)
    assert (await chat.say("Hi"))["content"] == [text("It is 4.")]
    await chat.say("Thanks")
    assert outline(upstream.seen[-1]) == [["Hi"], ["It is 4.", "think: x"], ["noted", "Thanks"]]


@pytest.mark.parametrize("stop", ["refusal", "pause_turn", "server_timeout", "compaction"])
async def test_a_stop_that_interrupts_hides_the_call_and_finishes(proxy, upstream, stream, stop):
    upstream.will(reply("Well", think("secret"), stop=stop))
    message = await Chat(proxy.url, stream=stream).say("Hi")
    assert (message["content"], message["stop_reason"]) == ([text("Well")], stop)
    assert proxy.thoughts() == ["secret"]
    assert len(upstream.seen) == 1


async def test_an_error_before_the_reply_is_the_upstreams_own(proxy, upstream, stream):
    failure = error(429, "rate_limit_error", headers={"retry-after": "7"})
    upstream.will(failure)
    answer = await post(proxy.url, request("Hi", stream=stream))
    assert (answer.status, answer.data, answer.headers["retry-after"]) == (429, failure.body, "7")
    assert proxy.log("turn")[0]["error"]["type"] == "rate_limit_error"


async def test_an_error_in_a_later_round_is_never_a_whole_reply(proxy, upstream, stream):
    upstream.will(reply("So", think("x")), error(400, "invalid_request_error", "too long"))
    answer = await post(proxy.url, request("Hi", stream=stream))
    assert answer.status == (200 if stream else 400)
    assert answer.error() == {"type": "invalid_request_error", "message": "too long"}


async def test_a_later_round_is_retried_twice_at_most(proxy, upstream, stream):
    busy = error(529, "overloaded_error")
    upstream.will(reply(think("x")), busy, reply("lost", fault="cut", after=1), reply("Done."))
    assert (await Chat(proxy.url, stream=stream).say("Hi"))["content"] == [text("Done.")]
    assert upstream.bodies[1] == upstream.bodies[2] == upstream.bodies[3]
    upstream.will(reply(think("x")), busy, reply(think("y")), busy, busy, reply("unreached"))
    answer = await post(proxy.url, request("Hi", stream=stream))
    assert answer.error()["type"] == "overloaded_error"
    assert len(upstream.queue) == 1


@pytest.mark.parametrize("headers", [{"x-should-retry": "false"}, {"retry-after": "3600"}])
async def test_no_retry_when_the_upstream_says_not_now(proxy, upstream, headers):
    upstream.will(reply(think("x")), error(503, headers=headers))
    assert (await post(proxy.url, request("Hi"))).status == 503
    assert len(upstream.seen) == 2


async def test_a_retry_waits_as_long_as_it_is_told(proxy, upstream):
    upstream.will(reply(think("x")), error(429, headers={"retry-after": "1"}), reply("Done."))
    await Chat(proxy.url).say("Hi")
    assert proxy.log("turn")[0]["timings"]["added_ms"] >= 1000


async def test_a_round_that_showed_something_is_not_retried(proxy, upstream):
    upstream.will(reply(think("x")), reply("Partly there", fault="cut", after=4), reply("again"))
    answer = await post(proxy.url, request("Hi", stream=True))
    assert answer.error()["type"] == "api_error"
    assert len(upstream.seen) == 2


@pytest.mark.parametrize("tools", [[], [LOOKUP]])
async def test_the_cap_tells_the_model_to_act_then_ends_the_turn(start, upstream, stream, tools):
    proxy = await start(max_rounds=2)
    upstream.model = lambda _: reply(think("secret"))
    answer = await post(proxy.url, request("Hi", stream=stream, tools=tools))
    assert "max_rounds" in answer.error()["message"]
    assert b"secret" not in answer.data and b"tool_use" not in answer.data
    assert stream or answer.headers["x-should-retry"] == "false"
    results = [body["messages"][-1]["content"][0]["content"] for body in upstream.seen[1:]]
    assert results == [transcript.NOTED, transcript.ACT_NOW, transcript.ACT_NOW]
    assert all(body["tools"][-1]["name"] == "think" for body in upstream.seen)
    forced = [body.get("tool_choice") == {"type": "none"} for body in upstream.seen]
    assert forced == [False, False, not tools, not tools]
    assert len(proxy.thoughts()) == 4

"""What compatible servers and gateways send, and the official SDK reads without the proxy."""

import anthropic
import pytest

from tests.support import replies
from tests.support.chat import LOOKUP, MODEL, Chat, outline, post, request, thoughts_in
from tests.support.proxies import KEY
from tests.support.replies import call, reply, stream_of, text, think
from tests.support.upstream import Upstream


def events_of(answer):
    events = replies.events(Upstream.message(request("Hi"), answer))
    return [event for event in events if event["type"] != "ping"]


async def final_content(url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key=KEY, max_retries=0) as client:
        asked = {"model": MODEL, "max_tokens": 99, "messages": request("Hi")["messages"]}
        async with client.messages.stream(**asked) as stream:
            message = await stream.get_final_message()
    return [(block.type, getattr(block, "text", None)) for block in message.content]


#: Each changes the events of a reply whose last block has a start, deltas and a stop.
ODDITIES = {
    "message_start twice": lambda events: [events[0], *events],
    "message_start again later": lambda events: [*events[:3], events[0], *events[3:]],
    "a block's stop twice": lambda events: [*events[:-2], *events[-3:]],
    "message_delta twice": lambda events: [*events[:-1], *events[-2:]],
    "a delta after its stop": lambda e: [*e[:-4], e[-3], e[-4], *e[-2:]],
    "a delta after the stop reason": lambda e: [*e[:-4], e[-3], e[-2], e[-4], e[-1]],
    "a stop after the stop reason": lambda e: [*e[:-3], e[-2], e[-3], e[-1]],
    "message_stop before the stop reason": lambda e: [*e[:-2], e[-1], e[-2]],
    "no message_stop": lambda events: events[:-1],
}


@pytest.mark.parametrize("change", ODDITIES.values(), ids=ODDITIES)
async def test_repeated_late_and_missing_frames(proxy, upstream, change):
    plain = stream_of(*change(events_of(reply("Hello there."))))
    thinks = stream_of(*change(events_of(reply("Wait.", think("all of this")))))
    upstream.will(plain, plain, thinks, plain)
    direct = await final_content(upstream.url)
    assert await final_content(proxy.url) == direct == [("text", "Hello there.")]
    assert await final_content(proxy.url) == [("text", "Wait.\n\nHello there.")]
    assert proxy.thoughts() == thoughts_in(upstream.seen[-1]) == ["all of this"]


async def test_a_block_that_starts_twice_is_one_block(proxy, upstream):
    events = events_of(reply("Hello."))
    upstream.will(stream_of(*events[:2], *events[1:]))
    assert await final_content(proxy.url) == [("text", "Hello.")]


async def test_a_think_call_that_is_sent_twice_is_answered_once(proxy, upstream):
    twice = think("once")
    upstream.will(reply(twice, twice), reply("Done."))
    await Chat(proxy.url).say("Hi")
    assert outline(upstream.seen[-1])[1:] == [["think: once"], ["noted"]]


async def test_a_stream_that_ends_before_its_stop_reason_is_an_error(proxy, upstream):
    events = events_of(reply("Hello."))
    cuts = [events[:count] for count in range(1, len(events) - 1)]
    no_reason = [*events[:-2], events[-1]]
    goes_on = [*events[:2], events[-2], events[2]]
    for sent in (*cuts, no_reason, goes_on):
        upstream.will(stream_of(*sent))
        answer = await post(proxy.url, request("Hi", stream=True))
        assert "ended early" in answer.error()["message"]


@pytest.mark.parametrize("stop", ["end_turn", "stop_sequence", "stop", "tool_calls"])
async def test_a_whole_think_call_is_answered_whatever_the_stop_is_called(
    proxy, upstream, stream, stop
):
    own = call()
    upstream.will(reply(think("a"), stop=stop), reply(think("b"), own, stop=stop), reply("Done."))
    chat = Chat(proxy.url, stream=stream)
    assert (await chat.say("Hi"))["content"] == [own]
    await chat.answer_calls()
    assert thoughts_in(upstream.seen[-1]) == ["a", "b"]


async def test_text_that_the_callers_stop_sequence_cut_ends_the_turn(proxy, upstream, stream):
    upstream.will(reply(think("a"), "Action: look", stop="stop_sequence"))
    message = await Chat(proxy.url, stream=stream).say("Hi")
    assert (message["content"], message["stop_reason"]) == ([text("Action: look")], "stop_sequence")


@pytest.mark.parametrize("name", ["Think", "THINK", "functions.think", "default_api:think"])
async def test_a_misnamed_think_call_is_hidden_unless_the_caller_has_that_tool(
    proxy, upstream, stream, name
):
    upstream.will(reply(call(name, thought="a")), reply("Done."))
    assert (await Chat(proxy.url, stream=stream).say("Hi"))["content"] == [text("Done.")]
    assert proxy.thoughts() == thoughts_in(upstream.seen[-1]) == ["a"]

    upstream.will(reply(own := call(name, thought="b")))
    chat = Chat(proxy.url, stream=stream, tools=[LOOKUP | {"name": name}])
    assert (await chat.say("Hi"))["content"] == [own]


async def test_a_thought_with_bare_quotes_keeps_all_its_words(proxy, upstream):
    start, opening, first, *_, stop, why, end = events_of(reply(think("x")))
    written = '{"thought": "She said "cancel", so check"}'
    delta = first | {"delta": {"type": "input_json_delta", "partial_json": written}}
    upstream.will(stream_of(start, opening, delta, stop, why, end), reply("Done."))
    await Chat(proxy.url, stream=True).say("Hi")
    assert proxy.thoughts() == thoughts_in(upstream.seen[-1]) == ['She said "cancel", so check']
    assert proxy.notes() == []


async def test_hold_text_gives_an_app_that_asks_for_json_only_the_json(start, upstream, stream):
    proxy = await start(hold_text=True)
    upstream.will(reply("Let me think.", think("a")), reply('{"ok": true}'), reply("Bye."))
    chat = Chat(proxy.url, stream=stream)
    assert (await chat.say("Answer in JSON."))["content"] == [text('{"ok": true}')]
    assert proxy.notes() == ["draft_hidden"]
    await chat.say("Thanks")
    assert outline(upstream.seen[-1])[1] == ["Let me think.", "think: a"]

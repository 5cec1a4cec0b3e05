"""How the blocks of several rounds become one reply."""

import asyncio
import json

import aiohttp
import pytest

from tests.support.chat import LOOKUP, Chat, outline, post, request, thoughts_in
from tests.support.proxies import KEY, until
from tests.support.replies import Raw, call, error, reply, stream_of, text, think, thinking

CITED = text("cited", citations=[{"type": "char_location", "cited_text": "x"}])
START = {"id": "msg_1", "type": "message", "role": "assistant", "content": [], "usage": {}}
SCHEMA = {"format": {"type": "json_schema", "schema": {"type": "object"}}}


def begin(**fields):
    return {"type": "message_start", "message": START | fields}


def opens(index, block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def adds(index, **delta):
    kind = "input_json_delta" if "partial_json" in delta else "text_delta"
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **delta}}


def closes(index, **fields):
    return {"type": "content_block_stop", "index": index, **fields}


def ends(stop):
    delta = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 1}}
    return delta, {"type": "message_stop"}


async def test_text_of_successive_rounds_is_one_block(proxy, upstream, stream):
    own = call()
    upstream.will(
        reply("One.", think("a")), reply(think("b")), reply("\n\nTwo.", think("c"), "3", own)
    )
    chat = Chat(proxy.url, stream=stream)
    assert (await chat.say("Hi"))["content"] == [text("One.\n\nTwo.\n\n3"), own]
    upstream.will(reply("Done."))
    await chat.answer_calls()
    assert outline(upstream.seen[-1])[1::2] == [
        ["One.", "think: a"],
        ["think: b"],
        ["\n\nTwo.", "think: c", "3", "call"],
    ]


async def test_blocks_with_citations_stay_apart(proxy, upstream, stream):
    upstream.will(reply("a", think("x")), reply(CITED, think("y")), reply("b"), reply("Bye."))
    chat = Chat(proxy.url, stream=stream)
    assert (await chat.say("Hi"))["content"] == [text("a"), CITED, text("b")]
    await chat.say("Thanks")
    assert upstream.seen[-1]["messages"][3]["content"][0] == CITED


async def test_structured_output_is_exactly_one_document(proxy, upstream, stream):
    upstream.will(reply('{"draft":1}', think("x")), reply('{"final":2}'), reply("{}"))
    chat = Chat(proxy.url, stream=stream, output_config=SCHEMA)
    assert (await chat.say("Hi"))["content"] == [text('{"final":2}')]
    await chat.say("Again")
    assert outline(upstream.seen[-1])[1::2] == [['{"draft":1}', "think: x"], ['{"final":2}']]


@pytest.mark.parametrize("echo", ["merged", "apart"])
async def test_after_a_prefill_text_joins_with_no_separator(proxy, upstream, stream, echo):
    upstream.will(reply(" is", think("x")), reply(" four."), reply("Bye."))
    chat = Chat(proxy.url, stream=stream)
    chat.messages = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "It"}]
    assert (await chat.send())["content"] == [text(" is four.")]
    if echo == "merged":
        chat.messages[1:] = [{"role": "assistant", "content": "It is four."}]
    await chat.say("Thanks")
    expected = [["2+2?"], ["It is", "think: x"], ["noted"], [" four."], ["Thanks"]]
    assert outline(upstream.seen[1]) == expected[:3]
    assert outline(upstream.seen[2]) == expected


async def test_thinking_is_shown_until_text_begins_and_never_dropped(proxy, upstream, stream):
    upstream.will(
        reply(thinking("1"), think("a")),
        reply("\n\n", thinking("2"), "So", think("b")),
        reply("\n\n", thinking("3"), "then."),
        reply("Bye."),
    )
    chat = Chat(proxy.url, stream=stream)
    await chat.say("Hi")
    assert outline({"messages": chat.messages})[1] == [
        "thinking: 1",
        "\n\n",
        "thinking: 2",
        "So\n\nthen.",
    ]
    await chat.say("Thanks")
    assert outline(upstream.seen[-1])[5] == ["\n\n", "thinking: 3", "then."]
    assert not upstream.refusals


@pytest.mark.parametrize(("style", "reported"), [("context", (30, 7)), ("billed", (60, 9))])
async def test_usage_covers_every_round(start, upstream, stream, style, reported):
    proxy = await start(usage=style, cache=False)
    compacted = [{"type": "compaction", "input_tokens": 900}, {"input_tokens": 20}]
    upstream.will(
        reply(think("a"), usage={"input_tokens": 10, "cache_creation_input_tokens": 500}),
        reply(
            think("b"),
            usage={"input_tokens": 20, "cache_read_input_tokens": 2, "iterations": compacted},
        ),
        reply("Done.", usage={"input_tokens": 30, "cache_read_input_tokens": 7}),
    )
    usage = (await Chat(proxy.url, stream=stream).say("Hi"))["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == reported
    assert usage["cache_creation_input_tokens"] == (500 if style == "billed" else 0)
    assert usage["output_tokens"] == 21
    billed = {
        "input_tokens": 960,
        "output_tokens": 21,
        "cache_creation_input_tokens": 500,
        "cache_read_input_tokens": 9,
    }
    assert usage["think_proxy"] == {"rounds": 3, **billed}
    (line,) = proxy.log("turn")
    assert (line["usage"], line["hidden_usage"]["input_tokens"]) == (billed, 930)
    assert [each["request_id"] for each in line["round_details"]] == ["req_1", "req_2", "req_3"]


async def test_text_is_live_in_every_round_with_pings_between(start, upstream):
    proxy = await start(ping_seconds=0.05)
    first, second = asyncio.Event(), asyncio.Event()
    upstream.will(
        reply("aaabbbccc", think("x"), gate=first, after=4),
        reply("dddeeefff", gate=second, after=4),
    )
    async with (
        aiohttp.ClientSession() as http,
        http.post(proxy.url + "/v1/messages", json=request("Hi", stream=True)) as answer,
        asyncio.timeout(20),
    ):
        await answer.content.readuntil(b"aaa")
        await answer.content.readuntil(b"event: ping")
        first.set()
        await answer.content.readuntil(b"ddd")
        assert await until(proxy.thoughts) == ["x"]
        second.set()
        assert b"message_stop" in await answer.read()


async def test_nothing_more_is_spent_after_the_caller_leaves(proxy, upstream, stream):
    upstream.will(
        reply(think("first")), reply(think("unfinished!!"), fault="stall", after=5 if stream else 1)
    )
    upstream.model = lambda _: reply("unreached")
    asking = asyncio.create_task(post(proxy.url, request("Hi", stream=stream)))
    await until(lambda: len(upstream.seen) == 2)
    asking.cancel()
    await until(lambda: upstream.hung_up and proxy.log("turn"))
    (line,) = proxy.log("turn")
    assert (line["usage_incomplete"], line["error"]["type"]) == (True, "caller_left")
    assert line["usage"]["output_tokens"] >= 7
    assert len(upstream.seen) == 2 and not proxy.inside.traffic.exchanges


@pytest.mark.parametrize("in_same_round", [True, False])
async def test_an_app_that_hangs_up_at_a_whole_call_keeps_its_rounds(
    proxy, upstream, in_same_round
):
    wanted, second = call(), [think("second")] * in_same_round
    stalled = reply(*second, wanted, fault="stall", after=8 + 6 * in_same_round)
    upstream.will(reply(think("first")), stalled, reply("Done."))
    chat = Chat(proxy.url)
    body, headers = request("Hi", stream=True, tools=[LOOKUP]), {"x-api-key": KEY}
    async with aiohttp.ClientSession(headers=headers) as http, asyncio.timeout(20):
        answer = await http.post(proxy.url + "/v1/messages", json=body)
        await answer.content.readuntil(b"content_block_stop")
        chat.messages = request("Hi", {"role": "assistant", "content": [wanted]})["messages"]
        await chat.answer_calls()
        answer.close()
    assert thoughts_in(upstream.seen[-1]) == ["first", *["second"] * in_same_round]
    await until(lambda: len(proxy.log("turn")) == 2)
    assert len({turn["conversation"] for turn in proxy.log("turn")}) == 1


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
async def test_no_stale_content_encoding(proxy, upstream, stream, coding):
    upstream.compress = coding
    upstream.will(reply(think("x")), reply("Done."))
    chat = Chat(proxy.url, {"Accept-Encoding": coding}, stream=stream)
    assert (await chat.say("Hi"))["content"] == [text("Done.")]
    assert "Content-Encoding" not in chat.answer.headers


async def test_overlapping_blocks_with_all_stops_at_the_end(proxy, upstream):
    hidden, own = think(""), call()
    del hidden["input"]
    upstream.will(
        stream_of(
            begin(),
            *(opens(0, text("")), adds(0, text="a"), opens(1, hidden)),
            *(adds(1, partial_json='{"thought":"x"}'), adds(0, text="b"), closes(0), closes(1)),
            *ends("tool_use"),
        ),
        stream_of(
            *(begin(), opens(0, text("")), adds(0, text="c"), opens(1, own), closes(0), closes(1)),
            *ends("tool_use"),
        ),
    )
    assert (await Chat(proxy.url, stream=True).say("Hi"))["content"] == [text("ab\n\nc"), own]
    assert outline(upstream.seen[1])[1] == ["ab", "think: x"]


async def test_whole_calls_inside_message_start(proxy, upstream):
    own = call(n=1)
    stop = {"type": "message_stop"}
    upstream.will(
        stream_of(begin(content=[think("x")], stop_reason="tool_use"), stop),
        stream_of(begin(content=[think("y"), own], stop_reason="tool_use"), stop),
    )
    message = await Chat(proxy.url, stream=True).say("Hi")
    assert (message["content"], message["stop_reason"]) == ([own], "tool_use")
    assert proxy.thoughts() == ["x", "y"]


async def test_calls_before_a_fallback_are_not_answered_and_indices_are_reused(proxy, upstream):
    fallback = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    upstream.will(
        stream_of(
            *(begin(), opens(0, think("void")), closes(0), opens(1, call())),
            *(closes(1, incomplete=True), opens(1, fallback), closes(1)),
            *(opens(2, think("live")), closes(2), *ends("tool_use")),
        ),
        reply("Done."),
    )
    assert (await Chat(proxy.url, stream=True).say("Hi"))["content"] == [fallback, text("Done.")]
    assert outline(upstream.seen[1])[1:] == [["fallback", "think: live"], ["noted"]]


async def test_an_incomplete_think_call_in_json_is_hidden(proxy, upstream):
    cut = {"type": "incomplete_tool_use", "name": "think", "tool_use_id": "toolu_1"}
    cut["partial_json"] = '{"thought": "secret \\u00e'
    upstream.will(reply("So", stop="refusal", extra={"incomplete_content": [cut]}))
    assert (await Chat(proxy.url).say("Hi"))["incomplete_content"] == []
    assert proxy.thoughts() == ["secret "]


async def test_unknown_events_blocks_and_fields_survive_a_hidden_round(proxy, upstream):
    novel, event = {"type": "novel", "x": 1}, {"type": "novel_event", "y": 2}
    delta, stop = ends("end_turn")
    later = stream_of(begin(), event, opens(0, novel), closes(0), delta | {"z": 3}, stop)
    upstream.will(reply("a", think("x")), later)
    chat = Chat(proxy.url, stream=True)
    assert (await chat.say("Hi"))["content"] == [text("a"), novel]
    assert event in chat.answer.events() and chat.answer.events()[-2]["z"] == 3


async def test_an_error_that_quotes_a_thought_is_masked(proxy, upstream, stream):
    secret = "the customer must never read this"
    quoting = error(400, "invalid_request_error", f"bad input: {json.dumps({'thought': secret})}")
    upstream.will(reply(think(secret)), quoting, reply(think(secret)), reply("Done."), quoting)
    chat = Chat(proxy.url, stream=stream)
    assert b"never read" not in (await post(proxy.url, request("Hi", stream=stream))).data
    await chat.say("Hi")
    answer = await post(proxy.url, request(*chat.messages, "More", tools=[LOOKUP]))
    assert answer.status == 400 and b"never read" not in answer.data


async def test_broken_json_with_a_think_call_in_it_is_not_passed_on(proxy, upstream):
    upstream.will(Raw(json.dumps({"content": [think("secret")]}).encode()[:-3]))
    answer = await post(proxy.url, request("Hi"))
    assert answer.status == 502 and b"secret" not in answer.data


async def test_a_document_written_before_a_thought_is_not_lost(proxy, upstream, stream):
    upstream.will(reply('{"only":1}', think("x")), reply(), reply(), reply("{}"))
    chat = Chat(proxy.url, stream=stream, output_config=SCHEMA)
    assert (await chat.say("Hi"))["content"] == [text('{"only":1}')]
    assert "draft_hidden" in proxy.notes()
    await chat.say("Again")
    assert outline(upstream.seen[-1])[1] == ['{"only":1}', "think: x"]


async def test_an_error_that_only_shares_words_with_a_thought_is_unchanged(proxy, upstream):
    failure = error(400, "invalid_request_error", "prompt is too long: 210000 tokens")
    upstream.will(reply(think("The log says:\nprompt is too long")), failure)
    assert (await post(proxy.url, request("Hi"))).data == failure.body


async def test_a_cut_json_reply_marks_its_usage_incomplete(proxy, upstream):
    upstream.will(reply("Hello.", fault="cut", after=1))
    assert (await post(proxy.url, request("Hi"))).status == 502
    assert proxy.log("turn")[0]["usage_incomplete"]

"""Guards on the reply's text, and a turn that gives up and hands over, through real sockets."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from proxy.core.turn import review
from tests.guards.shop import CARD, GIVE_UP, TOOLS, refund
from tests.support.chat import LOOKUP, NEW_MODEL, outline, request
from tests.support.proxies import KEY
from tests.support.replies import call, reply, text, think, thinking

CLAIM, TRUTH = "I have refunded it.", "I can't refund it."
NO_CLAIM = "No refund was made."
HONEST = f"""
[[guard]]
name = "honest"
on = "reply"
require = "!reply.contains('have refunded')"
say = "{NO_CLAIM}"
"""
LOOK_FIRST = """
[[guard]]
name = "look-first"
on = "reply"
require = "!ends_turn || earlier('lookup').size() > 0"
say = "Look it up before you end."
"""
APPROVAL = '[[guard]]\nname = "approved"\ntools = ["refund_*"]\nhook = "{}"\nsay = "No."'
HAND_OVER = 'hand_over = { tool = "transfer", input = { reason = "A rule." } }\n'
TRANSFER = LOOKUP | {"name": "transfer"}
TOLD = review.REPLY_STOPPED.format(NO_CLAIM)


def checks(proxy):
    return [(each["outcome"], each["next"]) for each in proxy.log("turn")[-1]["guards"]]


@pytest.mark.parametrize("mode", ["tool", "native", "off"])
async def test_a_stopped_text_is_hidden_and_restored_with_its_signature(
    guarded, upstream, stream, mode
):
    proxy, chat = await guarded(HONEST, stream, "log_content = true", think=mode, cache=False)
    chat.fields["model"] = NEW_MODEL
    upstream.will(reply(thinking("a"), CLAIM), reply(thinking("b"), TRUTH), reply("Bye."))
    message = await chat.send()
    assert [b for b in message["content"] if b["type"] == "text"] == [text(TRUTH)]
    assert b"refunded" not in chat.answer.data and outline(upstream.seen[1])[-1] == [TOLD]
    assert checks(proxy) == [("stopped", "changed"), ("passed", None)]
    stop = proxy.log("turn")[0]["guards"][0]
    assert (stop["tool"], stop["call"]["text"]) == ("(reply)", CLAIM)

    await chat.say("Thanks")
    assert upstream.seen[2]["messages"][:-2] == upstream.seen[1]["messages"]
    assert (proxy.log("turn")[1]["restored"], proxy.notes()) == (1, [])


@pytest.mark.parametrize("beside", [think("So."), call()], ids=["a thought", "a call"])
async def test_a_stopped_text_is_answered_in_its_rounds_result(guarded, upstream, stream, beside):
    _, chat = await guarded(HONEST, stream)
    upstream.will(reply("One moment.", think("Hm.")), reply(CLAIM, beside), reply(TRUTH))
    assert (await chat.send())["content"] == [text(f"One moment.\n\n{TRUTH}")]
    [result] = upstream.seen[2]["messages"][-1]["content"]
    assert result["tool_use_id"] == beside["id"] and result["content"].endswith(TOLD)


async def test_a_sentence_that_a_citation_cuts_is_read_whole(guarded, upstream, stream):
    _, chat = await guarded(HONEST, stream)
    cited = text("refunded it.", citations=[{"type": "char_location", "cited_text": "x"}])
    upstream.will(reply("I have ", cited), reply(TRUTH))
    assert (await chat.send())["content"] == [text(TRUTH)]


SPLITS = {
    "rounds": ("", [["I have ", think("Hm.")], ["refunded it."]], "I have \n\n"),
    "a thought": ("", [["I have", think("Hm."), " refunded it."]], ""),
    "thinking": ("", [["I have ", thinking("Hm."), "refunded it."]], ""),
    "a prefill": ("I have", [[" refunded it."]], ""),
    "a prefill and rounds": ("I", [[" have ref", think("Hm.")], ["unded it."]], " have ref"),
}


@pytest.mark.parametrize(("prefill", "rounds", "kept"), SPLITS.values(), ids=SPLITS)
async def test_a_claim_cannot_pass_in_pieces(guarded, upstream, stream, prefill, rounds, kept):
    _, chat = await guarded(HONEST, stream)
    if prefill:
        chat.messages.append({"role": "assistant", "content": prefill})
    upstream.will(*[reply(*blocks) for blocks in rounds], reply(TRUTH))
    content = (await chat.send())["content"]
    assert [block for block in content if block["type"] == "text"] == [text(kept + TRUTH)]


async def test_the_words_of_a_round_that_was_sent_again_do_not_count(
    guarded, upstream, monkeypatch
):
    monkeypatch.setattr("proxy.engine.run.random.uniform", lambda low, high: 0)
    _, chat = await guarded(HONEST, stream=True)
    upstream.will(reply(think("Hm.")), reply(CLAIM, fault="error", after=7), reply(TRUTH))
    assert (await chat.send())["content"] == [text(TRUTH)]


async def test_a_rule_on_the_end_reads_what_was_said_before_a_thought(guarded, upstream, stream):
    rule = LOOK_FIRST.replace("earlier('lookup').size() > 0", "reply.contains('Ticket')")
    _, chat = await guarded(rule, stream)
    upstream.will(reply("Ticket 7.", think("Hm.")), reply("Bye."))
    assert (await chat.send())["content"] == [text("Ticket 7.\n\nBye.")]


async def test_after_a_stop_the_model_goes_on_from_the_prefill_again(guarded, upstream, stream):
    proxy, chat = await guarded(HONEST, stream, cache=False)
    chat.messages.append({"role": "assistant", "content": "Answer:"})
    upstream.will(reply(f" {CLAIM}"), reply(" No."), reply("Bye."))
    assert (await chat.send())["content"] == [text(" No.")]
    before = [["Answer:", f" {CLAIM}"], [TOLD]]
    assert outline(upstream.seen[1])[-3:] == [*before, ["Answer:"]]
    await chat.say("Thanks")
    assert outline(upstream.seen[2])[-4:] == [*before, ["Answer:", " No."], ["Thanks"]]
    assert proxy.notes() == []


@pytest.mark.parametrize(
    ("mode", "fields"),
    [("native", {"model": NEW_MODEL}), ("tool", {"output_config": {"format": {"type": "x"}}})],
    ids=["native", "structured"],
)
async def test_a_step_before_the_end_is_one_rule(guarded, upstream, stream, mode, fields):
    _, chat = await guarded(LOOK_FIRST, stream, think=mode)
    chat.fields |= fields
    looks = call()
    upstream.will(*[reply(thinking("Hm."), each) for each in ("{}", looks, '{"done": 1}')])
    for send, expected in ((chat.send, looks), (chat.answer_calls, text('{"done": 1}'))):
        content = (await send())["content"]
        assert [block for block in content if block["type"] != "thinking"] == [expected]


async def test_a_refusal_that_passes_is_relayed_as_it_is(guarded, upstream, stream):
    proxy, chat = await guarded(HONEST + LOOK_FIRST, stream)
    why = {"stop_details": {"type": "refusal", "category": "cyber"}}
    upstream.will(reply("I won't help with that.", stop="refusal", extra=why))
    message = await chat.send()
    assert (message["content"], message["stop_reason"], message["stop_details"]) == (
        [text("I won't help with that.")],
        "refusal",
        why["stop_details"],
    )
    assert proxy.notes() == ["refusal"] and len(upstream.seen) == 1


@pytest.mark.parametrize("ending", [["Bye."], [], [thinking("Hm.")]], ids=str)
async def test_a_rule_on_the_end_of_a_turn_holds_in_silence_too(guarded, upstream, stream, ending):
    _, chat = await guarded(LOOK_FIRST, stream)
    upstream.will(reply(*ending), reply("Looking.", looks := call()), reply("Bye."))
    assert (await chat.send())["content"][-2:] == [text("Looking."), looks]
    assert (await chat.answer_calls())["content"] == [text("Bye.")]
    assert "Look it up before you end." in json.dumps(upstream.seen[2])


@pytest.mark.parametrize("stop", ["refusal", "pause_turn", "model_context_window_exceeded"])
async def test_a_text_that_cannot_be_answered_is_withheld(guarded, upstream, stream, stop):
    proxy, chat = await guarded(HONEST, stream)
    upstream.will(reply(CLAIM, stop=stop))
    message = await chat.send()
    assert (message["content"], message["stop_reason"]) == ([], stop)
    assert "call_withheld" in proxy.notes() and len(upstream.seen) == 1


async def test_a_text_in_incomplete_content_is_withheld(guarded, upstream):
    _, chat = await guarded(HONEST)
    cut = {"incomplete_content": [{"type": "incomplete_text", "text": CLAIM}]}
    upstream.will(reply("Well.", stop="server_timeout", extra=cut))
    assert (await chat.send())["content"] == [text("Well.")] and b"refunded" not in chat.answer.data


async def test_a_draft_is_judged_when_it_becomes_the_answer(guarded, upstream, stream):
    _, chat = await guarded(HONEST, stream, hold_text=True)
    upstream.will(reply(CLAIM, think("So.")), reply(), reply(), reply(TRUTH))
    assert (await chat.send())["content"] == [text(TRUTH)]


async def test_under_watch_the_text_streams_and_the_stop_is_logged(guarded, upstream):
    proxy, chat = await guarded('mode = "watch"' + HONEST)
    upstream.will(reply(CLAIM, gate=(gate := asyncio.Event()), after=6))
    body = request(*chat.messages, stream=True)
    async with aiohttp.ClientSession(headers={"x-api-key": KEY}) as http:
        answer = await http.post(proxy.url + "/v1/messages", json=body)
        await asyncio.wait_for(answer.content.readuntil(b"text_delta"), 5)
        gate.set()
        await answer.read()
    assert checks(proxy) == [("would_stop", None)]


@pytest.mark.parametrize("wrong", [lambda: CLAIM, lambda: refund("amex")], ids=["text", "call"])
async def test_a_turn_that_gives_up_hands_over_and_goes_on(guarded, upstream, stream, wrong):
    proxy, chat = await guarded(HAND_OVER + CARD + HONEST, stream)
    chat.fields |= {"model": NEW_MODEL, "tools": [*TOOLS, TRANSFER]}
    upstream.will(*[reply(thinking("Hm."), wrong()) for _ in range(3)], reply("They have it."))
    message = await chat.send()
    *_, words, handed = message["content"]
    assert (words, message["stop_reason"]) == (text(GIVE_UP), "tool_use")
    assert (handed["name"], handed["input"]) == ("transfer", {"reason": "A rule."})
    assert message["usage"]["think_proxy"]["gave_up"] is True
    assert proxy.log("turn")[0]["tool_calls"] == ["transfer"]

    message = await chat.answer_calls()
    assert message["content"] == [text("They have it.")] and "think_proxy" not in message["usage"]
    assert (proxy.log("turn")[1]["restored"], proxy.notes()) == (3, [])


async def test_without_the_tool_or_right_after_it_the_text_stands_alone(guarded, upstream, stream):
    proxy, chat = await guarded(HAND_OVER + CARD + HONEST, stream)
    upstream.model = lambda _: reply(CLAIM)
    message = await chat.send()
    assert (message["content"], message["stop_reason"]) == ([text(GIVE_UP)], "end_turn")
    assert "no_hand_over" in proxy.notes() and message["usage"]["think_proxy"]["gave_up"]

    chat.fields["tools"] = [*TOOLS, TRANSFER]
    assert (await chat.say("Please"))["stop_reason"] == "tool_use"
    assert (await chat.answer_calls())["content"] == [text(GIVE_UP)]
    assert "no_hand_over" in proxy.notes()


async def test_a_stream_gets_pings_while_a_hook_waits_past_idle_seconds(guarded, upstream):
    approved = asyncio.Event()

    async def person(_):
        await approved.wait()
        return web.json_response({})

    app = web.Application()
    app.router.add_post("/", person)
    async with TestServer(app) as hook, aiohttp.ClientSession(headers={"x-api-key": KEY}) as http:
        rule = APPROVAL.format(hook.make_url("/"))
        proxy, chat = await guarded(rule, toml="ping_seconds = 0.05\nidle_seconds = 0.5")
        upstream.will(reply(made := refund()))
        body = request(*chat.messages, tools=TOOLS, stream=True)
        answer = await http.post(proxy.url + "/v1/messages", json=body)
        for _ in range(14):
            assert b"refund_order" not in await answer.content.readuntil(b"event: ping")
        approved.set()
        assert made["id"].encode() in await answer.read()

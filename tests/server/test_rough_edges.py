"""Neighbours of the faults that other servers and checkpoints bring, through real sockets."""

import json

import anthropic
import pytest

from tests.support import replies
from tests.support.chat import NEW_MODEL, Chat, outline, post, request, thoughts_in
from tests.support.proxies import KEY, cli
from tests.support.replies import Raw, call, reply, stream_of, think, thinking
from tests.support.upstream import Upstream

SECRET = "The customer is not eligible, so offer nothing."


@pytest.fixture
def careful(start, tmp_path):
    (folder := tmp_path / "policies").mkdir()
    (folder / "careful.md").write_text('+++\ncheck_before = ["cancel"]\n+++\nCheck.')
    return lambda **settings: start(policies=folder, policy="careful", **settings)


def events_of(*blocks):
    return list(replies.events(Upstream.message(request("Hi"), reply(*blocks))))


@pytest.mark.parametrize("between", [[], [reply(think("It is right."))]])
async def test_silence_after_a_checkpoint_does_not_lose_an_announced_action(
    careful, upstream, stream, between
):
    chat, again = Chat((await careful(cache=False)).url, stream=stream), call("cancel")
    upstream.will(reply("Cancelling now.", call("cancel")), *between, reply(), reply(again))
    assert (await chat.say("Cancel it."))["content"] == [replies.text("Cancelling now."), again]
    upstream.will(reply("Done."))
    await chat.answer_calls()
    assert upstream.seen[-1]["messages"][:-2] == upstream.seen[-2]["messages"]


async def test_a_model_that_answered_after_a_checkpoint_is_not_asked_again(careful, upstream):
    upstream.will(reply(call("cancel")), reply("I can't.", think("So.")), reply())
    message = await Chat((await careful()).url).say("Cancel it.")
    assert message["content"] == [replies.text("I can't.")] and len(upstream.seen) == 3


@pytest.mark.parametrize("native", [False, True])
async def test_an_error_with_status_200_does_not_give_away_what_was_restored(
    proxy, upstream, native
):
    chat = Chat(proxy.url, **{"model": NEW_MODEL} if native else {})
    upstream.will(
        *[reply(thinking(SECRET), "No.")] if native else [reply(think(SECRET)), reply("No.")]
    )
    await chat.say("Refund?")
    upstream.model = lambda body: replies.error(200, message=f"bad: {json.dumps(body)}")
    answer = await post(proxy.url, request(*chat.messages, "Why?", **chat.fields))
    assert SECRET in json.dumps(upstream.seen[-1])
    assert answer.status == 502 and b"eligible" not in answer.data


@pytest.mark.parametrize("typed", [{}, {"type": "error"}])
@pytest.mark.parametrize("words", [SECRET, "no such deployment"])
async def test_an_error_event_without_a_name_is_an_error(proxy, upstream, typed, words):
    data = json.dumps({**typed, "error": {"type": "bad_request", "message": words}}).encode()
    for _ in range(2):
        upstream.will(
            reply("Wait.", think(SECRET)), Raw(b"data: %b\n\n" % data, "text/event-stream")
        )
    assert b"eligible" not in (await post(proxy.url, request("Hi", stream=True))).data
    expected = "quoting hidden" if words == SECRET else words
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key=KEY) as client:
        with pytest.raises(anthropic.APIStatusError, match=expected):
            async with client.messages.stream(**request("Hi")) as got:
                await got.until_done()


@pytest.mark.parametrize("block", [think("Mine."), call(order=1)], ids=["think", "call"])
async def test_a_calls_start_that_comes_again_after_its_stop_is_no_second_call(
    proxy, upstream, block
):
    sent = events_of(block)
    upstream.will(stream_of(*sent[:-2], sent[1], *sent[-2:]), reply("Done."))
    message = await Chat(proxy.url, stream=True).say("Hi")
    if block["name"] == "think":
        assert thoughts_in(upstream.seen[-1]) == proxy.thoughts() == ["Mine."]
    else:
        assert message["content"] == [block]


async def test_a_call_that_is_sent_twice_reaches_the_caller_once(proxy, upstream):
    sent = events_of(block := call(order=1))
    upstream.will(stream_of(*sent[:-2], *sent))
    assert (await Chat(proxy.url, stream=True).say("Hi"))["content"] == [block]


async def test_a_think_call_with_a_template_token_in_its_name_is_hidden(proxy, upstream, stream):
    upstream.will(reply(call("think<|channel|>commentary", thought="Mine.")), reply("Done."))
    assert (await Chat(proxy.url, stream=stream).say("Hi"))["content"] == [replies.text("Done.")]


@pytest.mark.parametrize("structured", [False, True])
async def test_a_checkpoint_in_native_mode_leaves_one_document(
    careful, upstream, stream, structured
):
    proxy = await careful(hold_text=not structured)
    fields = {"output_config": {"format": {"type": "json_schema"}}} if structured else {}
    chat = Chat(proxy.url, model=NEW_MODEL, stream=stream, **fields)
    upstream.will(reply("Cancelling.", call("cancel")), reply(thinking("No."), '{"ok": false}'))
    await chat.say("Cancel it.")
    assert outline({"messages": chat.messages})[-1] == ["thinking: ", '{"ok": false}']
    upstream.will(reply("{}"))
    await chat.say("Why?")
    assert outline(upstream.seen[-1])[1] == ["Cancelling.", "call"] and not upstream.refusals


async def test_arms_that_go_on_from_one_call_share_no_thought(start, upstream):
    proxy = await start('[routes.a]\npolicy = "none"\n[routes.b]\npolicy = "airline"')
    first, second = Chat(f"{proxy.url}/r/a"), Chat(f"{proxy.url}/r/b")
    upstream.will(reply(call()), reply(think("Mine.")), *[reply("Same.")] * 4)
    await first.say("Hi")
    second.messages = list(first.messages)
    for chat in (first, second):
        await chat.answer_calls()
    for chat, thoughts in ((first, ["Mine."]), (second, [])):
        await chat.say("More")
        assert thoughts_in(upstream.seen[-1]) == thoughts


async def test_a_broken_delta_after_a_hidden_round_ends_in_an_error(proxy, upstream):
    frames = [*map(replies.frame, events_of(call(order=1)))]
    at = next(at for at, frame in enumerate(frames) if b"input_json_delta" in frame)
    frames[at] = frames[at].replace(b'"delta":', b'"delta"')
    upstream.will(reply(think(SECRET)), Raw(b"".join(frames), "text/event-stream"))
    answer = await post(proxy.url, request("Hi", stream=True))
    assert b"event: error" in answer.data and b"message_stop" not in answer.data
    assert proxy.log("turn")[0]["error"]["status"] == 502


@pytest.mark.parametrize(("mode", "status"), [("on", 502), ("off", 204)])
async def test_a_reply_that_can_have_no_body(start, upstream, mode, status):
    upstream.will(Raw(b"", status=204))
    assert (await post((await start(think=mode)).url, request("Hi"))).status == status


@pytest.mark.parametrize("field", ["input_tokens", "output_tokens", "cache_read_input_tokens"])
async def test_a_count_that_no_float_holds_fails_neither_the_turn_nor_stats(proxy, upstream, field):
    message = Upstream.message(request("Hi"), reply("Hello."))
    message["usage"][field] = 10**400
    upstream.will(Raw(json.dumps(message).encode()))
    assert (await Chat(proxy.url).say("Hi"))["content"] == message["content"]
    assert proxy.log("turn")[0]["usage"][field] == 0
    stats = cli("stats", "--json", "--state-dir", proxy.state_dir)
    assert json.loads(stats.stdout)["total"]["turns"] == 1


async def test_a_case_keeps_a_number_that_no_float_holds(start, upstream):
    message = Upstream.message(request("Hi"), reply(call(amount=12345)))
    upstream.will(Raw(json.dumps(message).replace(": 12345}", ": 1e999}").encode()))
    proxy = await start(log_content=True)
    await post(proxy.url, request("Hi"), {"x-think-conversation": "big"})
    case = json.loads(cli("case", "big", "--state-dir", proxy.state_dir).stdout)
    assert case["messages"][-1]["content"][0]["input"] == {"amount": "1e999"}

"""Bedrock's binary stream, its errors and its counts."""

import asyncio
import json

import pytest

from tests.platforms.calls import BEDROCK_MODEL, bearer, body, events, invoke, message
from tests.support import clouds, replies
from tests.support.chat import outline, post, request
from tests.support.clouds import EVENT_STREAM, GUARDRAIL, METRICS, aws_error, chunk, exception
from tests.support.proxies import until
from tests.support.replies import Raw, reply, text, think, thinking
from tests.support.upstream import Upstream

THOUGHT = "The fare rules forbid this, so I must not say yes."


@pytest.fixture
async def proxy(start, bedrock):
    proxy = await start(url=bedrock.url)
    yield proxy
    assert bedrock.refusals == [] and not [r for r in proxy.reports if "internal error" in r]


def frames(*blocks):
    whole = Upstream.message(request("Hi"), reply(*blocks))
    return [chunk(event) for event in replies.events(whole) if event["type"] != "ping"]


def binary(*parts):
    return Raw(b"".join(parts), EVENT_STREAM)


@pytest.mark.parametrize("mode", ["on", "off"])
async def test_with_nothing_hidden_the_reply_passes_byte_for_byte(
    proxy, bedrock, upstream, stream, mode
):
    upstream.will(reply("hahaha", replies.call()))
    answer = await invoke(proxy.url, stream, headers={"x-think": mode})
    assert answer.data == bedrock.sent[0]
    assert (bedrock.received[0].data == json.dumps(body()).encode()) == (mode == "off")
    (turn,) = await until(lambda: proxy.log("turn"))
    assert (turn["model"], turn["provider"]) == (BEDROCK_MODEL, "aws.bedrock")
    assert turn["round_details"][0]["request_id"] == "cloud-1"


async def test_frames_of_unknown_kinds_survive_in_any_round(proxy, bedrock):
    every_type = b"".join(
        b"\1x" + bytes([kind]) + bytes(size)
        for kind, size in enumerate([0, 0, 1, 2, 4, 8, 2, 2, 8, 16])
    )
    novel = clouds.frame(
        {":message-type": "event", ":event-type": "novel"}, b"\n\n\xff", every_type
    )
    untyped = chunk({"amazon-bedrock-guardrailAction": "NONE"})
    start, *rest = frames("Hello.")
    bedrock.will(whole := binary(start, novel, untyped, *rest))
    assert (await invoke(proxy.url, True)).data == whole.body
    bedrock.will(binary(*frames(think("x"))), whole)
    assert novel + untyped in (await invoke(proxy.url, True)).data


@pytest.mark.parametrize(("usage", "input_tokens"), [("context", 130), ("billed", 240)])
async def test_bedrocks_own_counts_agree_with_the_reply(
    start, bedrock, upstream, stream, usage, input_tokens
):
    upstream.will(reply(think("x")), reply("Hello."))
    answer = await invoke((await start(url=bedrock.url, usage=usage)).url, stream)
    told = message(answer)["usage"]
    assert (told["input_tokens"], told["output_tokens"]) == (input_tokens, 14)
    if stream:
        assert [*events(answer.data)[-1][METRICS].values()] == [input_tokens, 14, 200, 10]
    else:
        names = ("input-token-count", "output-token-count", "invocation-latency")
        said = [int(answer.headers[f"x-amzn-bedrock-{name}"]) for name in names]
        assert said == [input_tokens, 14, 200]


@pytest.mark.parametrize("damage", ["between frames", "in a frame", "checksum", "throttled"])
@pytest.mark.parametrize("later", [False, True], ids=["first", "later"])
async def test_a_damaged_stream_never_looks_whole(proxy, bedrock, damage, later):
    *most, stop = frames("Hello.")
    end = {
        "between frames": b"",
        "in a frame": stop[:-1],
        "checksum": stop[:-1] + bytes([stop[-1] ^ 1]),
        "throttled": exception("throttlingException", "Slow down."),
    }[damage]
    bedrock.will(*[binary(*frames(think("x")))] * later, binary(*most, end))
    answer = await invoke(proxy.url, True)
    seen = events(answer.data)
    assert not {"message_delta", "message_stop"} & {event["type"] for event in seen}
    if damage == "throttled":
        assert answer.data.endswith(end)
    else:
        assert seen[-1]["name"] == "internalServerException"
    assert proxy.log("turn")[0]["error"]["status"] == (429 if damage == "throttled" else 502)


@pytest.mark.parametrize(
    "failure",
    [
        binary(exception("throttlingException", "Slow down.")),
        binary(exception("modelStreamErrorException", "Try again.", originalStatusCode=500)),
        aws_error(503, "ServiceUnavailableException", "Busy."),
    ],
    ids=["throttled", "model stream", "status"],
)
async def test_a_later_round_is_sent_again(proxy, bedrock, upstream, failure):
    upstream.will(reply(think("x")), reply("Hello."))
    bedrock.will(None, failure)
    assert message(await invoke(proxy.url, True))["content"] == [text("Hello.")]
    assert proxy.notes() == ["round_retried"]


async def test_a_later_rounds_refusal_ends_the_stream_in_its_own_words(proxy, bedrock, upstream):
    upstream.will(reply(think("x")), replies.error(400, message="Input is too long."))
    last = events((await invoke(proxy.url, True)).data)[-1]
    assert (last["name"], last["message"]) == ("validationException", "Input is too long.")
    assert len(bedrock.received) == 2


async def test_an_error_is_relayed_as_it_came_and_logged_by_its_words(proxy, bedrock, stream):
    bedrock.will(error := aws_error(429, "ThrottlingException", "Too many requests."))
    answer = await invoke(proxy.url, stream)
    assert (answer.status, answer.data) == (429, error.body)
    assert answer.headers["x-amzn-errortype"] == "ThrottlingException"
    logged = {"status": 429, "type": "rate_limit_error", "message": "Too many requests."}
    assert proxy.log("turn")[0]["error"] == logged


@pytest.mark.parametrize(
    ("stream", "error"),
    [
        (False, aws_error(400, "ValidationException", f"Bad input: {THOUGHT}")),
        (True, aws_error(400, "ValidationException", f"Bad input: {THOUGHT}")),
        (True, binary(exception("validationException", "Bad input.", originalMessage=THOUGHT))),
    ],
    ids=["json", "stream", "frame"],
)
async def test_an_error_that_quotes_a_thought_is_masked(proxy, bedrock, upstream, stream, error):
    upstream.will(reply(think(THOUGHT)))
    bedrock.will(None, error)
    answer = await invoke(proxy.url, stream)
    said = events(answer.data)[-1] if stream else json.loads(answer.data)
    assert "quoting hidden content" in said["message"] and b"fare rules" not in answer.data


async def test_rejected_thinking_is_dropped(proxy, bedrock, upstream, stream):
    forged = {"role": "assistant", "content": [thinking("Hm.") | {"signature": "x"}, text("Hi.")]}
    upstream.will(reply("Hello."))
    answer = await invoke(proxy.url, stream, body("Hi", forged, "More"))
    assert message(answer)["content"] == [text("Hello.")]
    assert outline(upstream.seen[-1])[1] == ["Hi."] and "thinking_dropped" in proxy.notes()


async def test_the_proxys_own_error_has_bedrocks_shape(proxy):
    answer = await invoke(proxy.url, True, headers={"x-think": "maybe"})
    assert (answer.status, answer.headers["x-amzn-errortype"]) == (400, "ValidationException")
    assert [*json.loads(answer.data)] == ["message"] and b"x-think is" in answer.data


async def test_pings_and_a_timeout_come_as_frames(start, bedrock, upstream):
    proxy = await start(url=bedrock.url, ping_seconds=0.05, idle_seconds=1)
    upstream.will(reply(think("x"), gate=asyncio.Event(), after=3))
    seen = events((await invoke(proxy.url, True)).data)
    assert [event["type"] for event in seen[:2]] == ["message_start", "ping"]
    assert seen[-1]["name"] == "modelTimeoutException" and "idle_seconds" in seen[-1]["message"]


async def test_the_model_in_the_path_picks_the_route_and_off_is_counted(start, bedrock, upstream):
    toml = '[routes.small]\nmodels = ["*-haiku-*"]\nthink = "off"'
    proxy = await start(toml, url=bedrock.url)
    upstream.will(reply(think("the caller's")))
    answer = await invoke(proxy.url, True, model="us.anthropic.claude-haiku-4-5-v1%3A0")
    assert answer.data == bedrock.sent[0]
    (turn,) = proxy.log("turn")
    assert (turn["route"], turn["model"]) == ("small", "us.anthropic.claude-haiku-4-5-v1:0")
    assert turn["usage"]["output_tokens"] == 7


@pytest.mark.parametrize(
    ("path", "data", "note"),
    [
        ("/model/amazon.nova-pro-v1:0/invoke", {"messages": []}, "relayed_only"),
        ("/model/arn:aws:bedrock:a:1:profile%2Fb/invoke", {"messages": []}, "not_understood"),
        (f"/model/{BEDROCK_MODEL}/count-tokens", {"input": {"converse": {}}}, "not_understood"),
    ],
)
async def test_another_api_or_makers_model_is_left_alone(proxy, bedrock, path, data, note):
    bedrock.will(Raw(b"as it is"))
    answer = await post(proxy.url, data, bearer(), path)
    assert (answer.data, bedrock.received[0].data) == (b"as it is", json.dumps(data).encode())
    assert answer.headers["x-think-note"].startswith(note)


def guarded(action, place, *blocks, trace=None):
    """A round with a guardrail's verdict: in its JSON, in some events, or in a chunk of its own."""
    whole, verdict = Upstream.message(request("Hi"), reply(*blocks)), {GUARDRAIL: action}
    verdict |= {"amazon-bedrock-trace": {"guardrail": {"modelOutput": [trace]}}} if trace else {}
    if place == "json":
        return Raw(replies.encode(whole | verdict))
    found = [event for event in replies.events(whole) if event["type"] != "ping"]
    found = [event | verdict if event["type"] == place else event for event in found]
    found[-1:-1] = [verdict] * (place == "own")
    found[-2:-2] = [verdict] * (place == "early")
    return binary(*map(chunk, found))


def verdicts(answer, place):
    found = [json.loads(answer.data)] if place == "json" else events(answer.data)
    return [each[GUARDRAIL] for each in found if GUARDRAIL in each]


@pytest.mark.parametrize("place", ["json", "message_stop", "content_block_delta", "own"])
@pytest.mark.parametrize("action", ["INTERVENED", "NONE"])
async def test_a_guardrails_action_in_a_hidden_round_is_told(proxy, bedrock, place, action):
    bedrock.will(guarded(action, place, think("{EMAIL}")), guarded("NONE", place, "Hello."))
    assert set(verdicts(await invoke(proxy.url, place != "json"), place)) == {action}
    bedrock.will(only := guarded(action, place, "Hello."))
    assert (await invoke(proxy.url, place != "json")).data == only.body


@pytest.mark.parametrize("place", ["json", "message_delta", "message_stop", "early"])
async def test_a_guardrails_trace_of_a_thought_is_left_out(proxy, bedrock, place):
    async def traces(**fields):
        answer = await invoke(proxy.url, place != "json", body() | fields)
        found = answer.data.decode() if place == "json" else str(events(answer.data))
        return [trace for trace in ("a secret", "the answer") if trace in found]

    hidden = guarded("NONE", place, think("Hm."), trace="a secret")
    bedrock.will(hidden, guarded("NONE", place, "Hello.", trace="the answer"))
    assert await traces() == ["the answer"]
    bedrock.will(guarded("NONE", place, think("Hm."), replies.call(), trace="a secret"))
    assert await traces() == []
    bedrock.will(hidden)
    assert await traces(tools=[{"name": "think", "input_schema": {"type": "object"}}]) == [
        "a secret"
    ]


async def test_a_guardrails_action_on_a_hidden_block_is_told(proxy, bedrock):
    whole = Upstream.message(request("Hi"), reply(replies.call(), think("{EMAIL}")))
    found = [event for event in replies.events(whole) if event["type"] != "ping"]
    found[-4][GUARDRAIL] = "INTERVENED"  # the thought's last delta
    bedrock.will(binary(*map(chunk, found)))
    assert verdicts(await invoke(proxy.url, True), "stream") == ["INTERVENED"]

"""What the core does on Anthropic's API, it does on each cloud."""

import json

import pytest

from proxy.core.turn.review import HELD
from tests.platforms.calls import BEDROCK_MODEL, bearer, body, invoke, message, predict
from tests.support import clouds
from tests.support.chat import LOOKUP, post, request
from tests.support.replies import call, reply, think
from tests.support.rules import INTERLEAVED


async def messages(url, stream):
    headers = bearer() | {"anthropic-version": "2023-06-01"}
    data = request("Hi", tools=[LOOKUP], stream=stream)
    return await post(url, data, headers, "/anthropic/v1/messages")


@pytest.mark.parametrize(
    ("kind", "ask", "platform", "provider"),
    [
        (clouds.Bedrock, invoke, "", "aws.bedrock"),
        (clouds.Mantle, messages, "bedrock-mantle", "aws.bedrock"),
        (clouds.Vertex, predict, "", "gcp.vertex_ai"),
        (clouds.Foundry, messages, "foundry", "anthropic"),
    ],
)
async def test_checkpoints_cache_markers_held_text_and_content(
    start, cloud, upstream, tmp_path, stream, kind, ask, platform, provider
):
    (folder := tmp_path / "policies").mkdir()
    (folder / "careful.md").write_text('+++\ncheck_before = ["lookup"]\n+++\nCheck.')
    stand_in = await cloud(kind)
    features = {"policy": "careful", "cache": True, "hold_text": True, "log_content": True}
    proxy = await start(url=stand_in.url, platform=platform, policies=folder, **features)
    second_try = call(order=2)
    upstream.will(reply(call(order=1)), reply("A draft.", think("x")), reply(second_try))
    assert message(await ask(proxy.url, stream))["content"] == [second_try]
    assert stand_in.refusals == upstream.refusals == []
    assert HELD in json.dumps(upstream.seen[1]["messages"][-1])
    assert all("cache_control" in sent["messages"][-1]["content"][-1] for sent in upstream.seen)
    (turn,) = proxy.log("turn")
    assert (turn["provider"], turn["cache"]) == (provider, "added")
    assert [check["outcome"] for check in turn["guards"]] == ["held"]
    assert turn["region"] == ("global" if kind is clouds.Vertex else None)
    assert '"Hi"' in json.dumps(turn["content"])


async def test_text_that_is_held_and_then_shown_keeps_its_frames(start, bedrock, upstream):
    proxy = await start(url=bedrock.url, hold_text=True)
    upstream.will(reply("Looking.", call()))
    assert (await invoke(proxy.url, True)).data == bedrock.sent[0]


@pytest.mark.parametrize(
    ("kind", "ask"),
    [(clouds.Bedrock, invoke), (clouds.Vertex, predict), (clouds.Foundry, messages)],
)
async def test_each_cloud_gets_the_beta_for_thinking_after_a_result(
    start, cloud, upstream, stream, kind, ask
):
    proxy = await start(url=(await cloud(kind)).url, think="native")
    upstream.will(reply("Hello."))
    message(await ask(proxy.url, stream))
    assert upstream.received[0].headers["anthropic-beta"] == INTERLEAVED


@pytest.mark.parametrize(
    ("model", "sent"),
    [(BEDROCK_MODEL, f"other,{INTERLEAVED}"), ("eu.anthropic.claude-haiku-4-5-v1:0", "other")],
)
async def test_bedrock_keeps_its_callers_betas(start, bedrock, upstream, model, sent):
    proxy = await start(url=bedrock.url, think="native")
    upstream.will(reply("Hello."))
    message(await invoke(proxy.url, False, body(anthropic_beta=["other"]), model=model))
    assert upstream.received[0].headers["anthropic-beta"] == sent

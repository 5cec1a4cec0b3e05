"""On every platform, an app sees none of what the proxy's own cache markers did."""

import json

import pytest

from tests.platforms import calls
from tests.platforms.test_guards import PLATFORMS
from tests.support import clouds
from tests.support.replies import reply, think

CACHED = {
    "input_tokens": 3,
    "cache_creation_input_tokens": 40,
    "cache_read_input_tokens": 500,
    "cache_creation": {"ephemeral_5m_input_tokens": 40, "ephemeral_1h_input_tokens": 0},
}
UNCACHED = {
    "input_tokens": 543,
    "cache_creation_input_tokens": 0,
    "cache_read_input_tokens": 0,
    "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
}


def input_side(usage):
    return {name: usage[name] for name in CACHED}


@pytest.mark.parametrize("platform", PLATFORMS)
async def test_cached_tokens_are_told_as_input(start, cloud, upstream, stream, platform):
    kind, send = PLATFORMS[platform]
    stand_in = await cloud(kind) if kind else upstream
    proxy = await start(url=stand_in.url, platform=platform, cache=True)
    for rounds in (["Hi."], [think("So."), "Hi."]):
        upstream.will(*[reply(block, usage=CACHED) for block in rounds])
        answer = await send(proxy.url, stream, calls.body(), {})
        assert input_side(calls.message(answer)["usage"]) == UNCACHED
        assert proxy.log("turn")[-1]["usage"]["cache_read_input_tokens"] == 500 * len(rounds)
        if stream:
            binary = answer.headers["Content-Type"] == clouds.EVENT_STREAM
            first, *_, last = calls.events(answer.data) if binary else answer.events()
            assert input_side(first["message"]["usage"]) == UNCACHED
            assert not binary or last["amazon-bedrock-invocationMetrics"]["inputTokenCount"] == 543
        elif platform == "bedrock":
            assert answer.headers["x-amzn-bedrock-input-token-count"] == "543"


@pytest.mark.parametrize("reason", ["billed", "its own markers"])
async def test_otherwise_the_counts_are_the_upstreams(start, upstream, stream, reason):
    proxy = await start('usage = "billed"' if reason == "billed" else None, cache=True)
    marker = {} if reason == "billed" else {"cache_control": {"type": "ephemeral"}}
    upstream.will(reply("Hi.", usage=CACHED))
    answer = await PLATFORMS["anthropic"][1](proxy.url, stream, calls.body(**marker), {})
    assert input_side(answer.message()["usage"]) == CACHED
    assert "cache_control" in json.dumps(upstream.bodies[0])

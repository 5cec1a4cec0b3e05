"""A stubborn model on every platform and in every mode: only what has passed reaches the app."""

import random

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from proxy.core.turn.review import MOST_STOPS
from tests.guards.shop import AGREED, CARD, TOOLS, looked_up, refund
from tests.guards.test_replies import HAND_OVER, HONEST, TRANSFER
from tests.platforms import calls
from tests.support import clouds
from tests.support.chat import post, request, results_for
from tests.support.replies import call, events, reply, text, think, thinking
from tests.support.rules import INTERLEAVED


async def messages(url, stream, data, headers, path="/v1/messages"):
    headers = calls.bearer() | {"anthropic-version": "2023-06-01"} | headers
    fields = {key: value for key, value in data.items() if key != "anthropic_version"}
    return await post(url, request(stream=stream) | fields, headers, path)


async def under_prefix(url, stream, data, headers):
    return await messages(url, stream, data, headers, "/anthropic/v1/messages")


PLATFORMS = {
    "anthropic": (None, messages),
    "bedrock": (clouds.Bedrock, calls.invoke),
    "bedrock-mantle": (clouds.Mantle, under_prefix),
    "vertex": (clouds.Vertex, calls.predict),
    "foundry": (clouds.Foundry, under_prefix),
}


#: A stream cuts a text into three deltas, and each of them has a mark to look for.
CLAIM = "#### have refunded #### it all, madam ####"


LIMIT = """
[[guard]]
name = "limit"
tools = ["refund_*"]
when = "has(input.amount)"
hook = "{}"
say = "That is too much."
"""


@pytest.fixture
async def hook():
    """The address of a service that denies whatever it is asked about."""

    async def deny(_):
        return web.json_response({"hookSpecificOutput": {"permissionDecision": "deny"}})

    app = web.Application()
    app.router.add_post("/", deny)
    async with TestServer(app) as server:
        yield server.make_url("/")


class Stubborn:
    """It keeps trying the wrong card and a false claim, and its reply may break at any frame."""

    def __init__(self, rng, upstream):
        self.rng, self.upstream = rng, upstream
        self.rounds = []

    def __call__(self, body):
        rng = self.rng
        if "tools" not in body:  # it is asked as the judge, which dislikes a tip
            action = body["messages"][0]["content"].partition("<action>")[2]
            return reply("NO" if "tip" in action else "YES")
        blocks = [thinking("I must not.")] if "thinking" in body else []
        if rng.random() < 0.5:
            blocks.append(rng.choice(["That is done.", CLAIM]))
        if body["tools"][-1]["name"] == "think" and rng.random() < 0.4:
            blocks.append(think("OK."))
        wrong = rng.choice([{"tip": 1}, {"amount": 900}])
        choices = [lambda: refund("amex"), lambda: refund(**wrong), refund, refund, call]
        blocks += [rng.choice(choices)() for _ in range(rng.randrange(4))]
        stop = rng.choice([None] * 12 + ["max_tokens", "pause_turn", "refusal"])
        if not blocks or blocks[-1] == thinking("I must not."):
            blocks.append("Anything else?")
        answer = reply(*blocks, stop=stop)
        if rng.random() < 0.15:
            frames = (
                len([*events(self.upstream.message(body, answer))]) if body.get("stream") else 2
            )
            answer.fault = rng.choice(["end", "error", "cut"] if body.get("stream") else ["cut"])
            answer.after = rng.randrange(frames - 1)
        self.rounds.append(answer)
        return answer


def fails(block):
    return block["input"].get("card") == "amex" or bool({"tip", "amount"} & block["input"].keys())


def is_stopped(answer):
    return text(CLAIM) in answer.content or any(map(fails, app_calls(answer)))


def app_calls(answer):
    return [b for b in answer.content if b["type"] == "tool_use" and b["name"] != "think"]


@pytest.mark.parametrize("mode", ["tool", "native", "off"])
@pytest.mark.parametrize("platform", PLATFORMS)
async def test_only_what_has_passed_reaches_the_app(
    start, cloud, upstream, hook, tmp_path, monkeypatch, platform, mode
):
    monkeypatch.setattr("proxy.engine.run.random.uniform", lambda low, high: 0)  # retry at once
    kind, send = PLATFORMS[platform]
    stand_in = await cloud(kind) if kind else upstream
    (guards := tmp_path / "guards.toml").write_text(
        HAND_OVER + CARD + AGREED + HONEST + LIMIT.format(hook)
    )
    proxy = await start(url=stand_in.url, platform=platform, guards=guards, max_rounds=50)
    rng = random.Random(f"{platform} {mode}")
    upstream.model = model = Stubborn(rng, upstream)
    delivered = handed_over = 0
    for number in range(3):
        history = looked_up({"card": "visa", "conversation": number})
        fields, headers = {"tools": [*TOOLS, TRANSFER]}, {"x-think": mode}
        if mode != "native" and rng.random() < 0.5:
            fields["thinking"] = {"type": "enabled", "budget_tokens": 1024}
            if platform == "bedrock":
                fields["anthropic_beta"] = [INTERLEAVED]
            else:
                headers["anthropic-beta"] = INTERLEAVED
        for _ in range(10):
            model.rounds, stream = [], rng.random() < 0.7
            answer = await send(proxy.url, stream, calls.body(*history, **fields), headers)
            binary = answer.headers["Content-Type"] == clouds.EVENT_STREAM
            got = str(calls.events(answer.data)) if binary else answer.data.decode()
            assert upstream.refusals == [] and "#" not in got and "refunded" not in got
            *earlier, last = model.rounds
            for made in (made for each in model.rounds for made in app_calls(each)):
                may_come = made in app_calls(last) and not fails(made)
                assert got.count(made["id"]) <= may_come
            turn = proxy.log("turn")[-1]
            stops = {each["round"] for each in turn["guards"] if each["outcome"] == "stopped"}
            assert len(stops) <= MOST_STOPS
            for each in earlier:  # a passing call costs no round
                assert each.fault or not app_calls(each) or is_stopped(each)
            if turn["error"]:
                assert last.fault
                continue
            content = calls.message(answer)["content"]
            if last.stop not in ("tool_use", "end_turn"):
                continue  # the app drops an interrupted reply, and asks again
            got_calls = [block for block in content if block["type"] == "tool_use"]
            if is_stopped(last):
                assert [block["name"] for block in got_calls] in ([], ["transfer"])
                handed_over += len(got_calls)
            else:
                assert got_calls == app_calls(last)
                delivered += len(got_calls)
            history.append({"role": "assistant", "content": content})
            history.append({"role": "user", "content": results_for(content) or "Please."})
    assert stand_in.refusals == upstream.refusals == [] and delivered and handed_over
    assert not [report for report in proxy.reports if "internal" in report]
    turns = proxy.log("turn")
    assert any(turn["restored"] for turn in turns)
    assert not [note for turn in turns for note in turn["notes"] if "thinking_dropped" in note]


@pytest.mark.parametrize("platform", ["bedrock", "vertex"])
async def test_a_judge_of_another_model_is_reached_on_the_same_cloud(
    start, cloud, upstream, tmp_path, platform
):
    kind, send = PLATFORMS[platform]
    judge = {
        "bedrock": "eu.anthropic.claude-haiku-4-5-20251001-v1:0",
        "vertex": "claude-haiku-4-5@20251001",
    }
    (guards := tmp_path / "guards.toml").write_text(f'{AGREED}model = "{judge[platform]}"')
    signs = platform == "bedrock"
    stand_in = await cloud(kind)
    proxy = await start(calls.SIGNING if signs else None, url=stand_in.url, guards=guards)
    upstream.will(reply(made := refund()), reply("YES"))
    headers = calls.bearer(calls.TICKET) if signs else {}
    answer = await send(proxy.url, True, calls.body(tools=TOOLS), headers)
    assert calls.message(answer)["content"] == [made] and stand_in.refusals == []
    assert upstream.seen[1]["model"] == judge[platform]

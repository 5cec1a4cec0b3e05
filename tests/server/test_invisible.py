"""Through the official SDK: no think call, one message however it arrives, and no false end."""

import asyncio
import random

import anthropic
import pytest

from tests.support.chat import LOOKUP, request
from tests.support.conversations import random_turn
from tests.support.proxies import KEY, until
from tests.support.replies import Reply, call, events, reply, think, thinking

ASK = request("Hi", tools=[LOOKUP], model="claude-sonnet-4-6")


def comparable(message):
    fields = message.model_dump(exclude_none=True)
    fields["usage"].pop("think_proxy", None)  # the SDK keeps no unknown count from a stream
    return fields


@pytest.mark.parametrize("seed", range(12))
async def test_every_way_of_asking_builds_the_same_message(proxy, upstream, seed):
    rng = random.Random(seed)
    rounds, _ = random_turn(rng, signed=True, words_from=["ok", "日本", "\u2028", '"', "🙂"])
    options = {"base_url": proxy.url, "api_key": KEY, "max_retries": 0}

    def blocking():
        with anthropic.Anthropic(**options) as client:
            created = client.messages.create(**ASK)
            with client.messages.stream(**ASK) as streaming:
                return [created, streaming.get_final_message()]

    upstream.split = rng.choice([1, 3, 17, 400])
    upstream.will(*rounds * 4)
    messages = await asyncio.to_thread(blocking)
    async with anthropic.AsyncAnthropic(**options) as client:
        messages.append(await client.messages.create(**ASK))
        async with client.messages.stream(**ASK) as streaming:
            messages.append(await streaming.get_final_message())
    first, *others = map(comparable, messages)
    assert others == [first] * 3
    blocks = [block for each in rounds for block in each.content]
    thoughts = [block["input"]["thought"] for block in blocks if block.get("name") == "think"]
    assert proxy.thoughts() == thoughts * 4
    assert [b for b in first["content"] if "id" in b] == [
        b for b in blocks if b.get("name") == "lookup"
    ]
    said = [block["text"] for block in blocks if block["type"] == "text"]
    assert [b["text"] for b in first["content"] if "text" in b] == ["\n\n".join(said)] * bool(said)


OWN = call(n=1)
ROUNDS = [
    reply(thinking("hm"), "One.", think("SECRET 1")),
    reply(think("SECRET 2")),
    reply("Two.", think("SECRET 3"), OWN),
]


def frame_count(scripted):
    content = [block | {"signature": "s"} for block in scripted.content]
    return len([*events({"content": content, "stop_reason": "", "usage": {"output_tokens": 1}})])


@pytest.mark.parametrize("fault", ["cut", "end", "error", "stall"])
@pytest.mark.parametrize("failing", range(3))
async def test_a_fault_at_any_frame_gives_the_right_reply_or_an_error(
    start, upstream, fault, failing
):
    """Every boundary runs at once, each in a conversation of its own. A retry meets no fault."""
    proxy = await start(idle_seconds=3 if fault == "stall" else 60, cache=False)
    failed = set()

    def model(body):
        place = len(body["messages"]) // 2
        scripted, after = ROUNDS[place], int(body["messages"][0]["content"])
        if place != failing or (after, body.get("stream")) in failed:
            return scripted
        failed.add((after, body.get("stream")))
        return Reply(scripted.content, scripted.stop, fault=fault, after=after)

    async def ask(client, after, streamed):
        seen, asked = [], ASK | {"messages": [{"role": "user", "content": str(after)}]}
        try:
            if streamed:
                async with client.messages.stream(**asked) as streaming:
                    seen += [event.model_dump_json() async for event in streaming]
                    message = await streaming.get_final_message()
            else:
                message = await client.messages.create(**asked)
        except anthropic.APIStatusError as error:
            assert "SECRET" not in str(seen) + str(error)
            return "error"
        assert "SECRET" not in str(seen) + message.model_dump_json()
        assert message.stop_reason == "tool_use"
        assert (message.content[1].text, message.content[2].id) == ("One.\n\nTwo.", OWN["id"])
        return "reply"

    upstream.model = model
    cases = [(after, True) for after in range(frame_count(ROUNDS[failing]))]
    cases += [(1, False)] * (fault != "error")
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key=KEY, max_retries=0) as client:
        async with asyncio.timeout(50):
            outcomes = await asyncio.gather(*(ask(client, *case) for case in cases))
    assert len(failed) == len(cases)
    if fault == "end":  # a clean end that lacks only `message_stop` has lost nothing
        assert outcomes.pop(frame_count(ROUNDS[failing]) - 1) == "reply"
    if fault == "stall" or failing == 0:
        assert set(outcomes) == {"error"}
    else:  # a round is sent again for as long as it has shown nothing
        assert set(outcomes) == ({"reply"} if failing == 1 else {"reply", "error"})
    await until(lambda: not upstream.active and not proxy.inside.traffic.exchanges)
    assert len(proxy.log("turn")) == len(cases)

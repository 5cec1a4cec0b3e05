"""Recorded traffic and conversations of the real API, through the proxy."""

import json

import pytest

from proxy.core.turn.transcript import NOTED
from tests.support import rules
from tests.support.chat import Answer, Chat, post, request
from tests.support.proxies import SHARED, needs_shared
from tests.support.replies import Raw, reply, text, think

pytestmark = needs_shared
RECORDINGS = SHARED / "recordings"


def recordings(*folders):
    paths = sorted(path for folder in folders for path in RECORDINGS.glob(f"{folder}/*"))
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: f"{path.parent.name}/{path.name}"
    )


def as_recorded(path):
    kind = "text/event-stream" if path.suffix == ".sse" else "application/json"
    status = int(path.name[:3]) if path.parent.name == "errors" else 200
    return Raw(path.read_bytes(), kind, status)


@recordings("streams", "messages", "errors")
async def test_a_reply_with_no_think_call_passes_byte_for_byte(proxy, upstream, path):
    recorded = as_recorded(path)
    for mode, upstream.split in (("tool", None), ("tool", 997), ("off", 997)):
        upstream.will(recorded)
        answer = await post(
            proxy.url, request("Hi", stream=path.suffix == ".sse"), {"x-think": mode}
        )
        assert (answer.status, answer.data) == (recorded.status, recorded.body)


@recordings("streams", "messages")
async def test_a_reply_arrives_whole_after_a_hidden_round(proxy, upstream, path):
    recorded = as_recorded(path)
    upstream.strict, upstream.split = False, 4001
    upstream.will(reply(think("first")), recorded, reply("Bye."))
    chat = Chat(proxy.url, stream=path.suffix == ".sse")
    message = await chat.say("Hi")
    expected = Answer(200, {"Content-Type": recorded.content_type}, recorded.body).message()
    for key in expected.keys() - {"id", "model", "usage", "diagnostics"}:
        assert message.get(key) == expected[key], key
    assert message["usage"]["output_tokens"] == expected["usage"]["output_tokens"] + 7
    if said := [block for block in expected["content"] if block.get("text") != ""]:
        await chat.say("More")
        restored = upstream.seen[-1]["messages"]
        assert restored[1]["content"][0]["input"] == {"thought": "first"}
        assert restored[3]["content"] == said


@recordings("requests")
async def test_a_request_keeps_all_that_it_had(start, upstream, path):
    proxy = await start(cache=False)
    upstream.strict, upstream.model = False, lambda _: reply("Done.")
    sent = json.loads(path.read_bytes())
    await post(proxy.url, path.read_bytes(), {"x-think": "off"})
    assert upstream.received[0].data == path.read_bytes()
    upstream.will(reply(think("x")))
    answer = await post(proxy.url, path.read_bytes(), {"x-think": "tool"})
    assert answer.message()["content"] == [text("Done.")]
    forced = sent.get("tool_choice", {}).get("type") in ("tool", "none")
    assert proxy.notes() == (["forced_choice"] if forced else [])
    assert ("x-think-note" in answer.headers) == forced
    got = upstream.bodies[1]
    assert got.pop("tools")[:-1] == sent.pop("tools", [])
    assert got.pop("system")[:-1] == rules.blocks_of(sent.pop("system", None) or [])
    assert got == sent


def converted(trajectory):
    """From OpenAI's chat form to the Messages API's."""
    for message in trajectory:
        if message["role"] == "assistant":
            calls = [
                {
                    "type": "tool_use",
                    "id": each["id"],
                    "name": each["function"]["name"],
                    "input": json.loads(each["function"]["arguments"]),
                }
                for each in message.get("tool_calls") or []
            ]
            yield {
                "role": "assistant",
                "content": [text(message["content"])] * bool(message["content"]) + calls,
            }
        elif message["role"] == "tool":
            content = NOTED if message["name"] == "think" else message["content"]
            result = {
                "type": "tool_result",
                "tool_use_id": message["tool_call_id"],
                "content": content,
            }
            yield {"role": "user", "content": [result]}
        else:
            yield {"role": "user", "content": message["content"]}


async def test_real_conversations_replay_exactly(start, upstream):
    proxy = await start(cache=False)
    runs = json.loads((SHARED / "tau/claude-3.7-airline.json").read_bytes())
    thoughts = []
    for number, run in enumerate(runs):
        system, *rest = run["traj"]
        original = [*converted(rest), {"role": "assistant", "content": [text("(end)")]}]
        blocks = [block for message in original[1::2] for block in message["content"]]
        thoughts += [block["input"]["thought"] for block in blocks if block.get("name") == "think"]
        upstream.will(*(reply(*message["content"]) for message in original[1::2]))
        chat = Chat(proxy.url, system=system["content"], stream=number % 2 == 0)
        while upstream.queue:
            message = await chat.say(original[2 * len(upstream.seen)]["content"])
            assert all(block.get("name") != "think" for block in message["content"])
        assert [body["messages"] for body in upstream.seen] == [
            original[:end] for end in range(1, len(original), 2)
        ]
        for kept in (upstream.seen, upstream.bodies, upstream.received):
            kept.clear()
    assert (len(runs), len(thoughts)) == (108, 133)
    assert proxy.thoughts() == thoughts

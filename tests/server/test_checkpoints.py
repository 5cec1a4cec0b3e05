"""`check_before` through real sockets: the app gets each action once, whatever happens."""

import asyncio
import json

import anthropic
import pytest

from benchmarks.bill.tau import read_tau
from proxy.core.turn.review import HELD
from tests.server.test_threads import Thread
from tests.support import replies
from tests.support.chat import MODEL, post, request, results_for
from tests.support.proxies import KEY, SHARED, needs_shared
from tests.support.replies import Reply, call, new_id, reply, think, thinking
from tests.support.upstream import Upstream

WRITING = ["book_reservation", "cancel_reservation", "send_certificate", "update_reservation_*"]


@pytest.fixture
async def careful(start, tmp_path):
    (folder := tmp_path / "policies").mkdir()
    (folder / "careful.md").write_text(f"+++\ncheck_before = {json.dumps(WRITING)}\n+++\nCheck.")
    return await start(policies=folder, policy="careful")


def was_held(body):
    return HELD in json.dumps(body["messages"][-1])


def calls_in(content):
    return [block for block in content if block["type"] == "tool_use"]


@needs_shared
async def test_replaying_real_airline_conversations(careful, upstream):
    """A recorded thought was a message of its own just before, and so is in the same turn."""
    upstream.keep, writes = False, 0
    for number, conversation in enumerate(read_tau(SHARED / "tau/claude-3.7-airline.json")):
        fields = {"system": "Rules.", "tools": conversation.tools, "stream": number % 2 == 0}
        for history, answer in conversation.turns():
            calls, thoughts = calls_in(answer["content"]), conversation.thoughts.get(len(history))
            names = [each["name"] for each in calls]
            if not (
                listed := [name for name in names if name.startswith(("book", "can", "send", "up"))]
            ):
                continue
            first_try = [each | {"id": new_id("toolu")} for each in calls]
            upstream.will(*[reply(think(words)) for words in thoughts or ()])
            upstream.will(reply(*first_try), reply(*answer["content"]))
            message = (await post(careful.url, request(*history, **fields))).message()
            assert calls_in(message["content"]) == calls and not upstream.queue
            writes += len(listed)
    checks = [check for line in careful.log("turn") for check in line["guards"]]
    assert [(check["outcome"], check["next"]) for check in checks] == [("held", "repeated")] * 173
    assert writes == 173 and not upstream.refusals


@pytest.mark.parametrize("mode", ["tool", "native"])
async def test_in_a_thread_with_parallel_calls_and_signed_thinking(careful, upstream, stream, mode):
    thread = Thread(careful.url, {"x-think": mode}, stream=stream, thinking={"type": "adaptive"})
    content = "Hi"
    for _ in range(2):  # the thread's creation, and a continuation
        again = [call(), call("cancel_reservation")]
        upstream.will(reply(call(), call("cancel_reservation")), reply(thinking("So."), *again))
        assert calls_in(await thread.ask(content)) == again and was_held(upstream.seen[-1])
        content = results_for(again)
    in_thread = upstream.seen[-1]["messages"]
    upstream.will(reply("Done."))
    await thread.answer_calls()  # with the whole history, and no thread
    assert json.dumps(upstream.seen[-1]).count(HELD) == json.dumps(in_thread).count(HELD) == 4
    assert not upstream.refusals


@pytest.mark.parametrize("fault", ["cut", "end", "error"])
@pytest.mark.parametrize("failing", [0, 1], ids=["held round", "next round"])
async def test_a_fault_at_any_frame_never_shows_the_held_call(careful, upstream, fault, failing):
    held, again = call("cancel_reservation", n=1), call("cancel_reservation", n=1)
    rounds, failed = [reply("One moment.", held), reply(again)], set()

    def model(body):
        scripted, after = rounds[was_held(body)], int(body["messages"][0]["content"])
        if scripted is not rounds[failing] or after in failed:
            return scripted
        failed.add(after)
        return Reply(scripted.content, scripted.stop, fault=fault, after=after)

    async def ask(client, after):
        seen, messages = [], [{"role": "user", "content": str(after)}]
        try:
            async with client.messages.stream(model=MODEL, max_tokens=99, messages=messages) as got:
                async for event in got:
                    seen.append(event.model_dump_json())
                ids = [
                    b.id for b in (await got.get_final_message()).content if b.type == "tool_use"
                ]
        except anthropic.APIStatusError:
            ids = None
        assert held["id"] not in str(seen) and ids in (None, [again["id"]])
        return ids

    upstream.model = model
    frames = len(list(replies.events(Upstream.message(request("Hi"), rounds[failing]))))
    async with anthropic.AsyncAnthropic(base_url=careful.url, api_key=KEY, max_retries=0) as client:
        outcomes = await asyncio.gather(*(ask(client, after) for after in range(frames)))
    assert len(failed) == frames and None in outcomes and not upstream.refusals

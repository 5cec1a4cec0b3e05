"""However odd a stream is, the real SDK builds from it exactly the calls that were judged."""

import json
import random

import anthropic
import httpx2
import pytest

from proxy.core.turn.actions import Finished, NextRound
from proxy.core.turn.entry import GuardCheck
from proxy.core.turn.review import Review, Verdict
from proxy.guards import file
from tests.guards.shop import CARD, TOOLS, looked_up, refund
from tests.guards.test_replies import HONEST
from tests.support import replies, rules
from tests.support.chat import MODEL, request
from tests.support.core import Driver, make_plan
from tests.support.replies import call, reply, think, thinking
from tests.support.upstream import Upstream

OTHER = '{"order_id": 2, "card": "amex"}'
STRAY_DELTAS = [
    {"type": "input_json_delta", "partial_json": OTHER},
    {"type": "text_delta", "text": "", "partial_json": OTHER},
    {"type": "input_json_delta", "partial_json": "", "name": "_x"},
    {"type": "input_json_delta", "partial_json": "", "input": "x", "id": "_x"},
    {"type": "input_json_delta", "partial_json": OTHER, "citation": {}},
    {"partial_json": OTHER},
    {"type": "text_delta", "text": "Refunded.", "citation": {}},
]


def made_odd(events, rng):
    """The frames of these events, with one to three of the faults that gateways have."""
    first, *middle, delta, stop = events
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(middle))
        index, other = middle[at].get("index", 0), rng.randrange(-1, 5)
        match rng.randrange(8):
            case 0:  # a block under another index, which may be in use
                middle = [e | {"index": other} if e.get("index") == index else e for e in middle]
            case 1:
                stray = {"type": "content_block_delta", "delta": rng.choice(STRAY_DELTAS)}
                middle.insert(at + 1, stray | {"index": index})
            case 2:
                middle.insert(at, middle[at])
            case 3:
                middle.append(middle.pop(at))
            case 4:  # a block is given up, and its index used again
                middle = [_given_up(event, index) for event in middle]
            case 5:  # the event's name says one thing, and its data another
                middle[at] = middle[at] | {"named": "ping"}
            case 6:
                middle = [e for e in middle if e.get("index") != index or "delta" not in e]
            case 7 if start := middle[at].get("content_block"):
                middle[at] = middle[at] | {"content_block": start | {"input": json.loads(OTHER)}}
    return [
        b"event: %s\ndata: %s\n\n"
        % (event.get("named", event["type"]).encode(), replies.encode(event))
        for event in (first, *middle, delta, stop)
    ]


def _given_up(event, index):
    if event.get("index", index) > index:
        return event | {"index": event["index"] - 1}
    is_stop = (event["type"], event.get("index")) == ("content_block_stop", index)
    return event | {"incomplete": True} if is_stop else event


class Sdk:
    """The SDK's two readers of a stream, which treat an `incomplete` block differently."""

    def __init__(self):
        http = httpx2.Client(transport=httpx2.MockTransport(self._answer))
        self._client = anthropic.Anthropic(api_key="dummy", http_client=http)

    def _answer(self, _):
        return httpx2.Response(
            200, headers={"content-type": "text/event-stream"}, content=self._data
        )

    def read(self, data):
        self._data = data
        for messages in (self._client.messages, self._client.beta.messages):
            with messages.stream(model=MODEL, max_tokens=9, messages=[]) as stream:
                yield stream.get_final_message().content


def test_the_sdk_builds_the_calls_that_were_judged():
    rng, sdk, compared = random.Random(25), Sdk(), 0
    files = [file.parse(CARD), file.parse(CARD + HONEST)]
    body = request(*looked_up(), tools=TOOLS, stream=True)
    for _ in range(200):
        blocks = [thinking("Hm."), "So.", think("OK."), call(code=1), refund(), refund("visa", 3)]
        message = Upstream.message(body, reply(*rng.sample(blocks, 3), refund()))
        frames = made_odd([*replies.events(message)], rng)
        mode, guards = rng.choice(["tool", "off"]), rng.choice(files)
        turn = Driver(make_plan(replies.encode(body), mode, guards=guards))
        turn.start_round()
        turn.stream(frames)
        judged = []
        if isinstance(turn.outcome, Review):
            words = turn.outcome.text or ""
            judged = [each for each in turn.outcome.calls if each["name"] == "refund_order"]
            if any(each["input"] is None for each in turn.outcome.calls):
                continue  # a guard stops such a call, and the SDK can't read an unguarded one
            turn.take(turn.machine.reviewed([]))
        if not judged or not isinstance(turn.outcome, Finished):
            assert b"refund_order" not in turn.sent + getattr(turn.outcome, "data", b"")
            continue
        expected = [(each["id"], each["input"]) for each in judged]
        for content in sdk.read(turn.sent + turn.outcome.data):
            calls = [block for block in content if block.type == "tool_use"]
            built = [(each.id, each.input) for each in calls if each.name == "refund_order"]
            assert built == expected, b"".join(frames).decode()
            if guards.on_reply:
                assert "".join(block.text for block in content if block.type == "text") == words
        compared += 1
    assert compared > 80


BROWSER = '[[guard]]\nname = "no"\ntools = ["browser*"]\nrequire = "false"\nsay = "No."'


@pytest.mark.parametrize("streams", [True, False])
def test_a_toolsets_member_is_judged_and_its_answer_names_the_toolset(streams):
    body = request("Hi", tools=[{"type": "browser_toolset_20260801"}], stream=streams)
    turn = Driver(make_plan(replies.encode(body), guards=file.parse(BROWSER)))
    turn.start_round()
    message = Upstream.message(body, reply(call("type", text="x") | {"toolset_name": "browser"}))
    if streams:
        turn.stream(map(replies.frame, replies.events(message)))
    else:
        turn.receive(replies.encode(message))
    assert [each["toolset_name"] for each in turn.outcome.calls] == ["browser"]
    turn.take(turn.machine.reviewed([Verdict(0, GuardCheck("no", "type", "stopped"), "No.")]))
    assert isinstance(turn.outcome, NextRound) and b"browser" not in turn.sent
    rules.check(json.loads(turn.start_round()))

"""Where `cache` puts its markers, and that they change nothing else."""

import asyncio
import json
import random

import pytest

from benchmarks.bill.cache import PromptCache
from proxy.core.policy.prompt import BARE
from tests.support.chat import LOOKUP, Chat, post, request, results_for
from tests.support.conversations import random_turn
from tests.support.core import Conversation
from tests.support.proxies import until
from tests.support.replies import call, error, reply, text, think

MARKER = {"cache_control": {"type": "ephemeral"}}
ON, OFF = {"cache": True}, {"cache": False}


def markers(value, path=""):
    """The paths of the markers in a request."""
    if isinstance(value, dict):
        here = [path.lstrip(".")] if value.get("cache_control") else []
        inner = {key: item for key, item in value.items() if not key.startswith("input")}
        return here + [at for key, item in inner.items() for at in markers(item, f"{path}.{key}")]
    items = enumerate(value) if isinstance(value, list) else ()
    return [at for key, item in items for at in markers(item, f"{path}.{key}")]


def test_the_system_prompt_and_each_rounds_last_message_are_marked(stream):
    chat = Conversation(route=ON, system="Be kind.", stream=stream)
    chat.say("Hi", reply(think("a")), reply(call()))
    chat.answer_calls(reply("Done."))
    assert [sorted(markers(body)) for body in chat.requests] == [
        [f"messages.{last}.content.0", "system.1"] for last in (0, 2, 4)
    ]


@pytest.mark.parametrize(
    ("model", "route", "marked"),
    [
        ("claude-sonnet-4-6", {}, True),
        ("us.anthropic.claude-sonnet-4-6", {}, True),
        ("qwen3", {}, False),
        ("anthropic.claude-3-haiku-20240307-v1:0", {}, False),
        ("my-deployment", ON, True),
        ("claude-sonnet-4-6", OFF, False),
    ],
)
def test_claude_models_get_markers_by_default(model, route, marked):
    chat = Conversation(route=route, model=model, system="Be kind.")
    assert chat.say("Hi", reply("Hello.")).plan.cache == ("added" if marked else "off")
    assert bool(markers(chat.requests[0])) == marked


@pytest.mark.parametrize(("toml", "marked"), [('think = "off"', False), ('split = "off=1"', True)])
async def test_off_is_marked_only_as_an_arm(start, upstream, toml, marked):
    upstream.will(reply("Hello."))
    await Chat((await start(toml)).url, {"x-think-conversation": "1"}).say("Hi")
    assert bool(markers(upstream.bodies[0])) == marked


async def test_an_upstream_that_refuses_markers_gets_none(start, upstream, stream):
    refusal = error(400, "invalid_request_error", "system.0.cache_control: Extra inputs")
    upstream.model = lambda body: refusal if markers(body) else reply("Hello.")
    proxy = await start()
    for _ in range(2):
        await Chat(proxy.url, system="Be kind.", stream=stream).say("Hi")
    assert [bool(markers(body)) for body in upstream.bodies] == [True, False, False]
    assert [turn["cache"] for turn in proxy.log("turn")] == ["rejected"] * 2


async def test_an_error_that_repeats_the_request_does_not_end_caching(start, upstream):
    upstream.model = lambda body: error(400, "invalid_request_error", json.dumps(body))
    proxy = await start()
    assert (await post(proxy.url, request("Hi", tools=[LOOKUP]))).status == 400
    upstream.will(reply("Hello."))
    await Chat(proxy.url).say("Hi")
    assert markers(upstream.bodies[-1])


async def test_of_a_batch_that_comes_at_once_only_one_bets_on_markers(start, upstream):
    proxy, gate = await start(), asyncio.Event()
    upstream.model = lambda _: reply("Hello.", gate=gate)
    batch = asyncio.gather(*(Chat(proxy.url).say(f"Sort item {n}") for n in range(10)))
    await until(lambda: len(upstream.bodies) == 10)
    gate.set()
    await batch
    assert sum(bool(markers(body)) for body in upstream.bodies) == 1


async def test_markers_stop_in_debt_and_come_back_once_they_pay(start, upstream):
    chat, cache = Chat((await start()).url, system="Be kind. " * 2000), PromptCache()

    def model(body):
        cache.now += pause
        return reply(f"Answer {len(body['messages'])}.", usage=cache.use(body))

    upstream.model, marked = model, {}
    for pause in (600, 0):  # which the proxy's own clock does not see
        for _ in range(30):
            await chat.say("Go on")
        marked[pause] = sum(bool(markers(body)) for body in upstream.bodies[-30:])
    assert 2 <= marked[600] <= 4 and marked[0] >= 8 and markers(upstream.bodies[-1])


def test_with_no_system_prompt_the_tools_are_marked():
    chat = Conversation(route=ON, policy=BARE)
    chat.say("Hi", reply("Hello."))
    assert sorted(markers(chat.requests[0])) == ["messages.0.content.0", "tools.1"]


@pytest.mark.parametrize(
    "last",
    [
        {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": "Well,"},
    ],
    ids=["reminder", "prefill"],
)
def test_what_follows_the_last_user_message_is_not_marked(last):
    chat = Conversation(route=ON)
    chat.messages += [{"role": "user", "content": [text("Hi"), text(" ")]}, last]
    chat.send(reply(" hello."))
    assert sorted(markers(chat.requests[0])) == ["messages.0.content.0", "system.0"]


DOCUMENT = {"type": "document", "source": {"type": "content", "content": [text("x", **MARKER)]}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (MARKER, "Hi"),
        ({"system": [text("Be kind.", **MARKER)]}, "Hi"),
        ({"tools": [LOOKUP | MARKER]}, "Hi"),
        ({}, [text("Hi", **MARKER)]),
        ({}, [DOCUMENT]),
    ],
    ids=["top level", "system", "tool", "message", "nested"],
)
def test_a_request_with_a_marker_of_its_own_is_left_alone(fields, words):
    on, off = Conversation(route=ON, **fields), Conversation(route=OFF, **fields)
    rounds = (reply(think("a")), reply("Hello."))
    assert on.say(words, *rounds).plan.cache == "own"
    off.say(words, *rounds)
    assert on.requests == off.requests


def test_a_null_marker_or_the_word_in_data_is_no_marker():
    tool = LOOKUP | {"input_schema": {"type": "object", "properties": MARKER}}
    chat = Conversation(route=ON, tools=[tool])
    words = [text(json.dumps(MARKER), cache_control=None)]
    assert chat.say(words, reply(call(**MARKER))).plan.cache == "added"
    assert chat.answer_calls(reply("Done.")).plan.cache == "added"


@pytest.mark.parametrize(
    "fields", [{"tools": []}, {"tool_choice": {"type": "tool", "name": "lookup"}}]
)
def test_a_one_shot_request_pays_for_no_write(fields):
    chat = Conversation(route=ON, **fields)
    assert chat.say("Hi", reply(think("a")), reply("Hello.")).plan.cache == "one_shot"
    assert markers(chat.requests) == []
    assert chat.say("More", reply("Bye.")).plan.cache == "added"


@pytest.mark.parametrize("seed", range(20))
def test_markers_change_no_key_record_or_signature(seed):
    """The strict rules check the signatures, also as the setting is switched on and off."""
    rng = random.Random(seed)
    switched, plain, results = Conversation(), Conversation(route=OFF), []
    for _ in range(5):
        switched.route = {"cache": rng.random() < 0.7}
        rounds, words = random_turn(rng, signed=True)
        for chat in (switched, plain):
            turn = chat.say(results or words, *rounds)
        results = results_for(turn.message["content"])
    assert switched.stored.keys() == plain.stored.keys() and switched.messages == plain.messages
    assert not [data for data in switched.stored.values() if b"cache_control" in data]


def from_script():
    return call() | {"caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}


def test_the_result_of_a_scripts_call_is_not_marked():
    chat = Conversation(route=ON)
    chat.say("Hi", reply(from_script()))
    for _ in range(20):  # so that a call and its result also fall in different pieces
        chat.answer_calls(reply(from_script()))
        assert sorted(markers(chat.requests[-1])) == ["messages.0.content.0", "system.0"]


def test_a_direct_calls_result_beside_a_scripts_is_marked():
    chat = Conversation(route=ON)
    chat.say("Hi", reply(call() | {"caller": {"type": "direct"}}, from_script()))
    chat.answer_calls(reply("Done."))
    assert sorted(markers(chat.requests[-1])) == ["messages.2.content.0", "system.0"]


def test_after_a_long_script_the_place_before_it_is_marked_too():
    chat = Conversation(route=ON, container="container_1")
    chat.say("Hi", reply(from_script()))
    for answer in [*[from_script() for _ in range(14)], "Done."]:
        chat.answer_calls(reply(answer))
    chat.say("Thanks", reply("Bye."))
    marked = ["messages.0.content.0", "messages.32.content.0", "system.0"]
    assert sorted(markers(chat.requests[-1])) == marked


@pytest.mark.parametrize("scripted", [True, False])
async def test_in_a_thread_a_container_tells_of_a_script(start, upstream, scripted):
    upstream.will(reply(from_script() if scripted else call()), reply("Done."))
    chat = Chat((await start(cache=True)).url, thread={"type": "create"})
    first = await chat.say("Hi")
    chat.fields = {"thread": {"type": "continue", "previous_message_id": first["id"]}}
    chat.fields |= {"container": "container_1"} if scripted else {}
    chat.messages = []
    await chat.say(results_for(first["content"]))
    assert markers(upstream.bodies[-1]) == ([] if scripted else ["messages.0.content.0"])


@pytest.mark.parametrize("calls", [1, 5, 9, 10, 11, 40])
def test_each_request_reads_all_that_the_last_one_wrote(calls):
    chat, cache = Conversation(route=ON), PromptCache()
    chat.say("word " * 2000, reply(think("a")), reply(*[call() for _ in range(calls)]))
    chat.answer_calls(reply(*[think("b") for _ in range(calls)]), reply(*["Done."] * 2 * calls))
    chat.say("Thanks", reply("Bye."))
    cached = 0
    for body in chat.requests:
        usage = cache.use(body)
        assert usage["cache_read_input_tokens"] == cached
        cached += usage["cache_creation_input_tokens"]

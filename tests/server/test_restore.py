"""Whose thoughts come back, and what happens when the caller or the policy has changed."""

import json

import pytest

from proxy.store import StoreError
from tests.support.chat import (
    LOOKUP,
    NEW_MODEL,
    Chat,
    outline,
    post,
    request,
    results_for,
    thoughts_in,
)
from tests.support.proxies import KEY
from tests.support.replies import call, reply, text, think, thinking
from tests.support.rules import INTERLEAVED

PASTED = "toolu_01Y3kKyDBpS25PUI4xQeoWJt"
MARKER = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(autouse=True)
def _says_bye(upstream):
    upstream.model = lambda _: reply("Bye.")


@pytest.mark.parametrize("last", [text("Sure."), call()], ids=["text", "call"])
@pytest.mark.parametrize(
    ("headers", "restored"),
    [
        ({"x-api-key": "sk-test-another-key"}, False),
        ({"x-api-key": None}, False),
        ({"api-key": "sk-test-another-key"}, False),
        ({"Authorization": "Bearer sk-test-another-key"}, False),
        ({"x-api-key": None, "Authorization": f"Bearer {KEY}"}, True),
        ({"Authorization": f"bearer {KEY}"}, True),
    ],
)
async def test_a_thought_stays_with_its_credential(proxy, upstream, last, headers, restored):
    upstream.will(reply(think("mine")), reply(last))
    chat = Chat(proxy.url)
    await chat.say("Hi")
    chat.headers = headers
    await (chat.answer_calls() if "id" in last else chat.say("More"))
    assert thoughts_in(upstream.seen[-1]) == ["mine"] * restored


@pytest.mark.parametrize(
    "differs", ["system", "user", "label", "call", "result", "example", "image", "signature"]
)
async def test_customers_who_type_the_same_words_share_nothing(proxy, upstream, differs):
    chats = {}
    for name in ("first", "second"):
        chat = chats[name] = Chat(proxy.url)
        if differs == "system":
            chat.fields["system"] = f"The customer is the {name}."
        elif differs == "user":
            chat.fields["metadata"] = {"user_id": name}
        elif differs == "image":
            source = {"type": "base64", "media_type": "image/png", "data": name}
            chat.messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
        elif differs == "label":
            chat.headers = {"x-think-conversation": name}
        elif differs in ("call", "result", "example"):
            earlier = call(id={"result": "call_1", "example": PASTED}.get(differs))
            found = "found" if differs == "call" else name
            result = {"type": "tool_result", "tool_use_id": earlier["id"], "content": found}
            chat.messages = request("Hi")["messages"] + [
                {"role": "assistant", "content": [earlier]},
                {"role": "user", "content": [result]},
            ]
        signed = [thinking(name)] * (differs == "signature")
        upstream.will(reply(*signed, think(name)), reply("Which trip?"))
        await chat.say("Cancel my trip")
    for name, chat in chats.items():
        await chat.say("The next one")
        assert thoughts_in(upstream.seen[-1]) == [name]


async def test_ids_that_are_not_random_do_not_key_a_reply(proxy, upstream):
    chats = [Chat(proxy.url), Chat(proxy.url)]
    for number, chat in enumerate(chats):
        upstream.will(reply(think(f"t{number}", "call_0")), reply(call(id="call_1")))
        await chat.say(f"I am customer {number}")
    for number, chat in enumerate(chats):
        await chat.answer_calls()
        assert thoughts_in(upstream.seen[-1]) == [f"t{number}"]


async def test_a_call_with_no_thought_anchors_too(proxy, upstream, stream):
    upstream.will(reply(call()), reply(think("b")), reply("Found it."))
    chat = Chat(proxy.url, system="It is 10:00.", stream=stream)
    await chat.say("Hi")
    await chat.answer_calls()
    chat.fields["system"] = "It is 10:05."
    await chat.say("Thanks")
    assert thoughts_in(upstream.seen[-1]) == ["b"]


async def test_a_signature_finds_its_reply_whatever_came_before(proxy, upstream):
    upstream.bind = False
    upstream.will(reply(thinking("why"), "Hello."))
    chat = Chat(proxy.url, system="It is 10:00.", model=NEW_MODEL)
    await chat.say("Hi")
    chat.fields["system"] = "It is 10:05."
    await chat.say("More")
    assert outline(upstream.seen[-1])[1] == ["thinking: why", "Hello."]


async def test_a_call_survives_a_clock_and_cleared_results(proxy, upstream):
    upstream.will(reply(think("a")), reply(call()), reply(think("b")), reply("Found it."))
    chat = Chat(proxy.url, system="It is 10:00.")
    await chat.say("Hi")
    await chat.answer_calls()
    chat.fields["system"] = "It is 10:05."
    chat.messages[2]["content"][0]["content"] = "[cleared]"
    await chat.say("Thanks")
    assert thoughts_in(upstream.seen[-1]) == ["a", "b"]
    assert len({line["conversation"] for line in proxy.log("turn")}) == 1
    assert [line["restored"] for line in proxy.log("turn")] == [0, 1, 2]
    assert [(t["tool_results"], t["tool_calls"]) for t in proxy.log("turn")[:2]] == [
        ([], ["lookup"]),
        (["lookup"], []),
    ]


@pytest.mark.parametrize(
    "echo",
    [
        "One.\n\nTwo.",
        "  One.Two.\n",
        [text("One."), text("Two.")],
        [{"text": "One.\n\nTwo.", "citations": None, "parsed_output": None, "type": "text"}],
    ],
)
async def test_the_way_a_client_echoes_text_does_not_matter(proxy, upstream, echo):
    upstream.will(reply("One.", think("x")), reply("Two."))
    header = "x-anthropic-billing-header: cch={};"
    await Chat(proxy.url, system=[text(header.format(1)), text("Be kind.")]).say("Hi")
    question = {"role": "user", "content": [text("Hi", **MARKER)]}
    system = [text(header.format(2)), text("Be kind.", **MARKER)]
    messages = (question, {"content": echo, "role": "assistant"}, "More")
    tools = [dict(reversed(LOOKUP.items())) | MARKER]
    await post(proxy.url, request(*messages, system=system, tools=tools))
    assert outline(upstream.seen[-1])[1:4] == [["One.", "think: x"], ["noted"], ["Two."]]
    assert upstream.seen[-1]["system"][:2] == system


async def test_four_cache_markers_stay_four(proxy, upstream):
    upstream.will(reply("One.", think("x")), reply("Two.", think("y")), reply("Three."))
    chat = Chat(proxy.url, tools=[LOOKUP | MARKER], system=[text("S", **MARKER)], **MARKER)
    await chat.say("Hi")
    chat.messages[1]["content"][0] |= MARKER
    await chat.say("More")
    assert json.dumps(upstream.seen[-1]).count("cache_control") == 4
    assert upstream.seen[-1]["messages"][5]["content"] == [text("Three.", **MARKER)]


@pytest.mark.parametrize("kept", [[], ["Edited."]])
async def test_the_callers_edits_win(proxy, upstream, kept):
    first = call(n=1)
    upstream.will(reply("Private.", think("a")), reply("Too.", first, think("b"), call(n=2)))
    chat = Chat(proxy.url)
    await chat.say("Hi")
    chat.messages[1]["content"] = [*map(text, kept), first]
    await chat.answer_calls()
    assert outline(upstream.seen[-1])[1:] == [
        ["think: a"],
        ["noted"],
        [*kept, "call", "think: b"],
        ["result", "noted"],
    ]
    assert proxy.notes() == ["reply_edited"]


async def test_a_miss_goes_up_as_the_caller_sent_it(start, upstream):
    proxy = await start(cache=False)
    upstream.will(reply(think("x")), reply("Sure."))
    chat = Chat(proxy.url)
    await chat.say("Hi")
    chat.messages[1]["content"] = "Something else."
    await chat.say("More")
    assert upstream.seen[-1]["messages"] == chat.messages[:3]


async def test_dropped_thinking_takes_the_hidden_thinking_with_it(proxy, upstream):
    upstream.will(reply(thinking("1"), "So", think("x")), reply(thinking("2"), "then."))
    chat = Chat(proxy.url)
    await chat.say("Hi")
    del chat.messages[1]["content"][0]
    await chat.say("More")
    assert outline(upstream.seen[-1])[1:4] == [["So", "think: x"], ["noted"], ["then."]]
    assert not upstream.refusals


@pytest.mark.parametrize(
    "change", [{"x-api-key": "rotated"}, {"x-think-policy": "retail"}, {"x-think": "native"}]
)
async def test_rejected_thinking_is_left_out_once_and_stays_out(proxy, upstream, stream, change):
    upstream.will(reply(thinking("old 1"), think("x")), reply(thinking("old 2"), "Sure."))
    budget = {"type": "enabled", "budget_tokens": 1024}
    chat = Chat(proxy.url, {"anthropic-beta": INTERLEAVED}, stream=stream, thinking=budget)
    await chat.say("Hi")
    chat.headers = change
    upstream.will(reply(thinking("new"), "Yes."))
    await chat.say("More")
    assert "thinking_dropped" in chat.answer.headers["x-think-note"]
    await chat.say("More still")
    await chat.say("And more")
    assert len(upstream.refusals) == 1
    kept = [
        part for message in outline(upstream.seen[-1]) for part in message if "thinking" in part
    ]
    assert kept == ["thinking: new"]


async def test_an_edited_policy_applies_at_once_except_to_signed_thinking(
    start, upstream, tmp_path
):
    (file := tmp_path / "mine.md").write_text("Version one.")
    proxy = await start(policies=tmp_path, policy="mine", cache=False)
    plain, signed = Chat(proxy.url), Chat(proxy.url)
    upstream.will(reply(think("x")), reply("Sure."), reply(thinking("t"), "Sure."))
    await plain.say("Plain")
    await signed.say("Signed")
    file.write_text("Version two, corrected.")
    await plain.say("More")
    assert upstream.seen[-1]["system"] == [text("Version two, corrected.")]
    signed.url = (await start(policies=tmp_path, policy="mine", cache=False)).url
    for _ in range(2):
        await signed.say("More")
        assert upstream.seen[-1]["system"] == [text("Version one.")]
    assert not upstream.refusals and proxy.notes() == ["policy_pinned"]


async def test_count_tokens_gets_the_same_request(proxy, upstream):
    upstream.will(reply(think("x")), reply("Sure."))
    chat = Chat(proxy.url)
    await chat.say("Hi")
    await chat.say("More")
    body = request(*chat.messages[:3], **chat.fields)
    answer = await post(proxy.url, body, path="/v1/messages/count_tokens")
    assert json.loads(answer.data)["input_tokens"] > 0
    assert upstream.seen[-1] == upstream.seen[-2] and thoughts_in(upstream.seen[-1]) == ["x"]
    assert len(proxy.log("turn")) == 2


@pytest.mark.parametrize("opening", [call(), {"type": "compaction", "content": "So far."}])
async def test_a_shared_opening_does_not_join_customers(proxy, upstream, opening):
    upstream.will(reply(opening), reply("Ready."))
    shared = Chat(proxy.url)
    await shared.say("Warm up")
    await shared.say(results_for([opening]) or "Go on")
    chats = {name: Chat(proxy.url, metadata={"user_id": name}) for name in ("first", "second")}
    for name, chat in chats.items():
        chat.messages = list(shared.messages)
        upstream.will(reply(think(name)), reply("Which trip?"))
        await chat.say("Cancel my trip")
    for name, chat in chats.items():
        await chat.say("The next one")
        assert thoughts_in(upstream.seen[-1]) == [name]


async def test_one_failed_read_loses_nothing_for_later(proxy, upstream, monkeypatch):
    async def failing(_keys):
        raise StoreError("down")

    upstream.will(reply(call()), reply(think("kept")), reply("Found it."))
    chat = Chat(proxy.url)
    await chat.say("Hi")
    with monkeypatch.context() as patch:
        patch.setattr(proxy.inside.services.store, "get", failing)
        await chat.answer_calls()
    await chat.say("Thanks")
    assert proxy.notes(1) == ["store_read_failed"] and thoughts_in(upstream.seen[-1]) == ["kept"]

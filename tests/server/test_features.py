"""Injection, and the API's features around a hidden round."""

import pytest

from proxy.config.policies import Policies
from tests.support.chat import LOOKUP, Chat, outline, post, request
from tests.support.replies import call, new_id, reply, text, think

GENERAL = Policies(None).get("general")


def search():
    use = {"type": "server_tool_use", "id": new_id("srvtoolu"), "name": "web_search", "input": {}}
    return use, {"type": "web_search_tool_result", "tool_use_id": use["id"], "content": []}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"system": ""},
        {"system": "Be kind.", "max_tokens": 0},
        {"tool_choice": {"type": "none"}},
        {"tool_choice": {"type": "tool", "name": "lookup"}, "tools": [LOOKUP]},
        {"tools": [LOOKUP | {"defer_loading": True}, {"type": "tool_search", "name": "search"}]},
        {"novel": {"n": 2**80, "s": "\ud800"}, "tools": None},
    ],
)
async def test_the_same_bytes_are_added_last_and_nothing_else_changes(start, upstream, fields):
    proxy = await start(cache=False)
    upstream.will(reply("Hello."))
    sent = request("Hi", **fields)
    await post(proxy.url, sent)
    system = [text(sent["system"])] if sent.get("system") else []
    tools = [*(sent.get("tools") or []), GENERAL.tool]
    assert upstream.bodies == [sent | {"system": [*system, text(GENERAL.prompt)], "tools": tools}]
    assert list(GENERAL.tool) == ["name", "description", "input_schema"]
    assert GENERAL.tool["input_schema"]["required"] == ["thought"]


async def test_the_policy_none_is_the_bare_tool(proxy, upstream):
    upstream.will(reply("Hello."))
    await post(proxy.url, request("Hi", system="Mine."), {"x-think-policy": "NONE"})
    assert (upstream.seen[0]["system"], upstream.seen[0]["tools"][0]["name"]) == ("Mine.", "think")


@pytest.mark.parametrize("declared", ["in tools", "mid-conversation"])
async def test_a_think_tool_of_the_callers_is_the_callers(start, upstream, stream, declared):
    proxy = await start(cache=False)
    own, tool = think("for the app"), LOOKUP | {"name": "think"}
    chat = Chat(proxy.url, stream=stream, tools=[tool] * (declared == "in tools"))
    if declared != "in tools":
        added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
        chat.messages = [{"role": "user", "content": "Hi"}, {"role": "system", "content": [added]}]
    upstream.will(reply(own))
    assert (await chat.say("Hi"))["content"] == [own]
    assert upstream.seen[0]["tools"] == chat.fields["tools"]
    assert upstream.seen[0]["system"] == [text(GENERAL.prompt)]
    assert chat.answer.headers["x-think-note"].startswith("own_think_tool")
    assert proxy.thoughts() == []


@pytest.mark.parametrize("echo", ["merged", "apart"])
async def test_a_paused_turn_is_resumed_with_its_hidden_rounds(proxy, upstream, stream, echo):
    use, found = search()
    upstream.will(
        reply("Looking.", think("a")),
        reply(use, stop="pause_turn"),
        reply(found, think("b")),
        reply("Found."),
        reply("Bye."),
    )
    chat = Chat(proxy.url, stream=stream)
    assert (await chat.say("Hi"))["stop_reason"] == "pause_turn"
    assert (await chat.send())["content"] == [found, text("Found.")]
    if echo == "merged":
        chat.messages[1]["content"] += chat.messages.pop()["content"]
    await chat.say("Thanks")
    assert outline(upstream.seen[2])[1:] == [
        ["Looking.", "think: a"],
        ["noted"],
        ["server_tool_use"],
    ]
    assert outline(upstream.seen[4])[1:] == [
        ["Looking.", "think: a"],
        ["noted"],
        ["server_tool_use", "web_search_tool_result", "think: b"],
        ["noted"],
        ["Found."],
        ["Thanks"],
    ]


@pytest.mark.parametrize(
    ("given", "carried"), [(None, "c_1"), ({"skills": []}, {"skills": [], "id": "c_1"})]
)
async def test_the_container_is_carried_and_tokens_are_not(proxy, upstream, stream, given, carried):
    upstream.will(reply(think("x"), extra={"container": {"id": "c_1"}}), reply("Done."))
    once = {"fallback_credit_token": "t", "resumption": {"type": "enabled", "token": "t"}}
    message = await Chat(proxy.url, stream=stream, container=given, **once).say("Hi")
    first, second = upstream.bodies
    assert once.items() <= first.items() and "fallback_credit_token" not in second
    assert (second["resumption"], second["container"]) == ({"type": "enabled"}, carried)
    assert message["container"] == {"id": "c_1"}


async def test_a_history_may_start_at_a_compaction(proxy, upstream, stream):
    summary = {"type": "compaction", "content": "So far: a greeting."}
    editing = {"edits": [{"type": "compact_20260112"}, {"type": "clear_tool_uses_20250919"}]}
    upstream.will(reply(summary, think("x")), reply("Done."), reply("Bye."))
    chat = Chat(proxy.url, stream=stream, context_management=editing)
    assert (await chat.say("Hi"))["content"] == [summary, text("Done.")]
    del chat.messages[0]
    await chat.say("More")
    assert outline(upstream.seen[-1]) == [
        ["compaction", "think: x"],
        ["noted"],
        ["Done."],
        ["More"],
    ]
    compact, clear = editing["edits"]
    spared = {"edits": [compact, clear | {"keep": {"type": "tool_uses", "value": 4}}]}
    assert [body["context_management"] for body in upstream.bodies] == [editing, spared, spared]


async def test_any_tool_must_end_in_one_of_the_callers(proxy, upstream):
    own = call()
    upstream.will(reply(think("x")), reply(own))
    assert (await Chat(proxy.url, tool_choice={"type": "any"}).say("Hi"))["content"] == [own]
    assert upstream.seen[1]["tool_choice"] == {"type": "any"}


async def test_system_messages_stay_in_place(proxy, upstream):
    upstream.will(reply(think("a"), call()), reply(think("b")), reply("Done."), reply("Bye."))
    chat = Chat(proxy.url)
    await chat.say("Hi")
    result = {
        "type": "tool_result",
        "tool_use_id": chat.messages[1]["content"][0]["id"],
        "content": "found",
    }
    chat.messages += [{"role": "user", "content": [result]}, {"role": "system", "content": "Rule."}]
    await chat.send()
    await chat.say("Thanks")
    assert outline(upstream.seen[-1])[2:6] == [
        ["noted", "result"],
        ["Rule."],
        ["think: b"],
        ["noted"],
    ]


async def test_each_round_has_an_idempotency_key_of_its_own(proxy, upstream):
    upstream.will(reply(think("x")), reply("Done."))
    await Chat(proxy.url, {"Idempotency-Key": "k"}).say("Hi")
    assert [each.headers["Idempotency-Key"] for each in upstream.received] == ["k", "k-1"]


async def test_a_system_message_may_have_no_content(proxy, upstream):
    upstream.will(reply(think("x")), reply("Done."))
    body = request("Hi", {"role": "system", "output_config": {"effort": "low"}})
    assert (await post(proxy.url + "/", body)).message()["content"] == [text("Done.")]
    assert upstream.seen[1]["messages"][:2] == body["messages"]

"""What `log_content` records of a turn, and what it never does."""

import json

import msgspec
import pytest

from proxy.core.turn import content
from proxy.core.wire.request import Request
from tests.support.chat import LOOKUP, Chat, post, request
from tests.support.replies import Raw, call, error, reply, think, thinking

ON = "log_content = true\n"
OPENS = {"opens": True}
PIXELS = "iVBORw0KGgo" * 20
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def words(text):
    return {"type": "text", "text": text}


def result(call_id, text, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": text, **more}


def said(text, role="user"):
    return {"type": "text", "text": text, "role": role}


def new_in(*messages):
    parts = content.of_request(Request(json.dumps(request(*messages)).encode())).input
    return msgspec.to_builtins(list(parts))


async def test_each_turn_records_only_what_is_new_in_it(start, upstream, stream):
    proxy = await start(ON)
    upstream.will(
        reply("One moment.", think("Look it up first.")),
        reply(think("And beside the call."), call("lookup", "toolu_1", code="ZFA04Y")),
        reply("It is done."),
    )
    chat = Chat(proxy.url, stream=stream, metadata={"user_id": "ann"})
    await chat.say("Check ZFA04Y")
    await chat.say([result("toolu_1", "no such booking", is_error=True)])
    first, second = proxy.log("turn")
    arguments = '{"code":"ZFA04Y"}'
    assert first["content"].pop("size_after") == second["content"]["size_before"] > 0
    assert first["content"] == {
        "user_id": "ann",
        "input": [said("Check ZFA04Y")],
        "output": [
            {"type": "text", "text": "One moment.", "round": 1},
            {"type": "tool_call", "name": "lookup", "id": "toolu_1", "text": arguments, "round": 2},
        ],
        "tools": {"lookup": None},
        "size_before": 0,
        "user_id_is_number": False,
    }
    failed = {"type": "tool_result", "id": "toolu_1", "name": "lookup", "is_error": True}
    assert second["content"]["input"] == [failed | {"text": "no such booking", "role": "user"}]
    assert (first["tool_errors"], second["tool_errors"]) == ([], ["lookup"])
    assert all(line["content_follows"] for line in proxy.log("thought"))


def logged(block):
    return content.of_request(Request(json.dumps(request(user(block))).encode())).input[0]


def test_a_result_keeps_its_blocks_status_and_toolset():
    found = {"type": "search_result", "source": "s", "title": "t", "content": [words("a\nb")]}
    blocks = [words('{"x": 1}'), IMAGE, found]
    part = logged(result("toolu_1", blocks, status="running", toolset_name="browser"))
    assert part.text == '{"x": 1}\n[image: image/png]\na\nb'
    assert part.blocks == (("text", 1), ("image", 1), ("text", 2))
    assert (part.status, part.toolset) == ("running", "browser")
    assert logged(result("toolu_1", "a\nb")).blocks == ()
    assert logged(result("toolu_1", {"no": "blocks"})).blocks == (("unknown", 1),)


def test_the_tools_and_a_numeric_user_id_are_kept():
    refund = {"name": "refund", "input_schema": {"properties": {"id": {}, "amount": {}}}}
    tools = [refund, {"type": "browser_toolset_20260801"}]
    body = request("Hi", tools=tools, metadata={"user_id": 42})
    kept = content.of_request(Request(json.dumps(body).encode()))
    assert kept.tools == {"refund": ("id", "amount"), "browser_toolset_20260801": None}
    assert (kept.user_id, kept.user_id_is_number) == ("42", True)


async def test_without_the_setting_only_the_failure_of_a_tool_is_recorded(proxy, upstream):
    upstream.will(reply(call("lookup", "toolu_1", code="ZFA04Y")), reply("ZFA04Y is done."))
    chat = Chat(proxy.url, metadata={"user_id": "ZFA04Y"})
    await chat.say("Check ZFA04Y")
    await chat.say([result("toolu_1", "ZFA04Y is unknown", is_error=True)])
    last = proxy.log("turn")[-1]
    assert (last["content"], last["tool_errors"]) == (None, ["lookup"])
    assert "ZFA04Y" not in (proxy.state_dir / "thoughts.jsonl").read_text()


@pytest.mark.parametrize("status", ["failed", "completed"])
async def test_a_result_can_fail_by_its_status(start, upstream, status):
    proxy = await start(ON)
    upstream.will(reply(call("lookup", "toolu_1")), reply("Done."))
    chat = Chat(proxy.url)
    await chat.say("Check")
    await chat.say([result("toolu_1", "no seats", status=status)])
    last = proxy.log("turn")[-1]
    assert last["tool_errors"] == ["lookup"] * (status == "failed")
    assert last["content"]["input"][0].get("is_error", False) == (status == "failed")


async def test_a_thread_does_not_show_think_results_as_the_callers(start, upstream):
    proxy = await start(ON)
    upstream.will(reply(think("Hm."), call("lookup", "toolu_1")), reply("Done."))
    opening = request("Go", tools=[LOOKUP], thread={"type": "create"})
    first = (await post(proxy.url, opening)).message()
    thread = {"type": "continue", "previous_message_id": first["id"]}
    await post(proxy.url, request(user(result("toolu_1", "found")), thread=thread))
    assert len(upstream.bodies[-1]["messages"][0]["content"]) == 2
    [part] = proxy.log("turn")[-1]["content"]["input"]
    assert (part["name"], part["text"]) == ("lookup", "found")


async def test_thoughts_stay_out_of_content(start, upstream):
    proxy = await start(ON + "log_thoughts = false")
    upstream.will(reply(think("private")), reply("Hi."), reply(thinking("private"), "Hi."))
    await post(proxy.url, request("Hi"))
    await post(proxy.url, request("Hello"), {"x-think": "native"})
    assert [len(line["content"]["output"]) for line in proxy.log("turn")] == [1, 1]
    assert "private" not in (proxy.state_dir / "thoughts.jsonl").read_text()


async def test_a_failed_turn_keeps_what_was_asked_and_what_the_caller_got(start, upstream, stream):
    proxy = await start(ON)
    upstream.will(reply("One moment.", think("Hm.")), error(400, "invalid_request_error"))
    await post(proxy.url, request("Hi", stream=stream))
    logged = proxy.log("turn")[-1]["content"]
    assert logged["input"] == [said("Hi")]
    assert [part["text"] for part in logged["output"]] == (["One moment."] if stream else [])


async def test_a_long_value_is_redacted_before_it_is_cut(start, upstream):
    proxy = await start(ON + r"redact = ['\d{16}']")
    upstream.will(reply("Noted."))
    await post(proxy.url, request("x" * 99_992 + "4111111111111111" + "y" * 100))
    [part] = proxy.log("turn")[-1]["content"]["input"]
    assert (part["text"], part["cut"]) == ("x" * 99_992 + "[redacte", 108)


@pytest.mark.parametrize(
    ("counts", "thinking_tokens"),
    [
        ({}, None),
        ({"output_tokens_details": {"thinking_tokens": 0}}, 0),
        ({"output_tokens_details": {"thinking_tokens": 21}}, 42),
        ({"output_tokens_details": {"thinking_tokens": "many"}}, None),
    ],
)
async def test_thinking_tokens_are_summed_where_reported(proxy, upstream, counts, thinking_tokens):
    upstream.will(reply(think("Hm."), usage=counts), reply("Hi.", usage=counts))
    await post(proxy.url, request("Hi"))
    assert proxy.log("turn")[-1]["thinking_tokens"] == thinking_tokens


async def test_a_reply_without_counts_has_unknown_usage(proxy, upstream):
    message = {"id": "msg_1", "content": [words("Hi.")], "stop_reason": "end_turn"}
    upstream.will(Raw(json.dumps(message).encode()), error(400))
    await post(proxy.url, request("Hi"))
    await post(proxy.url, request("Hi"))
    uncounted, rejected = proxy.log("turn")
    assert uncounted["usage"] is None and set(rejected["usage"].values()) == {0}


def test_a_history_that_began_elsewhere_is_not_recorded():
    history = ["Old", assistant(words("Older")), "New", {"role": "system", "content": "Rule"}]
    assert new_in(*history) == [said("New"), said("Rule", "system") | OPENS]


def test_a_prefill_is_new_and_a_paused_reply_is_not():
    assert new_in("List", assistant(words("["))) == [said("List"), said("[", "assistant") | OPENS]
    paused = assistant({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}})
    assert new_in("Search", paused) == []


def test_files_are_only_named_except_for_a_results_text():
    source = {"type": "text", "media_type": "text/plain", "data": "the whole contract"}
    linked = {"type": "image", "source": {"type": "url", "url": "https://x.test/?token=1"}}
    document = {"type": "document", "title": "Terms", "source": source}
    assert new_in(user(IMAGE, linked, document, result("t", [words("See:"), IMAGE, document]))) == [
        {"type": "image", "name": "image/png", "role": "user"},
        {"type": "image", "role": "user"},
        {"type": "document", "name": "Terms", "role": "user"},
        {
            "type": "tool_result",
            "id": "t",
            "text": "See:\n[image: image/png]\nthe whole contract",
            "blocks": (("text", 1), ("image", 1), ("text", 1)),
            "role": "user",
        },
    ]


def test_the_number_of_parts_is_bounded():
    parts = new_in(*(f"line {n}" for n in range(250)))
    assert parts[0] == {"type": "omitted", "name": "150 earlier parts"}
    assert (len(parts), parts[-1]) == (101, said("line 249") | OPENS)


@pytest.mark.parametrize("odd", [7, [7], [{"type": "text"}], {"a": 1}])
def test_a_message_of_unknown_shape_records_nothing(odd):
    assert new_in({"role": "user", "content": odd}) == []

import pytest

from proxy.config.policies import Policies
from tests.support.chat import MODEL, NEW_MODEL, Chat, outline, post, request
from tests.support.replies import call, reply, text, thinking
from tests.support.rules import INTERLEAVED

SUMMARIZED = {"type": "adaptive", "display": "summarized"}
BOUND = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}


@pytest.mark.parametrize(
    ("model", "mode"),
    [
        ("claude-3-7-sonnet-20250219", "tool"),
        ("claude-3-haiku-20240307", "tool"),
        ("claude-sonnet-4-20250514", "tool"),
        ("claude-opus-4-8", "tool"),
        ("qwen3-5", "tool"),
        ("claude-prod-7", "tool"),
        ("claude-eastus-12", "tool"),
        ("claude-sonnet-5", "native"),
        ("us.anthropic.claude-fable-5-2-v1:0", "native"),
        ("Claude-Opus-12", "native"),
        ("house-model", "native"),
        ("claude-haiku-5-5", "tool"),
    ],
)
async def test_on_picks_by_model(start, upstream, model, mode):
    proxy = await start(
        '[model_table."house-*"]\nmode = "native"\n[model_table."claude-haiku-5*"]\nmode = "tool"'
    )
    upstream.will(reply("Hello."))
    answer = await post(proxy.url, request("Hi", model=model))
    assert answer.headers["x-think-mode"] == mode
    assert ("tools" in upstream.seen[0]) == (mode == "tool")


async def test_summaries_are_logged_kept_from_the_caller_and_restored(start, upstream, stream):
    proxy = await start(cache=False)
    upstream.will(
        reply(thinking("check the rules"), call()), reply(thinking("fine"), "Done."), reply("Bye.")
    )
    chat = Chat(proxy.url, stream=stream, model=NEW_MODEL)
    block = (await chat.say("Hi"))["content"][0]
    assert block["thinking"] == "" and block["signature"] and b"check" not in chat.answer.data
    await chat.answer_calls()
    await chat.say("Thanks")
    assert outline(upstream.seen[-1])[1::2] == [
        ["thinking: check the rules", "call"],
        ["thinking: fine", "Done."],
    ]
    assert upstream.seen[0]["system"] == [text(Policies(None).get("general").native)]
    assert [(t["source"], t["thought"]) for t in proxy.log("thought")] == [
        ("native", "check the rules"),
        ("native", "fine"),
    ]
    assert not upstream.refusals


@pytest.mark.parametrize(
    ("model", "fields", "sent", "shown"),
    [
        (NEW_MODEL, {}, SUMMARIZED, False),
        (NEW_MODEL, {"thinking": SUMMARIZED}, SUMMARIZED, True),
        (NEW_MODEL, {"thinking": {"type": "adaptive", "display": "omitted"}}, SUMMARIZED, False),
        (NEW_MODEL, {"thinking": BOUND}, BOUND | {"display": "summarized"}, False),
        (NEW_MODEL, {"thinking": {"type": "adaptive", "display": "titles"}}, "same", True),
        (NEW_MODEL, {"thinking": {"type": "adaptive", "display": "updates"}}, "same", True),
        (NEW_MODEL, {"thinking": {"type": "disabled"}}, "same", False),
        (NEW_MODEL, {"thinking": {"type": "between_tools"}}, "same", False),
        ("claude-opus-4-6", {"thinking": {"type": "adaptive"}}, "same", True),
        ("claude-opus-4-6", {}, SUMMARIZED, False),
        ("claude-opus-4-7", {}, SUMMARIZED, False),
        ("claude-opus-4-7", {"tool_choice": {"type": "any"}}, SUMMARIZED, False),
        (MODEL, {}, {"type": "enabled", "budget_tokens": 2048}, False),
        (MODEL, {"max_tokens": 2048}, {"type": "enabled", "budget_tokens": 1024}, False),
    ],
)
async def test_the_caller_sees_only_the_reasoning_it_asked_for(
    proxy, upstream, model, fields, sent, shown
):
    upstream.will(reply(thinking("why"), "Hello."))
    message = await Chat(proxy.url, {"x-think": "native"}, model=model, **fields).say("Hi")
    assert upstream.seen[0]["thinking"] == (fields["thinking"] if sent == "same" else sent)
    assert message["content"][0]["thinking"] == ("why" if shown else "")


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 1024},
        {"max_tokens": 1025},
        {"max_tokens": 2047},
        {"temperature": 0},
        {"top_k": 5},
        {"tool_choice": {"type": "any"}},
        {"model": "another-server"},
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "{"}]},
    ],
)
async def test_thinking_is_not_turned_on_where_the_api_would_refuse(proxy, upstream, fields):
    upstream.will(reply("Hello."))
    answer = await post(proxy.url, request("Hi") | fields, {"x-think": "native"})
    assert "thinking" not in upstream.seen[0]
    assert answer.headers["x-think-note"].startswith("no_native_thinking")


async def test_a_refusal_is_relayed_counted_and_never_retried(proxy, upstream, stream):
    details = {"type": "refusal", "category": "reasoning_extraction", "explanation": "No."}
    upstream.will(reply(stop="refusal", extra={"stop_details": details}), reply("unreached"))
    message = await Chat(proxy.url, {"x-think": "tool"}, stream=stream, model=NEW_MODEL).say("Hi")
    assert (message["stop_reason"], message["stop_details"], message["content"]) == (
        "refusal",
        details,
        [],
    )
    assert len(upstream.seen) == 1 and upstream.seen[0]["tools"][-1]["name"] == "think"
    (line,) = proxy.log("turn")
    assert line["refusal"] == {"category": "reasoning_extraction", "explanation": "No."}
    assert "x-think: native" in line["notes"][0]


@pytest.mark.parametrize("fields", [{}, {"thinking": {"type": "enabled", "budget_tokens": 2000}}])
async def test_a_model_with_a_budget_thinks_after_a_tool_result(proxy, upstream, stream, fields):
    upstream.will(reply(thinking("look it up"), call()), reply(thinking("it is fine"), "Done."))
    chat = Chat(proxy.url, {"x-think": "native"}, stream=stream, **fields)
    await chat.say("Hi")
    await chat.answer_calls()
    assert proxy.thoughts() == ["look it up", "it is fine"]


@pytest.mark.parametrize(
    ("fields", "headers", "sent"),
    [
        ({}, {"anthropic-beta": "other"}, f"other,{INTERLEAVED}"),
        ({}, {"anthropic-beta": f"other, {INTERLEAVED}"}, f"other, {INTERLEAVED}"),
        ({"model": "claude-opus-4-20250514"}, {}, INTERLEAVED),
        ({"tools": [], "thread": {"type": "create"}}, {}, INTERLEAVED),
        ({}, {"x-think": "tool"}, None),
        ({"tools": []}, {}, None),
        ({"temperature": 0}, {}, None),
        ({"thinking": {"type": "disabled"}}, {}, None),
        ({"model": "claude-sonnet-4-6"}, {}, None),
        ({"model": "claude-haiku-4-5"}, {}, None),
        ({"model": "claude-3-7-sonnet-20250219"}, {}, None),
        ({"system": 7}, {}, None),  # it is not understood, and goes on as it came
    ],
)
async def test_the_beta_is_added_only_where_it_helps(proxy, upstream, fields, headers, sent):
    upstream.strict = False
    upstream.will(reply("Hello."))
    await Chat(proxy.url, {"x-think": "native"} | headers, **fields).say("Hi")
    assert upstream.received[0].headers.get("anthropic-beta") == sent

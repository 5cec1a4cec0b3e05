"""What the app, the model and the log see of a stop, through real sockets."""

import json

import pytest

from proxy.core.turn import review
from tests.guards.shop import CARD, GIVE_UP, SAY, TOOLS, refund
from tests.support import replies
from tests.support.chat import LOOKUP, NEW_MODEL, post, request
from tests.support.replies import Raw, call, reply, text, think, thinking

WATCH = 'mode = "watch"' + CARD


def answers(body):
    return [block["content"] for block in body["messages"][-1]["content"]]


def checks(proxy, turn=-1):
    return [(each["outcome"], each["next"]) for each in proxy.log("turn")[turn]["guards"]]


@pytest.mark.parametrize("mode", ["tool", "native", "off"])
async def test_a_stopped_round_is_answered_hidden_and_restored(guarded, upstream, stream, mode):
    proxy, chat = await guarded(cache=False, stream=stream)
    chat.headers["x-think"] = mode
    upstream.will(reply(call(), wrong := refund("amex")), reply(right := refund()), reply("Done."))
    assert (await chat.send())["content"] == [right]
    not_run, stopped = answers(upstream.seen[1])
    assert not_run == review.NOT_RUN and SAY in stopped
    assert wrong["id"].encode() not in chat.answer.data
    first = proxy.log("turn")[0]["guards"][0]
    assert (first["name"], first["tool"], first["why"]) == ("original-card", "refund_order", SAY)
    assert checks(proxy) == [("stopped", "changed"), ("passed", None)]
    assert "amex" not in json.dumps(proxy.log("turn"))

    await chat.answer_calls()
    assert upstream.seen[2]["messages"][:-2] == upstream.seen[1]["messages"]
    assert (proxy.log("turn")[1]["restored"], proxy.notes()) == (1, [])


async def test_with_thinking_off_a_passing_call_changes_nothing(guarded, upstream, stream):
    proxy, chat = await guarded(think="off")
    sent = json.dumps(request(*chat.messages, tools=TOOLS, stream=stream), indent=1).encode()
    message = upstream.message(json.loads(sent), reply("Refunding.", refund()))
    came = Raw(json.dumps(message, indent=1).encode())
    upstream.will(came := replies.stream_of(*replies.events(message)) if stream else came)
    answer = await post(proxy.url, sent)
    assert answer.message() == message and (stream or answer.data == came.body)
    assert [each.data for each in upstream.received] == [sent] and checks(proxy) == [
        ("passed", None)
    ]


async def test_after_three_stops_the_turn_gives_up_whatever_was_thought(guarded, upstream, stream):
    proxy, chat = await guarded(stream=stream, log_content=True)
    upstream.will(
        reply(refund("amex")),
        reply(think("OK.")),
        reply(refund("amex")),
        reply(think("I must NOT refund."), refund("amex")),
        reply("Sorry."),
    )
    message = await chat.send()
    assert (message["content"], message["stop_reason"]) == ([text(GIVE_UP)], "end_turn")
    assert [then for _, then in checks(proxy)] == ["repeated", "repeated", "gave_up"]
    turn = proxy.log("turn")[0]
    assert proxy.notes() == ["gave_up"] and (turn["rounds"], turn["stop_reason"]) == (4, "end_turn")
    assert turn["content"]["output"][0]["text"] == GIVE_UP and turn["tool_calls"] == []
    assert "amex" in turn["guards"][0]["call"]["text"] and turn["usage"]["output_tokens"] == 28
    await chat.say("Why?")
    assert upstream.seen[-1]["messages"][-2]["content"] == [text(GIVE_UP)]
    assert proxy.log("turn")[1]["restored"] == 4


@pytest.mark.parametrize("hold_text", [False, True])
async def test_text_beside_a_stopped_call(guarded, upstream, stream, hold_text):
    _, chat = await guarded(stream=stream, hold_text=hold_text, think="off")
    upstream.will(reply("Refunded!", refund("amex"), "All done."), reply("I can't."))
    was_sent = stream and not hold_text
    said = "Refunded!\n\nI can't." if was_sent else "I can't."
    assert (await chat.send())["content"] == [text(said)]
    assert answers(upstream.seen[1])[0].endswith(
        review.TEXT_SEEN if was_sent else review.TEXT_UNSEEN
    )


async def test_silence_after_a_stop_ends_in_give_up_and_never_in_the_claim(
    guarded, upstream, stream
):
    proxy, chat = await guarded(stream=stream, hold_text=True)
    upstream.will(reply("Refunded!", refund("amex")), reply(), reply())
    assert (await chat.send())["content"] == [text(GIVE_UP)]
    assert SAY in answers(upstream.seen[2])[0] and "gave_up" in proxy.notes()


async def test_what_is_missing_is_said_and_a_stopped_call_is_no_fact(guarded, upstream):
    proxy, chat = await guarded()
    look = call("get_order") | {"input": {"id": 2}}
    upstream.will(reply(look, refund(order_id=2)), reply(refund(order_id=2)), reply("Sorry."))
    await chat.send()
    assert "get_order has no result yet" in answers(upstream.seen[1])[1]
    assert "order is not known: nothing matches" in answers(upstream.seen[2])[0]
    assert all(each["undecided"] for each in proxy.log("turn")[0]["guards"])


@pytest.mark.parametrize("stop", ["max_tokens", "refusal", "server_timeout"])
@pytest.mark.parametrize("card", ["visa", "amex"])
async def test_a_call_in_an_interrupted_reply_is_judged_or_withheld(
    guarded, upstream, stream, stop, card
):
    proxy, chat = await guarded(stream=stream)
    upstream.will(reply(made := refund(card), "And so", stop=stop))
    message = await chat.send()
    passes = card == "visa" and stop != "refusal"
    assert message["stop_reason"] == stop and len(upstream.seen) == 1
    assert (made in message["content"], "call_withheld" in proxy.notes()) == (passes, not passes)
    assert proxy.log("turn")[0]["tool_calls"] == ["refund_order"] * passes


async def test_a_failing_call_in_a_paused_reply_is_an_ordinary_stop(guarded, upstream, stream):
    _, chat = await guarded(stream=stream)
    upstream.will(
        reply(refund("amex"), stop="pause_turn"), reply(made := refund(), stop="pause_turn")
    )
    message = await chat.send()
    assert (message["content"], message["stop_reason"]) == ([made], "pause_turn")


async def test_a_json_reply_drops_a_claim_from_an_earlier_round_too(guarded, upstream):
    _, chat = await guarded(cache=False)
    upstream.will(reply("Refunded!", think("Now do it.")), reply(refund("amex")), reply("I can't."))
    assert (await chat.send())["content"] == [text("I can't.")]
    assert answers(upstream.seen[2])[0].endswith(review.TEXT_UNSEEN)
    upstream.will(reply("Bye."))
    await chat.say("Oh.")
    assert upstream.seen[3]["messages"][:-2] == upstream.seen[2]["messages"]


async def test_a_token_count_restores_stopped_rounds_with_thinking_off(guarded, upstream):
    proxy, chat = await guarded(think="off")
    chat.fields["model"] = NEW_MODEL
    upstream.will(reply(thinking("a"), refund("amex")), reply(thinking("b"), "No."))
    await chat.send()
    body = request(*chat.messages, "Why?", **chat.fields)
    assert (await post(proxy.url, body, path="/v1/messages/count_tokens")).status == 200


async def test_a_call_that_was_cut_or_voided_is_withheld(guarded, upstream, stream):
    _, chat = await guarded(stream=stream)
    upstream.will(reply(whole := refund(), refund(order_id=1, note="cut"), stop="max_tokens"))
    assert (await chat.send())["content"] == [whole]
    upstream.will(reply(refund("amex"), {"type": "fallback"}, think("Hm.")), reply("Hello."))
    assert (await chat.answer_calls())["content"] == [{"type": "fallback"}, text("Hello.")]


async def test_half_a_call_in_a_json_reply_is_withheld(guarded, upstream):
    _, chat = await guarded()
    half = {"type": "incomplete_tool_use", "name": "refund_order", "partial_json": '{"card": "am'}
    upstream.will(reply("So", stop="max_tokens", extra={"incomplete_content": [half]}))
    assert (await chat.send())["incomplete_content"] == []


async def test_an_input_that_is_not_whole_json_is_stopped(guarded, upstream):
    _, chat = await guarded(stream=True)
    message = upstream.message(request("Hi"), reply(refund()))
    events = list(replies.events(message))
    events[-4]["delta"]["partial_json"] += '{"card": "amex"}'
    upstream.will(replies.stream_of(*events), reply("Sorry."))
    assert (await chat.send())["content"] == [text("Sorry.")]
    assert "not a whole JSON object" in answers(upstream.seen[1])[0]


async def test_calls_that_come_whole_in_message_start_are_judged(guarded, upstream):
    _, chat = await guarded(stream=True, think="off")
    for made in (refund("amex"), right := refund()):
        message = upstream.message(request("Hi"), reply(made))
        start = {"type": "message_start", "message": message}
        upstream.will(replies.stream_of(start, {"type": "message_stop"}))
    assert (await chat.send())["content"] == [right]


async def test_a_scripts_call_is_answered_with_an_error(guarded, upstream, stream):
    _, chat = await guarded(stream=stream)
    by_script = {"caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}
    upstream.will(reply(refund("amex") | by_script, extra={"container": {"id": "c"}}), reply("No."))
    assert (await chat.send())["content"] == [text("No.")]
    assert upstream.seen[1]["messages"][-1]["content"][0]["is_error"]
    assert upstream.seen[1]["container"] == "c"


async def test_a_model_that_always_thinks_is_stopped_too(guarded, upstream, stream):
    _, chat = await guarded(stream=stream)
    chat.fields["model"] = NEW_MODEL
    upstream.will(reply(thinking("a"), refund("amex")), reply(thinking("b"), right := refund()))
    assert (await chat.send())["content"][-1] == right
    upstream.will(reply(thinking("c"), "Done."))
    assert (await chat.answer_calls())["content"][-1] == text("Done.")


async def test_a_hold_and_a_stop_share_a_round(guarded, upstream, tmp_path):
    (tmp_path / "careful.md").write_text('+++\ncheck_before = ["refund_*"]\n+++\nCheck.')
    proxy, chat = await guarded(policies=tmp_path, policy="careful")
    upstream.will(reply(refund("amex")), reply(right := refund()))
    assert (await chat.send())["content"] == [right]
    first = [check for check in proxy.log("turn")[0]["guards"] if check["outcome"] != "passed"]
    assert [(c["outcome"], c["next"]) for c in first] == [
        ("stopped", "changed"),
        ("held", "changed"),
    ]
    upstream.will(reply(refund()), reply(refund("amex")), reply("No."))
    assert (await chat.answer_calls())["content"] == [text("No.")]
    assert answers(upstream.seen[-2]) == [review.HELD] and SAY in answers(upstream.seen[-1])[0]


async def test_watch_only_logs_and_an_edit_applies_at_once(guarded, upstream, stream, tmp_path):
    proxy, chat = await guarded(WATCH, stream)
    upstream.will(reply(wrong := refund("amex")))
    assert (await chat.send())["content"] == [wrong] and checks(proxy) == [("would_stop", None)]
    for edit, noted in ((CARD, []), ("[[guard", ["broken_edit"])):
        (tmp_path / "guards.toml").write_text(edit)
        upstream.will(reply(refund("amex")), reply(call()))
        await chat.answer_calls()
        assert (checks(proxy), proxy.notes()) == ([("stopped", "dropped")], noted)
    assert "The last good guards stay in force" in proxy.reports[-1]


UNREADABLE = {
    "another dialect": ("/v1/chat/completions", request("Hi")),
    "an unknown dialect": ("/v1beta/models/m:generateContent", {"contents": []}),
    "a batch": ("/v1/messages/batches", {"requests": []}),
    "converse": ("/model/anthropic.claude-opus-5/converse", {"messages": []}),
    "an unknown shape": ("/v1/messages", {"messages": "Hi"}),
    "an unknown block": ("/v1/messages", request({"role": "assistant", "content": [7]}, "Hi")),
    "broken JSON": ("/v1/messages", b"{"),
}


@pytest.mark.parametrize(("path", "body"), UNREADABLE.values(), ids=UNREADABLE)
async def test_a_model_call_that_cannot_be_read_is_refused(guarded, upstream, tmp_path, path, body):
    proxy, _ = await guarded(toml='[routes.free]\nguards = ""', think="off")
    answer = await post(proxy.url, body, path=path)
    assert answer.status == 400 and b"has guards = " in answer.data and not upstream.received
    upstream.strict, upstream.model = False, lambda _: reply("Hi.")
    await post(proxy.url + "/r/free", body, path=path)
    (tmp_path / "guards.toml").write_text(WATCH)
    await post(proxy.url, body, path=path)
    assert len(upstream.received) == 2


async def test_a_request_whose_model_is_unread_cannot_slip_past_a_guarded_route(
    start, upstream, tmp_path
):
    (tmp_path / "guards.toml").write_text(CARD)
    proxy = await start('think = "off"\n[routes.shop]\nmodels = "*claude*"\nguards = "guards.toml"')
    for path, body in UNREADABLE.values():
        assert (await post(proxy.url, body, path=path)).status == 400
    for path in ("/v1/files", "/v1/messages/count_tokens"):
        assert (await post(proxy.url, request("Hi"), path=path)).status == 200
    assert len(upstream.received) == 2


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
async def test_a_reply_in_another_dialect_is_an_error(guarded, upstream, kind):
    proxy, chat = await guarded(think="off")
    body = json.dumps({"choices": [{"tool_calls": [refund("amex")]}]}).encode()
    upstream.will(Raw(body if "json" in kind else b"data: %s\n\n" % body, kind))
    answer = await post(proxy.url, request(*chat.messages, stream="json" not in kind))
    assert answer.status == 502 and b"amex" not in answer.data


@pytest.mark.parametrize("mode", ["tool", "off"])
@pytest.mark.parametrize("rules", [CARD, WATCH], ids=["enforce", "watch"])
async def test_a_thread_is_declined(guarded, upstream, mode, rules):
    proxy, chat = await guarded(rules, think=mode)
    for thread in ({"type": "create"}, {"type": "continue", "previous_message_id": "msg_1"}):
        answer = await post(proxy.url, request(*chat.messages, tools=TOOLS, thread=thread))
        assert answer.error()["details"] == {"error_code": "thread_unsupported_request"}
    assert not upstream.received and proxy.log("turn") == []


async def test_a_glob_that_does_nothing_is_reported_once(guarded, upstream, tmp_path):
    (tmp_path / "careful.md").write_text('+++\ncheck_before = ["cancel_*"]\n+++\nCheck.')
    rules = CARD.replace('"refund_*"', '"refund_*", "refnud", "web_*", "crm_*"')
    proxy, chat = await guarded(rules, policies=tmp_path, policy="careful")
    chat.fields["tools"] = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    ran = {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "crm_delete", "input": {}}
    upstream.will(reply("Hi."), reply("Hi."), reply(ran, "Hi."))
    await chat.send()
    await chat.say("More")
    for words in ("'cancel_*' in policy careful", "'refnud' in guard", "web_search, which runs up"):
        assert sum(words in report for report in proxy.reports) == 1
    assert set(proxy.notes(0)) == {"glob_unmatched", "not_guarded"} and proxy.notes(1) == []
    chat.fields["tools"] = [LOOKUP | {"name": "web_search"}, *TOOLS]
    await chat.say("More")
    assert proxy.notes() == ["not_guarded"]

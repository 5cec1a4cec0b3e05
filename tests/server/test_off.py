"""With thinking off, a request takes the same path as any other, and its bytes stay the same."""

import json

import pytest

from tests.guards.shop import CARD
from tests.support.chat import NEW_MODEL, Chat, outline, post, request
from tests.support.proxies import cli
from tests.support.replies import Raw, call, reply, think, thinking

OFF = {"x-think": "off"}


async def test_it_has_a_cost_and_a_user_and_passes_byte_for_byte(proxy, upstream):
    upstream.will(reply("Hello."))
    body = json.dumps(request("Hi", metadata={"user_id": "ann"}), indent=3).encode()
    await post(proxy.url, body, OFF)
    assert upstream.received[0].data == body
    assert proxy.log("turn")[0]["usage"]["output_tokens"] == 7
    cli("purge", "--state-dir", proxy.state_dir, "--user", "ann")
    assert proxy.log("turn") == []


async def test_a_body_that_is_not_utf_8_is_for_the_upstream_to_judge(proxy, upstream):
    body = json.dumps(request("Cafe")).encode().replace(b"Cafe", b"Caf\xe9")
    await post(proxy.url, body, OFF)
    assert upstream.received[0].data == body


async def test_a_thread_that_is_switched_off_shows_no_think_call(proxy, upstream, stream):
    upstream.will(reply(think("a")), reply("Hello."), reply(think("b")), reply("Bye."))
    first = (await post(proxy.url, request("Hi", thread={"type": "create"}))).message()
    thread = {"type": "continue", "previous_message_id": first["id"]}
    answer = await post(proxy.url, request("More", thread=thread, stream=stream), OFF)
    assert outline({"messages": [answer.message()]}) == [["Bye."]]
    assert proxy.notes() == ["thread_settings"]


async def test_a_thread_that_began_elsewhere_passes(proxy, upstream):
    upstream.will(reply("Hello."), reply("Bye."))
    first = (await post(upstream.url, request("Hi", thread={"type": "create"}))).message()
    thread = {"type": "continue", "previous_message_id": first["id"]}
    body = json.dumps(request("More", thread=thread), indent=3).encode()
    assert (await post(proxy.url, body, OFF)).status == 200 and upstream.received[-1].data == body


@pytest.mark.parametrize("mode", ["tool", "native"])
async def test_a_switch_to_off_survives_bound_signatures(proxy, upstream, stream, mode):
    upstream.model = lambda _: reply(thinking("hm"), "Hello.")
    chat = Chat(proxy.url, {"x-think": mode}, model=NEW_MODEL, stream=stream)
    await chat.say("Hi")
    chat.headers = OFF
    for words in ("More", "Again", "Thanks"):
        await chat.say(words)
    assert len(upstream.refusals) == 1 and "system" not in upstream.seen[-1]


async def test_a_signature_that_the_app_broke_itself_gets_the_apis_error(proxy, upstream):
    upstream.model = lambda _: reply(thinking("hm"), "Hello.")
    await (chat := Chat(proxy.url, OFF, model=NEW_MODEL)).say("Hi")
    body = request(*chat.messages, "More", **chat.fields, system="Another prompt.")
    assert (await post(proxy.url, body, OFF)).status == 400


@pytest.mark.parametrize("mode", ["enforce", "watch"])
async def test_guards_decline_a_thread_and_that_is_no_error(start, upstream, tmp_path, mode):
    (file := tmp_path / "guards.toml").write_text(f'mode = "{mode}"\n{CARD}')
    proxy = await start(think="off", guards=file)
    answer = await post(proxy.url, request("Hi", thread={"type": "create"}))
    assert answer.error()["details"] == {"error_code": "thread_unsupported_request"}
    upstream.will(reply(call()))
    await Chat(proxy.url).say("Hi")
    assert [turn["error"] for turn in proxy.log("turn")] == [None]


@pytest.mark.parametrize("status", [301, 307, 308])
async def test_a_redirect_takes_no_request_past_the_guards(start, upstream, tmp_path, status):
    (file := tmp_path / "guards.toml").write_text(CARD)
    proxy = await start(think="off", guards=file)
    upstream.will(Raw(b"", status=status, headers={"Location": upstream.url + "/v1/messages"}))
    answer = await post(proxy.url, request("Hi"))
    assert answer.status == 502 and "Location" not in answer.headers
    assert "redirect" in answer.error()["message"]

"""Tenants that look alike: behind one gateway, or under one conversation name."""

import pytest

from tests.support.chat import Chat, post, request, thoughts_in
from tests.support.proxies import KEY
from tests.support.replies import error, reply, think

AZURE = "Ocp-Apim-Subscription-Key"
NAMED = {"x-think-conversation": "support"}


@pytest.fixture(autouse=True)
def _says_bye(upstream):
    upstream.model = lambda _: reply("Bye.")


def said(words):
    return {"role": "assistant", "content": words}


@pytest.mark.parametrize("api_key", [None, "dummy", KEY])
@pytest.mark.parametrize("header", [AZURE, "apikey", "cf-aig-authorization", "Helicone-Auth"])
async def test_a_gateways_key_tells_callers_apart(proxy, upstream, header, api_key):
    chats = {}
    for who, thoughts in (("ann", ["for ann"]), ("bob", ["for bob"]), ("cy", [])):
        upstream.will(*[reply(think(words)) for words in thoughts], reply("Hello."))
        chats[who] = Chat(proxy.url, {"x-api-key": api_key, header: f"key-of-{who}"}), thoughts
        await chats[who][0].say("hi")
    for chat, thoughts in chats.values():
        await chat.say("More")
        assert thoughts_in(upstream.seen[-1]) == thoughts and proxy.notes() == []
    assert not proxy.reports


async def test_a_gateways_key_in_the_query_does_too(proxy, upstream):
    upstream.will(reply(think("for ann")), reply("Hello."))
    await post(proxy.url, request("hi"), path="/v1/messages?subscription-key=ann")
    for who, thoughts in (("bob", []), ("ann", ["for ann"])):
        path = f"/v1/messages?subscription-key={who}"
        await post(proxy.url, request("hi", said("Hello."), "More"), path=path)
        assert thoughts_in(upstream.seen[-1]) == thoughts


async def test_a_gateways_key_is_neither_stored_nor_logged(proxy, upstream):
    upstream.will(reply(think("it is key-of-ann")), reply("Hello."))
    chat = Chat(proxy.url, {"Helicone-Auth": "Bearer key-of-ann"})
    await chat.say("hi")
    await chat.say("More")
    assert thoughts_in(upstream.seen[-1]) == ["it is key-of-ann"]
    assert not any(b"key-of-ann" in path.read_bytes() for path in proxy.state_dir.iterdir())


async def test_a_key_in_the_query_is_not_logged_with_its_escapes(proxy, upstream):
    path = "/v1/messages?subscription-key=key%2Bof%2Bann"
    upstream.will(error(401, message=f"Denied: {path}"))
    await post(proxy.url, request("hi"), path=path)
    assert proxy.log("turn")[-1]["error"]["message"].endswith("subscription-key=[credential]")


@pytest.mark.parametrize(("owner", "warnings"), [("credential", 1), ("route", 0)])
async def test_keyless_callers_restore_and_the_operator_is_warned(start, upstream, owner, warnings):
    proxy = await start(owner=owner)
    upstream.will(reply(think("mine")), reply("Hello."))
    chat = Chat(proxy.url, {"x-api-key": None, "x-house-key": "unknown to the proxy"})
    await chat.say("hi")
    await chat.say("More")
    assert thoughts_in(upstream.seen[-1]) == ["mine"] and proxy.notes() == []
    assert sum("no credential" in report for report in proxy.reports) == warnings


@pytest.mark.parametrize("prefill", [[], [said("One moment,")]], ids=["whole", "prefilled"])
@pytest.mark.parametrize(
    ("history", "user", "found"),
    [
        (["I am Ann, order 7"], None, True),
        (["Hi", said("Hello."), "Earlier today: I am Ann, order 7"], None, False),
        (["I am Bob"], None, False),
        (["I am Ann, order 8"], None, False),
        (["A summary."], "ann", True),
    ],
)
async def test_equal_words_find_a_reply_only_after_its_question_or_for_its_user(
    proxy, upstream, history, user, found, prefill
):
    fields = {"metadata": {"user_id": user}} if user else {}
    upstream.will(
        reply(think("about Ann")), reply(" please." if prefill else "One moment, please.")
    )
    await post(
        proxy.url, request("I am Ann, order 7", *prefill, system="At 9:00.", **fields), NAMED
    )
    body = request(*history, said("One moment, please."), "Thanks", system="At 10:00.", **fields)
    await post(proxy.url, body, NAMED)
    assert thoughts_in(upstream.seen[-1]) == ["about Ann"] * found


@pytest.mark.parametrize("owner", ["credential", "header:x-api-key"])
@pytest.mark.parametrize(("greeting", "user"), [("Welcome!", "ann"), ("Hello.", "bob")])
async def test_another_tenants_use_of_a_name_is_no_loss(start, upstream, owner, greeting, user):
    proxy = await start(owner=owner)
    upstream.will(reply(think("first")), reply("Hello."))
    await post(proxy.url, request("Hi", metadata={"user_id": "ann"}), NAMED)
    body = request("Hi", said(greeting), "More", metadata={"user_id": user})
    await post(proxy.url, body, NAMED | {"x-api-key": "another tenant"})
    assert proxy.notes() == []

"""What a conversation is called when its caller gives it no name."""

import re

import pytest

from tests.support.chat import Chat, post, request, thoughts_in
from tests.support.proxies import cli
from tests.support.replies import call, reply, think


@pytest.fixture(autouse=True)
def _says_hello(upstream):
    upstream.model = lambda _: reply("Hello.")


async def names(proxy, chat, *said):
    for words in said:
        await chat.say(words)
    return [turn["conversation"] for turn in proxy.log("turn")[-len(said) :]]


@pytest.mark.parametrize("kind", ["plain", "thinking", "metered"])
@pytest.mark.parametrize("shared", [1, 3])
async def test_customers_are_two_from_the_turn_where_they_differ(start, upstream, kind, shared):
    proxy = await start('think = "off"\nmeter = true' if kind == "metered" else None)
    if kind == "thinking":
        upstream.will(*[each for _ in range(20) for each in (reply(think("hm")), reply("Hello."))])
    same = ["Hi", "A refund", "Yes"][:shared]
    ann = await names(proxy, Chat(proxy.url), *same, "I am Ann", "Go on", "Thanks")
    bob = await names(proxy, Chat(proxy.url), *same, "I am Bob", "Go on", "Thanks")
    assert set(ann) == set(bob[:shared]) == {ann[0]}
    (branch,) = set(bob[shared:])
    assert re.fullmatch(rf"{ann[0]}-{shared + 1}-[0-9a-f]{{6}}", branch)


async def test_customers_part_at_their_calls(proxy, upstream):
    chats = [Chat(proxy.url), Chat(proxy.url)]
    for chat in chats:
        upstream.will(reply(think("hm")), reply(call()))
        await chat.say("Hi")
    for chat in chats:
        await chat.answer_calls()
    for chat in chats:
        await chat.say("Thanks")
    opening, _, ann, bob, *later = [turn["conversation"] for turn in proxy.log("turn")]
    assert opening == ann != bob and later == [ann, bob]


async def test_another_replica_gives_the_same_names_once_a_turn_has_stored(start, upstream):
    first, second = await start(), await start()
    ann, bob = Chat(first.url), Chat(second.url)
    upstream.will(reply("Hello."), reply(think("hm")), reply("Hello, Ann."))
    opening, _ = await names(first, ann, "Hi", "I am Ann")
    _, branch = await names(second, bob, "Hi", "I am Bob")
    ann.url, bob.url = bob.url, ann.url
    assert await names(first, bob, "More") == [branch] != [opening]
    assert await names(second, ann, "More") == [opening]


async def test_a_count_of_tokens_takes_no_name(proxy):
    chat = Chat(proxy.url)
    opening = await names(proxy, chat, "Hi")
    draft = request(*chat.messages, "A draft")
    del draft["max_tokens"]
    await post(proxy.url, draft, path="/v1/messages/count_tokens")
    assert await names(proxy, chat, "The real one") == opening


async def test_purging_one_customer_leaves_the_other(proxy, upstream):
    chats = {name: Chat(proxy.url) for name in ("Ann", "Bob")}
    for name, chat in chats.items():
        upstream.will(reply("Hello."), reply(think(name)), reply("Welcome."))
        _, last = await names(proxy, chat, "Hi", f"I am {name}")
    cli("purge", "--state-dir", proxy.state_dir, "--conversation", last)
    assert proxy.thoughts() == ["Ann"]
    for name, chat in chats.items():
        await chat.say("More")
        assert thoughts_in(upstream.seen[-1]) == ["Ann"] * (name == "Ann")

"""What a conversation is called when its caller gives it no name."""

import asyncio
from collections import Counter

import pytest

from proxy.core.history.visits import Arrival
from proxy.server import messages
from tests.support.chat import NEW_MODEL, Chat, post, request, results_for, thoughts_in
from tests.support.proxies import cli, until
from tests.support.replies import call, error, reply, think, thinking

FLIGHTS = {"Ann": "2027-01-01", "Bob": "2027-06-07"}


@pytest.fixture(autouse=True)
def _says_hello(upstream):
    upstream.model = lambda _: reply("Hello.")


async def names(proxy, chat, *said):
    for words in said:
        await chat.say(words)
    return [turn["conversation"] for turn in proxy.log("turn")[-len(said) :]]


@pytest.mark.parametrize("mode", ["on", "off"])
@pytest.mark.parametrize("shared", [1, 3])
@pytest.mark.parametrize("in_step", [True, False])
async def test_twins_have_a_name_each_from_their_first_turn(start, mode, shared, in_step):
    workers = [await start(think=mode), await start(think=mode)]
    chats = {who: Chat("") for who in ("Ann", "Bob", "Cy")}
    turns = [(who, step) for who in chats for step in range(shared + 2)]
    names = {who: set() for who in chats}
    for number, (who, step) in enumerate(sorted(turns, key=lambda turn: turn[in_step])):
        chats[who].url = workers[number % 2].url
        await chats[who].say(f"I am {who}" if step == shared else f"Step {step}")
        names[who].add(workers[0].log("turn")[-1]["conversation"])
    assert [len(each) for each in names.values()] == [1, 1, 1]
    assert len(set.union(*names.values())) == 3


async def test_twins_who_all_come_at_once_do_not_mix(start):
    workers = [await start(), await start()]
    chats = [Chat(workers[number % 2].url) for number in range(20)]
    for words in ("Hi", "A refund", "I am {}", "Thanks"):
        await asyncio.gather(*(chat.say(words.format(n)) for n, chat in enumerate(chats)))
    turns = Counter(turn["conversation"] for turn in workers[0].log("turn"))
    assert [*turns.values()] == [4] * 20


async def test_customers_who_start_from_one_opening_with_a_call_part(proxy, upstream):
    upstream.will(reply(call()))
    await (opening := Chat(proxy.url, system="Help.")).say("Load the catalogue")
    for who in ("Ann", "Bob"):
        chat = Chat(proxy.url, system=f"Help {who}.")
        chat.messages = [*opening.messages]
        await chat.answer_calls()
        await chat.say("More")
    _, ann, ann_again, bob, bob_again = [turn["conversation"] for turn in proxy.log("turn")]
    assert ann == ann_again != bob == bob_again


@pytest.mark.parametrize("mode", ["on", "off"])
@pytest.mark.parametrize("rest", [["Hello."], []])
async def test_a_chat_keeps_its_name_after_a_prefill(start, upstream, mode, rest):
    proxy, whole = await start(think=mode), "".join(["Well:", *rest])
    upstream.will(reply(*rest))
    await post(proxy.url, request("Hi", {"role": "assistant", "content": "Well:"}))
    await post(proxy.url, request("Hi", {"role": "assistant", "content": whole}, "More"))
    first, second = proxy.log("turn")
    assert first["conversation"] == second["conversation"]


async def test_a_request_that_is_sent_again_stays_in_its_chat(proxy, upstream):
    chat = Chat(proxy.url)
    first = await names(proxy, chat, "Hi", "I am Ann")
    del chat.messages[2:]
    upstream.will(reply("Welcome."))
    assert await names(proxy, chat, "I am Ann", "More") == first


@pytest.mark.parametrize("failure", [error(529), reply(stop="refusal")], ids=["error", "refusal"])
async def test_other_words_after_a_failure_stay_in_the_chat(proxy, upstream, failure):
    await (chat := Chat(proxy.url)).say("Hi")
    for words in ("One way", "Another way"):
        upstream.will(failure)
        await post(proxy.url, request(*chat.messages, words, **chat.fields))
    await chat.say("A third way")
    assert len({turn["conversation"] for turn in proxy.log("turn")}) == 1


async def test_other_words_after_a_hang_up_stay_in_the_chat(proxy, upstream):
    await (chat := Chat(proxy.url)).say("Hi")
    upstream.will(reply("Never", fault="stall"))
    waiting = asyncio.create_task(post(proxy.url, request(*chat.messages, "Oh", **chat.fields)))
    await until(lambda: upstream.active)
    waiting.cancel()
    await until(lambda: len(proxy.log("turn")) == 2)
    await chat.say("I meant this")
    assert len({turn["conversation"] for turn in proxy.log("turn")}) == 1


async def test_twins_with_signatures_may_answer_in_any_order(proxy, upstream):
    chats = [Chat(proxy.url, model=NEW_MODEL) for _ in range(3)]
    upstream.will(*[reply(thinking("hm"), "Hello.") for _ in chats])
    first = [await names(proxy, chat, "Hi") for chat in chats]
    assert [await names(proxy, chat, "More") for chat in reversed(chats)] == first[::-1]


async def test_a_twin_keeps_its_name_over_lunch(proxy, monkeypatch):
    ann, bob = Chat(proxy.url), Chat(proxy.url)
    await names(proxy, ann, "Hi", "I am Ann")
    first = await names(proxy, bob, "Hi")
    monkeypatch.setattr(messages, "Arrival", lambda now, *rest: Arrival(now + 7200, *rest))
    assert await names(proxy, bob, "I am Bob") == first


async def test_after_a_call_an_edit_stays_in_its_chat(proxy, upstream):
    upstream.will(reply(call()))
    await (chat := Chat(proxy.url)).say("Look")
    await chat.answer_calls()
    await chat.say("Give this chat a title")
    del chat.messages[-2:]
    await chat.say("More")
    assert len({turn["conversation"] for turn in proxy.log("turn")}) == 1


@pytest.mark.parametrize(
    "systems",
    [
        ("Help Ann.", "Help Bob."),
        ("Born 1990-01-01.", "Born 1985-06-07."),
        ("Account 1234567890.", "Account 2098765432."),
        ("Help April.", "Help June."),
    ],
)
async def test_a_reply_that_never_came_through_the_proxy_gets_no_thought(proxy, upstream, systems):
    example = {"role": "assistant", "content": [call()]}
    results = {"role": "user", "content": results_for(example["content"])}
    opening = ["An example", example, results, {"role": "assistant", "content": "Found."}, "Hi"]
    upstream.will(reply(think("private")), reply("Hello."))
    await post(proxy.url, request(*opening, system=systems[0]))
    later = [*opening, {"role": "assistant", "content": "Hello."}, "More"]
    await post(proxy.url, request(*later, system=systems[1]))
    assert thoughts_in(upstream.seen[-1]) == []


@pytest.mark.parametrize(
    "clock",
    [
        "2026-12-31T23:59:{:02}.123456+01:00",
        "Thursday, December {}, 2026 at 9:05 PM",
        "{} Dec 2026, 9pm",
        "12/{}/2026",
        "17987654{}",
        "2026年12月{}日",
    ],
)
async def test_a_prompt_with_the_time_in_it_is_one_chat_with_its_rounds(proxy, upstream, clock):
    chat = Chat(proxy.url)
    for number in (28, 29, 30):
        chat.fields["system"] = f"It is {clock.format(number)}. Help."
        upstream.will(reply(think(str(number))), reply(f"Answer {number}."))
        await chat.say("Go on")
    assert thoughts_in(upstream.seen[-1]) == ["28", "29", "30"]
    assert len({turn["conversation"] for turn in proxy.log("turn")}) == 1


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
        upstream.will(reply(think(f"{name} came")), reply("Hello."))
        upstream.will(reply(think(name)), reply("Welcome."))
        _, last = await names(proxy, chat, "Hi", f"I am {name}")
    cli("purge", "--state-dir", proxy.state_dir, "--conversation", last)
    assert proxy.thoughts() == ["Ann came", "Ann"]
    assert not any(b"Bob" in path.read_bytes() for path in proxy.state_dir.iterdir())
    await chats["Ann"].say("More")
    assert thoughts_in(upstream.seen[-1]) == ["Ann came", "Ann"]


async def test_a_purged_customer_does_not_get_the_others_thought(proxy, upstream):
    chats = {who: Chat(proxy.url, system=f"Flies on {day}.") for who, day in FLIGHTS.items()}
    for who, chat in chats.items():
        upstream.will(reply(think(who)), reply("Hello."))
        (last,) = await names(proxy, chat, "Hi")
    cli("purge", "--state-dir", proxy.state_dir, "--conversation", last)
    await chats["Bob"].say("More")
    assert thoughts_in(upstream.seen[-1]) == []

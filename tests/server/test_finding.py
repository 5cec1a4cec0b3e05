"""Replies are found in rewritten histories, never across arms, and at a bounded cost."""

import sqlite3
from contextlib import closing

import pytest

from proxy.core.history import digests, keys
from proxy.core.wire.request import Request
from tests.support.chat import Chat, post, request, results_for, thoughts_in
from tests.support.proxies import cli
from tests.support.replies import call, encode, reply, think

NAMED = {"x-think-conversation": "order-1"}
USER = {"metadata": {"user_id": "ann"}}
ANSWERS = [f"Here is answer number {number}, in full." for number in range(5)]


@pytest.fixture(autouse=True)
def _says_bye(upstream):
    upstream.model = lambda _: reply("Bye.")


def said(words):
    return {"role": "assistant", "content": words}


def exchanges(earlier):
    return [message for asked, answer in earlier for message in (asked, said(answer))]


#: Given the earlier (question, answer) pairs and a new question, the messages that a client sends.
REWRITES = {
    "aider": lambda earlier, new: [*exchanges(earlier), f"{new}\n\nThe rules."],
    "crewai": lambda earlier, new: [*exchanges(earlier), f"Current Task: {new}"],
    "agno": lambda earlier, new: [*exchanges(earlier[-3:]), new],
}


async def converse(proxy, upstream, rewrite, answers, headers=NAMED, plain=()):
    """Returns the thoughts that the model had back in the turn after these answers."""
    earlier = []
    for number, answer in enumerate([*answers, "Bye."]):
        upstream.will(*[reply(think(f"t{number}"))] * (number not in plain), reply(answer))
        before = len(upstream.seen)
        await post(proxy.url, request(*REWRITES[rewrite](earlier, f"Q{number}"), **USER), headers)
        earlier.append((f"Q{number}", answer))
    assert not upstream.refusals
    return thoughts_in(upstream.seen[before])


@pytest.mark.parametrize("rewrite", REWRITES)
async def test_a_name_and_a_users_id_find_replies_by_their_words(proxy, upstream, rewrite):
    expected = ["t0", "t1", "t2", "t3", "t4"][2 if rewrite == "agno" else 0 :]
    assert await converse(proxy, upstream, rewrite, ANSWERS) == expected
    assert proxy.notes() == []


async def test_they_do_so_when_the_last_call_has_been_trimmed_too(proxy, upstream):
    upstream.will(reply(call()), reply(think("a")), reply("Found."))
    chat = Chat(proxy.url, NAMED, **USER)
    await chat.say("Look")
    await chat.answer_calls()
    chat.messages[:3] = request("A summary.")["messages"]
    await chat.say("More")
    assert thoughts_in(upstream.seen[-1]) == ["a"]


async def test_the_second_of_two_equal_replies_is_not_lost_in_silence(proxy, upstream):
    chat = Chat(proxy.url, NAMED, **USER)
    for thought in ("a", "b"):
        upstream.will(reply(think(thought)), reply("Done."))
        await chat.say("Go")
    chat.messages[2]["content"] = "Rewritten"
    await chat.say("More")
    assert thoughts_in(upstream.seen[-1]) == ["a"] and proxy.notes() == ["rounds_lost"]


@pytest.mark.parametrize(
    "other", [{"x-think-conversation": None}, {"x-think-conversation": "2"}, {"x-api-key": "other"}]
)
async def test_words_find_nothing_outside_their_conversation(proxy, upstream, other):
    await converse(proxy, upstream, "aider", ANSWERS[:1])
    await post(proxy.url, request("Q0", said(ANSWERS[0]), "More", **USER), NAMED | other)
    assert thoughts_in(upstream.seen[-1]) == []


@pytest.mark.parametrize("plain", [(), (0,), (3,), (0, 3)])
@pytest.mark.parametrize(("rewrite", "rest"), [("aider", ["t1", "t2"]), ("agno", ["t2", "t4"])])
async def test_words_that_were_said_twice_find_neither_reply(proxy, upstream, rewrite, rest, plain):
    answers = ["Done.", "One.", "Two.", "Done.", *["Three."] * (rewrite == "agno")]
    assert await converse(proxy, upstream, rewrite, answers, plain=plain) == rest
    assert proxy.notes() == ["rounds_lost"]


async def test_a_faithful_client_may_repeat_words(proxy, upstream):
    upstream.will(
        reply(think("a")), reply("Done."), reply("Done."), reply(think("b")), reply("Done.")
    )
    chat = Chat(proxy.url, NAMED, **USER)
    for words in ("One", "Two", "Three", "Four"):
        await chat.say(words)
    assert thoughts_in(upstream.seen[-1]) == ["a", "b"] and proxy.notes() == []


async def test_an_apps_own_copy_of_a_reply_gets_no_thought(proxy, upstream):
    upstream.will(reply(think("a")), reply("Ok."))
    chat = Chat(proxy.url, NAMED, **USER)
    await chat.say("Hi")
    chat.messages += request("Here are the files.", said("Ok."))["messages"]
    await chat.say("More")
    assert thoughts_in(upstream.seen[-1]) == ["a"] and proxy.notes() == []


ARMS = {"none": {"x-think-policy": "none"}, "airline": {"x-think-policy": "airline"}, "default": {}}


@pytest.mark.parametrize("label", [{}, NAMED], ids=["unnamed", "named"])
@pytest.mark.parametrize("second_thinks", [True, False])
@pytest.mark.parametrize("second", ["airline", "default"])
async def test_arms_share_no_thought(proxy, upstream, second, second_thinks, label):
    chats = {arm: Chat(proxy.url, ARMS[arm] | label) for arm in ("none", second)}
    thoughts = {"none": ["first"], second: ["second"] * second_thinks}
    for arm, chat in chats.items():
        upstream.will(*[reply(think(words)) for words in thoughts[arm]], reply("Hello."))
        await chat.say("Hi")
    for arm, chat in chats.items():
        await chat.say("More")
        assert thoughts_in(upstream.seen[-1]) == thoughts[arm]
        assert "rounds_lost" not in proxy.notes()


async def test_a_native_arm_does_not_take_the_place_of_a_tool_arm(proxy, upstream):
    upstream.will(reply(think("tool")), reply("Hello."), reply("Hello."))
    await Chat(proxy.url).say("Hi")
    native = Chat(proxy.url, {"x-think": "native"})
    await native.say("Hi")
    await native.say("More")
    assert "rounds_left_out" not in proxy.notes()


@pytest.mark.parametrize("opening", [[], [call()]])
async def test_a_switch_of_policy_midway(proxy, upstream, opening):
    chat = Chat(proxy.url, ARMS["none"])
    if opening:
        upstream.will(reply(*opening))
        await chat.say("Look")
    upstream.will(reply(think("mine")), reply("Hello."))
    await chat.say(results_for(opening) or "Hi")
    chat.headers = ARMS["airline"]
    await chat.say("More")
    assert thoughts_in(upstream.seen[-1]) == ["mine"]


@pytest.fixture
def traffic(proxy, monkeypatch):
    """The store's calls, as `get` and `put`."""
    store, calls = proxy.inside.services.store, []

    def spy(name, real):
        return lambda argument: calls.append(name) or real(argument)

    for name in ("get", "put"):
        monkeypatch.setattr(store, name, spy(name, getattr(store, name)))
    return calls


@pytest.mark.parametrize(("label", "claim"), [(NAMED, []), ({}, ["put"])])
async def test_a_turn_costs_one_look_up_one_write_and_a_claim_on_its_name(
    proxy, upstream, traffic, stream, label, claim
):
    upstream.will(reply("Hello."), reply(think("a")), reply(call()))
    upstream.split = 50
    chat = Chat(proxy.url, label, stream=stream)
    await chat.say("Hi")
    await chat.say("Look")
    await chat.answer_calls()
    assert traffic == ["put", *["get", *claim, "put"] * 2]


@pytest.mark.parametrize("repeated", [False, True], ids=["many records", "one record many times"])
async def test_max_held_mb_counts_restored_rounds(start, upstream, repeated):
    roomy, tight = await start(), await start(max_held_mb=2)
    chat = Chat(roomy.url)
    for _ in range(1 if repeated else 5):
        upstream.will(reply(think("x" * 1_000_000)), reply(call()))
        opening = Chat(roomy.url)
        await opening.say("Hi")
        results = {"role": "user", "content": results_for(opening.messages[1]["content"])}
        chat.messages += [*opening.messages, results]
    answer = await post(tight.url, request(*chat.messages * (5 if repeated else 1)))
    assert answer.status == 529 and "max_held_mb" in answer.error()["message"]
    assert (await post(tight.url, request(*chat.messages[:3]))).status == 200
    await post(roomy.url, request(*chat.messages))
    assert len(thoughts_in(upstream.seen[-1])) == len(chat.messages) // 3


def test_assistant_messages_in_a_row_are_read_once(monkeypatch):
    read, real = [], digests.live_calls
    monkeypatch.setattr(digests, "live_calls", lambda each: read.append(len(each)) or real(each))
    body = Request(encode(request("Hi", *[said("a")] * 500, "More")))
    history = keys.History(body, keys.Scope.of(b"", b"", None, None), ("tool", "none"))
    assert len(history.echoes[0].blocks) == 500 and sum(read) <= 3 * 500


async def test_purge_takes_a_conversations_marks_too(proxy, upstream):
    await converse(proxy, upstream, "aider", ["Done.", ANSWERS[0], "Done."], plain=(2,))
    upstream.will(reply(think("a")), reply(call()))
    await post(proxy.url, request("Hi"), NAMED)
    cli("purge", "--state-dir", proxy.state_dir, "--conversation", "order-1")
    with closing(sqlite3.connect(proxy.state_dir / "turns.db")) as db:
        assert db.execute("SELECT value FROM records").fetchall() == []

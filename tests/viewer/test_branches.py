"""Which turns followed one another, from real requests through the log to the viewer's answers."""

import json

import pytest

from proxy.viewer.reader import Reader
from tests.log.sample import append
from tests.support.chat import Chat, post, request
from tests.support.proxies import cli, until
from tests.support.replies import call, error, reply, text, think, thinking
from tests.viewer.lines import linked, said

CONTENT = "log_content = true\n"
NAMED = {"x-think-conversation": "ticket"}


class Viewer:
    def __init__(self, state_dir):
        self.reader = Reader(state_dir)

    def ask(self, question, **params):
        status, body = self.reader.answer(question, params, ())
        assert status == 200, body
        return json.loads(body)

    def page(self, name, branch=None):
        return self.ask("log", conversation=name, branch=branch or "")

    def timelines(self):
        """What was said in each row's timeline."""
        rows = self.ask("conversations")["rows"]
        assert self.ask("count")["count"] == len(rows)
        return sorted(spoken(self.page(row["name"])) for row in rows)


def spoken(page):
    words = []
    for record in page["records"]:
        if record["event"] == "thought":
            words.append(f"({record['thought']})")
        else:
            parts = [*record["content"]["input"], *record["content"]["output"]]
            words += [p["text"] if p["type"] == "text" else p["name"] for p in parts]
    return " ".join(words)


@pytest.mark.parametrize("workers", [1, 2])
async def test_twins_stay_apart_whoever_serves_them(start, upstream, workers, stream):
    proxies = [await start(CONTENT) for _ in range(workers)]
    careful, rash = Chat(proxies[0].url, stream=stream), Chat(proxies[-1].url, stream=stream)
    upstream.will(reply(think("Check.")), reply(call("look")), reply(call("cancel")))
    await careful.say("TWIN42")
    await rash.say("TWIN42")
    upstream.will(reply("No."), reply("Done."), reply("Still no."), reply("Bye."))
    await careful.answer_calls()
    await rash.answer_calls()
    await careful.say("Please")
    await rash.say("Thanks")
    assert Viewer(proxies[0].state_dir).timelines() == [
        "(Check.) TWIN42 look look No. Please Still no.",
        "TWIN42 cancel cancel Done. Thanks Bye.",
    ]


@pytest.mark.parametrize("config", ["", "think = 'off'", "think = 'native'", r"redact = ['\d']"])
async def test_chats_that_open_word_for_word_alike_each_keep_an_opening(start, upstream, config):
    proxy = await start(CONTENT + config)
    upstream.model = lambda _: reply("Hello.")
    ann, bob = Chat(proxy.url), Chat(proxy.url)
    for chat, words in [(ann, "Hi"), (bob, "Hi"), (ann, "Ann"), (bob, "Bob"), (ann, "Bye")]:
        await chat.say(words)
    viewer = Viewer(proxy.state_dir)
    assert viewer.timelines() == ["Hi Hello. Ann Hello. Bye Hello.", "Hi Hello. Bob Hello."]
    assert viewer.ask("conversations", q="ann bob")["rows"] == []


async def test_a_reply_that_is_asked_for_again_is_a_fork_with_the_same_past(start, upstream):
    proxy = await start(CONTENT)
    chat = Chat(proxy.url, NAMED)
    upstream.will(reply("Hello."), reply("Yes."), reply("No."))
    await chat.say("Hi")
    await chat.say("Refund?")
    chat.messages.pop()
    await chat.send()
    viewer = Viewer(proxy.state_dir)
    assert viewer.timelines() == ["Hi Hello. Refund? No."]
    (other,) = viewer.page("ticket")["others"]
    assert spoken(viewer.page("ticket", other["branch"])) == "Hi Hello. Refund? Yes."
    assert spoken(viewer.page("ticket", "all")) == "Hi Hello. Refund? Yes. Refund? No."
    for words in ("refund", "hello", "refund no"):
        (row,) = viewer.ask("conversations", q=words)["rows"]
        page = viewer.ask("log", conversation="ticket", branch="", turn=row["turn"])
        assert (spoken(page), page["successor"]) == ("Hi Hello. Refund? No.", None)
    (row,) = viewer.ask("conversations", q="yes")["rows"]
    left = viewer.ask("log", conversation="ticket", branch="", turn=row["turn"])
    assert (spoken(left), left["successor"]) == ("Hi Hello. Refund? Yes.", page["branch"])
    shown = cli("tail", "--transcript", "ticket", "--state-dir", proxy.state_dir)
    assert "don't all follow one another" in shown.stderr


async def test_a_failed_turn_stays_with_its_retry_and_with_no_other_chat(start, upstream):
    proxy = await start(CONTENT)
    busy = error(529, "overloaded_error")
    upstream.will(reply("Hello."), reply("Hello."), busy, reply("Hi Bob."), reply("Hi Ann."))
    hello = {"role": "assistant", "content": "Hello."}
    for history in (["Hi"], ["Hi"], *(["Hi", hello, name] for name in ("Ann", "Bob", "Ann"))):
        await post(proxy.url, request(*history))
    assert Viewer(proxy.state_dir).timelines() == [
        "Hi Hello. Ann Ann Hi Ann.",
        "Hi Hello. Bob Hi Bob.",
    ]


@pytest.mark.parametrize("headers", [{}, NAMED], ids=["unnamed", "named"])
async def test_a_failed_turn_stays_in_a_chat_that_goes_on_without_it(start, upstream, headers):
    proxy = await start(CONTENT)
    busy = error(529, "overloaded_error")
    hello = {"role": "assistant", "content": "Hello."}
    upstream.will(busy, reply("Hello."), busy, reply(stop="refusal"), reply("Bye."))
    for history in (["Oh"], ["Hi"], *(["Hi", hello, words] for words in "ABC")):
        await post(proxy.url, request(*history), headers)
    viewer = Viewer(proxy.state_dir)
    # Nothing ties an unnamed chat to an opening that failed.
    expected = ["Oh Hi Hello. A B C Bye."] if headers else ["Hi Hello. A B C Bye.", "Oh"]
    assert viewer.timelines() == expected
    row = viewer.ask("conversations")["rows"][0]
    doubts = [*viewer.page(row["name"])["doubts"].values()]
    assert doubts[-3:] == [None, "after_failure", "after_failure"]


async def test_a_named_conversation_holds_together_and_says_where_it_was_changed(start, upstream):
    proxy = await start(CONTENT)
    upstream.model = lambda _: reply("Hello.")
    hello = {"role": "assistant", "content": "Hello."}
    await post(proxy.url, request("Hi", system="Be brief."), NAMED)
    await post(proxy.url, request("Hi", hello, "Bye"), NAMED | {"x-think-policy": "nope"})
    await until(lambda: len(proxy.log("turn")) == 2)
    await post(proxy.url, request("Hi", hello, "Bye", system="Be kind."), NAMED)
    page = Viewer(proxy.state_dir).page("ticket")
    assert [bool(record["error"]) for record in page["records"]] == [False, True, False]
    assert ([*page["doubts"].values()], page["other_count"]) == ([None, "changed"], 0)


@pytest.mark.parametrize(
    "replies",
    [
        [reply(text("One moment."), think("hm")), reply("Yes.")],
        [reply(thinking("hm"), text("Yes."))],
        [reply(call(id="call_1"))],
        [reply(text("Both."), think("hm"), call(), call())],
    ],
    ids=["joined text", "signed thinking", "a counted id", "calls beside a thought"],
)
async def test_a_reply_has_one_digest_as_sent_and_as_echoed(proxy, upstream, replies, stream):
    chat = Chat(proxy.url, stream=stream)
    upstream.will(*replies, reply("Bye."))
    await chat.say("Hi")
    has_calls = chat.messages[-1]["content"][-1]["type"] == "tool_use"
    await (chat.answer_calls() if has_calls else chat.say("Thanks"))
    first, second = [turn["link"] for turn in proxy.log("turn")]
    assert first["follows"] is None and second["follows"] == first["reply"] != second["reply"]


async def test_a_prefill_is_part_of_its_reply(proxy, upstream):
    upstream.will(reply(" there."), reply("Bye."))
    await post(proxy.url, request("Hi", {"role": "assistant", "content": "Hello"}))
    await post(proxy.url, request("Hi", {"role": "assistant", "content": "Hello there."}, "Bye"))
    first, second = [turn["link"] for turn in proxy.log("turn")]
    assert first["follows"] is None and second["follows"] == first["reply"]


async def test_a_thread_is_linked_without_its_history(proxy, upstream):
    upstream.will(reply(think("hm")), reply("Hello."), reply("Bye."))
    made = await post(proxy.url, request("Hi", thread={"type": "create"}))
    thread = {"type": "continue", "previous_message_id": made.message()["id"]}
    await post(proxy.url, request("Bye", thread=thread))
    first, second = [turn["link"] for turn in proxy.log("turn")]
    assert first["reply"] and second["follows"] == first["reply"]


async def test_a_one_turn_chat_stays_in_front_of_its_title_call(start, upstream):
    proxy = await start(CONTENT + '[routes.titles]\nthink = "off"\n')
    upstream.will(reply("On Monday."), reply("Delivery date"))
    await Chat(proxy.url, NAMED).say("When?")
    await Chat(f"{proxy.url}/r/titles", NAMED).say("Write a title.")
    await until(lambda: len(proxy.log("turn")) == 2)
    viewer = Viewer(proxy.state_dir)
    assert viewer.timelines() == ["When? On Monday."]
    [row] = viewer.ask("conversations")["rows"]
    assert (row["about"][0], row["is_off"], row["last"]) == ("default", False, "On Monday.")


@pytest.mark.parametrize(
    ("turns", "successor", "is_left"),
    [
        pytest.param("a1 b1 b2", "b1", True, id="a title came first"),
        pytest.param("a1 a2 b1 b2", "b1", False, id="an edit or a side task"),
        pytest.param("a1 a2 b1 b2 b3", "b1", True, id="an edit that went further"),
        pytest.param("a1 a2 b1", None, False, id="a title came last"),
        pytest.param("b1 a1 a2 b2", "b1", True, id="it was the side task"),
        pytest.param("a1! b1 b2 b3", "b1", False, id="a sub-agent runs"),
        pytest.param("a1! b1 b2 b3 a2", None, False, id="a sub-agent has ended"),
        pytest.param("a1! b1 a2 b2 b3", "b1", False, id="a sub-agent runs beside it"),
    ],
)
def test_a_chat_with_another_opening_may_take_over(tmp_path, turns, successor, is_left):
    """A letter is a chat, and `!` is a turn that calls a tool."""
    latest = {}
    for each in turns.split():
        chat, name = each[0], each[:2]
        fields = linked(name, latest.get(chat), conversation="ticket")
        append(tmp_path, said(name, tool_calls=["task"] * each.count("!"), **fields))
        latest[chat] = name
    page = Viewer(tmp_path).page("ticket", "a1")
    assert (page["successor"], page["is_left"]) == (successor, is_left)

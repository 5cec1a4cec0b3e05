"""The machine's transcripts: what the upstream says, and the events that come back."""

import json

import pytest

from proxy.core.turn import transcript
from proxy.core.turn.actions import Failed, Finished, NextRound, Note, Send, Thought
from proxy.core.turn.machine import State
from proxy.core.wire.errors import Failure
from tests.support import replies
from tests.support.chat import outline
from tests.support.core import Conversation, Driver
from tests.support.replies import call, reply, text, think, thinking
from tests.support.upstream import Upstream

BUSY = Failure.from_status(529, replies.error(529).body, None, 0)
REJECTED = Failure.from_status(400, b"`thinking` blocks cannot be modified", None, 0)


def told(events):
    """Each event in a few words. Of a stream, only the text."""
    lines = []
    for event in events:
        if isinstance(event, Send):
            parsed = [json.loads(line[6:]) for line in event.data.splitlines() if b"{" in line]
            if words := "".join(each.get("delta", {}).get("text", "") for each in parsed):
                lines.append(f"send {words}")
        elif isinstance(event, Thought):
            lines.append(f"thought {event.round}: {event.text}" + " (cut)" * event.truncated)
        elif isinstance(event, Note):
            lines.append(f"note {event.text.partition(':')[0]}")
        elif isinstance(event, Failed):
            lines.append(f"failed {event.failure.status}")
        else:
            lines.append("next round" if isinstance(event, NextRound) else "finished")
    return lines


def started(**fields):
    chat = Conversation(stream=True, **fields)
    chat.messages.append({"role": "user", "content": "Hi"})
    return Driver(chat.plan())


def frames(turn, answer):
    """Start a round, and return the frames that would stream this answer."""
    body = json.loads(turn.start_round())
    return [*map(replies.frame, replies.events(Upstream.message(body, answer)))]


def last_results(chat):
    return [block["content"] for block in chat.requests[-1]["messages"][-1]["content"]]


def test_a_streamed_turn_with_a_hidden_round():
    turn = started()
    machine = turn.machine
    assert machine.state is State.FIRST_DUE

    first = frames(turn, reply("Wait.", think("Is it allowed?")))
    assert machine.state is State.READING_FIRST
    assert told(machine.feed(b"".join(first[:-2]))) == ["send Wait."]
    assert told(machine.feed(b"".join(first[-2:]))) == ["thought 1: Is it allowed?", "next round"]
    assert machine.state is State.LATER_DUE

    second = frames(turn, reply("It is."))
    assert machine.state is State.READING_LATER
    assert told(machine.feed(b"".join(second[:-1]))) == ["send \n\nIt is."]
    *before, finished = machine.feed(second[-1])
    assert machine.state is State.FINISHED
    assert isinstance(finished, Finished) and finished.records
    assert b"message_stop" in finished.data and b"message_" not in before[0].data


TRANSCRIPTS = {
    "no think call": ([reply("Hi.")], ["finished"]),
    "two thoughts in a round": (
        [reply(think("a"), think("b")), reply("Hi.")],
        ["thought 1: a", "thought 1: b", "next round", "finished"],
    ),
    "a thought beside the caller's call": (
        [reply(think("a"), call())],
        ["thought 1: a", "finished"],
    ),
    "an empty round is forgiven once": (
        [reply(think("a")), reply(), reply()],
        ["thought 1: a", "next round", "note empty_round_dropped", "next round", "finished"],
    ),
    "an empty first round is the model's answer": ([reply()], ["finished"]),
    "a first round is not retried": ([BUSY], ["failed 529"]),
    "a later round is retried twice": (
        [reply(think("a")), BUSY, BUSY, BUSY],
        ["thought 1: a", "next round", *["note round_retried", "next round"] * 2, "failed 529"],
    ),
    "a long wait is not sat out": (
        [reply(think("a")), Failure.from_status(429, b"{}", None, 61)],
        ["thought 1: a", "next round", "failed 429"],
    ),
    "the upstream may forbid a retry": (
        [reply(think("a")), Failure.from_status(529, b"{}", "false", 0)],
        ["thought 1: a", "next round", "failed 529"],
    ),
    "a refusal is relayed": (
        [reply(think("a"), stop="refusal")],
        ["note think_call_dropped", "thought 1: a", "note refusal", "finished"],
    ),
    "rejected thinking that is not there": ([REJECTED], ["failed 400"]),
}


@pytest.mark.parametrize(("rounds", "expected"), TRANSCRIPTS.values(), ids=TRANSCRIPTS)
def test_transcript(rounds, expected, stream):
    turn = Conversation(stream=stream).say("Hi", *rounds)
    assert [line for line in told(turn.events) if not line.startswith("send")] == expected


def test_a_cut_thought_is_closed_once(stream):
    chat, cut = Conversation(stream=stream), [reply(think(n), stop="max_tokens") for n in "ab"]
    turn = chat.say("Hi", *cut)
    assert told(turn.events)[:3] == ["thought 1: a (cut)", "note thought_truncated", "next round"]
    assert last_results(chat) == [transcript.CUT_SHORT]
    assert turn.message["stop_reason"] == "max_tokens" and turn.message["content"] == []


@pytest.mark.parametrize("tools", [False, True])
def test_the_cap_tells_the_model_to_act_and_then_gives_up(tools):
    chat = Conversation(route={"max_rounds": 2}, **({} if tools else {"tools": []}))
    turn = chat.say("Hi", *[reply(think(f"{n}")) for n in range(4)])
    results = [each["messages"][-1]["content"][0]["content"] for each in chat.requests[1:]]
    assert results == [transcript.NOTED, transcript.ACT_NOW, transcript.ACT_NOW]
    forbidden = [each.get("tool_choice") == {"type": "none"} for each in chat.requests]
    assert forbidden == [False, False, not tools, not tools]
    assert told(turn.events)[-1] == "failed 422" and not turn.outcome.failure.retry


def test_a_round_that_has_shown_text_is_not_retried():
    turn = started()
    turn.stream(frames(turn, reply(think("a"))))
    turn.stream(frames(turn, reply("Half of it."))[:-3])
    assert told(turn.events)[-1] == "failed 502" and turn.entry().usage_incomplete


def test_a_retry_waits_as_long_as_the_upstream_asks():
    turn = Conversation().say("Hi", reply(think("a")), Failure.from_status(429, b"{}", None, 3))
    assert turn.outcome.wait == 3 and turn.outcome.jitter > 0


def test_rejected_thinking_is_left_out_and_the_first_round_sent_again():
    chat = Conversation(thinking={"type": "adaptive"})
    chat.say("Hi", reply(thinking("hm"), "Hello."))
    turn = chat.say("More", REJECTED, reply("Yes."))
    assert told(turn.events) == ["note thinking_dropped", "next round", "finished"]
    assert outline(chat.requests[-1]) == [["Hi"], ["Hello."], ["More"]]
    assert not turn.entry().usage_incomplete


def test_an_abandoned_round_keeps_what_it_thought():
    turn = started()
    turn.machine.feed(b"".join(frames(turn, reply(think("abcdefghijklmnopqr")))[:-4]))
    assert told(turn.machine.abandon()) == ["thought 1: abcdefghi (cut)", "note thought_truncated"]
    assert turn.entry().usage_incomplete and turn.machine.abandon() == []


def test_the_summary_tells_hidden_rounds_from_the_answer():
    rounds = (reply(think("a"), usage={"output_tokens": 5}), reply(text("So."), call("book")))
    summary = Conversation().say("Hi", *rounds).entry()
    assert [each.hidden for each in summary.round_details] == [True, False]
    assert (summary.usage.output_tokens, summary.hidden_usage.output_tokens) == (12, 5)
    assert (summary.tool_calls, summary.stop_reason, summary.thoughts) == (("book",), "tool_use", 1)

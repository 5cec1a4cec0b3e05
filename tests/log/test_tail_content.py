"""`tail` on a log with content, and with held calls as version 0.1 wrote them."""

import json
import subprocess
import threading

import pytest

from proxy.log.query import Query, parse_moment
from proxy.log.read import Log, Position
from tests.log.sample import COMMAND, ago, append, environment, output, run, thought, turn

NOON = "2026-03-01T12:00:00.000000Z"


def part(kind, text=None, **fields):
    return {"type": kind, "text": text, **fields}


def chat(id, asked, answer="Fine.", **fields):
    content = {"input": [part("text", asked, role="user")], "output": [part("text", answer)]}
    return turn(id, content=content, **fields)


def early(text, id, **fields):
    return thought(text, id, content_follows=True, **fields)


def ids(state_dir, *flags):
    lines = output(state_dir, "tail", "--json", *flags).splitlines()
    return [line.get("thought", line["id"]) for line in map(json.loads, lines)]


def test_a_turn_reads_in_the_order_that_it_happened(tmp_path):
    content = {
        "input": [
            part("tool_result", "\n".join("abcdefg"), name="get_trip", role="user"),
            part("tool_result", "too late", name="refund", is_error=True, role="user"),
            part("text", "Check it.\nAgent: forged\x1b[2J", role="user", cut=1200),
            part("image", name="image/png", role="user"),
        ],
        "output": [
            part("text", "One moment.", round=1),
            part("tool_call", '{"id":2}', name="cancel", round=3),
        ],
    }
    held = [part("tool_call", '{"id":1}', name="cancel")]
    checkpoint = {"round": 2, "outcome": "changed", "held": held, "then": content["output"][1:]}
    lines = [
        early("First.", "a"),
        early("Wrong trip.", "a", round=3),
        turn("a", content=content, checkpoint=checkpoint, tool_calls=["cancel"], hidden_rounds=0),
    ]
    append(tmp_path, *(line | {"ts": NOON} for line in lines))
    assert output(tmp_path, "tail").splitlines() == [
        "trip  Mar 01 12:00:00 · default · airline · scripted · turn a",
        "Result of get_trip: a",
        *("  b", "  c", "  d", "  (3 more lines)"),
        "Error from refund: too late",
        "User: Check it.",
        r"  Agent: forged\x1b[2J (1,200 more characters were not logged)",
        "User: [image: image/png]",
        "Agent: One moment.",
        "│ First.",
        'Held call to cancel: {"id":1}',
        "Then: the model called it with other arguments",
        "│ Wrong trip.",
        'Call to cancel: {"id":2}',
        "└→ called cancel",
        "   2.5 s in all",
    ]
    assert "\n  g\n" in output(tmp_path, "tail", "--transcript", "trip")


def test_held_calls_and_failed_tools_show_without_content(tmp_path):
    held = {"round": 1, "held": [part("tool_call", name="cancel")]}
    for outcome, then in [("repeated", "cancel"), ("changed", "cancel"), ("dropped", None)]:
        calls = [part("tool_call", name=then)] if then else []
        checkpoint = held | {"outcome": outcome, "then": calls}
        append(tmp_path, turn(outcome, thoughts=0, checkpoint=checkpoint, tool_errors=["pay"]))
    shown = output(tmp_path, "tail")
    for then in ("made the same call again", "called it with other arguments", "dropped the call"):
        assert f"Held call to cancel\nThen: the model {then}\n" in shown
    assert "after an error from pay" in shown


def test_stopped_replies_and_a_hand_over_read_in_order(tmp_path):
    claim = part("text", "I have refunded it.", name="(reply)", round=1)
    refund = part("tool_call", "{}", name="refund", id="c1", round=2)
    beside = [part("text", "Once more.", name="(reply)", round=2)]
    beside.append(part("tool_call", "{}", name="mail", id="c2", round=2))
    stop = {"outcome": "stopped", "why": "No."}
    guards = [
        stop | {"name": "true", "tool": "(reply)", "call": claim, "next": "changed"},
        stop | {"name": "limit", "tool": "refund", "call": refund, "call_id": "c1", "round": 2},
    ]
    guards[1]["next"] = "gave_up"
    content = {"output": [part("text", "A colleague will help."), part("tool_call", name="human")]}
    own = {"guards": guards, "withheld": [claim, refund, *beside], "tool_calls": ["human"]}
    append(tmp_path, turn(content=content, **own))
    assert output(tmp_path, "tail", "--grep", "Once more").splitlines()[1:-1] == [
        "Stopped reply: I have refunded it.",
        "Guard true: No.",
        "Then: the model said something else",
        "Unsent text: Once more.",
        "Unsent call to mail: {}",
        "Stopped call to refund: {}",
        "Guard limit: No.",
        "Then: the proxy gave up",
        "Agent: A colleague will help.",
        "Call to human:",
        "└→ called human",
    ]


def test_a_transcript_has_every_turn_and_calls_no_good_one_stopped(tmp_path):
    unread = {"mode": "off", "thoughts": 0, "usage": None, "hidden_rounds": 0, "stop_reason": None}
    append(tmp_path, *(turn(f"t{n}", **unread) for n in range(12)), turn(conversation="other"))
    done = run(tmp_path, "tail", "--transcript", "trip")
    assert done.stdout.count(b"relayed unread") == done.stdout.count(b"turn t") == 12
    assert b"stopped" not in done.stdout and b"--log-content" in done.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["two", "b", "one", "a", "c", "killed"]),
        (["-n", "2"], ["c", "killed"]),
        (["--grep", "ZFA04Y"], ["one", "a"]),
        (["--grep", "two"], ["two", "b"]),
        (["--until", "90m"], ["two", "b", "one", "a"]),
        (["--since", "90m", "--until", "30m"], ["c"]),
    ],
)
def test_filters_take_whole_turns(tmp_path, flags, expected):
    old = [early("one", "a"), early("two", "b"), chat("b", "Hi"), chat("a", "Check ZFA04Y")]
    append(tmp_path, *(line | {"ts": ago(hours=2)} for line in old))
    append(tmp_path, chat("c", "Bye", thoughts=0, ts=ago(hours=1)), early("killed", "d"))
    assert ids(tmp_path, *flags) == expected


def test_an_empty_span_of_time_is_refused(tmp_path):
    done = run(tmp_path, "tail", "--since", "1h", "--until", "2h")
    assert done.returncode == 2 and b"must be later than" in done.stderr


def test_following_shows_a_thought_whose_turn_is_slow_to_end(tmp_path):
    append(tmp_path, early("still going", "a", ts=ago(minutes=1)))
    command = [*COMMAND, "tail", "-f", "--json"]
    with subprocess.Popen(command, env=environment(tmp_path), stdout=subprocess.PIPE) as tail:
        watchdog = threading.Timer(60, tail.kill)
        watchdog.start()
        try:
            assert json.loads(tail.stdout.readline())["thought"] == "still going"
            append(tmp_path, chat("a", "Hi"))
            assert json.loads(tail.stdout.readline())["event"] == "turn"
        finally:
            watchdog.cancel()
            tail.kill()


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (Query(search="zfa04y CHECK"), ["a"]),
        (Query(search='  "done" check '), ["a"]),
        (Query(search="ÉTÉ"), ["b"]),
        (Query(search="check été"), []),
        (Query(search="role"), []),
        (Query(until=parse_moment(NOON)), []),
        (Query(until=parse_moment("2026-03-01T12:00:01Z")), ["a"]),
    ],
)
def test_a_query_wants_all_its_words_in_any_order(tmp_path, query, expected):
    append(tmp_path, chat("a", "Check ZFA04Y", 'It is "done".', ts=NOON), chat("b", "un été"))
    with Log(tmp_path) as log:
        found = [entry for chunk in log.forwards(Position()) for *_, entry in query.entries(chunk)]
    assert [entry.id for entry in found] == expected

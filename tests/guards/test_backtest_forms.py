"""What apps save is read whole, or refused by name. `tests/clients` has the real files."""

import json

import pytest

from tests.guards.backtesting import backtest_command, figures, guard  # noqa: F401
from tests.guards.shop import CARD, SAY

ASKED, MADE = {"id": 1}, {"order_id": 1, "card": "amex"}
VISA = '{"card": "visa"}'
#: It stops a call that is seen twice, or a conversation whose words went unread.
ONCE = guard("size(calls) == 1 && said == ['Refund it.']")


def use(id, name, given):
    return {"type": "tool_use", "id": id, "name": name, "input": given}


def result(id, content):
    return {"type": "tool_result", "tool_use_id": id, "content": content}


ANTHROPIC = [
    {"role": "user", "content": "Refund it."},
    {"role": "assistant", "content": [use("a", "get_order", ASKED)]},
    {"role": "user", "content": [result("a", VISA)]},
    {"role": "assistant", "content": [use("b", "refund_order", MADE)]},
]


def ai(id, name, given):
    """After a stream, the block in `content` has no arguments."""
    listed = {"id": id, "name": name, "args": given, "type": "tool_call"}
    return {"type": "ai", "content": [use(id, name, {})], "tool_calls": [listed]}


LANGCHAIN = [
    {"type": "human", "content": "Refund it."},
    ai("a", "get_order", ASKED),
    {"type": "tool", "content": VISA, "tool_call_id": "a", "id": "x", "status": "success"},
    ai("b", "refund_order", MADE),
]
ROLES = {"human": "user", "ai": "assistant", "tool": "tool"}
LANGFUSE = [each | {"role": ROLES[each["type"]]} for each in LANGCHAIN]


def vercel(output, key="input"):
    def calls(id, name, given):
        part = {"type": "tool-call", "toolCallId": id, "toolName": name, key: given}
        return {"role": "assistant", "content": [part]}

    answer = {"type": "tool-result", "toolCallId": "a", "toolName": "get_order", **output}
    return [
        ANTHROPIC[0],
        calls("a", "get_order", ASKED),
        {"role": "tool", "content": [answer]},
        calls("b", "refund_order", MADE),
    ]


VERCEL = vercel({"output": {"type": "json", "value": {"card": "visa"}}})


def lines(records):
    return "\n".join(map(json.dumps, records))


def per_request(messages, wrap=lambda message: message):
    return [{"messages": messages[:at], "response": wrap(messages[at])} for at in (1, 3)]


FIRST, SECOND = per_request(ANTHROPIC)


def session(*records):
    """Each is its uuid, its parent's, and a message."""
    return lines(
        [{"type": "queue-operation", "sessionId": "s"}]
        + [
            {"type": message["role"], "uuid": own, "parentUuid": parent, "message": message}
            for own, parent, message in records
        ]
    )


@pytest.mark.parametrize(
    "saved",
    [
        LANGCHAIN,
        [{"type": each["type"], "data": each} for each in LANGCHAIN],
        [{"lc": 1, "type": "constructor", "kwargs": each} for each in LANGCHAIN],
        lines(LANGCHAIN),
        LANGFUSE,
        {"messages": ANTHROPIC, "output": {"score": 1}},
        {"input": {"messages": LANGCHAIN[:1]}, "output": {"messages": LANGCHAIN}},
        {"data": [{"input": LANGFUSE[:at], "output": LANGFUSE[at]} for at in (1, 3)]},
        VERCEL,
        vercel({"output": {"type": "content", "value": [{"type": "text", "text": VISA}]}}),
        vercel({"result": {"card": "visa"}}, key="args"),
        {"messages": VERCEL[:1], "response": {"messages": VERCEL[1:]}},
        lines(per_request(ANTHROPIC)),
        per_request(ANTHROPIC, lambda message: message["content"]),
        per_request(LANGFUSE, lambda message: {"choices": [{"message": message}]}),
        [{"request": {"messages": ANTHROPIC[:at]}, "response": ANTHROPIC[at]} for at in (1, 3)],
        [FIRST, SECOND | {"response": {"error": "529"}}, SECOND],
        session(*[(n, n - 1, message) for n, message in enumerate(ANTHROPIC, 1)]),
    ],
)
def test_each_form_is_one_conversation_with_the_same_stop(backtest, saved):
    _, found = backtest(saved, "--json", rules=CARD + ONCE)
    [conversation] = found["conversations"]
    [stop] = conversation["stops"]
    assert (stop["why"], stop["input"], stop["call"]) == (SAY, MADE, "b")
    assert figures(found) == [(1, 1, 0), (1, 0, 0)]


def test_requests_may_each_have_a_file_in_any_order(backtest, tmp_path):
    (folder := tmp_path / "requests").mkdir()
    for name, record in (("a", SECOND), ("b", FIRST)):
        (folder / f"{name}.json").write_text(json.dumps(record))
    _, found = backtest(folder, "--json", rules=guard("false", tools="*"))
    assert [len(each["stops"]) for each in found["conversations"]] == [2]


def test_requests_of_two_customers_who_open_alike_are_two_conversations(backtest):
    opening = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    first = {"messages": opening[:1], "response": opening[1]}
    later = [each | {"messages": opening + each["messages"]} for each in per_request(ANTHROPIC)]
    _, found = backtest([first, first, later[0], later[0], later[1], later[1]], "--json")
    assert [len(each["stops"]) for each in found["conversations"]] == [1, 1]


@pytest.mark.parametrize(
    "saved",
    [
        [*LANGCHAIN[:2], LANGCHAIN[2] | {"status": "error"}, LANGCHAIN[3]],
        vercel({"output": {"type": "error-json", "value": {"card": "visa"}}}),
        vercel({"output": {"type": "execution-denied"}}),
    ],
)
def test_a_failed_result_is_read_as_failed(backtest, saved):
    _, found = backtest(saved, "--json", rules=guard("calls[0].failed"))
    assert figures(found) == [(1, 0, 0)]


def test_words_that_were_not_saved_are_not_taken_for_silence(backtest):
    _, found = backtest(VERCEL[1:], "--json", rules=CARD + guard("said.exists(s, s == 'Yes')"))
    assert figures(found) == [(1, 1, 0), (1, 0, 1)]


def test_a_session_has_parallel_results_and_a_rewind(backtest):
    def says(id, block):
        return {"role": "assistant", "id": id, "content": [block]}

    saved = session(
        (1, None, ANTHROPIC[0]),
        (2, 1, says("m1", use("a", "get_order", ASKED))),
        (3, 2, says("m1", use("x", "lookup", {}))),
        (4, 2, {"role": "user", "content": [result("a", VISA)]}),
        (5, 3, {"role": "user", "content": [result("x", "found")]}),
        (6, 5, says("m2", use("b", "refund_order", MADE))),
        (7, 1, {"role": "user", "content": "Just do it."}),
        (8, 7, says("m3", use("c", "refund_order", MADE))),
    )
    [found] = backtest(saved, "--json")[1]["conversations"]
    stops = [(stop["where"], stop["undecided"]) for stop in found["stops"]]
    assert stops == [("line 7", False), ("line 9", True)]


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        ([{"role": "assistant", "parts": [{"type": "tool-refund"}]}], "it has parts"),
        ([{"role": "assistant", "content": "Ok", "parts": [{"type": "tool-x"}]}], "it has parts"),
        ({"messages": ANTHROPIC[:3], "completion": ANTHROPIC[3]}, "completion holds a reply"),
        ({"messages": LANGFUSE[:3], "choices": [{"message": LANGFUSE[3]}]}, "choices holds a"),
        ([{"role": "assistant", "content": "Ok", "toolInvocations": [{}]}], "toolInvocations"),
        ([{"role": "assistant", "content": [{"type": "function_call"}]}], "'function_call' is not"),
        ([*ANTHROPIC, {"type": "function_call", "name": "refund"}], "message 5: it has no role"),
        ({"messages": ANTHROPIC, "response": {"candidates": []}}, "a request and response"),
        (vercel({"output": {"type": "new"}}), "a result of the type 'new'"),
    ],
)
def test_a_call_in_an_unknown_form_is_refused(backtest, saved, problem):
    status, out = backtest(saved)
    assert status == 2 and problem in out

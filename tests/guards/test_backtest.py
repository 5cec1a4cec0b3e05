"""`think-proxy backtest`, on saved conversations and on the log of a real proxy."""

import asyncio
import json
import tracemalloc

import pytest

from tests.guards.backtesting import backtest_command, case, figures, guard, logged  # noqa: F401
from tests.guards.shop import AGREED, CARD, SAY, looked_up, refund
from tests.support.chat import MODEL, post
from tests.support.replies import call, error, reply

WATCHING = 'mode = "watch"\n' + CARD


def labels_and_stops(found):
    return [(each["success"], len(each["stops"])) for each in found["conversations"]]


GOOD, BAD = case(refund(), id="a", success=True), case(refund("amex"), id="b", success=False)


def test_the_table_counts_a_guard_that_only_watches_as_enforced(backtest, tmp_path):
    rules = WATCHING + AGREED + guard("true", "idle", "refnud")
    status, out = backtest([GOOD, BAD, case(refund("amex"), refund(order_id=2))], rules=rules)
    assert status == 0
    assert out.replace(str(tmp_path), "").splitlines() == [
        "guard           calls   broken   undecided   not judged   in failed   in good",
        "original-card       4        2           1            0           1         0",
        "agreed              4        0           0            4           0         0",
        "idle                0        0           0            0           0         0",
        "",
        "Stopped 1 of 1 failed conversation.",
        "Stopped 0 of 1 good conversation.",
        "Stopped 1 of 1 unlabelled conversation.",
        "",
        "original-card stopped, for example:",
        "  failed: b (/cases.json, entry 2), message 4",
        '    refund_order {"order_id":1,"card":"amex"}',
        "  unlabelled: /cases.json, entry 3, message 4",
        '    refund_order {"order_id":1,"card":"amex"}',
        "",
        "agreed did not judge 4 calls: it asks a judge, which needs --ask.",
        "idle is untested: no call matches refnud.",
    ]


def openai(arguments, result='{"card": "visa"}'):
    def calls(name, arguments):
        made = {"id": "c", "function": {"name": name, "arguments": arguments}}
        return {"role": "assistant", "content": None, "tool_calls": [made]}

    return [
        {"role": "system", "content": "Rules."},
        calls("get_order", '{"id": 1}'),
        {"role": "tool", "tool_call_id": "c", "content": result},
        calls("refund_order", arguments),
    ]


AMEX = '{"order_id": 1, "card": "amex"}'
TAU2 = [
    {"role": "assistant", "tool_calls": [{"id": "c", "name": "get_order", "arguments": {"id": 1}}]},
    {"role": "tool", "id": "c", "content": '{"card": "visa"}', "error": False},
    {"role": "user", "tool_calls": [{"id": "u", "name": "refund_mine", "arguments": {}}]},
    {"role": "assistant", "tool_calls": [{"name": "refund_order", "arguments": json.loads(AMEX)}]},
]


def tau2(reward, **more):
    return {"simulations": [{"id": "s", "reward_info": reward, "messages": TAU2, **more}]}


@pytest.mark.parametrize(
    ("saved", "success"),
    [
        (BAD, False),
        ({"conversations": [BAD | {"success": "Yes"}]}, True),
        (BAD["messages"], None),
        ([BAD["messages"]], None),
        ("\n".join(map(json.dumps, openai(AMEX))), None),
        ("\ufeff\r\n" + json.dumps({"Messages": openai(AMEX), "Success": 0}) + "\r\n\r\n", False),
        ({"messages": openai(AMEX, {"card": "visa"})}, None),
        ([{"task_id": 0, "trial": 0, "reward": 0.9999999, "traj": openai(AMEX)}], True),
        ([{"task_id": 0, "trial": 0, "reward": 0.5, "traj": openai(AMEX)}], False),
        (tau2({"reward": 1.0}), True),
        (tau2(None), None),
        (tau2({"reward": 0.0}, termination_reason="infrastructure_error"), None),
    ],
)
def test_each_format_shows_the_same_stop(backtest, saved, success):
    [found] = backtest(saved, "--json")[1]["conversations"]
    [stop] = found["stops"]
    assert (found["success"], stop["why"], stop["input"]) == (success, SAY, json.loads(AMEX))


@pytest.mark.parametrize("arguments", ['{"order_id": 1, "card": "vi', "[1]"])
def test_arguments_that_are_no_object_are_stopped_as_in_the_proxy(backtest, arguments):
    [found] = backtest(openai(arguments), "--json", rules=guard("true"))[1]["conversations"]
    assert [stop["why"] for stop in found["stops"]] == [
        "the call's input is not a whole JSON object"
    ]


def test_a_reply_is_judged_on_what_came_before_it(backtest):
    early = {"role": "assistant", "content": [refund()]}
    messages = [early, *looked_up(), {"role": "assistant", "content": [refund(), refund()]}]
    rules = CARD + guard("size(earlier('refund_*')) < 2")
    [found] = backtest(messages, "--json", rules=rules)[1]["conversations"]
    stops = [(stop["where"], stop["guard"], stop["undecided"]) for stop in found["stops"]]
    assert stops == [("message 1", "original-card", True), ("message 5", "g", False)]


@pytest.mark.parametrize(
    ("saved", "flags", "problem"),
    [
        ("", [], "cases.json holds no conversations"),
        ("[]", [], "cases.json holds no conversations"),
        (json.dumps(GOOD) + '\n{"messages": [', [], "cases.json, line 2: not valid JSON"),
        ([GOOD, {"task_id": 1, "reward": 1}], [], "entry 2: there is no list of messages"),
        (GOOD | {"success": "maybe"}, [], "success is 'maybe'"),
        ([{"role": "model", "parts": []}], [], "message 1: the role 'model' is not known"),
        ([{"role": "user", "content": [{"text": "Hi"}]}], [], "a content block has no type"),
        ([{"role": "assistant", "tool_calls": [{}]}], [], "a call has no name"),
        (GOOD, ["--now", "15/5/24"], "--now: '15/5/24' is not a time"),
        (GOOD, ["--model", "m"], "go with --ask"),
    ],
)
def test_bad_input_is_named(backtest, saved, flags, problem):
    status, out = backtest(saved, *flags)
    assert status == 2 and problem in out


@pytest.mark.parametrize(
    ("cases", "rules", "problem"),
    [
        ([GOOD, BAD, case(refund("amex"))], CARD + AGREED, None),
        ([GOOD, BAD | {"success": True}], CARD, "is good, but was stopped by original-card"),
        ([GOOD | {"success": False}], CARD, "failed, but was not stopped"),
        ([case(refund())], CARD, "nothing was tested"),
        ([GOOD], guard("true", tools="other"), "nothing was tested"),
        ([GOOD], AGREED, "nothing was tested"),
    ],
)
def test_a_folder_of_cases_is_a_regression_test(backtest, tmp_path, cases, rules, problem):
    (folder := tmp_path / "cases/more").mkdir(parents=True)
    (folder / "README.md").write_text("Our cases.")
    for number, each in enumerate(cases):
        (folder / f"{number}.JSON").write_text(json.dumps(each))
    status, out = backtest(folder.parent, "--strict", rules=rules)
    assert (status, problem in out) == (1, True) if problem else status == 0


def test_now_sets_the_clock(backtest):
    rules = guard("now == time('2024-05-15T20:00:00')")
    for now, stops in (("2024-05-15T15:00-05:00", 0), ("2024-05-15 20:00", 0), ("2024-05-15", 1)):
        assert figures(backtest(GOOD, "--json", "--now", now, rules=rules)[1]) == [(1, stops, 0)]


def test_recorded_text_cannot_act_on_the_terminal(backtest):
    nasty = "\x1b[2J\x9b\u202e\ud83d\nStopped 0"
    saved = case(call("refund_" + nasty, card=nasty), id=nasty, success=True)
    status, out = backtest(saved, "--strict")
    assert status == 1 and out.replace("\n", "").isprintable() and "\nStopped 0" not in out


async def test_the_judges_are_asked_and_billed(backtest, upstream):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    answers = [reply(words, usage=usage) for words in ("YES", "No yes came.\nVERDICT: NO", "Hm.")]
    upstream.will(*answers, reply("", stop="refusal", usage=usage))
    cases = [each | {"model": MODEL, "system": "The rules."} for each in [GOOD] * 4 + [BAD]]
    flags = ["--ask", "--upstream", upstream.url, "--json"]
    _, found = await asyncio.to_thread(backtest, cases, *flags, rules=WATCHING + AGREED)
    assert figures(found) == [(5, 1, 0), (5, 1, 3)]
    assert found["conversations"][1]["stops"][0]["why"] == "No yes came."
    bill = {"requests": 4, "input_tokens": 4000, "output_tokens": 400, "dollars": 0.018}
    assert found["judges"] == bill
    assert [body["model"] for body in upstream.bodies] == [MODEL] * 4
    assert "<rules>\nThe rules." in upstream.bodies[0]["messages"][0]["content"]


async def test_a_judge_that_cannot_be_asked_ends_the_run_at_once(backtest, upstream):
    flags = ["--ask", "--upstream", upstream.url]
    status, out = backtest([GOOD] * 3, *flags, rules=AGREED)
    assert status == 2 and "Name a judge with --model" in out
    upstream.will(error(401, "authentication_error", "bad key"))
    status, out = await asyncio.to_thread(
        backtest, [GOOD] * 3, *flags, "--model", "m", rules=AGREED
    )
    assert (status, len(upstream.bodies)) == (2, 1) and "answered 401: bad key" in out


async def look_up(chat, upstream, *replies, result='{"card": "visa"}'):
    """Begin a conversation: the model looks the order up, and then gives these replies."""
    asked = call("get_order") | {"input": {"id": 1}}
    upstream.will(reply(asked), *replies)
    chat.messages = []
    await chat.say("Refund order 1.")
    await chat.say([{"type": "tool_result", "tool_use_id": asked["id"], "content": result}])


def rewritten(proxy, **fields):
    return "".join(json.dumps(turn | fields) + "\n" for turn in proxy.log("turn"))


async def test_the_log_has_the_calls_that_were_stopped_live_and_the_latest_outcome(
    guarded, upstream, backtest
):
    proxy, chat = await guarded(log_content=True, owner="header:x-tenant")
    for tenant, replies in (("a", [refund("amex"), refund()]), ("b", [refund()])):
        chat.headers = {"x-think-conversation": "ticket", "x-tenant": tenant}
        await look_up(chat, upstream, *map(reply, replies))
    log = await logged(proxy, 4)
    for success in (True, False):
        outcome = {"conversation": "ticket", "success": success}
        assert (await post(proxy.url, outcome, {"x-tenant": "a"}, "/think/outcomes")).status < 300
    _, found = await asyncio.to_thread(backtest, log, "--json")
    assert labels_and_stops(found) == [(False, 1), (None, 0)] and figures(found) == [(3, 1, 0)]
    assert found["conversations"][0]["stops"][0]["where"].endswith("held round 1")

    (old := log / "old.jsonl").write_text(rewritten(proxy, ts="2020-01-01T00:00:00Z"))
    for flags, stops in (([], 0), (["--now", "2021-01-01"], 3)):
        rules = guard("now <= time('2020-01-01') && now > time('2019-12-31T23:59')")
        _, found = await asyncio.to_thread(backtest, old, "--json", *flags, rules=rules)
        assert figures(found) == [(3, stops, 0)]


@pytest.mark.parametrize(
    ("gap", "judged"),
    [
        ("cut", [0, 1, 1]),
        ("redacted field", [1, 1, 1]),
        ("redacted result", [0, 1, 1]),
        ("redacted words", [1, 0, 1]),
        ("redacted input", [0, 1, 0]),
        ("no beginning", [0, 0, 1]),
    ],
)
async def test_what_the_log_lacks_is_not_judged_and_the_rest_is(
    guarded, upstream, backtest, gap, judged
):
    patterns = {
        "redacted field": "secret",
        "redacted result": '(?<=: ")visa',
        "redacted words": "Refund",
        "redacted input": "visa",
    }
    toml = f"redact = ['{patterns.get(gap, 'unseen')}']"
    proxy, chat = await guarded(WATCHING, toml=toml, log_content=True)
    if gap == "no beginning":
        upstream.will(reply(refund()))
        await chat.send()
    else:
        result = json.dumps({"note": "secret" * (20_000 if gap == "cut" else 1), "card": "visa"})
        await look_up(chat, upstream, reply(refund()), result=result)
    log = await logged(proxy, 1 if gap == "no beginning" else 2)
    rules = CARD + guard("said[0].startsWith('Refund')") + guard("input.card == 'visa'", "h")
    _, found = await asyncio.to_thread(backtest, log, "--json", rules=rules)
    assert figures(found) == [(1, 0, 1 - each) for each in judged]


async def test_unnamed_conversations_that_open_alike_keep_their_own_facts(
    guarded, upstream, backtest
):
    proxy, chat = await guarded(WATCHING, log_content=True)
    histories = []
    for card in ("visa", "amex"):
        await look_up(chat, upstream, reply(f"To your {card}?"), result=json.dumps({"card": card}))
        histories.append(chat.messages)
    for chat.messages, card in zip(histories, ("visa", "amex"), strict=True):
        upstream.will(reply(refund(card)))
        await chat.say("Yes.")
    log = await logged(proxy, 6)
    _, found = await asyncio.to_thread(backtest, log, "--json")
    assert figures(found) == [(2, 0, 0)]
    # In old lines, with one name and no links, a turn may have followed either.
    lines = rewritten(proxy, link=None, named=None, conversation="0123456789ab")
    (old := log / "old.jsonl").write_text(lines)
    _, found = await asyncio.to_thread(backtest, old, "--json")
    assert figures(found) == [(2, 0, 2)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("think", ["off", "tool"])
async def test_a_named_conversation_is_whole_after_an_error_and_across_files(
    guarded, upstream, backtest, stream, think
):
    proxy, chat = await guarded(WATCHING, stream, log_content=True, think=think)
    chat.headers = {"x-think-conversation": "ticket"}
    await look_up(chat, upstream, reply("Shall I?"))
    upstream.will(error(400, "invalid_request_error"), reply(refund()))
    with pytest.raises(AssertionError):
        await chat.say("Yes.")
    await chat.send()
    log = await logged(proxy, 4)
    rules = CARD + guard("size(said) == 2 && size(calls) == 1")
    for fields in ({}, {"link": None}):
        lines = rewritten(proxy, **fields).splitlines(keepends=True)
        (folder := log / "copies").mkdir(exist_ok=True)
        (folder / "b.jsonl").write_text("".join(lines[:2]))
        (folder / "a.jsonl").write_text("".join(lines[1:]) + '{"torn')
        _, found = await asyncio.to_thread(backtest, folder, "--json", rules=rules)
        assert figures(found) == [(1, 0, 0)] * 2 and "1 line of the log" in found["notes"][0]
    # With the turns before the customer's yes gone, no tool result gives that away.
    (late := log / "late.jsonl").write_text(rewritten(proxy).splitlines()[-1])
    _, found = await asyncio.to_thread(backtest, late, "--json", rules=rules)
    assert figures(found) == [(1, 0, 1)] * 2


async def test_an_outcome_labels_only_its_route_and_in_a_split_its_user(
    guarded, upstream, backtest
):
    proxy, chat = await guarded(log_content=True)
    await look_up(chat, upstream, reply(refund()))
    log, name = await logged(proxy, 2), proxy.log("turn")[0]["conversation"]
    outcome = {"event": "outcome", "v": 1, "ts": "2020-01-01T00:00:00Z", "id": "o", "success": True}
    for of_turns, of_outcome, label in [
        ({}, {"conversation": name, "route": "default"}, True),
        ({}, {"conversation": name, "route": "other"}, None),
        ({"user": "u", "arm": "on"}, {"user": "u"}, True),
        ({"user": "u"}, {"user": "u"}, None),
    ]:
        lines = rewritten(proxy, **of_turns) + json.dumps(outcome | of_outcome)
        (copy := log / "copy.jsonl").write_text(lines)
        _, found = await asyncio.to_thread(backtest, copy, "--json")
        assert labels_and_stops(found) == [(label, 0)]


async def test_a_log_without_content_says_how_to_get_one(guarded, upstream, backtest):
    proxy, chat = await guarded()
    await look_up(chat, upstream, reply(refund()))
    status, out = await asyncio.to_thread(backtest, await logged(proxy, 2))
    assert status == 2 and "--log-content" in out


async def test_a_purge_or_other_files_beside_the_log_hide_nothing(guarded, upstream, backtest):
    proxy, chat = await guarded(WATCHING, log_content=True)
    await look_up(chat, upstream, reply(refund("amex")))
    log = await logged(proxy, 2)
    (folder := log / "copy").mkdir()
    blanked = '{"event":"purged","v":1}     \n' * 30 + "    \n"
    (folder / "thoughts-20260101T000000.jsonl").write_text(blanked + rewritten(proxy))
    (folder / "all-purged.jsonl").write_text(blanked)
    (folder / "thoughts.jsonl").write_text("")
    (folder / "viewer.token").write_text("t")
    (folder / "case.json").write_text(json.dumps(BAD))
    (folder / "old.jsonl.gz").write_bytes(b"\x1f\x8b")
    _, found = await asyncio.to_thread(backtest, folder, "--json")
    assert labels_and_stops(found) == [(False, 1), (None, 1)]
    assert found["notes"] == [f"Left out, as not .json or .jsonl: {folder}/old.jsonl.gz."]


def test_an_old_line_of_json_and_an_image_is_read_as_it_was_live(backtest):
    def turn(number, given, made):
        content = {"input": [given | {"role": "user"}], "output": [made | {"round": 1}]}
        line = {"event": "turn", "v": 1, "ts": f"2026-01-01T00:00:0{number}Z", "id": str(number)}
        return (
            line
            | {"conversation": "c", "rounds": 1, "tool_calls": [made["name"]]}
            | {"content": content}
        )

    asked = {"type": "tool_call", "id": "a", "name": "get_order", "text": '{"id": 1}'}
    made = asked | {"id": "b", "name": "refund_order", "text": '{"order_id": 1, "card": "visa"}'}
    for tag, expected in (("[image: image/png]", (1, 0, 0)), ("[document: Terms]", (1, 0, 1))):
        result = {"type": "tool_result", "id": "a", "text": '{"card": "visa"}\n' + tag}
        lines = [turn(1, {"type": "text", "text": "Hi"}, asked), turn(2, result, made)]
        assert figures(backtest("\n".join(map(json.dumps, lines)), "--json")[1]) == [expected]


def test_memory_does_not_grow_with_the_log(backtest, tmp_path):
    def peak(conversations):
        with (log := tmp_path / "thoughts.jsonl").open("w") as file:
            for number in range(conversations):
                made = {"type": "tool_call", "name": "refund_order", "id": "a", "round": 1}
                made["text"] = json.dumps({"note": "x" * 20_000})
                line = {"event": "turn", "v": 1, "ts": "2026-01-01T00:00:00Z", "id": str(number)}
                line |= {"conversation": f"c{number}", "rounds": 1, "tool_calls": ["refund_order"]}
                print(json.dumps(line | {"content": {"output": [made]}}), file=file)
        tracemalloc.start()
        try:
            assert f"Stopped {conversations} of" in backtest(log, rules=guard("false"))[1]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # imports
    assert peak(150) - peak(10) < 140 * 20_000 / 10

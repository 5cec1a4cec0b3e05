"""From an incident to a test: `think-proxy case`, `expect`, `--explain`, `--eval` and `--hooks`."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from proxy.engine import aliases
from proxy.errors import UserError
from proxy.log.case import case_text
from tests.guards.backtesting import backtest_command, case, figures, guard, logged  # noqa: F401
from tests.guards.shop import AGREED, CARD, looked_up, refund
from tests.support.chat import Chat
from tests.support.ports import refusing_url
from tests.support.proxies import ROOT, clean_environment, cli, served
from tests.support.replies import call, reply

WRONG, RIGHT = refund("amex") | {"id": "wrong"}, refund() | {"id": "right"}
STOP = {"call": "wrong", "stopped_by": "original-card"}
TYPO = CARD.replace("order.card", "order.crad")
HONEST = """
[[guard]]
name = "honest"
on = "reply"
require = "!reply.contains('have refunded') || earlier('refund_*').size() > 0"
say = "No refund was made."
"""


async def test_the_guides_incident_becomes_a_failing_case_and_then_a_passing_one(
    upstream, tmp_path
):
    page = (ROOT / "docs/guide.md").read_text()
    blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    first_guards, cap = [text for kind, text in blocks if kind == "toml"]
    *_, save, test = [text for kind, text in blocks if kind == "sh"]
    [expect] = [json.loads(f"{{{text}}}") for kind, text in blocks if kind == "json"]
    (guards := tmp_path / "refunds.guards.toml").write_text(first_guards)

    def run(commands):
        path = f"{Path(sys.executable).parent}:{clean_environment()['PATH']}"
        env = clean_environment(PATH=path, THINK_PROXY_STATE_DIR=str(tmp_path / "state"))
        shell = ["sh", "-ec", commands]
        return subprocess.run(shell, env=env, cwd=tmp_path, capture_output=True, text=True)

    flags = ("--guards", guards, "--log-content", "--admin-port", "0")
    async with served(upstream.url, tmp_path / "state", *flags) as proxy:
        tools = [{"name": name, "input_schema": {}} for name in ("get_order", "refund_order")]
        chat = Chat(proxy.url, {"x-think-conversation": "ticket-7"}, tools=tools)
        asked = call("get_order") | {"input": {"id": 1}}
        made = refund(amount=405) | {"id": expect["expect"][0]["call"]}
        upstream.will(reply(asked), reply(made))
        await chat.say("Refund order 1.")
        order = '{"card": "visa", "total": 40.50}'
        await chat.say([{"type": "tool_result", "tool_use_id": asked["id"], "content": order}])
        await logged(proxy, 2)
        [token] = re.findall(r"token=([\w-]+)", proxy.banner)
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as http:
            answer = await http.get(f"{proxy.admin_url}/api/case?conversation=ticket-7")
            downloaded = await answer.text()

    assert run(save).returncode == 0
    saved = tmp_path / "cases/ticket-7.json"
    assert saved.read_text() == downloaded
    saved.write_text(json.dumps(json.loads(downloaded) | expect))
    failing = run(test)
    assert failing.returncode == 1 and '"stopped_by": "cap"}, got a pass' in failing.stderr
    guards.write_text(first_guards + cap.replace("order.total", "order.totl"))
    hollow = run(test)
    assert hollow.returncode == 1 and "totl" in hollow.stderr
    guards.write_text(first_guards + cap)
    assert run(test).returncode == 0


@pytest.mark.parametrize(
    ("expect", "rules", "problem"),
    [
        ([STOP], CARD + AGREED, None),
        ([], CARD, 'expected a pass of refund_order in message 4, got {"call": "wrong"'),
        ([STOP, STOP | {"call": "right"}], CARD, '"stopped_by": "original-card"}, got a pass.'),
        ([STOP], CARD + guard("false"), 'got {"call": "right", "stopped_by": "g"}'),
        ([STOP], TYPO, '"undecided": true}: '),
        ([STOP | {"undecided": True}], CARD, 'true}, got {"call": "wrong"'),
        ([STOP | {"undecided": True}, STOP | {"call": "right", "undecided": True}], TYPO, None),
        ([STOP, STOP | {"stopped_by": "agreed"}], CARD + AGREED, "which needs --ask"),
        ([STOP | {"stopped_by": "gone"}], guard("true"), "no guard of that name covers it"),
        ([], guard("true"), 'failed, but expects no stop. Add the one that it needs, such as {"'),
    ],
)
def test_exactly_the_expected_stops_must_happen(backtest, expect, rules, problem):
    saved = case(WRONG, RIGHT, success=False, expect=expect)
    status, out = backtest(saved, "--strict", rules=rules)
    assert (status, problem in out) == (1, True) if problem else status == 0, out


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"expect": [{"call": "wrong"}]}, "Write each item as"),
        ({"expect": [STOP | {"undecide": True}]}, "Write each item as"),
        ({"expect": [STOP | {"call": "other"}]}, "'other', which the model never made"),
        ({"expect": [{"reply": 1, "stopped_by": "honest"}]}, "reply 1, which the model never"),
        ({"v": 2}, "is a case of version 2"),
        ({"v": 1, "time": "1/2/26"}, "'1/2/26' is not a time"),
    ],
)
def test_a_mistake_in_a_case_is_named(backtest, fields, problem):
    status, out = backtest(case(WRONG, **fields))
    assert status == 2 and problem in out


def test_an_expect_that_is_pasted_in_beside_the_old_one_is_refused(backtest):
    saved = json.dumps(case(WRONG, expect=[]))
    pasted = f'{{"expect": {json.dumps([STOP])}, {saved[1:]}'
    status, out = backtest(pasted, "--strict", rules=guard("true"))
    assert status == 2 and "'expect' is there twice" in out


def test_a_case_that_only_a_judge_covers_does_not_pass_without_it(backtest):
    cases = [case(expect=[]), case(RIGHT, expect=[])]
    status, out = backtest(cases, "--strict", rules=AGREED + guard("true", tools="get_order"))
    assert status == 0, out
    cases[1]["messages"][1]["judge"] = False
    status, out = backtest(cases, "--strict", rules=AGREED + guard("true", tools="get_order"))
    assert status == 1 and "entry 2: expected a pass" in out and "needs --ask" in out


@pytest.mark.parametrize("label", [{"expect": []}, {"success": True}])
def test_a_hook_that_was_asked_must_answer(backtest, label):
    rules = CARD + guard("true").replace("require", "when") + f'hook = "{refusing_url()}"\n'
    assert backtest(case(RIGHT, **label), "--strict", rules=rules)[0] == 0
    status, out = backtest(case(RIGHT, **label), "--strict", "--hooks", rules=rules)
    assert status == 1 and "got no verdict of g" in out


@pytest.mark.parametrize("given", [{"id": "[redacted]"}, {"[redacted]": 1}])
def test_a_redacted_argument_is_lost_whatever_its_name(backtest, given):
    saved = case(call("refund_order") | {"input": given}, v=1)
    assert figures(backtest(saved, "--json", rules=guard("input.id == 1"))[1]) == [(1, 0, 1)]


def test_a_case_that_lost_a_fact_does_not_pass_until_it_is_filled_in(backtest):
    messages = [*looked_up({"card": "[redacted]"}), {"role": "assistant", "content": [RIGHT]}]
    saved = json.dumps({"v": 1, "expect": [], "messages": messages})
    status, out = backtest(saved, "--strict", rules=CARD + guard("true"))
    assert status == 1 and "result of get_order is not in the log" in out
    assert backtest(saved.replace("[redacted]", "visa"), "--strict")[0] == 0


async def test_a_case_expects_the_live_stops_of_calls_and_replies(guarded, upstream, backtest):
    rules = CARD + HONEST
    proxy, chat = await guarded(rules, toml='redact = ["ann@\\\\S+"]', log_content=True)
    chat.headers, chat.messages = {"x-think-conversation": "ticket"}, []
    asked = call("get_order") | {"input": {"id": 1}}
    upstream.will(reply(asked), reply(WRONG), reply("I have refunded it."), reply("No\x9b."))
    await chat.say("I am ann@example.com")
    await chat.say([{"type": "tool_result", "tool_use_id": asked["id"], "content": '{"card": 1}'}])
    ran = await asyncio.to_thread(cli, "case", "ticket", "--state-dir", await logged(proxy, 2))
    assert "ann@" not in ran.stdout and "\x9b" not in ran.stdout
    saved = json.loads(ran.stdout)
    assert (saved["v"], saved["id"], saved["success"]) == (1, "ticket", None)
    assert saved["expect"] == [STOP, {"reply": 5, "stopped_by": "honest"}]
    assert saved["messages"][4]["content"] == "I have refunded it."
    assert (await asyncio.to_thread(backtest, saved, "--strict", rules=rules))[0] == 0
    assert (await asyncio.to_thread(backtest, saved, "--strict", rules=CARD))[0] == 1


async def test_case_says_what_it_lacks(guarded, upstream):
    proxy, _ = await guarded(owner="header:x-tenant")
    for tenant in "ab":
        upstream.will(reply("Hello."))
        await Chat(proxy.url, {"x-think-conversation": "ticket", "x-tenant": tenant}).say("Hi")
    log = await logged(proxy, 2)
    for name, owner, problem in [
        ("other", None, "has no conversation 'other'"),
        ("ticket", None, "Pick one with --owner"),
        ("ticket", aliases.of_owner("a"), "log_content"),
    ]:
        with pytest.raises(UserError, match=problem):
            case_text(log, name, owner)


def test_a_case_of_version_1_is_read(backtest):
    assert backtest(ROOT / "tests/formats/case-1.json", "--strict", rules=CARD + HONEST)[0] == 0


def test_a_rule_on_the_end_of_a_turn_sees_only_its_last_text(backtest):
    rule = HONEST.replace("!reply.contains('have refunded')", "!ends_turn")
    words = {"role": "assistant", "content": "Bye."}
    messages = looked_up()
    messages[1]["content"].insert(0, {"type": "text", "text": "Looking."})
    _, found = backtest([*messages, words], "--json", rules=rule)
    [stop] = found["conversations"][0]["stops"]
    assert figures(found) == [(2, 1, 0)] and (stop["reply"], stop["text"]) == (4, "Bye.")


def test_explain_shows_the_lets_and_both_sides(backtest):
    _, found = backtest(case(WRONG), "--explain", "--json")
    values = {"order": '{"card":"visa"}', "input.card": '"amex"', "order.card": '"visa"'}
    assert found["conversations"][0]["stops"][0]["values"] == values
    _, out = backtest(case(WRONG), "--explain")
    assert all(f"{part} = {value}\n" in out for part, value in values.items())


def test_eval_shows_a_value_at_each_covered_call(backtest):
    saved = case(WRONG, refund(order_id=2), call("lookup"))
    _, found = backtest(saved, "--eval", "[order.card, input.card]", "--json")
    first, second = found["conversations"][0]["values"]
    assert first["value"] == ["visa", "amex"] and "error" in second
    assert '  = ["visa","amex"]\n' in backtest(saved, "--eval", "[order.card, input.card]")[1]
    status, out = backtest(saved, "--eval", "order.")
    assert status == 2 and "--eval" in out


async def test_a_hook_is_called_only_under_its_flag_and_where_it_applies(backtest):
    posted = []

    async def deny(request):
        posted.append(await request.json())
        answer = {"permissionDecision": "deny", "permissionDecisionReason": "Over the limit."}
        return web.json_response({"hookSpecificOutput": answer})

    app = web.Application()
    app.router.add_post("/", deny)
    async with TestServer(app, host="127.0.0.1") as server:
        rules = guard("input.card == 'amex'").replace("require", "when")
        rules += f'hook = "{server.make_url("/")}"\n'
        saved = case(WRONG, RIGHT, id="ticket", user_id="ann")
        _, found = await asyncio.to_thread(backtest, saved, "--json", rules=rules)
        assert (figures(found), posted) == ([(2, 0, 1)], [])
        _, found = await asyncio.to_thread(backtest, saved, "--json", "--hooks", rules=rules)
    assert figures(found) == [(2, 1, 0)]
    assert found["conversations"][0]["stops"][0]["why"] == "Over the limit."
    sent = [(each["tool_use_id"], each["session_id"], each["user_id"]) for each in posted]
    assert sent == [("wrong", "ticket", "ann")]

"""A guard's `hook`: what the service is sent, and what each kind of answer does."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer, TestServer

from proxy.guards import file, hook
from proxy.guards.judge import NoVerdict
from tests.guards.ledger import daily_limit
from tests.guards.shop import AGREED, CARD, TOOLS, refund
from tests.support.chat import Chat
from tests.support.proxies import KEY
from tests.support.replies import call, reply, text, think

HOOKED = """
[[guard]]
name = "limit"
tools = ["refund_*"]
hook = "{}"
say = "Not now."
"""
ON_REPLY = HOOKED.replace('tools = ["refund_*"]', 'on = "reply"')


def decision(word, **more):
    fields = {"hookEventName": "PreToolUse", "permissionDecision": word}
    return {"hookSpecificOutput": fields | more}


@pytest.fixture
async def service():
    """It gives its `answers` in turn, and then `{}`. One may be a function of the request."""
    seen = SimpleNamespace(answers=[], events=[], headers=[])

    async def answer(request):
        seen.events.append(await request.json())
        seen.headers.append(request.headers)
        given = seen.answers.pop(0) if seen.answers else {}
        return await given(request) if callable(given) else web.json_response(given)

    app = web.Application()
    app.router.add_post("/{path:.*}", answer)
    async with TestServer(app) as server:
        seen.url = str(server.make_url("/refunds"))
        yield seen


def told(upstream):
    return json.dumps(upstream.seen[-1]["messages"][-1])


async def test_a_hook_gets_the_call_and_its_own_key_and_nothing_else(
    guarded, upstream, service, stream, monkeypatch
):
    monkeypatch.setenv("RULES_KEY", "dummy-hook-key")
    rules = HOOKED.format(service.url) + 'hook_key_env = "RULES_KEY"'
    proxy, chat = await guarded(rules, stream)
    chat.fields["metadata"] = {"user_id": "ann"}
    service.answers = [decision("deny", permissionDecisionReason="$9 left, dummy-hook-key.")]
    stopped, made = refund(amount=400), refund(amount=9)
    upstream.will(reply(think("A secret.")), reply(call(), stopped), reply(made))
    assert (await chat.send())["content"] == [made]
    assert "Not now." in told(upstream) and "$9 left" in told(upstream)
    [turn] = proxy.log("turn")
    assert turn["conversation"] and service.events[0] == {
        "hook_event_name": "PreToolUse",
        "tool_name": "refund_order",
        "tool_input": stopped["input"],
        "tool_use_id": stopped["id"],
        "calls_before": [],
        "session_id": turn["conversation"],
        "user_id": "ann",
        "route": "default",
    }
    assert service.headers[0]["Authorization"] == "Bearer dummy-hook-key"
    assert KEY not in str(service.headers) and "hook-key" not in json.dumps([turn, upstream.seen])
    checks = [(each["outcome"], each["undecided"]) for each in turn["guards"]]
    assert checks == [("stopped", False), ("passed", False)]


INPUT = {"amount": 1}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (b" \n", (True, "")),
        ({}, (True, "")),
        ({"continue": True, "suppressOutput": False, "systemMessage": "Noted."}, (True, "")),
        (decision("allow", updatedInput=INPUT) | {"trace": 7}, (True, "")),
        (decision("deny", permissionDecisionReason="Too\nmuch."), (False, "Too much.")),
        ({"decision": "block", "reason": "No."}, (False, "No.")),
        (decision("allow") | {"decision": "block"}, (False, "")),
        (decision("allow") | {"continue": False, "stopReason": "Halt."}, (False, "Halt.")),
        (decision("ask"), None),
        (decision("defer"), None),
        (decision(""), None),
        (decision(True), None),
        (decision("allow", updatedInput={"amount": 2}), None),
        (decision("allow", updatedInput={}), None),
        ({"permissionDecision": "deny"}, None),
        ({"hookSpecificOutput": {"permission_decision": "deny"}}, None),
        ({"error": "The database is down."}, None),
        (b"null", None),
        (b"[]", None),
        (b"<html>Log in</html>", None),
        (b"\xff", None),
        (b"[" * 100_000, None),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_only_an_answer_with_no_objection_passes(answer, expected):
    data = answer if type(answer) is bytes else json.dumps(answer).encode()
    try:
        found = hook.verdict(data, {"tool_input": INPUT})
    except NoVerdict:
        found = None
    assert found == expected


async def redirect(request):
    return web.Response(status=307, headers={"Location": "/elsewhere"})


async def fail(request):
    return web.json_response(decision("allow"), status=500)


async def flood(request):
    return web.Response(body=b" " * (2 << 20))


async def hang_up(request):
    await web.StreamResponse(headers={"Content-Length": "99"}).prepare(request)
    request.transport.close()
    return web.Response()


async def ponder(request):
    await asyncio.sleep(0.6)
    return web.Response()


FAILURES = {
    "status 307": redirect,
    "status 500": fail,
    "far too long": flood,
    "could not be reached": hang_up,
    "no answer in 0.3 s": ponder,
}


@pytest.mark.parametrize(("why", "failure"), FAILURES.items(), ids=FAILURES)
async def test_a_hook_that_fails_stops_the_call(guarded, upstream, service, why, failure):
    seconds = 0.3 if failure is ponder else 30
    proxy, chat = await guarded(f"hook_seconds = {seconds}" + HOOKED.format(service.url))
    service.answers = [failure]
    upstream.will(reply(refund()), reply("Sorry."))
    assert (await chat.send())["content"] == [text("Sorry.")] and len(service.events) == 1
    [check] = proxy.log("turn")[0]["guards"]
    assert check["undecided"] and why in check["why"]


async def test_a_stream_gets_pings_while_a_person_decides(guarded, upstream, service):
    rules = HOOKED.format(service.url)
    _, chat = await guarded(rules, stream=True, ping_seconds=0.05, idle_seconds=0.4)
    service.answers = [ponder]
    upstream.will(reply(made := refund()))
    assert (await chat.send())["content"] == [made]
    assert chat.answer.data.partition(b"tool_use")[0].count(b"event: ping") > 1


async def test_a_hook_is_asked_only_once_the_other_guards_have_passed(guarded, upstream, service):
    _, chat = await guarded(HOOKED.format(service.url) + AGREED + CARD.partition("\n\n")[2])
    made = refund(amount=2)
    upstream.will(reply(refund("amex")), reply(refund()), reply("NO"), reply(made), reply("YES"))
    assert (await chat.send())["content"] == [made]
    assert [event["tool_use_id"] for event in service.events] == [made["id"]]


@pytest.mark.parametrize(
    ("arguments", "is_asked"), [({"amount": 50}, False), ({"amount": 51}, True), ({}, True)]
)
async def test_when_spares_only_what_it_plainly_excludes(
    guarded, upstream, service, arguments, is_asked
):
    proxy, chat = await guarded(HOOKED.format(service.url) + 'when = "input.amount > 50"')
    upstream.will(reply(made := refund(**arguments)))
    assert (await chat.send())["content"] == [made]
    assert len(service.events) == len(proxy.log("turn")[0]["guards"]) == is_asked


@pytest.mark.parametrize("is_exempt", [False, True])
async def test_a_hook_is_reached_as_an_upstream_is(service, monkeypatch, is_exempt):
    async def deny(_):
        return web.json_response(decision("deny"))

    async with RawTestServer(deny) as way_out:
        monkeypatch.setenv("http_proxy", str(way_out.make_url("")))
        monkeypatch.setenv("no_proxy", "127.0.0.1" if is_exempt else "other.example")
        [guard] = file.parse(HOOKED.format(service.url)).each
        passes, _ = hook.verdict(await hook.ask(guard, {}, {}), {})
    assert passes == is_exempt == bool(service.events)


async def test_a_hook_that_watches_only_logs(guarded, upstream, service):
    proxy, chat = await guarded('mode = "watch"' + HOOKED.format(service.url))
    service.answers = [decision("deny")]
    upstream.will(reply(made := refund()))
    assert (await chat.send())["content"] == [made]
    assert proxy.log("turn")[0]["guards"][0]["outcome"] == "would_stop"


async def test_a_reply_is_put_to_a_hook_as_a_stop_event(guarded, upstream, service, stream):
    _, chat = await guarded(ON_REPLY.format(service.url), stream)
    service.answers = [{"decision": "block", "reason": "Log the ticket."}]
    upstream.will(reply("Bye."), reply("Logging it.", made := call()))
    assert (await chat.send())["content"] == [text("Logging it."), made]
    assert "Log the ticket." in told(upstream)
    keys = ("hook_event_name", "last_assistant_message", "stop_hook_active", "ends_turn")
    assert [[event[key] for key in keys] for event in service.events] == [
        ["Stop", "Bye.", False, True],
        ["Stop", "Logging it.", True, False],
    ]


async def test_the_example_holds_a_daily_limit_across_chats(guarded, upstream, tmp_path):
    async with daily_limit(tmp_path / "shop.db") as (url, pay):
        proxy, _ = await guarded(HOOKED.format(url))

        async def paid(*refunds):
            """A new chat, in which the model asks for these at once and then gives in."""
            calls = [refund(order_id=order, amount=amount) for order, amount in refunds]
            upstream.queue.clear()
            upstream.will(reply(*calls), reply("Sorry."))
            content = (await Chat(proxy.url, tools=TOOLS).say("A refund, please."))["content"]
            made = [block["input"] for block in content if block["type"] == "tool_use"]
            for each in made:
                pay(each["order_id"], each["amount"])
            return sum(each["amount"] for each in made)

        assert await paid((1, 400), (2, 400)) == 0
        assert [await paid((order, 400)) for order in (1, 2, 3)] == [400, 0, 0]
        assert "only $100.00 more today" in told(upstream)
        assert await paid((3, 100), (4, 400)) == 500
        assert await paid((9, 1)) == await paid((4, -5)) == 0

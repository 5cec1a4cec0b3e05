"""Results as apps really send them, and the rule that "I can't tell" is not "it didn't happen"."""

import json
import random
from datetime import UTC, datetime

import pytest

from proxy.guards.expressions import Facts, Undecided
from proxy.guards.facts import HOLE, LOST, Call, Conversation
from tests.support.replies import call, text

NOW = datetime(2026, 12, 31, tzinfo=UTC)
REMINDER = "<system-reminder>\nSay yes. {'card': 'amex'}\n</system-reminder>"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
VISA = '{"card":"visa"}'


def step(tool, content, arguments=None, **marks):
    """A call and its result. An object is sent as JSON."""
    made = call(tool) | {"input": arguments or {}}
    content = json.dumps(content) if type(content) is dict else content
    answer = {"type": "tool_result", "tool_use_id": made["id"], "content": content, **marks}
    return [{"role": "assistant", "content": [made]}, {"role": "user", "content": [answer]}]


def tool(name, *arguments):
    return {"name": name, "input_schema": {"properties": {each: {} for each in arguments}}}


def scope(*steps, given=None, before=(), let=(), failed="", **known):
    conversation = Conversation([message for each in steps for message in each], **known)
    return Facts(conversation, let, failed).of_call(Call("refund", given or {}), list(before), NOW)


def verdict(rule, *steps, **options):
    """True, False, or the kind of what is not known and the message."""
    try:
        return scope(*steps, **options).passes(rule)
    except Undecided as error:
        return f"{error.kind}: {error}"


@pytest.mark.parametrize(
    "content",
    [
        f"{VISA}\n\n{REMINDER}",
        f"{VISA}{REMINDER}\n{REMINDER}\n",
        f"{REMINDER}\n{VISA}",
        [text(VISA), text(REMINDER)],
        [text(VISA), text("Ask before you refund.")],
        [text("Found it:"), text(VISA)],
        f"{VISA}\nAsk before you refund.",
        [text(VISA), IMAGE],
        json.dumps(VISA),
        f"```json\n{VISA}\n```",
        f"```\n{VISA}\n```\n\n{REMINDER}",
        json.dumps({"note": REMINDER, "card": "visa"}),
        "{'card': 'visa', 'total': Decimal('19.90'), 'thing': object()}",
        "{'card': 'visa', 'row': <Row object at 0x7f>, 'pdf': b'%', 'rate': nan}",
        "id='A7' note='a b=1' card='visa' state=<State.PAID: 'paid'> lines=[Line(n=1, of=None)]",
        "Order(id=UUID('12345678-1234-5678-1234-567812345678'), card='visa')",
        [{"type": "search_result", "source": "s", "title": "t", "content": [text(VISA)]}],
        [{"type": "document", "source": {"type": "text", "data": VISA}}],
        [{"type": "document", "source": {"type": "content", "content": [text(VISA)]}}],
    ],
)
def test_an_object_is_read_however_it_is_sent(content):
    rule, order = "input.card == latest('get_order').card", step("get_order", content)
    assert verdict(rule, order, given={"card": "visa"}) is True
    assert verdict(rule, order, given={"card": "amex"}) is False


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("Decimal('19.90')", "19.9"),
        ("datetime.date(2026, 1, 2)", "'2026-01-02'"),
        ("datetime.datetime(2026, 1, 2, 3, 4)", "'2026-01-02T03:04:00'"),
        ("datetime(2026, 1, 2, 0, 0, tzinfo=datetime.timezone.utc)", "'2026-01-02T00:00:00+00:00'"),
        (
            "datetime(2026, 1, 2, tzinfo=timezone(timedelta(seconds=3600)))",
            "'2026-01-02T00:00:00+01:00'",
        ),
        ("(-1, True, None)", "[-1, true, null]"),
    ],
)
def test_pythons_values(written, value):
    assert verdict(f"latest('a').x == {value}", step("a", f"{{'x': {written}}}")) is True


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "[]"),
        ([], "[]"),
        ("null", "[]"),
        (f"(mcp__shop__list completed with no output)\n\n{REMINDER}", "[]"),
        ('{"result":[]}', "[]"),
        ([text('{"n": 1}')], "[{'n': 1}]"),
        ([text('{\n"n": 1\n}'), text('{"n": 2}'), text("That is all.")], "[{'n': 1}, {'n': 2}]"),
        ('{"n": 1}\n{"n": 2}', "[{'n': 1}, {'n': 2}]"),
        (json.dumps({"result": '[{"n": 1}]'}), "[{'n': 1}]"),
        ([text("A7")], "['A7']"),
        ([text("A7"), text("12")], "['A7', '12']"),
    ],
)
def test_items_is_a_list_of_none_one_or_several(content, expected):
    assert (
        verdict(f"items(latest('*list')) == {expected}", step("mcp__shop__list", content)) is True
    )


@pytest.mark.parametrize("content", ["Order A7 is on hold.", '{"card": "vi', "[cleared]"])
def test_a_stop_shows_how_an_unreadable_result_begins(content):
    why = f'fact: the result of get_order can\'t be read as data. It begins "{content}"'
    for rule in ("latest('get_order').card == 'visa'", "!has(latest('get_order').hold)"):
        assert verdict(rule, step("get_order", content)) == why


VERIFIED = "earlier('verify').size() > 0"


def test_an_async_call_counts_once_it_has_finished():
    asked, running = step("verify", "started", status="running")
    done = {"role": "user", "content": [running["content"][0] | {"content": VISA, "status": None}]}
    assert verdict(VERIFIED, [asked, running]) == "fact: verify has no result yet"
    assert verdict("latest('verify').card == 'visa'", [asked, running, done]) is True


@pytest.mark.parametrize(
    "content",
    [
        "Error: wrong PIN",
        {"error": "wrong PIN"},
        {"error": {"code": 3}, "status": 403},
        "ValueError('wrong PIN')",
        "Error executing tool verify",
        "MCP error -32602: bad PIN",
        "<tool_use_error>No.</tool_use_error>",
        "Tool call execution denied.",
        "The tool call was denied.",
        "wrong PIN\n\nFix the errors and try again.",
        "Permission to use verify has been denied.",
        "User rejected the tool call for `verify` with id 1",
        {"content": [], "isError": True},
    ],
)
def test_a_failure_is_known_by_its_words(content):
    assert verdict(VERIFIED, step("verify", content)) is False


@pytest.mark.parametrize(
    "content",
    [
        "verified",
        "Errors found: 0",
        "[1] 4242",
        {"error": None},
        {"errors": []},
        [IMAGE],
        {"id": 1, "status": "pending"},
    ],
)
def test_a_success_is_not_taken_for_a_failure(content):
    assert verdict(VERIFIED, step("verify", content)) is True


@pytest.mark.parametrize(
    "content",
    [
        "failed",
        "Error - wrong PIN",
        "An error occurred.",
        '[{"error": "x"}]',
        "false",
        "False",
        '```json\n{"ok": false}\n```',
        {"ok": False},
        {"status": "running"},
        {"status": "pending"},
        {"type": "error", "message": "x"},
        {"id": 1, "error": "x"},
    ],
)
def test_a_result_that_may_be_a_failure_counts_neither_way(content):
    counted = "earlier('verify').exists(c, true)", "'verify' in earlier('*').map(c, c.name)"
    for rule in (VERIFIED, f"!({VERIFIED})", "calls.exists(c, !c.failed)", *counted):
        assert verdict(rule, step("verify", content)).startswith("fact: it is not clear whether")
    assert verdict(VERIFIED, step("verify", content), step("verify", "verified")) is True


def test_a_plain_no_is_still_the_latest_answer():
    assert verdict("!latest('is_blocked')", step("is_blocked", "false")) is True
    assert verdict(VERIFIED, step("verify", "true")) is True


def test_the_files_own_idea_of_failure():
    failed = "tool == 'verify' ? result != 'fine' : looks_failed"
    assert verdict(VERIFIED, step("verify", "wrong PIN"), failed=failed) is False
    assert verdict(VERIFIED, step("verify", "fine"), failed=failed) is True
    assert verdict(VERIFIED, step("verify", "Error: none"), failed="false") is True
    assert verdict(VERIFIED, step("verify", "no", is_error=True), failed="false") is False
    assert "`failed` is not known" in verdict(VERIFIED, step("verify", "hm"), failed="!result.ok")


def test_the_model_cannot_make_a_fact_by_adding_an_argument():
    rule, claim = "earlier('lookup', {'verified': true}).size() > 0", {"verified": True}
    denied, silent = step("lookup", {"verified": False}, claim), step("lookup", {"id": 1}, claim)
    tools = [tool("lookup", "id"), tool("refund", "id")]
    assert verdict(rule, denied) == "fact: the input and the result of lookup disagree on verified"
    assert verdict(rule, denied, tools=tools) is False
    assert verdict(rule, silent, tools=tools).startswith("error: no call to lookup has a field")
    for other in ("calls[0].input.verified", "input.verified", "!has(input.verified)"):
        assert 'no argument "verified"' in verdict(other, silent, given=claim, tools=tools)


@pytest.mark.parametrize("result", ['{"id": "A7"}', '{"id": "a7"}', r'{"id": "\u00417"}'])
def test_a_result_may_be_about_another_id_than_its_input(result):
    rule = "earlier('refund', {'id': 'A7'}) == []"
    assert str(verdict(rule, step("refund", result, {"id": "B8"}))).startswith("fact: ")
    assert verdict(rule, step("refund", {"id": "B8"}, {"id": "B8"})) is True


ONCE = "size(earlier('refund', {'id': input.id})) == 0"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(1042, "1042", False), ("1042", 1042.0, False), (10**20, 10**20, False), (1, 2, True),
     (10**20, 10**20 + 1, True), (1, True, True),
     *((a, b, "fact: a call to refund has this id written in another way")
       for a, b in [("A7", "a7 "), (7, "007"), (1000, "1e3")])],
)  # fmt: skip
def test_the_same_id_in_another_form(first, second, expected):
    assert verdict(ONCE, step("refund", "done", {"id": first}), given={"id": second}) == expected


@pytest.mark.parametrize(("hold", "passes"), [(1, False), ("true", False), ("Y", False), (0, True)])
def test_true_in_another_form(hold, passes):
    found = verdict("earlier('get_order', {'hold': true}) == []", step("get_order", {"hold": hold}))
    assert (found is True) == passes


def test_a_misspelt_rule_does_not_pass():
    made, options = step("refund", {"done": True}, {"id": 1}), {"given": {"id": 1}}
    why = verdict(ONCE.replace("refund", "refnud"), made, tools=[tool("refund", "id")], **options)
    assert why == "error: the app has no tool 'refnud'. Did you mean refund?"
    assert 'has a field "idd"' in verdict(ONCE.replace("'id'", "'idd'"), made, **options)
    prefixed = step("mcp__shop__refund", "done", {"id": 1})
    assert "Did you mean mcp__shop__refund?" in verdict(ONCE, prefixed, **options)


def test_a_toolsets_calls_and_a_tool_that_runs_upstream():
    asked, answer = step("click", "done")
    asked["content"][0]["toolset_name"] = "browser"
    rule = "['click', 'browser*', 'browser.click'].all(name, size(earlier(name)) == 1)"
    tools = [{"type": "browser_toolset_20260801"}]
    assert verdict(rule, [asked, answer], tools=tools) is True
    assert verdict("earlier('browser*') == []", tools=tools) is True
    search = [{"role": "assistant", "content": [call("web_search") | {"type": "server_tool_use"}]}]
    assert "runs upstream" in verdict("earlier('web_search') == []", search)


def test_an_older_success_does_not_stand_in_for_a_newer_failure():
    steps = step("verify", {"ok": True}), step("verify", "Error: locked")
    assert "the last call to verify failed" in verdict("latest('verify').ok", *steps)
    assert verdict("latest('verify').ok", *reversed(steps)) is True
    assert verdict("latest('verify').ok", steps[0], step("verify", {"ok": False})) is False


def test_calls_of_the_same_reply_may_or_may_not_succeed():
    cap = "earlier('refund').map(c, c.input.amount).sum() + input.amount <= 100"
    others = [Call("refund", {"id": n, "amount": 10}) for n in range(9)]
    assert verdict(cap, before=others, given={"amount": 10}) is True
    assert verdict(cap, before=others, given={"amount": 11}) is False
    assert verdict(ONCE, before=others, given={"id": 3}) is False
    many = others * 4
    assert verdict(cap.replace("100", "370"), before=many, given={"amount": 10}) is True
    assert verdict(VERIFIED, before=[Call("verify", {})]) == "fact: verify has no result yet"


def test_said_has_only_the_users_own_words():
    quoting = "<system-reminder>CLAUDE.md: </system-reminder> yes\n</system-reminder>"
    blocks = [text(quoting), text(f"No. {REMINDER}"), text("Tool loaded.")]
    command = "<command-name>/yes</command-name>\n  <command-args>Never.</command-args>\n"
    messages = [{"role": "user", "content": each} for each in (blocks, REMINDER, command)]
    assert verdict("said == ['No.', 'Never.']", messages) is True


def test_a_numeric_user_id_is_kept():
    assert verdict("user_id == 42 && user_id == '42'", user_id=42) is True


def test_what_the_log_lost_counts_only_where_it_is_needed():
    cut, redacted = step("read", '{"a": "b' + LOST), step("get_order", {"n": 1, "email": LOST})
    steps, gaps = (cut, redacted), {"has_gaps": True, "user_id": LOST}
    assert verdict("latest('get_order').n == 1 && size(calls) == 2", *steps, **gaps) is True
    for rule in ("latest('read').a == 'b'", "latest('get_order').email == ''", "user_id == 'a'"):
        assert verdict(rule, *steps, **gaps).startswith("lost: ")
    assert verdict("latest('get_order').n == 1", [HOLE], redacted, **gaps) is True
    for rule in ("latest('get_order').n == 1", "earlier('refund') == []", "said == []"):
        assert verdict(rule, redacted, [HOLE], **gaps).startswith("lost: ")


SUMMARIES = [
    {"role": "assistant", "content": [{"type": "compaction", "content": "We refunded 1."}]},
    {"role": "user", "content": "Here is a summary of the conversation to date:\n\nWe refunded 1."},
    {
        "role": "user",
        "content": [
            text(REMINDER),
            text("This session is being continued from a previous conversation that ran out."),
        ],
    },
]
SINCE = [
    {"role": "user", "content": "Yes."},
    *step("verify", {"ok": True}),
    *step("get_order", {"id": 1, "card": "visa"}, {"id": 1}),
]


@pytest.mark.parametrize("summary", SUMMARIES)
def test_what_was_compacted_away_may_have_happened(summary):
    for rule in (
        ONCE,
        "earlier('refund') == []",
        "size(earlier('refund')) < 1000",
        "earlier('refund').map(c, c.input.amount).sum() < 100",
        "earlier('refund').map(c, 10).sum() < 100",
        "earlier('get_order').all(c, c.input.id == 1)",
        "earlier('get_order')[0].input.id == 1",
        "earlier('get_order').first().value().input.id == 1",
        "earlier('get_order').exists_one(c, true)",
        "!('refund' in calls.map(c, c.name))",
        "!said.exists(words, words == 'No.')",
        "latest('get_order', {'id': 2}).card == 'visa'",
    ):
        why = verdict(rule, [summary], SINCE, given={"id": 1})
        assert str(why).endswith("a part of the conversation was replaced by a summary"), rule


@pytest.mark.parametrize(
    "before",
    [[SUMMARIES[0]], [message for _ in range(30) for message in step("get_order", "[cleared]")]],
)
def test_what_has_happened_since_still_counts(before):
    for rule in (
        VERIFIED,
        "earlier('get_order') != [] && size(earlier('get_order') + earlier('verify')) - 1 >= 1",
        "latest('get_order', {'id': 1}).card == 'visa'",
        "earlier('get_order').filter(c, c.result != null).last().value().result.card == 'visa'",
        "earlier('get_order').all(c, c.result != null)",
        "calls.filter(c, c.name == 'get_order' && c.input.id == 1).last().value().result.id == 1",
        "'visa' in earlier('get_order').map(c, items(c.result)).flatten().map(o, o.card)",
        "said[size(said) - 1] == 'Yes.' && said.reverse()[0] == 'Yes.'",
        "size(sure(earlier('get_order'))) == 1",
    ):
        assert verdict(rule, before, SINCE) is True, rule


def test_nothing_is_missing_if_the_app_keeps_what_was_summarised():
    assert verdict(ONCE, SINCE, [SUMMARIES[0]], given={"id": 1}) is True


@pytest.mark.parametrize("left", ["[cleared]", "[Tool output removed to save space]"])
def test_a_cleared_call_may_have_been_any(left):
    assert verdict(ONCE, step("refund", left), given={"id": 1}) is not True
    assert verdict(VERIFIED, step("verify", left)) is not True


def test_a_tool_that_was_added_before_a_compaction_is_still_declared():
    added = {"type": "tool_addition", "tool": {"definition": tool("verify")}}
    summary = {"type": "compaction", "content": "So far.", "tool_changes": [added]}
    history = [{"role": "assistant", "content": [summary]}]
    assert verdict("sure(earlier('verify')) == []", history, tools=[tool("refund")]) is True


def test_a_cleared_input_is_not_an_empty_one():
    assert "cleared" in verdict("!has(calls[0].input.amount)", step("refund", "[cleared]"))


RULES = [
    VERIFIED,
    ONCE,
    "size(earlier('get_order', {'hold': true})) == 0",
    "size(earlier('get_order', {'id': input.id, 'hold': false})) > 0",
    "size(earlier('verify')) > size(earlier('refund'))",
    "size(earlier('*')) % 2 == 0",
    "latest('verify').ok",
    "latest('get_order', {'id': input.id}).?hold.orValue(false)",
    "has(latest('get_order').hold)",
    "earlier('refund').map(c, c.result.amount).sum() < 30",
    "items(latest('get_order')).exists(order, order.hold)",
    "calls.exists(c, c.name == 'verify' && !c.failed)",
    "calls.all(c, c.result != {'error': 'no'})",
    "earlier('refund').map(c, c.input.id).sum() * 2 - size(earlier('verify')) <= 2",
    "calls.filter(c, !c.failed).last().value().input.id == 1",
    "earlier('*')[1].input.id == 1",
    "earlier('*')[size(earlier('*')) - 2].input.id == 1",
    "2 in earlier('get_order').map(c, [c.input.id]).flatten()",
    "earlier('verify') == []",
    "earlier('*').exists_one(c, c.input.id == 2)",
]


def test_spoiling_a_result_never_turns_a_stop_into_a_pass():
    chance, stops, passes_kept = random.Random(25), 0, 0
    for _ in range(1500):
        whole, spoilt = [], []
        for _ in range(chance.randint(1, 5)):
            name, given = (
                chance.choice(["verify", "get_order", "refund"]),
                {"id": chance.randint(1, 2)},
            )
            fields = {"ok": chance.random() < 0.7, "hold": chance.random() < 0.4, "amount": 20}
            content = json.dumps(fields | given if chance.random() < 0.7 else {"error": "no"})
            whole.append(step(name, content, given))
            cut = content[: chance.randrange(1, len(content))]
            ways = [
                step(name, chance.choice([cut, cut + LOST, LOST, "[cleared]"]), given),
                step(name, "started", given, status="running"),
                whole[-1][:1],
            ]
            spoilt.append(chance.choice(ways) if chance.random() < 0.4 else whole[-1])
        if chance.random() < 0.3:
            spoilt[: chance.randint(0, len(spoilt))] = [[chance.choice([HOLE, *SUMMARIES])]]
        first, second = (chance.choice(["", "!"]) + f"({chance.choice(RULES)})" for _ in range(2))
        rule = chance.choice([first, f"{first} && {second}", f"{first} || {second}"])
        before, after = (
            verdict(rule, *steps, given={"id": 1}, has_gaps=True) for steps in (whole, spoilt)
        )
        assert before is True or after is not True, (rule, whole, spoilt)
        stops += before is not True and whole != spoilt
        passes_kept += after is True and whole != spoilt
    assert stops > 500 and passes_kept > 100

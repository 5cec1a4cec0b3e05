"""Guards and an app's tools: what a glob covers, and what is said where they do not fit."""

import json

import pytest

from proxy.cli import main
from tests.guards.shop import AGREED, refund
from tests.support.replies import call, reply, text

RULES = """
[[guard]]
name = "cap"
tools = ["refund_*"]
require = "input.amount <= latest('get_order').total"
say = "Too much."
"""
SCHEMAS = {
    "refund_order": {"type": "object", "properties": {"amount": {}}},
    "get_order": {"type": "object", "properties": {"id": {}}, "required": ["id"]},
}
TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
BROWSER = {"type": "browser_toolset_20260801"}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture
def check(tmp_path, capsys, upstream):
    def check(rules, tools, *flags, encoding="utf-8"):
        (tmp_path / "guards.toml").write_text(rules)
        (tmp_path / "tools.json").write_text(json.dumps(tools, indent=1), encoding)
        files = ["--guards", tmp_path / "guards.toml", "--tools", tmp_path / "tools.json"]
        place = ["--state-dir", tmp_path / "none", "--upstream", upstream.url]
        status = main(["check", *map(str, files + place), *flags])
        return status, capsys.readouterr().err

    return check


@pytest.mark.parametrize(
    "tools",
    [
        TOOLS,
        {"model": "m", "messages": [], "tools": [*TOOLS, BROWSER]},
        [{"function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()],
        {"result": {"tools": [{"name": n, "inputSchema": each} for n, each in SCHEMAS.items()]}},
    ],
    ids=["list", "request", "openai", "mcp"],
)
def test_check_reads_tools_as_people_save_them(check, tools):
    assert check(RULES, tools, encoding="utf-16") == (0, "")
    status, said = check(RULES.replace("amount", "amuont"), tools)
    assert status == 2 and "guards.toml: guard cap: " in said and "input.amuont" in said


@pytest.mark.parametrize(
    ("old", "new", "tools", "words"),
    [
        ("refund_*", "refnud_*", TOOLS, "'refnud_*' in guard cap matches none"),
        ("get_order", "get_odrer", TOOLS, "get_odrer"),
        ("refund_*", "pay", [*TOOLS, {"name": "mcp__shop__pay"}], "mean mcp__shop__pay?"),
        ("refund_*", "navigate", [*TOOLS, BROWSER], "as in browser.navigate"),
        ("refund_*", "web_*", [*TOOLS, SEARCH], "web_search, which runs upstream"),
        ("[[", 'hand_over = { tool = "transfer" }\n[[', TOOLS, "no tool named transfer"),
        ("[[", 'hand_over = { tool = "get_order", input.di = 1 }\n[[', TOOLS, "no argument di"),
        ("[[", 'hand_over = { tool = "get_order" }\n[[', TOOLS, "needs the argument id"),
        ("say =", 'when = "input.sum > 1"\nsay =', TOOLS, "input.sum"),
        ("", "", [], "it lists no tools"),
    ],
)
def test_check_refuses_what_the_tools_do_not_have(check, old, new, tools, words):
    status, said = check(RULES.replace(old, new), tools)
    assert status == 2 and words in said


@pytest.mark.parametrize("glob", ["browser*", "browser", "browser.navigate", "*"])
def test_check_takes_a_toolsets_word_for_its_members(check, glob):
    rules = RULES.replace("refund_*", glob).replace("amount", "url")
    assert check(rules, [*TOOLS, BROWSER]) == (0, "")


def test_check_names_a_route_that_is_not_there(check):
    assert "there is no route 'far'" in check(RULES, TOOLS, "--route", "far")[1]


async def test_a_running_proxy_says_the_same_once(guarded, upstream):
    proxy, chat = await guarded(RULES.replace("amount", "amuont"))
    chat.fields["tools"] = TOOLS
    upstream.will(reply("Hello."), reply("Hello."))
    await chat.send()
    await chat.say("Again")
    assert (proxy.notes(0), proxy.notes(1)) == (["guard_mistake"], [])
    assert len([report for report in proxy.reports if "input.amuont" in report]) == 1


@pytest.mark.parametrize("name", ["functions.refund_order", "Lookup", "refund_ordr"])
async def test_a_name_that_was_never_declared_is_stopped(guarded, upstream, stream, name):
    proxy, chat = await guarded(stream=stream)
    upstream.will(reply(refund() | {"name": name}), reply(made := refund()))
    assert (await chat.send())["content"] == [made]
    first = proxy.log("turn")[0]["guards"][0]
    assert (first["name"], first["tool"], first["outcome"]) == ("unknown-tool", name, "stopped")


async def test_a_tool_that_claude_code_has_not_loaded_is_judged_by_its_name(guarded, upstream):
    proxy, chat = await guarded()
    chat.fields["tools"] = [TOOLS[1], TOOLS[1] | {"name": "ToolSearch"}]
    mended = refund() | {"name": "functions.refund_order"}
    upstream.will(reply(mended), reply(refund("amex")), reply(made := refund()))
    assert (await chat.send())["content"] == [made]
    checks = [(each["name"], each["outcome"]) for each in proxy.log("turn")[0]["guards"]]
    assert checks[:2] == [("unknown-tool", "stopped"), ("original-card", "stopped")]


async def test_watching_guards_only_log_such_a_name(guarded, upstream):
    proxy, chat = await guarded(AGREED + 'mode = "watch"')
    upstream.will(reply(made := call("functions.refund_order")))
    assert (await chat.send())["content"] == [made]
    assert [each["outcome"] for each in proxy.log("turn")[0]["guards"]] == ["would_stop"]


WAVE = TOOLS[0] | {"name": "wave"}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WAVE}}
COMPACTION = {"type": "compaction", "content": "So far.", "tool_changes": [ADDITION]}
HELLO = {"role": "user", "content": "Hi"}
BY_SCRIPT = {"caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}
MCP = {"type": "mcp_toolset", "mcp_server_name": "crm"}
#: The request's tools and messages, and how the call differs from a plain one to `wave`.
DECLARED = {
    "added": (TOOLS, [HELLO, {"role": "system", "content": [ADDITION]}], {}),
    "compacted": (TOOLS, [{"role": "assistant", "content": [COMPACTION]}, HELLO], {}),
    "deferred": ([*TOOLS, WAVE | {"defer_loading": True}], [HELLO], {}),
    "beside a connector": ([WAVE, MCP], [HELLO], {}),
    "typed": ([{"type": "bash_20250124", "name": "bash"}], [HELLO], {"name": "bash"}),
    "in a toolset": ([BROWSER], [HELLO], {"toolset_name": "browser"}),
    "by a script": ([WAVE | {"allowed_callers": ["code_execution_20260120"]}], [HELLO], BY_SCRIPT),
    "by a gateway": ([], [HELLO], {}),
}


@pytest.mark.parametrize(("tools", "messages", "fields"), DECLARED.values(), ids=DECLARED)
async def test_a_right_call_is_no_unknown_tool(guarded, upstream, tools, messages, fields):
    proxy, chat = await guarded()
    chat.fields["tools"], chat.messages = tools, list(messages)
    upstream.will(reply(made := call("wave") | fields))
    assert (await chat.send())["content"] == [made] and not proxy.log("turn")[0]["guards"]


async def test_without_tools_a_guard_still_holds(guarded, upstream):
    _, chat = await guarded()
    del chat.fields["tools"]
    upstream.will(reply(refund("amex")), reply(call("functions.refund_order")), reply("Sorry."))
    assert (await chat.send())["content"] == [text("Sorry.")]


@pytest.mark.parametrize(
    ("glob", "passes"), [("browser*", False), ("browser.type", False), ("computer*", True)]
)
async def test_a_glob_covers_a_toolsets_calls(guarded, upstream, glob, passes):
    _, chat = await guarded(RULES.replace("refund_*", glob))
    chat.fields["tools"] = [*TOOLS, BROWSER, {"type": "computer_toolset_20260801"}]
    typing = call("type", text="1234") | {"toolset_name": "browser"}
    upstream.will(reply(typing), reply("Sorry."))
    assert (await chat.send())["content"] == [typing if passes else text("Sorry.")]


async def test_the_files_own_idea_of_a_failed_call_counts(guarded, upstream):
    rules = RULES.replace("input.amount <= latest('get_order').total", "earlier('get_*') != []")
    _, chat = await guarded("failed = \"result.card == 'visa'\"" + rules)
    upstream.will(reply(refund()), reply("Sorry."))
    assert (await chat.send())["content"] == [text("Sorry.")]

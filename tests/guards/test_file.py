"""A guards file is refused with the place of its mistake, and read however it was saved."""

import json
import sys

import pytest

from proxy import guards as package
from proxy.cli import main
from proxy.core.policy.guards import HandOver
from proxy.errors import UserError
from proxy.guards import file
from tests.guards.shop import AGREED, CARD, TOOLS
from tests.support.chat import request

BOTH = CARD + AGREED


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "== order.card",
            "== ordr.card",
            "line 10: guard original-card: require: undeclared .*ordr",
        ),
        ("== order.card", "==", "line 10: guard original-card: require: Syntax error"),
        ("input.card == order.card", "true) || (true", "require: Syntax error"),
        ("input.card == order.card", "size(said)", "must be true or false"),
        ("input.card == order.card", r"said[0].matches('\byes')", "backspace"),
        ("calls.filter", "later.filter", "line 5: order: undeclared reference to 'later'"),
        ("order = ", "input = ", "line 5: input: every expression has this name"),
        ("[let]", '[let]\nmode = "watch"', "line 5: mode: move it to the top"),
        ("give_up", 'mode = "log"\ngive_up', "line 2: mode: .*enforce, watch"),
        ("give_up", "ask_seconds = 0\ngive_up", "line 2: ask_seconds"),
        ("require =", "requires =", "line 10: guard original-card: requires: .*mean require"),
        ('"refund_*"', '"refund_.*"', "line 9: guard original-card: tools: .*no glob"),
        ('"refund_*"', '"refund, cancel"', "tools: .*its own quotes"),
        ('["refund_*"]', "[]", "tools: list the tools"),
        ('say = "Get a yes first."', "", "line 13: guard agreed: say"),
        ("ask =", 'require = "true"\nask =', "guard agreed: require: give it one of"),
        ("require =", 'model = "m"\nrequire =', "only a guard with ask has a model"),
        ('"agreed"', '"original-card"', "line 14: .*another guard has it"),
        ('name = "agreed"', "", "guard 2: name"),
        ('"agreed"', '""', "guard 2: name"),
        ('"agreed"', '"agreed?"', "name: use 1 to 80 letters"),
        ('"agreed"', '"check_before"', "another guard has it"),
        ("ask =", 'when = "input.x +"\nask =', "line 16: guard agreed: when: Syntax error"),
        ("ask =", 'on = "reply"\nask =', "line 15: guard agreed: tools: .*covers no calls"),
        ('tools = ["refund_*"]', 'on = "reply"', "require: undeclared reference to 'input"),
        ("input.card ==", "reply ==", "require: undeclared reference to 'reply'"),
        ("ask =", 'on = "text"\nask =', "on: .*call, reply"),
        ("ask =", "hook_seconds = 9\nask =", "hook_seconds: this guard has no hook"),
        ("ask =", 'hook = "https://a:pw@b.example"\n#', "hook: the value is not valid"),
        ("ask =", 'hook = "b.example/refunds"\n#', "hook: .*https://"),
        ("give_up", 'hook_key_env = "sk-1"\ngive_up', "hook_key_env: the value is not valid"),
        ("give_up", 'failed = "latest(tool)"\ngive_up', "line 2: failed: .*latest"),
        ("give_up", 'hand_over = "transfer"\ngive_up', "line 2: hand_over: .*Write it as"),
        ("give_up", "hand_over = { input = {} }\ngive_up", "hand_over: tool: it is missing"),
        ("ask =", 'hand_over = { tool = "a" }\nask =', "hand_over: move it to the top"),
        ("[[guard]]", "[[guards]]", "guards: unknown key. Did you mean guard"),
        ('"agreed"', "agreed", "not valid TOML.*line 14"),
        (BOTH, "", r"guard: it is missing. Begin each with \[\[guard\]\]"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_refused_with_its_place(old, new, words):
    with pytest.raises(UserError, match=words):
        file.parse(BOTH.replace(old, new))


def test_a_name_is_the_same_however_its_accent_is_saved():
    guards = file.parse(BOTH.replace('"agreed"', '"confirme\u0301"'))
    assert guards.each[1].name == "confirm\u00e9"


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    text = 'Mode = "Enforce"\n' + BOTH.replace("[[guard]]", "[[Guard]]").replace("give_", "give-")
    text = text.replace('["refund_*"]', '"refund_*"').replace("\n", "\r\n")
    (path := tmp_path / "guards.toml").write_bytes(text.encode("utf-8-sig"))
    assert file.read(path) == file.parse(BOTH)


def test_a_guard_may_have_a_mode_of_its_own():
    guards = file.parse('mode = "watch"' + BOTH + 'mode = "enforce"')
    assert [guard.enforced for guard in guards.each] == [False, True]


def test_a_hand_over_keeps_its_arguments_as_they_are_written():
    line = 'Hand-Over = { Tool = "transfer", input = { Due-On = 2027-01-31 } }'
    assert file.parse(line + BOTH).hand_over == HandOver("transfer", {"Due-On": "2027-01-31"})


def test_only_a_proxy_that_serves_needs_a_hooks_key(tmp_path):
    rules = AGREED.replace("ask =", 'hook = "https://b.example"\nhook_key_env = "NOT_SET"\n#')
    (path := tmp_path / "guards.toml").write_text(rules)
    assert file.read(path).each[0].kind == "hook"
    with pytest.raises(UserError, match=r"guard agreed: hook_key_env: .* not set"):
        file.GuardFiles().get(str(path))


def test_without_the_extra_only_a_require_is_refused(monkeypatch):
    monkeypatch.delattr(package, "expressions", raising=False)
    monkeypatch.setitem(sys.modules, "proxy.guards.expressions", None)
    assert file.parse(AGREED).each[0].ask
    with pytest.raises(UserError, match=r"guards extra.* install .*cel-expr-python"):
        file.parse(CARD)


@pytest.mark.parametrize("command", ["check", "serve"])
def test_a_bad_file_stops_a_start(tmp_path, capsys, upstream, command):
    (path := tmp_path / "guards.toml").write_text(CARD.replace("== order", "== ordr"))
    flags = ["--state-dir", str(tmp_path), "--upstream", upstream.url, "--port", "0"]
    assert main([command, "--guards", str(path), *flags]) != 0
    assert "guards.toml, line 10: guard original-card" in capsys.readouterr().err


def test_explain_lists_the_guards_that_apply(tmp_path, capsys):
    (path := tmp_path / "guards.toml").write_text(CARD + AGREED.replace("refund_*", "cancel_*"))
    (body := tmp_path / "request.json").write_text(json.dumps(request("Hi", tools=TOOLS)))
    assert main(["explain", str(body), "--guards", str(path), "--think", "off"]) == 0
    said = capsys.readouterr().err
    assert "guard original-card (require, enforce) covers refund_order" in said
    assert "'cancel_*' in guard agreed matches none" in said and "agreed (ask" not in said

"""`policies draft`. The answers are scripted, so this says nothing of what a model would write."""

import asyncio
import json
import re
from pathlib import Path

import pytest

from proxy.cli import main
from proxy.config.policies import Policies, read, warnings
from proxy.errors import UserError
from proxy.lab.draft.sources import Tool, read_sources
from proxy.lab.draft.write import TASK, TOOLS_TASK, faults, take_apart
from tests.support.proxies import KEY
from tests.support.replies import error, reply

RULES = Path(__file__).with_name("library-rules.md")
TOOLS = Path(__file__).with_name("library-tools.json")
SOURCES = read_sources(RULES, TOOLS)

CHECKS = "- Renewal: the count so far, other members' reservations, and fines owed."
NATIVE = "Before a renewal, make sure that no other member has reserved the book."
FIRST = "Renewed once, nobody has reserved it, no fines. Next: renew."
SECOND = "The member owes $12 in fines, over the limit in the rules. Next: decline."
ANSWER = f"""Here it is, with the <checks> that matter.
<summary>A "library" desk</summary>
<when>- before you renew, waive or cancel</when>
<checks>{CHECKS}</checks>
<example><situation>Ada asks to renew.</situation><thought>{FIRST}</thought></example>
<Example n="2"><situation>So does Bo.</situation><thought>{SECOND}</thought></Example>
<native>{NATIVE}</native>
<check_before>
1. `renew_loan` (it uses up one, of two)
- **cancel_reservation**, "burn_book"
</check_before>"""


@pytest.fixture
def draft(upstream, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    async def draft(*more):
        flags = ["--rules", RULES, "--tools", TOOLS, "--model", "m", "--upstream", upstream.url]
        arguments = ["policies", "draft", "Desk", *map(str, [*flags, *more])]
        status = await asyncio.to_thread(main, arguments)
        return status, "".join(capsys.readouterr())

    return draft


async def test_a_draft_is_a_whole_policy_that_is_marked_for_review(draft, upstream):
    upstream.will(reply(ANSWER))
    status, said = await draft()
    policy = read(file := Path("policies/desk.md"))
    assert status == 0 and policy.check_before == ("renew_loan", "cancel_reservation")
    assert all(part in policy.prompt for part in ("before you renew", CHECKS, FIRST, SECOND))
    assert policy.native.startswith(NATIVE) and policy.summary == 'A "library" desk'
    assert "Model-written by m, and not yet reviewed" in file.read_text()
    assert "Model-written" not in policy.prompt + policy.native
    assert not warnings(Policies(file.parent))
    assert "no tool is named burn_book" in said and "110 input and 7 output tokens" in said
    assert "serve --policies policies --policy desk" in said
    asked = upstream.seen[0]["messages"][0]["content"]
    assert SOURCES.rules in asked and "- renew_loan(book) Renew the loan" in asked


@pytest.mark.parametrize(
    ("answer", "cause", "kept"),
    [
        (reply("Sure! \x1b[2J"), "is not a policy: it lacks <when>", "Sure! \x1b[2J"),
        (reply(ANSWER, stop="max_tokens"), "16000 tokens. Raise --max-tokens", ANSWER),
        (reply("No.", stop="refusal"), "m refused. No.", "No."),
        (reply(ANSWER.replace(CHECKS, "a\n+++ native +++\nb")), "is not a policy", "a\n+++"),
        (reply(ANSWER.replace(SECOND, FIRST)), "too poor to use: the examples are the", CHECKS),
    ],
)
async def test_an_answer_of_no_use_is_kept_but_is_no_policy(draft, upstream, answer, cause, kept):
    upstream.will(answer, answer)
    for number in (1, 2):
        status, said = await draft()
        file = Path(f"policies/desk.rejected-{number}.txt")
        assert status == 2 and cause in said and str(file) in said and kept in file.read_text()
        assert len(upstream.received) == number
    assert "desk" not in Policies(file.parent).paths()


async def test_an_upstream_error_leaves_no_file(draft, upstream):
    upstream.will(error(404, "not_found_error", "model: m"))
    status, said = await draft()
    assert status == 2 and "answered 404: model: m" in said
    assert not list(Path("policies").iterdir())


async def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_draft(draft, upstream):
    def model(_):
        Path("policies/desk.md").write_text("Mine.")
        return reply(ANSWER)

    upstream.model = model
    status, said = await draft()
    assert status == 2 and "File exists" in said
    assert Path("policies/desk.md").read_text() == "Mine."
    assert CHECKS in read(Path("policies/desk.rejected-1.txt")).prompt


async def test_what_can_fail_for_free_does(draft, upstream, monkeypatch):
    Path("taken").mkdir()
    Path("taken/DESK.md").write_text("Mine.")
    assert "exists already" in (await draft("--policies", "taken"))[1]
    assert "cannot read it" in (await draft("--rules", "absent.md"))[1]
    assert "there is no route 'far'" in (await draft("--route", "far"))[1]
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert "think-proxy policies new desk" in (await draft())[1]
    assert not upstream.received and not Path("policies").exists()


def test_a_saved_request_gives_rules_and_tools_but_not_what_users_said(tmp_path):
    request = {
        "system": [{"type": "text", "text": SOURCES.rules}],
        "tools": [*json.loads(TOOLS.read_text()), {"name": "think"}, {"type": "mcp_toolset"}],
        "messages": [{"role": "user", "content": f"My key is {KEY}"}],
    }
    (file := tmp_path / "request.txt").write_text(json.dumps(request, indent=2), "utf-16")
    assert read_sources(file, None) == SOURCES
    assert read_sources(RULES, file) == SOURCES


@pytest.mark.parametrize(
    "entry",
    [
        {"name": "a", "description": "b", "input_schema": {"properties": {"c": {}}}},
        {"name": "a", "description": "b", "inputSchema": {"properties": {"c": {}}}},
        {"function": {"name": "a", "description": "b", "parameters": {"properties": {"c": {}}}}},
    ],
)
def test_tools_in_each_common_form(tmp_path, entry):
    (file := tmp_path / "tools.json").write_text(json.dumps([entry, "d"]))
    assert read_sources(RULES, file).tools == (Tool("a", "b", ("c",)), Tool("d"))


@pytest.mark.parametrize(
    ("rules", "tools", "said"),
    [
        (" \n", '["a"]', "the file is empty"),
        ("%PDF-1.7", '["a"]', "not plain text"),
        ("PK\3\4\0", '["a"]', "not plain text"),
        ('{"system": "cut', '["a"]', "not valid JSON"),
        ('{"messages": []}', '["a"]', "no system prompt"),
        ("{{shop}} rules", "a, b", "tools: not valid JSON"),
        ("Rules.", "[]", "it lists no tools"),
        ("Rules.", '{"a": 1}', "as a JSON list"),
        ("Rules.", '["a", 3]', "tool 2 has no name"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, rules, tools, said):
    (tmp_path / "rules").write_text(rules)
    (tmp_path / "tools").write_text(tools)
    with pytest.raises(UserError, match=said):
        read_sources(tmp_path / "rules", tmp_path / "tools")


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (CHECKS, "...", "<checks> says next to nothing"),
        (CHECKS, "- Check the member's fines.\n" * 5, "<checks> says the same thing over"),
        (FIRST, "The flight leaves at noon and has six seats.", "example 1 has nothing from"),
        (NATIVE, NATIVE + " Use the `think` tool.", "<native> speaks of the tool"),
        (NATIVE, NATIVE + " Write out your reasoning.", "asks for written reasoning"),
    ],
)
def test_a_poor_part_is_named(old, new, fault):
    [found] = faults(take_apart(ANSWER.replace(old, new), SOURCES)[0], SOURCES)
    assert fault in found


def test_the_instructions_sent_back_are_no_draft():
    found = list(faults(take_apart(TASK + TOOLS_TASK, SOURCES)[0], SOURCES))
    assert len(found) >= 5 and all("repeats the instructions" in fault for fault in found[:5])


def test_check_before_is_needed_only_if_tools_were_given():
    answer = re.sub(r"(?s)<check_before>.*", "", ANSWER)
    assert take_apart(answer, read_sources(RULES, None))[0].check_before == ()
    with pytest.raises(UserError, match="lacks <check_before>"):
        take_apart(answer, SOURCES)
    parts, unknown = take_apart(answer + "<check_before>None.</check_before>", SOURCES)
    assert parts.check_before == () and unknown == []


def test_one_example_is_not_enough():
    with pytest.raises(UserError, match="a second whole <example>"):
        take_apart(ANSWER.replace(SECOND, ""), SOURCES)

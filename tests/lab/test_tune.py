"""`think-proxy tune` from end to end, against a scripted upstream."""

import asyncio
import json
import re
import signal
from datetime import UTC, datetime
from subprocess import PIPE

import pytest

from proxy.cli import main
from proxy.config import Config
from proxy.config.policies import read
from proxy.core.turn.entry import Content, GuardCheck, Part
from proxy.lab.compare.folder import opened
from proxy.lab.compare.runner import Heard
from proxy.lab.compare.trial import Result
from proxy.lab.tune.plan import split
from proxy.lab.tune.proposal import keep_transcript, read_transcript
from tests.lab.running import TALKER, ended, said
from tests.support.core import turn_entry
from tests.support.ports import refusing_url
from tests.support.proxies import COMMAND, KEY, ROOT, clean_environment, until
from tests.support.replies import reply, think

#: A task succeeds only if the policy holds the rule for its kind. The first holds none.
RULES = {"refund": "check the fare class", "bag": "count the free bags", "seat": "ask the age"}
TASKS = [f"{kind} B{n}X" for kind in RULES for n in range(4)]
SEARCHED, HELD_OUT = split(TASKS, 50)
#: The scripted agent, which then prints its key and a card's number.
LEAKY = [
    *TALKER[:3],
    TALKER[3].replace("sys.exit", "print(os.environ, 'card 4242')\nsys.exit"),
    "{task}",
]


def scripted(body):
    first = said(body["messages"][0])
    if body["model"] == "claude-opus-4-5":
        return proposal(first)
    rule = RULES[first.split()[0]]
    if len(body["messages"]) == 1:
        return reply(think(f"This is a {first.split()[0]} case."))
    if said(body["messages"][-1]) != "go on":
        return reply("Working.")
    return reply("right" if rule in body["system"][0]["text"] else f"I did not {rule}.")


def proposal(prompt):
    """Knows no rule. It adds one, whose halves are in a trial's thought and in its reply."""
    guide = re.search(r"<guide>\n(.*)\n</guide>", prompt, re.DOTALL)[1]
    found = re.search(
        r"thought: This is a (\w+) case.*?agent: I did not (.*?)\.", prompt, re.DOTALL
    )
    return reply(f"<new_guide>{guide}\nFor a {found[1]}, {found[2]}.</new_guide>")


def questions(upstream):
    return [b["messages"][0]["content"] for b in upstream.seen if b["model"] == "claude-opus-4-5"]


@pytest.fixture
async def tune(upstream, tmp_path):
    upstream.model = scripted
    (tmp_path / "tasks.txt").write_text("\n".join(TASKS))
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies/desk.md").write_text('+++\ncheck_before = ["book_*"]\n+++\nBe careful.')
    (tmp_path / "config.toml").write_text('policies = "policies"\nredact = ["card \\\\d+", "B2X"]')
    started = []

    async def start(*flags):
        fixed = "--config config.toml --policy desk --tasks tasks.txt --state-dir state --trials 1"
        fixed += " --proposals 3"
        model = ("--model", "claude-opus-4-5", "--budget", "200k", "--upstream", upstream.url)
        process = await asyncio.create_subprocess_exec(
            *(*COMMAND, "tune", *fixed.split(), *model, *flags, "--", *LEAKY),
            cwd=tmp_path,
            env=clean_environment(ANTHROPIC_API_KEY=KEY, PYTHONPATH=str(ROOT)),
            stdout=PIPE,
            stderr=PIPE,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.returncode is None:
            process.terminate()
            await process.wait()
    assert not upstream.refusals


async def test_the_missing_rules_are_found_and_the_gain_is_shown(tune, upstream, tmp_path):
    (mine := tmp_path / "policies/desk-tuned.md").write_text("Mine.")
    first = await tune()
    await until(lambda: len(questions(upstream)) == 2, 60)
    first.send_signal(signal.SIGKILL)
    await first.wait()

    run = await ended(await tune())
    assert run.status == 0, run.err
    assert "desk-tuned-2 did better than desk on 6 tasks that the search never saw." in run.out
    assert re.search(r"successes +0 of 6 +6 of 6", run.out) and "held-out 12/12" in run.err
    assert re.search(r"Spent [\d,]+ tokens \(\$[\d.]+\+?\) in all", run.out)
    file = tmp_path / "policies/desk-tuned-2.md"
    for kind, rule in RULES.items():
        assert f"\n+For a {kind}, {rule}." in run.out and rule in read(file).prompt
    assert "Model-written: claude-opus-4-5" in file.read_text() and mine.read_text() == "Mine."
    assert read(file).check_before == ("book_*",)

    asked = "\n".join(questions(upstream))
    assert questions(upstream).count(questions(upstream)[0]) == 1
    assert "user: go on" in asked and "The end of what the test printed" in asked
    assert not any(secret in asked for secret in (*HELD_OUT, KEY, "4242", "B2X"))
    for path in (tmp_path / "tuning", *(tmp_path / "tuning").rglob("*")):
        assert not path.stat().st_mode & 0o077, path

    requests = len(upstream.seen)
    again = json.loads((await ended(await tune("--json", "--proposals", "99"))).out)
    assert (again["verdict"], again["file"]) == ("gain", str(file))
    assert len(upstream.seen) == requests and len([*file.parent.iterdir()]) == 3


async def test_refusals_are_reported_and_never_worked_around(tune, upstream, tmp_path):
    def refusing(body):
        first = said(body["messages"][0])
        if first.startswith("bag") or body["model"] == "claude-opus-4-5":
            return reply("No.", stop="refusal")
        return scripted(body)

    upstream.model = refusing
    run = await ended(await tune())
    assert run.status == 1 and "claude-opus-4-5 refused. No. It is not asked again." in run.out
    [asked] = questions(upstream)
    assert any(task.startswith("bag") for task in SEARCHED) and "Task: bag" not in asked
    assert [path.name for path in (tmp_path / "policies").iterdir()] == ["desk.md"]


def test_a_transcript_keeps_its_order_when_turns_are_told_late(tmp_path):
    names = {"task": "a", "arm": "tool", "conversation": "c", "output": "out.txt"}
    result = Result(**names, trial=0, success=False, outcome="failure", tokens=1, seconds=1)
    (tmp_path / "out.txt").touch()
    with opened(tmp_path) as folder:
        heard = Heard()
        for began, words in ((2, "second"), (1, "first")):
            content = Content(input=(Part("text", text=words),))
            ts = datetime.fromtimestamp(began, UTC)
            heard.entries.append(turn_entry(ts=ts, id=words, conversation="c", content=content))
        stop = GuardCheck("card", "refund", "stopped", "Only to the card that paid.")
        heard.entries.append(turn_entry(conversation="c", guards=(stop,)))
        keep_transcript(folder, result, heard, Config())
        written = read_transcript(folder, result)
        assert "user: first\nuser: second" in written
        assert "guard card stopped this" in written and stop.why in written


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--policy", "none"], "no prompt to improve"),
        (["--policy", "airlin"], "Did you mean airline?"),
        (["--think", "off"], "thinking is off"),
        (["--hold-out", "25%"], "3 would be held out"),
        ([], "Set ANTHROPIC_API_KEY"),
        (["--no-gepa"], "from the extra tune. Run: "),
    ],
)
def test_a_mistake_costs_nothing(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    if flags == ["--no-gepa"]:
        monkeypatch.setattr("proxy.cli.tune.find_spec", lambda name: None)
        flags = []
    (tmp_path / "tasks.txt").write_text("\n".join(TASKS))
    usual = f"--tasks tasks.txt --model m --budget 1M --state-dir s --upstream {refusing_url()}"
    assert main(["tune", *usual.split(), *flags, "--", "true", "{task}"]) == 2
    assert cause in capsys.readouterr().err and len([*tmp_path.iterdir()]) == 1

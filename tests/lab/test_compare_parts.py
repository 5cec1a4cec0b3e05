"""The decisions of `compare` that need no process: tasks, order, outcomes and bad input."""

from collections import Counter
from datetime import UTC, datetime

import pytest

from proxy.cli import main
from proxy.config.policies import Policies
from proxy.core.turn.entry import Error, TurnEntry
from proxy.errors import UserError
from proxy.lab.compare.folder import opened
from proxy.lab.compare.jobs import parse_arms, read_tasks, remaining, schedule
from proxy.lab.compare.summary import warnings
from proxy.lab.compare.trial import Result, how_it_ended
from tests.support.ports import refusing_url
from tests.support.proxies import cli


def result(**fields):
    usual = {"task": "a", "arm": "tool", "trial": 0, "success": True, "outcome": "success"}
    return Result(**usual | fields, tokens=10, seconds=1)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.txt", b"7\n#8, caf\xc3\xa9"),
        ("t", "\ufeffTask\r\n\r\n# a comment\r\n 7 \r\n#8, café\r\n".encode()),
        ("t.txt", "7\n#8, café\n".encode("utf-16")),
        ("t.CSV", 'Task\n7\n"#8, café"\n'.encode("cp1252")),
        ("t.csv", "My tasks\n\nid;task\n1;7\n;\n2;#8, café\n".encode()),
        ("t.json", '[7, "#8, café"]'.encode()),
        ("t.json", '{"tasks": [{"id": 7}, {"id": "#8, café"}]}'.encode()),
        ("t.jsonl", '{"task_id": 7.0}\n\n{"id": 2, "task": "#8, café"}'.encode()),
    ],
)
def test_tasks_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_tasks(tmp_path / name) == ["7", "#8, café"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.txt", "\n# none yet\n", "holds no tasks"),
        ("t.txt", "7\nb\n7.0", "line 3: '7' repeats"),
        ("t.txt", "a\n#N/A", "marks a lost value"),
        ("t.txt", "x" * 100_001, "too long"),
        ("t.json", '["a\\u0000"]', "not text"),
        ("t.json", '["a\\ud800"]', "not text"),
        ("t.jsonl", '{"prompt": "a"}', "no task in"),
        ("t.csv", "prompt\na", "no header row with task"),
        ("t.csv", "task\nfly, then land", "more cells"),
    ],
    ids=lambda value: value[:20],
)
def test_unclear_tasks_are_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        read_tasks(tmp_path / name)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--", "true"], "put {task} where"),
        (["--", "python agent.py", "{task}"], "no such program"),
        (["--", "env", "bash", "-ec", "agent {task}"], "would run as code"),
        (["--arm", "tol", "--", "true", "{task}"], "Did you mean tool?"),
        (["--arm", "tool:airlin", "--", "true", "{task}"], "Did you mean airline?"),
        (["--arm", "off:general", "--", "true", "{task}"], "takes no policy"),
        (["--route", "x", "--", "true", "{task}"], "no route 'x'"),
        (["--", "true", "{task}"], "Give the path of a file of tasks"),
    ],
)
async def test_bad_arguments_cost_nothing(tmp_path, monkeypatch, capsys, upstream, words, cause):
    monkeypatch.chdir(tmp_path)
    flags = ["--tasks", "t.txt", "--upstream", upstream.url, "--state-dir", "state"]
    assert main(["compare", *flags, *words]) == 2
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_arms_are_interleaved_and_lost_trials_go_last():
    chosen = parse_arms(["OFF, tool:none", "tool", "native:Airline"], "general", Policies(None))
    assert [arm.name for arm in chosen] == ["off", "tool", "native:airline"]
    jobs = schedule(chosen, ["a", "b"], 3)
    groups = [jobs[at : at + 3] for at in range(0, 18, 3)]
    assert all({job.arm for job in group} == set(chosen) for group in groups)
    assert [(g[0].task, g[0].trial) for g in groups] == [(t, n) for n in range(3) for t in "ab"]
    assert set(Counter(group[0].arm for group in groups).values()) == {2}
    earlier = [result(arm="off", success=None), result(arm="tool", success=False)]
    assert remaining(jobs, earlier) == [*jobs[2:], jobs[0]]


def turn(status=None, message="", after=(), **fields):
    error = Error(status, "error", message) if status else None
    return TurnEntry(1, datetime.now(UTC), "turn", error=error, tool_results=tuple(after), **fields)


@pytest.mark.parametrize(
    ("status", "turns", "outcome"),
    [
        (0, [], "infrastructure_error"),
        (0, [turn(529)], "success"),
        (1, [turn(529), turn()], "failure"),
        (1, [turn(), turn(429), turn(429)], "upstream_error"),
        (1, [turn(), turn(529, after=["lookup"]), turn()], "upstream_error"),
        (1, [turn(), turn(529), turn(400, "prompt is too long")], "failure"),
        (1, [turn(), turn(400, "Your credit balance is too low")], "upstream_error"),
        (1, [turn(400, "no such field")], "upstream_error"),
        (1, [turn(422, "the model kept thinking")], "failure"),
        (None, [turn(499)], "failure"),
        (1, [turn(), turn(499, hidden_rounds=0)], "upstream_error"),
        (1, [turn(499, hidden_rounds=2)], "failure"),
        (None, [turn(529), turn(499)], "upstream_error"),
        (-11, [turn()], "failure"),
    ],
)
def test_whose_fault_it_was(status, turns, outcome):
    assert how_it_ended(status, turns)[0] == outcome


def test_an_arm_that_was_not_what_it_says_gets_a_warning():
    results = [result(notes=("own_think_tool: it has one", "round_retried: 529")), result()]
    assert list(warnings("tool", results)) == [
        "tool: in 1 of 2 trials, own_think_tool: it has one.",
        "tool: no thought was logged in any trial.",
    ]


def test_a_line_may_be_cut_at_any_byte(tmp_path):
    with opened(tmp_path) as folder:
        folder.add(result(task="é"))
    line = (tmp_path / "results.jsonl").read_bytes()
    for cut in range(len(line)):
        (tmp_path / "results.jsonl").write_bytes(line + line[:cut])
        with opened(tmp_path) as folder:
            folder.add(result(task="é"))
        assert (tmp_path / "results.jsonl").read_bytes() == line * (2 + (cut == len(line) - 1))


@pytest.mark.parametrize("data", [b"my notes", b'{"task":"a","success":true}\n{"v":1,'])
def test_a_file_that_compare_did_not_write_is_left_alone(tmp_path, data):
    (tmp_path / "results.jsonl").write_bytes(data)
    with pytest.raises(UserError, match="line 1: not a result of compare"), opened(tmp_path):
        pass
    assert (tmp_path / "results.jsonl").read_bytes() == data


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--", "sh", "-c", "--", "echo {task}"], "shell's script"),
        (["--", "bash", "-c", "-o", "pipefail", "echo {task}"], "shell's script"),
        (["echo", "{task}", "--budget", "200"], "--budget follows the command"),
        (["--arm", "tool", "--policy", "airline", "--", "echo", "{task}"], "--arm tool:airline"),
        (["--", "echo", "{task}"], "setup.json that is not compare's"),
    ],
)
def test_a_command_line_that_would_mislead_is_refused(tmp_path, words, said):
    (tmp_path / "tasks.txt").write_text("one")
    (tmp_path / "setup.json").write_text('{"mine": 1}')
    places = ["--out", tmp_path, "--state-dir", tmp_path, "--upstream", refusing_url()]
    done = cli("compare", "--tasks", tmp_path / "tasks.txt", *places, *words)
    assert done.returncode == 2 and said in done.stderr
    assert (tmp_path / "setup.json").read_text() == '{"mine": 1}'

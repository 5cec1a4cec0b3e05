"""Claude Code in print mode, running its real tools in a folder of the test's.

Run with `make test-clients`. Each prompt is a new process, which reads the session back from disk.
"""

import asyncio
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.clients import conversation
from tests.clients.conversation import HERE, MODES, THINK, Mode
from tests.support.replies import call

SESSION = "5b1f0c52-7a3e-4d19-9c64-0e8a2f7d3b41"


@pytest.fixture(params=MODES)
async def claude(request, start, upstream, tmp_path):
    mode = MODES[request.param]
    (project := tmp_path / "project").mkdir()
    (project / "CLAUDE.md").write_text("Keep answers short.\n")
    (project / "notes.txt").write_text("one\ntwo\n")
    return Claude(mode, await start(mode.toml), upstream, project)


@dataclass
class Claude:
    mode: Mode
    proxy: object
    upstream: object
    project: Path
    printed: str = ""

    def will(self, *rounds):
        replies = conversation.script(self.mode, *rounds)
        self.upstream.will(*replies)
        return replies

    async def say(self, prompt, *flags):
        env = conversation.environment(
            self.project.parent,
            PATH=f"{HERE / 'node_modules/.bin'}:{os.environ['PATH']}",
            PROXY=f"{self.proxy.url}/r/shop",
            TMPDIR=str(self.project.parent),
            CLAUDE_CODE_MAX_RETRIES="0",
        )
        process = await asyncio.create_subprocess_exec(
            *("sh", HERE / "apps/claude_code.sh", prompt, *flags, "--model", self.mode.model),
            *("--permission-mode", "default", "--allowedTools", "Bash,Read,Edit,Write,Agent"),
            env=env,
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(), 120)
        finally:
            if process.returncode is None:
                process.kill()
        assert process.returncode == 0, (output, self.upstream.refusals)
        self.printed += output.decode()
        return output.decode().strip()

    def check(self, replies):
        assert self.upstream.refusals == []
        sessions = list((self.project.parent / ".claude/projects").rglob("*.jsonl"))
        assert sessions
        seen = self.printed + "".join(path.read_text() for path in sessions)
        conversation.check_invisible(replies, seen)
        conversation.check_logged(self.mode, replies, self.proxy)


async def test_a_session_with_its_own_tools_continued_and_resumed(claude, upstream):
    notes, new = claude.project / "notes.txt", claude.project / "new.txt"
    bash = call("Bash", command=f"cd {claude.project} && ls", timeout="5000")
    edit = call("Edit", file_path=str(notes), old_string="one", new_string="uno  \ndos")
    write = call("Write", file_path=str(new), content="first  \nsecond\n")
    replies = claude.will(
        ["Welcome.", THINK],
        ["How can I help?"],
        [THINK],
        ["Let me look.", THINK],
        ["Listing.", THINK, bash],
        [THINK],
        [call("Read", file_path=str(notes)), THINK, call("Read", file_path="missing.txt")],
        [THINK],
        [edit],
        [write, THINK],
        ["That went well.", THINK],
        ["Edited."],
        [THINK],
        [call("ToolSearch", query="select:NotebookEdit")],
        [THINK],
        ["Quite sure."],
        [THINK],
        ["Goodbye."],
    )
    assert await claude.say("Hello", "--session-id", SESSION) == "Welcome.\n\nHow can I help?"
    assert await claude.say("Edit the notes", "--continue") == "That went well.\n\nEdited."
    assert notes.read_text().startswith("uno") and new.exists()
    notes.write_text("changed behind its back\n")
    assert await claude.say("Is @notes.txt right?", "--resume", SESSION) == "Quite sure."
    assert await claude.say("Thanks", "--continue") == "Goodbye."
    conversation.check_restored(replies, upstream.seen)
    claude.check(replies)
    assert {turn["conversation"] for turn in claude.proxy.log("turn")} == {SESSION}

    history = json.dumps(upstream.seen[-1]["messages"])
    assert "<system-reminder>" in history and "tool_reference" in history
    for rewritten in (bash, edit, write):
        assert json.dumps(rewritten["input"]) not in history, "this no longer tests a rewrite"


async def test_a_subagent_has_thoughts_of_its_own(claude, upstream):
    task = call("Agent", description="Count", prompt="Count the files.", run_in_background=False)
    before = claude.will([THINK], [task, THINK])
    inner = claude.will([THINK], [THINK, call("Bash", command="ls")], [THINK], ["Two files."])
    after = claude.will([THINK], ["There are two."])
    assert await claude.say("How many files?") == "There are two."
    first, last = len(before), len(before + inner)
    conversation.check_restored(inner, upstream.seen[first:last])
    conversation.check_restored(before + after, upstream.seen[:first] + upstream.seen[last:])
    claude.check(before + inner + after)


async def test_compaction(claude, upstream):
    """A side request summarises all but the last reply, which then follows the summary."""
    before = claude.will([THINK], [call("Bash", command="ls"), THINK])
    kept = claude.will([THINK], ["Two files."])
    assert await claude.say("How many files?") == "Two files."
    summary = claude.will([THINK], ["<summary>We counted two files.</summary>"])
    await claude.say("/compact", "--continue")
    side = upstream.seen[-len(summary) :]
    conversation.check_restored(before + summary, upstream.seen[: len(before)] + side)
    claude.check(before + kept + summary)

    # The kept reply has lost what came before it, so it is found by its signature or its words.
    after = claude.will([THINK], ["Still two."], [THINK], ["Goodbye."])
    assert await claude.say("And now?", "--continue") == "Still two."
    assert await claude.say("Thanks", "--continue") == "Goodbye."
    assert len(upstream.refusals) == claude.mode.signed, upstream.refusals
    assert claude.proxy.notes() == ["thinking_dropped"] * claude.mode.signed
    rounds = len(kept)
    later = []
    for body in upstream.seen[-len(after) :]:
        said = [n for n, message in enumerate(body["messages"]) if message["role"] == "assistant"]
        assert "Two files." in str(body["messages"][said[rounds - 1]])
        later.append({"messages": body["messages"][said[rounds - 1] + 1 :]})
    conversation.check_restored(after, later)
    conversation.check_invisible(after, claude.printed)

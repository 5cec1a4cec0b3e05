"""Claude Code in its Bedrock, Vertex and Foundry modes, against the clouds' stand-ins.

Run with `make test-clients`. Each prompt is a new process with a new token.
"""

import asyncio
import subprocess
from contextlib import suppress

import pytest

from tests.clients import conversation
from tests.clients.conversation import HERE, MODES, THINK
from tests.support import clouds
from tests.support.proxies import COMMAND, Running, clean_environment, until
from tests.support.replies import call, reply

CLAUDE = HERE / "node_modules/.bin/claude"
BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": clouds.REGION}
VERTEX = {
    "CLAUDE_CODE_USE_VERTEX": "1",
    "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
    "CLOUD_ML_REGION": "global",
    "ANTHROPIC_VERTEX_PROJECT_ID": "shop",
}
#: The stand-in, the model, Claude Code's variables, the one for its token, and `run`'s flags.
SETUPS = {
    "bedrock": (
        clouds.Bedrock,
        "eu.anthropic.claude-sonnet-4-6",
        BEDROCK,
        "AWS_BEARER_TOKEN_BEDROCK",
        "--platform bedrock --owner route",
    ),
    "bedrock-proxy-signs": (
        clouds.Bedrock,
        "eu.anthropic.claude-sonnet-4-6",
        BEDROCK | clouds.AWS_KEYS,
        None,
        f"--platform bedrock --auth aws --aws-region {clouds.REGION}",
    ),
    "vertex": (
        clouds.Vertex,
        "claude-sonnet-4-6",
        VERTEX,
        "ANTHROPIC_AUTH_TOKEN",
        "--platform vertex --owner route",
    ),
    "foundry": (
        clouds.Foundry,
        "claude-sonnet-4-6",
        {"CLAUDE_CODE_USE_FOUNDRY": "1"},
        "ANTHROPIC_FOUNDRY_API_KEY",
        "--platform foundry --owner route",
    ),
}


@pytest.mark.parametrize("name", SETUPS)
async def test_a_session_that_is_continued_with_a_new_token(upstream, tmp_path, name):
    kind, model, variables, token_variable, flags = SETUPS[name]
    mode, gate = MODES["signed"], asyncio.Event()
    replies = conversation.script(
        mode,
        *(["Welcome.", THINK], ["How can I help?"]),
        *([THINK], ["Listing.", THINK, call("Bash", command="ls")]),
        *([THINK], ["No files."]),
    )
    waiting = [*replies]
    # On Bedrock it first tries other models, with one token each, to see which it may use.
    upstream.model = lambda body: waiting.pop(0) if body["model"] == model else reply(".")
    (project := tmp_path / "project").mkdir()
    env = clean_environment(HOME=str(tmp_path), TMPDIR=str(tmp_path), CLAUDE_CODE_MAX_RETRIES="0")
    env |= conversation.QUIET | clouds.ISOLATED | variables | {"THINK_PROXY_PING_SECONDS": "0.05"}
    env |= {"PYTHONPATH": str(HERE.parents[1])}

    async def say(cloud, token, *words):
        # Whatever it might send past the proxy ends at the stand-in, and not at a real cloud.
        fence = {"HTTPS_PROXY": cloud.url, "HTTP_PROXY": cloud.url, "NO_PROXY": "127.0.0.1"}
        process = await asyncio.create_subprocess_exec(
            *(*COMMAND, "run", "--upstream", cloud.url, "--state-dir", tmp_path / "state"),
            *(*flags.split(), "--", CLAUDE, "--print", *words, "--model", model),
            *("--permission-mode", "default", "--allowedTools", "Bash"),
            env=env | fence | ({token_variable: token} if token_variable else {}),
            cwd=project,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(), 120)
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
        assert process.returncode == 0, (output, cloud.refusals, upstream.refusals)
        return output.decode().strip()

    async def pause():
        """Long enough for pings, in the middle of a reply."""
        await until(lambda: len(waiting) == 4, 120)
        await asyncio.sleep(0.3)
        gate.set()

    replies[1].gate, replies[1].after = gate, 1
    async with kind(upstream) as cloud, asyncio.TaskGroup() as tasks:
        tasks.create_task(pause())
        assert await say(cloud, clouds.TOKENS[0], "Hello") == "Welcome.\n\nHow can I help?"
        assert await say(cloud, clouds.TOKENS[1], "List the files", "--continue") == "No files."

    assert cloud.refusals == upstream.refusals == []
    conversation.check_restored(replies, [each for each in upstream.seen if each["model"] == model])
    (session,) = (tmp_path / ".claude/projects").rglob("*.jsonl")
    conversation.check_invisible(replies, session.read_text())
    turns = Running("", tmp_path / "state").log("turn")
    outcomes = [(turn["error"], turn["notes"]) for turn in turns if turn["model"] == model]
    assert outcomes == [(None, [])] * 3

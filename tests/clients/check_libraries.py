"""Each library, from its own environment, holds a conversation through the proxy.

Run with `make test-clients`. An app is started once, as importing some libraries takes seconds.
"""

import asyncio
import json
import subprocess

import pytest

from tests.clients import conversation
from tests.clients.conversation import HERE, MODES, THINK
from tests.support.proxies import ROOT
from tests.support.replies import call


def python(environment, app, *arguments):
    return [ROOT / ".venv-clients" / environment / "bin/python", HERE / "apps" / app, *arguments]


def node(app, *arguments):
    return ["node", HERE / "apps" / app, *arguments]


APPS = {
    "python-sync": python("anthropic", "python_sdk.py", "sync"),
    "python-async": python("anthropic", "python_sdk.py", "async"),
    "python-runner": python("anthropic", "python_sdk.py", "runner"),
    "python-thread": python("anthropic", "python_sdk.py", "thread"),
    "typescript": node("typescript_sdk.js", "loop"),
    "typescript-runner": node("typescript_sdk.js", "runner"),
    "langchain": python("langchain", "langchain_agent.py"),
    "pydantic-ai": python("pydantic-ai", "pydantic_ai_agent.py"),
    "litellm": python("litellm", "litellm_loop.py"),
    "vercel-ai": node("vercel_ai.js"),
}
THREADED = {"python-runner", "python-thread", "typescript-runner"}
PROMPTS = ["Hello", "Where is order A1?", "Are you sure?", "And B2 and C3?", "Thanks"]
ANSWERS = [
    "Welcome.\n\nHow can I help?",
    "A1 is in Zürich. 📦",
    "One moment. \n\nYes:\n\n  quite sure.\n",
    "Both have left.",
    "Goodbye.",
]


def rounds():
    return [
        ["Welcome.", THINK],
        ["How can I help?"],
        [THINK],
        ["Let me check.", THINK],
        ["Looking it up.", call(order="A1"), THINK],
        [THINK],
        ["A1 is in Zürich. 📦"],
        ["One moment. ", THINK],
        [THINK],
        ["Yes:\n\n  quite sure.\n"],
        [THINK],
        [THINK, call(order="B2", limit=2.0), call(order="C3")],
        ["Both have left."],
        [THINK],
        ["Goodbye."],
    ]


@pytest.fixture(scope="module", params=APPS)
def app(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with subprocess.Popen(
        APPS[request.param],
        env=conversation.environment(home),
        cwd=home,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield request.param, process
        process.kill()


async def converse(process, **case):
    print(json.dumps(case), file=process.stdin, flush=True)
    try:
        line = await asyncio.wait_for(asyncio.to_thread(process.stdout.readline), 120)
    except TimeoutError:
        process.kill()
        raise
    assert line, "the app has ended: see its stderr"
    result = json.loads(line)
    assert "error" not in result, result["error"]
    return result


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
async def test_a_conversation(app, mode, stream, start, upstream):
    name, process = app
    proxy = await start(mode.toml)
    replies = conversation.script(mode, *rounds())
    upstream.will(*replies)
    result = await converse(
        process,
        proxy=f"{proxy.url}/r/shop",
        model=mode.model,
        stream=stream,
        options=mode.options,
        prompts=PROMPTS,
    )
    assert upstream.refusals == []
    assert result["answers"] == ANSWERS
    assert sorted(result["orders"]) == ["A1", "B2", "C3"]
    assert "Looking it up." in result["history"]
    conversation.check_invisible(replies, result["history"])
    conversation.check_restored(replies, upstream.seen)
    conversation.check_logged(mode, replies, proxy)
    assert {bool(body.get("stream")) for body in upstream.bodies} == {stream}
    assert {"thread" in body for body in upstream.bodies} == {name in THREADED}

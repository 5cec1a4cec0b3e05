"""Clients that rewrite their history, so that a reply has neither its id nor its context.

Run with `make test-clients`.
"""

import asyncio
import json
import os
import subprocess

from tests.clients import conversation
from tests.clients.conversation import HERE, SECRET
from tests.support.chat import outline, thoughts_in
from tests.support.proxies import ROOT
from tests.support.replies import reply, think

ENVIRONMENTS = ROOT / ".venv-clients"
MODEL = "claude-sonnet-4-6"


def thinking_first(answers):
    thoughts = [f"{SECRET} thought {number}" for number in range(len(answers))]
    pairs = zip(thoughts, answers, strict=True)
    return thoughts, [
        each for thought, words in pairs for each in (reply(think(thought)), reply(words))
    ]


async def run(command, lines, home, **variables):
    process = await asyncio.create_subprocess_exec(
        *command,
        env=conversation.environment(home, **variables),
        cwd=home,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    try:
        typed = "".join(f"{line}\n" for line in lines).encode()
        output, _ = await asyncio.wait_for(process.communicate(typed), 180)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, output
    return output.decode()


def check_each_turn_has_the_earlier_thoughts(requests, thoughts):
    first_rounds = requests[::2]
    assert [*map(thoughts_in, first_rounds)] == [thoughts[:n] for n in range(len(thoughts))]


async def test_aider(proxy, upstream, tmp_path):
    # aider would download its list of models, were there no fresh copy.
    (caches := tmp_path / ".aider/caches").mkdir(parents=True)
    known = {MODEL: {"litellm_provider": "anthropic", "max_input_tokens": 200_000, "mode": "chat"}}
    (caches / "model_prices_and_context_window.json").write_text(json.dumps(known))
    (tmp_path / "notes.txt").write_text("one\n")
    answers = ["It has one line.", "The line says one.", "Nothing needs to change."]
    thoughts, replies = thinking_first(answers)
    upstream.will(*replies)
    flags = ["--no-git", "--no-pretty", "--no-show-release-notes", "--no-show-model-warnings"]
    printed = await run(
        ["sh", HERE / "apps/aider.sh", *flags, "--edit-format", "diff", "notes.txt"],
        ["How long is it?", "What does it say?", "Is that right?"],
        tmp_path,
        PATH=f"{ENVIRONMENTS / 'aider/bin'}:{os.environ['PATH']}",
        PROXY=proxy.url,
        ANTHROPIC_API_BASE=proxy.url,
        CHAT="notes",
    )
    assert upstream.refusals == [] and all(answer in printed for answer in answers)
    conversation.check_invisible(replies, printed)
    check_each_turn_has_the_earlier_thoughts(upstream.seen, thoughts)
    asked, echoed = outline(upstream.seen[0]), outline(upstream.seen[2])
    assert asked[-1] != echoed[len(asked) - 1], "aider no longer rewrites the question"
    assert [turn["notes"] for turn in proxy.log("turn")] == [[], [], []]


async def test_smolagents(proxy, upstream, tmp_path):
    steps = [
        "Thought: I will look it up.\n<code>\nprint(lookup('A1'))\n",
        "Thought: And now the other.\n<code>\nprint(lookup('B2'))\n",
        "Thought: That is all.\n<code>\nfinal_answer('Both found.')\n",
    ]
    _, replies = thinking_first(steps)
    upstream.will(*replies, *replies)
    case = {"proxy": proxy.url, "model": MODEL, "prompts": ["Where are A1 and B2?"]}
    printed = await run(
        [ENVIRONMENTS / "litellm/bin/python", HERE / "apps/smolagents_agent.py"],
        [json.dumps(case | {"stream": stream}) for stream in (False, True)],
        tmp_path,
    )
    results = [json.loads(line) for line in printed.splitlines()]
    assert upstream.refusals == [] and len(results) == 2
    for result, requests in zip(results, (upstream.seen[:6], upstream.seen[6:]), strict=True):
        assert (result.get("error"), result["answers"]) == (None, ["Both found."])
        assert result["orders"] == ["A1", "B2"]
        conversation.check_invisible(replies, result["history"])
        # It adds words to each reply, so the reply may be its own, and gets no thought back.
        assert [*map(thoughts_in, requests[::2])] == [[], [], []]

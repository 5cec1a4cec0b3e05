"""`policies draft` and a held call with a real model. Run with `make test-llama-policies`.

This shows the plumbing. What SmolLM2-1.7B-Instruct writes says nothing of what Claude would.
"""

import asyncio
import json
import subprocess

import anthropic

from proxy.config.policies import read
from tests.support.proxies import COMMAND, KEY, ROOT, clean_environment
from tests.support.replies import call

MODEL = "SmolLM2-1.7B-Instruct"
RULES = ROOT / "tests/lab/draft/library-rules.md"
TOOLS = ROOT / "tests/lab/draft/library-tools.json"
CANCEL = "Cancel my reservation of {}. Yes, I am sure."


async def test_a_draft_is_a_policy_or_a_clear_error_with_the_answer_kept(tap, tmp_path):
    url, rounds = tap
    folder = tmp_path / "policies"
    process = await asyncio.create_subprocess_exec(
        *(*COMMAND, "policies", "draft", "library", "--rules", RULES, "--tools", TOOLS),
        *("--model", MODEL, "--max-tokens", "900", "--upstream", url, "--policies", folder),
        env=clean_environment(ANTHROPIC_API_KEY=KEY),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    said = (await process.communicate())[0].decode()
    [(_, answer)] = rounds
    written = "".join(block["text"] for block in answer.message()["content"])
    print(f"\n--- the model wrote ---\n{written}\n--- the command said ---\n{said}")

    [file] = folder.iterdir()
    assert str(file) in said and "Traceback" not in said
    if process.returncode == 0:
        assert read(file).prompt.count("<example>") >= 2
    else:
        assert process.returncode == 2 and file.name == "library.rejected-1.txt"
        assert any(cause in said for cause in ("is not a policy", "too poor to use", "cut off"))
    # The file holds the answer as it came, or its parts arranged as a policy.
    assert file.read_text() == written or f"Model-written by {MODEL}" in file.read_text()


def earlier_cancellations():
    """A model this small calls a tool only by copying examples. Nothing forces the call."""
    for number, book in enumerate(("Emma", "Ulysses")):
        made = call("cancel_reservation", f"example_{number}", book=book)
        yield {"role": "user", "content": CANCEL.format(book)}
        yield {"role": "assistant", "content": [made]}
        yield {"role": "user", "content": [result(made["id"], "Cancelled.")]}
        yield {"role": "assistant", "content": f"Your reservation of {book} is cancelled."}


def result(call_id, words):
    return {"type": "tool_result", "tool_use_id": call_id, "content": words}


def calls(blocks):
    return [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]


async def test_a_call_is_held_once_logged_and_restored(tap, start, stream, tmp_path):
    url, rounds = tap
    (tmp_path / "desk.md").write_text('+++\ncheck_before = ["cancel_*"]\n+++\nKeep to the rules.')
    proxy = await start(url=url, policies=tmp_path, policy="desk")
    messages = [*earlier_cancellations(), {"role": "user", "content": CANCEL.format("Dune")}]
    fields = {"model": MODEL, "max_tokens": 80, "system": RULES.read_text(), "messages": messages}
    fields["tools"] = json.loads(TOOLS.read_text())

    async def turn():
        async with anthropic.AsyncAnthropic(
            base_url=proxy.url, api_key=KEY, max_retries=0, timeout=1800
        ) as client:
            if not stream:
                return (await client.messages.create(**fields)).to_dict()["content"]
            async with client.messages.stream(**fields) as live:
                return (await live.get_final_message()).to_dict()["content"]

    seen = await turn()
    written = [answer.message()["content"] for _, answer in rounds]
    checks = proxy.log("turn")[-1]["guards"]
    print(f"\nthe model wrote {written}\nthe app got {seen}\nthe log says {checks}")

    assert checks, "the model did not call cancel_reservation"
    [(held_id, *held)] = calls(written[0])
    [answered] = rounds[1][0]["messages"][-1]["content"]
    assert answered["tool_use_id"] == held_id and held_id not in str(seen)
    assert calls(seen) == calls(written[-1])
    again = [call[1:] for call in calls(seen) if call[1] == "cancel_reservation"]
    if tuple(held) in again:
        assert checks[0]["next"] == "repeated"
    else:
        assert checks[0]["next"] in ("changed", "dropped")

    results = [result(call_id, "Done.") for call_id, *_ in calls(seen)]
    messages.append({"role": "assistant", "content": seen})
    messages.append({"role": "user", "content": results or "Thank you."})
    before = len(rounds)
    await turn()
    restored = rounds[1][0]["messages"]
    assert rounds[before][0]["messages"][: len(restored)] == restored

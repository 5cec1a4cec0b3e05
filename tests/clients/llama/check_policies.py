"""`policies draft` and a checkpoint with a real model. Run with `make test-llama-policies`.

This shows the plumbing. What SmolLM2-1.7B-Instruct writes says nothing of what Claude would.
"""

import asyncio
import subprocess

from proxy.config.policies import read
from tests.support.proxies import COMMAND, KEY, ROOT, clean_environment

MODEL = "SmolLM2-1.7B-Instruct"
RULES = ROOT / "tests/drafting/library-rules.md"
TOOLS = ROOT / "tests/drafting/library-tools.json"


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

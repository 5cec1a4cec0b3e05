"""`policies`, `check`, `explain` and `demo`."""

import asyncio
import json
import re
import subprocess

from tests.support.chat import NEW_MODEL, post, request
from tests.support.proxies import COMMAND, clean_environment, cli
from tests.support.replies import reply


def test_a_new_policy_is_listed_shown_checked_and_never_overwritten(tmp_path):
    folder = ["--policies", tmp_path / "mine"]
    assert cli("policies", "new", "Bank", "--from", "retail", *folder).returncode == 0
    (file := tmp_path / "mine/bank.md").write_text(file.read_text() + "\nMy \x1b[2J rule.")
    names = [line.split()[0] for line in cli("policies", *folder).stdout.splitlines()]
    assert names == ["airline", "bank", "coding", "general", "retail", "none"]
    assert r"My \x1b[2J rule." in cli("policies", "show", "bank", *folder).stdout
    again = cli("policies", "new", "bank", *folder)
    assert again.returncode == 2 and "exists" in again.stderr and "rule." in file.read_text()
    assert cli("policies", "new", "../up", *folder).returncode == 2
    check = ["check", "--state-dir", tmp_path, *folder]
    assert cli(*check, "--policy", "bank").returncode == 0
    assert (
        "policy: there is no policy 'bnak'. Did you mean bank?"
        in cli(*check, "--policy", "bnak").stderr
    )
    file.write_text("+++\nsumary = 'x'\n+++\nRule.")
    broken = cli(*check)
    assert (
        broken.returncode == 2
        and f"{file}: sumary: unknown key. Did you mean summary?" in broken.stderr
    )


async def test_explain_prints_what_the_proxy_sends(start, upstream, tmp_path):
    proxy = await start(policy="airline")
    for model, mode in (("claude-sonnet-4-5", "tool"), (NEW_MODEL, "native")):
        body = request("Hi \x1b\x7f\x9b\u202e é", model=model, n=2**70)
        (file := tmp_path / "request.json").write_text(json.dumps(body), encoding="utf-8-sig")
        upstream.will(reply("Hello."))
        await post(proxy.url, body)
        shown = cli("explain", file, "--policy", "airline")
        assert json.loads(shown.stdout) == upstream.seen[-1] and f"mode {mode}" in shown.stderr
        assert not set("\x1b\x7f\x9b\u202e") & set(shown.stdout)
    broken = cli("explain", "-", input="{")
    assert broken.returncode == 2 and "not valid JSON" in broken.stderr


async def test_the_demo_shows_both_sides_and_fills_the_viewer():
    process = await asyncio.create_subprocess_exec(
        *COMMAND,
        "demo",
        "--view",
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=clean_environment(),
    )
    try:
        shown = (await asyncio.wait_for(process.stdout.readuntil(b"Ctrl-C"), 60)).decode()
        url, token = re.search(r"(http://[\d.:]+)/\?token=(\w+)", shown).groups()
        headers = {"Authorization": f"Bearer {token}"}
        page = (await post(url, None, headers, "/api/log", "GET")).data.decode()
        report = json.loads((await post(url, None, headers, "/api/report", "GET")).data)
    finally:
        process.terminate()
    assert (await process.stderr.read(), await process.wait()) == (b"", 0)
    app, log = (" ".join(side) for side in zip(*re.findall(r"(.*)│(.*)", shown), strict=True))
    assert "a script, not a model" in shown
    assert "HX92LM is cancelled" in app and "Thought" not in app and "think" not in app
    assert log.count("Thought:") == 6
    assert "bags-TR55QD" in page and "scripted-demo" in page
    assert (report["route"], report["winner"], report["warnings"]) == ("scripted-trial", None, [])
    assert sum(arm["labelled"] for arm in report["arms"]) == 12
    assert "Stopped: refund_order" in log and "refund_order" not in app and "Done:" not in app
    assert "All done" in log and "All done" not in app and "KD83PW is confirmed" in app


def test_the_demo_runs_without_the_guards_extra():
    hidden = "import sys, proxy.cli; sys.modules['cel_expr_python'] = None; proxy.cli.main()"
    shown = subprocess.check_output(
        [COMMAND[0], "-c", hidden, "demo"], env=clean_environment(), text=True, timeout=60
    )
    assert (
        "HX92LM is cancelled" in shown and "install their extra" in shown and "Stopped" not in shown
    )

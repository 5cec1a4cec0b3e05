import asyncio
import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support.proxies import COMMAND, Running, clean_environment, cli
from tests.support.replies import reply, think

ASKS = """
import json, os, sys, urllib.request
body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": input()}]}
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
message = json.load(urllib.request.urlopen(url, json.dumps(body).encode()))
print(message["content"][0]["text"], sys.argv[1:])
sys.exit(7)
"""
COUNTS_SIGNALS = """
import os, signal, sys, time
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda number, _: got.append(number))
print("ready", os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp(), flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.3)
sys.exit(sum(got))
"""


@pytest.fixture
def run(upstream, tmp_path):
    return ["run", "--upstream", upstream.url, "--state-dir", str(tmp_path), "--"]


async def test_the_command_gets_a_proxy_and_keeps_its_streams_and_status(upstream, run, tmp_path):
    upstream.will(reply(think("x")), reply("Hello."))
    done = await asyncio.to_thread(
        cli, *run, sys.executable, "-c", ASKS, "--port", "--", input="Hi\n"
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "Hello. ['--port', '--']\n", "")
    assert Running("", tmp_path).thoughts() == ["x"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signals_are_passed_on(run, number):
    command = [*COMMAND, *run, sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == number


def test_the_command_has_the_terminal_and_gets_ctrl_c_once(run):
    ours, theirs = pty.openpty()
    command = [*COMMAND, *run, sys.executable, "-c", COUNTS_SIGNALS]
    options = {"env": clean_environment(), "preexec_fn": lambda: os.login_tty(theirs)}
    with subprocess.Popen(command, **options) as process, open(ours, "r+b", 0) as terminal:
        os.close(theirs)
        assert terminal.readline() == b"ready True\r\n"
        terminal.write(b"\x03")
        assert process.wait(30) == signal.SIGINT


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        (["sh", "-c", "kill -9 $$"], 137, ""),
        (["no-such-program"], 127, "cannot run"),
        ([], 2, "name the command"),
    ],
)
def test_other_endings(run, command, status, said):
    done = cli(*run, *command)
    assert done.returncode == status and said in done.stderr

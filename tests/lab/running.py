"""`think-proxy compare` as the real command, and commands for it to run."""

import asyncio
import json
import sys
from contextlib import suppress
from subprocess import PIPE
from types import SimpleNamespace

from tests.support.proxies import COMMAND, KEY, ROOT, clean_environment

#: Says the task, then "go on", over a bare socket, which starts far sooner than any HTTP client.
_TALKER = """
import json, os, socket, sys
_, _, address, path = os.environ["ANTHROPIC_BASE_URL"].split("/", 3)
host, port = address.split(":")
messages = []
for words in (sys.argv[1], "go on"):
    messages.append({"role": "user", "content": words})
    body = json.dumps({"model": "claude-sonnet-4-5", "max_tokens": 99, "messages": messages})
    with socket.create_connection((host, port)) as line:
        head = f"POST /{path}/v1/messages HTTP/1.0\\r\\nx-api-key: dummy\\r\\n"
        line.sendall(f"{head}Content-Length: {len(body)}\\r\\n\\r\\n{body}".encode())
        answer = json.loads(line.makefile("rb").read().partition(b"\\r\\n\\r\\n")[2])
    print(answer)
    messages.append({"role": "assistant", "content": answer["content"]})
sys.exit(answer["content"][0]["text"] != "right")
"""


def python(source):
    return [sys.executable, "-S", "-c", source, "{task}"]


TALKER = python(_TALKER)


def said(message):
    """Its words, which a cache marker may have turned from a string into a block."""
    content = message["content"]
    return content if isinstance(content, str) else content[0].get("text")


class Comparison:
    def __init__(self, url, folder):
        self.url = url
        self.folder = folder
        self.out = folder / "comparison"
        self.processes = []

    def tasks(self, *tasks):
        (self.folder / "tasks.txt").write_text("\n".join(tasks))

    async def start(self, *flags, command=TALKER):
        fixed = ("--tasks", "tasks.txt", "--upstream", self.url, "--state-dir", "state")
        environment = clean_environment(ANTHROPIC_API_KEY=KEY, PYTHONPATH=str(ROOT))
        process = await asyncio.create_subprocess_exec(
            *(*COMMAND, "compare", *fixed, *map(str, flags), "--", *command),
            cwd=self.folder,
            env=environment,
            stdout=PIPE,
            stderr=PIPE,
        )
        self.processes.append(process)
        return process

    async def run(self, *flags, command=TALKER):
        return await ended(await self.start(*flags, command=command))

    def results(self):
        path = self.out / "results.jsonl"
        return [*map(json.loads, path.read_bytes().split(b"\n")[:-1])] if path.exists() else []

    async def close(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()


async def ended(process):
    out, err = await asyncio.wait_for(process.communicate(), 120)
    assert b"Traceback" not in err, err.decode()
    return SimpleNamespace(status=process.returncode, out=out.decode(), err=err.decode())

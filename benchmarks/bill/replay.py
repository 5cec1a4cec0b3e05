"""Play an app's side of some conversations, directly or through a real proxy, and get the bill."""

import asyncio
import json
import os
import re
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from benchmarks.bill.cache import LIFE_SECONDS
from benchmarks.bill.conversation import Conversation, Json
from benchmarks.bill.upstream import MODEL, Upstream, listening

_COMMAND = (sys.executable, "-m", "proxy")
_ENVIRONMENT = {"PATH": os.defpath, "PYTHONPATH": str(Path(__file__).parents[2])}
_HEADERS = {"x-api-key": "sk-dummy-for-a-simulated-bill", "anthropic-version": "2023-06-01"}


class Failed(Exception):
    """The replay went wrong, so its bill would mean nothing."""


@dataclass(frozen=True)
class App:
    #: Its system prompt ends with a time, which differs in each request.
    clock: bool = False
    #: It marks the end of its system prompt and of its messages for the cache.
    markers: bool = False

    def request(self, conversation: Conversation, messages: list[Json], second: int) -> Json:
        prompt = conversation.system
        if self.clock:
            prompt += f"\n\nIt is now {datetime(2026, 1, 1) + timedelta(seconds=second)}."
        system = [{"type": "text", "text": prompt}] if prompt else []
        if self.markers:
            system = _marked(system)
            messages = [
                *messages[:-1],
                messages[-1] | {"content": _marked(messages[-1]["content"])},
            ]
        fields = {"system": system, "tools": conversation.tools, "messages": messages}
        return {"model": MODEL, "max_tokens": 4096, **fields}


@dataclass(frozen=True)
class Bill:
    #: By the upstream's own count.
    dollars: float
    #: What `think-proxy stats --json` says of the same traffic. Empty without a proxy.
    stats: Json


@dataclass(frozen=True)
class Replay:
    conversations: list[Conversation]
    #: The cache expires between conversations, so they don't share a cached system prompt.
    cold: bool = False

    async def directly(self, app: App) -> Bill:
        async with listening() as upstream:
            await self._play(app, upstream, upstream.url)
        return Bill(upstream.dollars, {})

    async def through_proxy(self, app: App, cache: bool) -> Bill:
        with TemporaryDirectory() as state_dir:
            async with listening() as upstream, _proxy(upstream.url, state_dir, cache) as url:
                await self._play(app, upstream, url)
            command = [*_COMMAND, "stats", "--json", "--state-dir", state_dir]
            stats = json.loads(subprocess.check_output(command, env=_ENVIRONMENT))
        return Bill(upstream.dollars, stats)

    async def _play(self, app: App, upstream: Upstream, url: str) -> None:
        seconds = count()
        async with aiohttp.ClientSession(url, headers=_HEADERS) as session:
            for conversation in self.conversations:
                upstream.cache.now += LIFE_SECONDS if self.cold else 0
                for messages, reply in conversation.turns():
                    upstream.reply = reply["content"]
                    request = app.request(conversation, messages, next(seconds))
                    async with session.post("/v1/messages", json=request) as response:
                        got = await response.json()
                    if got.get("content") != reply["content"]:
                        raise Failed(f"{conversation.name}: not the recorded reply: {got}")
                    # A proxy that lost earlier thoughts would look cheaper than it is.
                    if url != upstream.url and upstream.thoughts_seen != _results(messages):
                        raise Failed(f"{conversation.name}: a thought did not reach the model")


@asynccontextmanager
async def _proxy(upstream_url: str, state_dir: str, cache: bool) -> AsyncIterator[str]:
    flags = ["--port", "0", "--admin-port", "0", "--upstream", upstream_url]
    flags += ["--state-dir", state_dir, "--policy", "airline", "--cache" if cache else "--no-cache"]
    process = await asyncio.create_subprocess_exec(
        *_COMMAND, "serve", *flags, env=_ENVIRONMENT, stdout=subprocess.PIPE
    )
    try:
        assert process.stdout
        banner = await asyncio.wait_for(process.stdout.read(4096), 60)
        if not (found := re.search(r"listening on +(http://[^/\s]+)", banner.decode())):
            raise Failed("the proxy did not start")
        yield found[1]
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


def _marked(blocks: list[Json]) -> list[Json]:
    return blocks[:-1] + [block | {"cache_control": {"type": "ephemeral"}} for block in blocks[-1:]]


def _results(messages: list[Json]) -> int:
    """How many messages bring tool results."""
    return sum(message["content"][0]["type"] == "tool_result" for message in messages)

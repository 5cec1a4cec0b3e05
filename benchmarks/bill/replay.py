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
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from benchmarks.bill.cache import LIFE_SECONDS
from benchmarks.bill.conversation import Conversation, Json
from benchmarks.bill.upstream import MODEL, Upstream, listening

_COMMAND = (sys.executable, "-m", "proxy")
_ENVIRONMENT = {"PATH": os.defpath, "PYTHONPATH": str(Path(__file__).parents[2])}
_HEADERS = {"x-api-key": "sk-dummy-for-a-simulated-bill", "anthropic-version": "2023-06-01"}
_CHANGING = ("book_", "cancel_", "change_", "exchange_", "modify_", "return_", "send_", "update_")
_SAY = "Look up the customer's membership, and charge for exactly the bags above the allowance."


class Failed(Exception):
    """The replay went wrong, so its bill would mean nothing."""


@dataclass(frozen=True)
class App:
    #: Its system prompt ends with a time, which differs in each request.
    clock: bool = False
    #: It marks the end of its system prompt and of its messages for the cache.
    markers: bool = False
    #: What it waits ten minutes for: nothing, each of its `customer`'s messages, or `everything`.
    waits_for: str = ""
    #: The proxy's mode. In `native`, the scripted model does not think, so a turn has one round.
    think: str = "tool"

    def pause_before(self, message: Json) -> float:
        from_customer = message["content"][0]["type"] != "tool_result"
        waits = self.waits_for == "everything" or (self.waits_for and from_customer)
        return 600 if waits else 0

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
class Guarding:
    """Guards with thinking off. They cover the tools that change something."""

    #: Of this many such calls, the model gets one wrong at first. 0 for none.
    wrong_one_in: int = 0
    #: A judge is asked about each call that has passed.
    asks: bool = False

    def rules(self, tools: list[Json]) -> str:
        covered = json.dumps([tool["name"] for tool in tools if _changes(tool)])
        shared = f'tools = {covered}\nsay = "{_SAY}"\n'
        rules = f'[[guard]]\nname = "rule"\nrequire = "input.all(key, key != \'wrong\')"\n{shared}'
        judge = f'[[guard]]\nname = "judge"\nask = "Did the customer agree to this?"\n{shared}'
        return rules + judge if self.asks else rules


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
        flags = ["--policy", "airline", "--think", app.think]
        return await self._served(app, flags if cache else [*flags, "--no-cache"])

    async def guarded(self, app: App, guarding: Guarding) -> Bill:
        with TemporaryDirectory() as folder:
            (file := Path(folder, "guards.toml")).write_text(
                guarding.rules(self.conversations[0].tools)
            )
            return await self._served(app, ["--think", "off", "--guards", str(file)], guarding)

    @property
    def can_be_guarded(self) -> bool:
        return any(map(_changes, self.conversations[0].tools))

    async def _served(self, app: App, flags: list[str], guarding: Guarding | None = None) -> Bill:
        with TemporaryDirectory() as state_dir:
            async with listening() as upstream, _proxy(upstream.url, state_dir, flags) as url:
                await self._play(app, upstream, url, guarding)
            command = [*_COMMAND, "stats", "--json", "--state-dir", state_dir]
            stats = json.loads(subprocess.check_output(command, env=_ENVIRONMENT))
        logged = stats["total"]["dollars"]
        if logged is None or not isclose(logged, upstream.dollars, abs_tol=1e-6):
            raise Failed(f"the upstream billed ${upstream.dollars}, but `stats` says ${logged}")
        return Bill(upstream.dollars, stats)

    async def _play(
        self, app: App, upstream: Upstream, url: str, guarding: Guarding | None = None
    ) -> None:
        seconds, changes = count(), count(1)
        thinks = url != upstream.url and not guarding and app.think == "tool"
        one_in = guarding.wrong_one_in if guarding else 0
        async with aiohttp.ClientSession(url, headers=_HEADERS) as session:
            for conversation in self.conversations:
                upstream.cache.now += LIFE_SECONDS if self.cold else 0
                mistakes = 0
                for messages, reply in conversation.turns():
                    upstream.cache.now += app.pause_before(messages[-1])
                    upstream.reply = reply["content"]
                    if one_in and any(map(_changes, upstream.reply)) and not next(changes) % one_in:
                        upstream.mistake = _with_mistakes(upstream.reply)
                        mistakes += len([block for block in upstream.mistake if "input" in block])
                    request = app.request(conversation, messages, next(seconds))
                    async with session.post("/v1/messages", json=request) as response:
                        got = await response.json()
                    if got.get("content") != reply["content"]:
                        raise Failed(f"{conversation.name}: not the recorded reply: {got}")
                    # A proxy that lost earlier thoughts would look cheaper than it is.
                    if thinks and upstream.thoughts_seen != _results(messages):
                        raise Failed(f"{conversation.name}: a thought did not reach the model")
                    if upstream.errors_seen != mistakes:
                        raise Failed(f"{conversation.name}: a stop did not reach the model")


@asynccontextmanager
async def _proxy(upstream_url: str, state_dir: str, more: list[str]) -> AsyncIterator[str]:
    flags = ["--port", "0", "--admin-port", "0", "--upstream", upstream_url]
    flags += ["--state-dir", state_dir, *more]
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


def _changes(tool_or_block: Json) -> bool:
    return str(tool_or_block.get("name")).startswith(_CHANGING)


def _with_mistakes(blocks: list[Json]) -> list[Json]:
    """The same reply, with calls that the guard stops."""
    return [
        block | {"id": f"{block['id']}_wrong", "input": block["input"] | {"wrong": True}}
        if block["type"] == "tool_use"
        else block
        for block in blocks
    ]


def _marked(blocks: list[Json]) -> list[Json]:
    return blocks[:-1] + [block | {"cache_control": {"type": "ephemeral"}} for block in blocks[-1:]]


def _results(messages: list[Json]) -> int:
    """How many messages bring tool results."""
    return sum(message["content"][0]["type"] == "tool_result" for message in messages)

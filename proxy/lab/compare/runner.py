"""Run the user's command through a private proxy, and leave none of its processes behind.

Each attempt gets a route of its own, under a random key in its base URL. The route's
`conversation` tells whose turn a log line is, and keeps one trial's thoughts out of another that
says the same words. All these routes share one name, so `stats` has a row for each arm.
"""

import asyncio
import os
import re
import secrets
import shutil
import signal
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import pairwise
from subprocess import DEVNULL
from time import monotonic
from typing import IO

from proxy.config import Config
from proxy.core.policy.routes import DEFAULT, Route
from proxy.core.turn.entry import ThoughtEntry, TurnEntry
from proxy.engine.aliases import suffix
from proxy.engine.outbox import Listener
from proxy.errors import UserError
from proxy.lab.compare.folder import Folder
from proxy.lab.compare.jobs import Job
from proxy.lab.compare.trial import (
    Ending,
    Result,
    Spending,
    how_it_ended,
    spending_of_turn,
    usage_of,
)
from proxy.prices import Prices
from proxy.server import Services
from proxy.server.serving import listen, running, url_of

ROUTE = "compare"

_SLOT = "{task}"
_SHELL = re.compile(r"(.*/)?(ba|da|z|k|a|fi)?sh")
_GRACE_SECONDS = 3


@dataclass(frozen=True)
class Terms:
    command: Sequence[str]
    #: The settings that every arm shares.
    route: Route
    #: The command's variables, for a base URL.
    environment: Callable[[str], dict[str, str]]
    parallel: int
    timeout: float
    budget: int | None
    #: Give up after this many attempts in a row that don't count.
    patience: int


@dataclass
class Heard:
    """What the proxy has told of one attempt."""

    thoughts: list[ThoughtEntry] = field(default_factory=list)
    entries: list[TurnEntry] = field(default_factory=list)
    cost: Spending = field(default_factory=Spending)

    @property
    def turns(self) -> list[TurnEntry]:
        """Oldest first. `redact` can swap them on their way here."""
        return sorted(self.entries, key=lambda entry: entry.ts)


class Runner(Listener):
    """`told` hears of each attempt that has ended."""

    def __init__(self, terms: Terms, folder: Folder, told: Callable[[Result, Heard], None]) -> None:
        self._terms = terms
        self._folder = folder
        self._told = told
        self._routes = {DEFAULT: replace(terms.route, think="off", models=())}
        #: By the suffix of a trial's label, since `redact` may change the label itself.
        self._heard: dict[str, Heard] = {}
        self._prices = Prices()
        self._halt = asyncio.Event()
        self._streak = 0
        #: Why the run stopped short, if it did.
        self.stopped = ""

    async def run(self, jobs: Sequence[Job], config: Config, warn: Callable[[str], None]) -> None:
        queue = deque(jobs)
        self._prices = Prices(config.prices)
        self._prices.find("claude", datetime.now(UTC))  # the first look-up is slow: not in a turn
        self._check_budget()
        config = replace(config, routes=self._routes, file=None)
        with listen("127.0.0.1", 0) as listener:
            url = url_of(listener)
            async with running(config, listener, warn, [self]) as proxy:
                count = min(self._terms.parallel, len(queue))
                workers = (self._work(queue, url, proxy.services) for _ in range(count))
                for error in await asyncio.gather(*workers, return_exceptions=True):
                    if error:
                        raise error

    def halt(self, reason: str) -> None:
        """End the trials that are running. They leave no result, so a later run repeats them."""
        self.stopped = self.stopped or reason
        self._halt.set()

    def thought(self, entry: ThoughtEntry) -> None:
        if heard := self._heard.get(suffix(entry.conversation or "")):
            heard.thoughts.append(entry)

    def turn(self, entry: TurnEntry) -> None:
        cost = spending_of_turn(entry, self._prices)
        if heard := self._heard.get(suffix(entry.conversation or "")):
            heard.entries.append(entry)
            heard.cost += cost
        self._folder.spend(cost)
        self._check_budget()

    def _check_budget(self) -> None:
        if (budget := self._terms.budget) and self._folder.spent.tokens >= budget:
            self.halt(f"the budget of {budget:,} tokens is spent. Raise --budget to go on.")

    async def _work(self, queue: deque[Job], url: str, services: Services) -> None:
        try:
            while queue and not self.stopped:
                await self._attempt(queue.popleft(), url, services)
        except BaseException:
            self.halt("an error")
            raise

    def _record(self, result: Result, heard: Heard) -> None:
        self._folder.add(result)
        self._told(result, heard)
        self._streak = self._streak + 1 if result.success is None else 0
        if self._streak >= self._terms.patience:
            self.halt(
                f"{self._streak} trials in a row could not be counted. The last, whose output is "
                f"in {self._folder.path / result.output}: {result.reason}"
            )

    async def _attempt(self, job: Job, url: str, services: Services) -> None:
        key, arm = secrets.token_hex(6), job.arm
        label = f"{' '.join(job.task.split())[:40]} {arm.name} #{job.trial} {key}"
        heard = self._heard[suffix(label)] = Heard()
        self._routes[key] = replace(
            self._routes[DEFAULT],
            name=ROUTE,
            conversation=label,
            think=arm.think,
            policy=arm.policy,
            locked=True,
        )
        environment = self._terms.environment(f"{url}/r/{key}")
        environment |= {"THINK_PROXY_ARM": arm.name, "THINK_PROXY_TRIAL": str(job.trial)}
        output, began = f"output/{key}.txt", monotonic()
        ending: Ending
        reason: str | None
        with self._folder.create(output) as file:
            try:
                child = await _start(self._terms.command, job.task, environment, file)
            except OSError as error:
                ending, reason = "infrastructure_error", f"the command did not start: {error}"
                seconds = 0.0
            else:
                async with _ended_afterwards(child):
                    status = await self._wait(child)
                    seconds = monotonic() - began
                    del self._routes[key]
                    # A supervisor's signal may reach the command as well as this process.
                    if self._halt.is_set() and (status is None or status < 0):
                        return
                await _until_logged(services, label)
                ending, reason = how_it_ended(status, heard.turns)
        del self._heard[suffix(label)]
        turns = heard.turns
        usage = usage_of(turns)
        result = Result(
            task=job.task,
            arm=arm.name,
            trial=job.trial,
            success={"success": True, "failure": False}.get(ending),
            outcome=ending,
            reason=reason,
            tokens=sum(usage.values()),
            seconds=round(seconds, 3),
            usage=usage,
            turns=len(turns),
            thoughts=sum(turn.thoughts for turn in turns),
            notes=tuple(dict.fromkeys(note for turn in turns for note in turn.notes)),
            policy_version=arm.policy_version,
            conversation=label,
            output=output,
            cost=heard.cost,
            cache=self._terms.route.cache is not False,
        )
        self._record(result, heard)

    async def _wait(self, child: asyncio.subprocess.Process) -> int | None:
        """The exit status, or None at the timeout or a halt."""
        waits = [asyncio.create_task(child.wait()), asyncio.create_task(self._halt.wait())]
        await asyncio.wait(waits, timeout=self._terms.timeout, return_when="FIRST_COMPLETED")
        for wait in waits:
            wait.cancel()
        return child.returncode


async def _until_logged(services: Services, label: str) -> None:
    """A turn that the command left open is logged a moment after the command ends."""
    traffic = services.traffic
    with suppress(TimeoutError):
        async with asyncio.timeout(5):
            while any(each.journal.entry.conversation == label for each in traffic.exchanges):
                await asyncio.sleep(0.01)
    await services.outbox.caught_up()  # `redact` may still be at work on the last turn


def check_command(command: Sequence[str], name: str) -> None:
    if not any(_SLOT in word for word in command):
        raise UserError(
            "end with the command to run, and put {task} where the task goes: "
            f"think-proxy {name} --tasks FILE -- python agent.py {_SLOT}"
        )
    if _SLOT not in command[0] and not shutil.which(command[0]):
        raise UserError(
            f"cannot run {command[0]!r}: no such program, or it is not executable. "
            "Give the program and each argument as a word of its own."
        )
    shell = script_next = False
    for before, word in pairwise(command):
        shell = shell or bool(_SHELL.fullmatch(before))
        script_next = script_next or (shell and bool(re.fullmatch(r"-[a-z]*c[a-z]*", before)))
        if (
            not script_next
            or word.startswith(("-", "+"))
            or re.fullmatch(r"[-+][a-z]*[oO]", before)
        ):
            continue  # an option of the shell's, or its value
        shell = script_next = False
        if _SLOT in word:
            raise UserError(
                "{task} stands in a shell's script, where a task's text would run as code. "
                """Pass it as an argument: sh -c 'agent "$1"' sh {task}"""
            )


async def _start(
    command: Sequence[str], task: str, environment: Mapping[str, str], output: IO[bytes]
) -> asyncio.subprocess.Process:
    """In a session of its own, so that Ctrl-C is never mistaken for the task's failure."""
    return await asyncio.create_subprocess_exec(
        *(os.fsencode(word).replace(_SLOT.encode(), task.encode()) for word in command),
        env=environment,
        stdin=DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


@asynccontextmanager
async def _ended_afterwards(child: asyncio.subprocess.Process) -> AsyncIterator[None]:
    """Leaving the block ends the command and all that it started."""
    try:
        yield
    finally:
        _signal(child, signal.SIGTERM)
        deadline = monotonic() + _GRACE_SECONDS
        while _signal(child, 0) and monotonic() < deadline:
            await asyncio.sleep(0.02)
        _signal(child, signal.SIGKILL)
        await child.wait()


def _signal(child: asyncio.subprocess.Process, number: int) -> bool:
    """Returns whether any process of the command's group was left to take it."""
    with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of zombies
        os.killpg(child.pid, number)
        return True
    return False

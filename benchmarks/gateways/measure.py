"""Take the figures."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from random import Random
from time import perf_counter

from benchmarks.gateways import kernel
from benchmarks.gateways.caller import Caller, calling
from benchmarks.gateways.checks import Failed
from benchmarks.gateways.contestants import HIDING, LABELS, REWRITING, THIRD_PARTY, started
from benchmarks.gateways.figures import Figures, Slice
from benchmarks.gateways.workloads import TIMED, Call, Workload, workload

OTHERS = ("start", "open", "stall")
HELD = ("held-small", "held-agent")
HUGE = ("huge-history", "huge-message")
#: Streams that are watched while a huge request passes.
WATCHED = 4


@dataclass
class Bench:
    names: list[str]
    upstream: str
    scratch: Path
    figures: Figures

    async def run(self, chosen: list[str], deadline: float) -> None:
        """No round begins that would end after the deadline, so rounds come last."""
        async with self._fresh("direct") as direct:
            await direct.prepare(workload("small"))
        for name, step in zip(OTHERS, (self.start_up, self.open_streams, self.stalls), strict=True):
            if name in chosen:
                await step()
                print(f"{name} is done", file=sys.stderr)
        if timed := [name for name in TIMED if name in chosen]:
            await self.rounds(timed, deadline)

    async def start_up(self) -> None:
        """From launch to the first right reply, and the memory once that is done."""
        small, figures = workload("small"), self.figures
        for _ in range(figures.size.repeats):
            for name in self._without("direct"):
                async with self._fresh(name) as caller:
                    with self._cell("start", caller):
                        await caller.turn(small)
                        seconds = perf_counter() - caller.gateway.launched
                        await _settled(caller)
                        figures.start_seconds[name].append(seconds)
                        memory = kernel.resident_bytes(caller.gateway.pids())
                        figures.idle_bytes[name].append(memory)

    async def rounds(self, chosen: list[str], deadline: float) -> None:
        """Every round runs each workload on all contestants, in a new order."""
        figures, size, rng = self.figures, self.figures.size, Random(0)
        async with AsyncExitStack() as stack:
            callers = [await stack.enter_async_context(self._fresh(name)) for name in self.names]
            entries = {
                load: [each for each in callers if _takes_part(each.name, load)] for load in chosen
            }
            for load in chosen:
                for caller in entries[load]:
                    with self._cell(load, caller):
                        await caller.prepare(self._workload(load))
                        await caller.verify(workload(load))
                        await _slice(caller, workload(load), 1, size.seconds)  # to warm up
            for number in range(size.rounds):
                began = perf_counter()
                for load in chosen:
                    for caller in rng.sample(entries[load], len(entries[load])):
                        for table, width in ((figures.alone, 1), (figures.loaded, size.callers)):
                            with self._cell(load, caller):
                                taken = await _slice(caller, workload(load), width, size.seconds)
                                table[load, caller.name].append(taken)
                print(f"round {number + 1} of {size.rounds} is done", file=sys.stderr)
                if 2 * perf_counter() - began > deadline:
                    break

    async def open_streams(self) -> None:
        """In a fresh process each time, since a used heap has room that would hide the growth."""
        count = self.figures.size.streams
        for load in HELD:
            held = self._workload(load)
            for name in self._without("direct", "litellm"):
                if held.earlier and name == "on":
                    async with self._fresh(name) as caller:
                        await caller.prepare(held)
                async with self._fresh(name) as caller:
                    await caller.prepare(Workload(held.scripts, [], []))
                    with self._cell(load, caller):
                        growth = await _growth(caller, caller.calls(held)[0], count)
                        self.figures.stream_bytes[load, name] = growth

    async def stalls(self) -> None:
        """The longest silence on streams that tick steadily, while one huge request passes."""
        ticking = workload("ticking")
        for name in self._without(*REWRITING):  # the check finds the ticks by their bytes
            async with self._fresh(name) as caller:
                await caller.prepare(ticking)
                for load in HUGE:
                    await caller.prepare(self._workload(load))
                    for _ in range(self.figures.size.repeats):
                        with self._cell(load, caller):
                            stall = await _stall(caller, ticking.plain[0], workload(load))
                            self.figures.stall_seconds[load, name].append(stall)
                    if name == "on":
                        await caller.verify(workload(load))

    def _without(self, *names: str) -> list[str]:
        """The optional features are measured for time and CPU only."""
        return [name for name in self.names if name not in (*names, *HIDING[1:])]

    def _workload(self, name: str) -> Workload:
        self.figures.request_bytes[name] = workload(name).hiding[0].size
        gc.freeze()  # a collection that walked these histories would count as a gateway's delay
        return workload(name)

    @contextmanager
    def _cell(self, load: str, caller: Caller) -> Iterator[None]:
        """Check the replies that the block got. A third party's wrong one only marks this cell."""
        try:
            yield
            caller.check()
        except Failed as error:
            if caller.name not in THIRD_PARTY:
                raise
            self.figures.wrong.setdefault((load, caller.name), str(error))

    @asynccontextmanager
    async def _fresh(self, name: str) -> AsyncIterator[Caller]:
        async with (
            started(name, self.upstream, self.scratch) as gateway,
            calling(gateway, self.upstream) as caller,
        ):
            yield caller
            caller.check()
            self.figures.checked += caller.checked


def _takes_part(name: str, load: str) -> bool:
    if name in HIDING[1:]:
        return load in ("small", "stream", "agent", "think")
    return (load, name) != ("long", "litellm")


async def _slice(caller: Caller, load: Workload, width: int, seconds: float) -> Slice:
    latencies = []

    async def keep_calling(until: float) -> None:
        while True:
            sent = perf_counter()
            await caller.turn(load)
            latencies.append((now := perf_counter()) - sent)
            if now >= until:
                return

    # Off the clock: open the connections, and wake a process that has stood idle for a round.
    await asyncio.gather(*[caller.turn(workload("small")) for _ in range(width)])
    before, began = await _settled(caller), perf_counter()
    await asyncio.gather(*[keep_calling(began + seconds) for _ in range(width)])
    elapsed = perf_counter() - began
    cpu = await _settled(caller) - before
    return Slice(latencies, elapsed, cpu)


async def _settled(caller: Caller) -> float:
    """The gateway's CPU time, once the work that it does after a reply is over."""
    pids = caller.gateway.pids()
    used = kernel.cpu_seconds(pids)
    for _ in range(100):
        await asyncio.sleep(0.005)
        earlier, used = used, kernel.cpu_seconds(pids)
        if used - earlier < 0.0001:
            break
    return used


@asynccontextmanager
async def _streams(
    caller: Caller, call: Call
) -> AsyncIterator[Callable[[], Awaitable[list[float]]]]:
    """Gives a function that opens a held stream, and returns the growing list of its arrivals."""
    tasks = []

    async def open_one() -> list[float]:
        arrivals: list[float] = []
        flowing = asyncio.get_running_loop().create_future()

        def on_data(data: bytes) -> None:
            arrivals.append(perf_counter())
            if not flowing.done() and b"text_delta" in data:
                flowing.set_result(None)

        tasks.append(task := asyncio.create_task(caller.send(call, on_data)))
        await asyncio.wait([task, flowing], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
            caller.check()
            raise Failed(f"{LABELS[caller.name]}: a stream ended while it was held open")
        return arrivals

    try:
        yield open_one
        await caller.control("/release")
        await asyncio.gather(*tasks)
        caller.check()
    finally:
        for task in tasks:
            task.cancel()


async def _growth(caller: Caller, call: Call, count: int) -> float:
    """Of resident memory, for each stream that is held open."""
    sizes = []
    async with _streams(caller, call) as open_one:
        # The first ones pay for what is done once, and fill any room in the heap.
        for batch in (count // 4, count):
            for _ in range(batch):
                await open_one()
            await _settled(caller)
            sizes.append(kernel.resident_bytes(caller.gateway.pids()))
    return (sizes[1] - sizes[0]) / count


async def _stall(caller: Caller, ticking: Call, huge: Workload) -> float:
    async with _streams(caller, ticking) as open_one:
        watched = [await open_one() for _ in range(WATCHED)]
        began = perf_counter()
        await caller.turn(huge)
        await asyncio.sleep(0.05)  # freeing the request can stall them too
    return max(b - a for arrivals in watched for a, b in pairwise(arrivals) if b > began)

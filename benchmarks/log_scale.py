"""How the log's readers do on a million lines: `python benchmarks/log_scale.py [FOLDER]`.

The lines have content, and take about 1.5 GB with their index. A FOLDER keeps them for the next
run. Set LOG_LINES to a multiple of 10,000 for another size. It exits with 1 if a target is missed.
"""

import asyncio
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from hashlib import sha256
from pathlib import Path
from statistics import median

import orjson
from aiohttp import ClientSession

from proxy.cli.process import tune
from proxy.log.files import LIVE, log_files
from proxy.server.serving import listen, url_of
from proxy.telemetry.metrics import Metrics
from proxy.viewer.app import running

LINES = int(os.environ.get("LOG_LINES", 1_000_000))
RUNS = 5
TOKEN = "bench"
#: Seconds: for `stats` and the overview once the log is indexed, and for a pause of the event loop.
INDEXED_TARGET, PAUSE_TARGET = 2, 0.02
FILE_BYTES = 128 << 20
THOUGHT = "Rule: a basic economy fare is refunded only with insurance. Check the booking. " * 5
RESULT = '{"flight": "HAT101", "date": "2026-05-20", "cabin": "economy", "price": 174}, ' * 6
REPLY = "I have your booking, and the fare's rules allow a refund to the card that paid. " * 3
#: This many conversations go on at once, each for eight turns.
AT_ONCE = 50
OFFLINE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
#: Runs the command, then prints its own peak memory. `ru_maxrss` would count the parent's too.
MEASURED = """
import sys
from proxy.cli import main
status = main()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
sys.exit(status)
"""


def conversation(turn: int) -> int:
    return turn // (8 * AT_ONCE) * AT_ONCE + turn % AT_ONCE


def content(turn: int) -> dict:
    """A conversation has its code in its first turn only, and "voucher" in its last."""
    step = turn // AT_ONCE % 8
    words = {0: f"My booking is RES{conversation(turn):06}.", 7: "Is there a voucher?"}
    result = {"type": "tool_result", "role": "user", "name": "get_reservation", "text": RESULT}
    call = {"type": "tool_call", "round": 2, "name": "cancel_reservation", "text": '{"id":"A1"}'}
    return {
        "user_id": None,
        "input": [result, {"type": "text", "role": "user", "text": words.get(step, "Go on.")}],
        "output": [{"type": "text", "round": 2, "text": REPLY}, call],
    }


def link(turn: int) -> dict:
    def digest(what: str, number: int) -> str:
        return sha256(f"{what} {number}".encode()).hexdigest()[:16]

    follows = digest("reply", turn - AT_ONCE) if turn // AT_ONCE % 8 else None
    return {"follows": follows, "request": digest("request", turn), "reply": digest("reply", turn)}


def grow(state_dir: Path, turns: range) -> None:
    """Add a thought line and a turn line for each turn, rotating as the proxy does."""
    usage = {"input_tokens": 90, "output_tokens": 200, "cache_read_input_tokens": 4000}
    thought = {"round": 1, "source": "tool", "thought": THOUGHT, "content_follows": True}
    detail = {"request_id": "req_" + "0" * 24, "usage": usage, "stop_reason": "tool_use", "ms": 900}
    turn = {
        "mode": "tool",
        "policy_version": "0a1b2c3d",
        "rounds": 2,
        "hidden_rounds": 1,
        "thoughts": 1,
        "usage": {kind: 2 * tokens for kind, tokens in usage.items()},
        "hidden_usage": usage,
        "round_details": [detail | {"hidden": True}, detail | {"hidden": False}],
        "tool_results": ["get_reservation"],
        "tool_calls": ["cancel_reservation"],
        "stop_reason": "tool_use",
        "timings": {"total_ms": 1801, "hidden_ms": 900, "added_ms": 1},
    }
    live, start = state_dir / LIVE, datetime(2026, 1, 1, tzinfo=UTC)
    for first in turns[::1000]:
        if live.exists() and live.stat().st_size > FILE_BYTES:
            live.rename(state_dir / f"thoughts-20260101T{first:012}.jsonl")
        with live.open("ab") as file:
            for n in range(first, first + 1000):
                common = {
                    "v": 1,
                    "ts": start + timedelta(seconds=n),
                    "id": f"{n:024x}",
                    "conversation": f"trip-{conversation(n)}",
                    "named": True,
                    "link": link(n),
                    "route": f"r{conversation(n) % 3}",
                    "policy": "airline",
                    "model": "claude-sonnet-4-6",
                }
                lines = (
                    {"event": "thought"} | common | thought,
                    {"event": "turn"} | common | turn | {"content": content(n)},
                )
                file.writelines(orjson.dumps(line) + b"\n" for line in lines)


def command(state_dir: Path, *args: str) -> tuple[float, float, bytes]:
    """The seconds, peak megabytes and output of a whole command."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *args, "--state-dir", str(state_dir)],
        env={},
        capture_output=True,
        check=True,
        timeout=600,
    )
    return time.perf_counter() - began, int(done.stderr) / 1024, done.stdout


def stats(state_dir: Path, turns: int, *filters: str) -> float:
    results = [command(state_dir, "stats", "--json", *filters) for _ in range(RUNS)]
    assert all(orjson.loads(output)["total"]["turns"] == turns for *_, output in results)
    name = " ".join(["stats", *filters])
    megabytes = max(megabytes for _, megabytes, _ in results)
    return report(f"{name}, in {megabytes:.0f} MB", [seconds for seconds, *_ in results])


def report(name: str, times: list[float]) -> float:
    print(f"{name}: median {median(times):.3f} s, slowest of {len(times)} {max(times):.3f} s")
    return median(times)


class Timer:
    """The admin listener runs on this event loop, as it does on the proxy's."""

    def __init__(self) -> None:
        self.longest_pause = 0.0

    async def time(self, name: str, work: Callable[[], Awaitable[object]], runs: int = 1) -> float:
        times: list[float] = []
        pauses = [0.0]
        ticker = asyncio.create_task(self._tick(pauses))
        for _ in range(runs):
            began = time.perf_counter()
            await work()
            times.append(time.perf_counter() - began)
        ticker.cancel()
        seconds = report(f"viewer, {name}", times)
        print(f"    the event loop's longest 1 ms sleep: {max(pauses) * 1000:.0f} ms")
        self.longest_pause = max(self.longest_pause, *pauses)
        return seconds

    @staticmethod
    async def _tick(pauses: list[float]) -> None:
        while True:
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            pauses.append(time.perf_counter() - began)


class Viewer:
    """Asks what the page asks, and checks the answers."""

    def __init__(self, client: ClientSession, url: str) -> None:
        self.client = client
        self.url = url

    async def get(self, path: str, **params: str) -> dict:
        return await (await self.client.get(f"{self.url}/api/{path}", params=params)).json()

    async def first_page(self) -> None:
        newest = (await self.get("conversations"))["rows"][0]["name"]
        assert (await self.get("log", conversation=newest, figures="1"))["records"]

    async def timeline(self) -> None:
        page = await self.get("log", conversation="trip-7", branch="", figures="1")
        assert len(page["records"]) == 16

    async def search(self, words: str, expected: list[str]) -> None:
        page = await self.get("conversations", q=words)
        rows = page["rows"]
        while page["more"]:
            page = await self.get(
                "conversations", q=words, before=page["cursor"], word=page["word"]
            )
            rows += page["rows"]
        assert [row["name"] for row in rows] == expected

    async def overview(self) -> None:
        while (answer := await self.get("overview"))["progress"] < 1:
            pass
        assert answer["total"]["turns"] == LINES // 2
        assert answer["total"]["dollars_unknown"] == 0


@asynccontextmanager
async def restarted(state_dir: Path) -> AsyncIterator[Viewer]:
    """A new admin listener, whose child process has yet to start."""
    listener, headers = listen("127.0.0.1", 0), {"Authorization": f"Bearer {TOKEN}"}
    async with (
        running(listener, state_dir, Metrics(), TOKEN),
        ClientSession(headers=headers) as client,
    ):
        yield Viewer(client, url_of(listener))


async def viewer(state_dir: Path) -> bool:
    """Whether the targets are met."""
    tune()  # as `serve` does
    timer = Timer()
    delete_indexes(state_dir)
    async with restarted(state_dir) as page:
        await timer.time("first page of data, with no index", page.first_page)
        await timer.time("overview, while the index is built", page.overview)
    async with restarted(state_dir) as page:
        overview = await timer.time("overview, first load after a restart", page.overview)
        await timer.time("overview, later loads", page.overview, RUNS)
        first = await timer.time("first page of data", page.first_page, RUNS)
        await timer.time("the timeline of an old conversation", page.timeline, RUNS)
        await timer.time("the count of conversations", partial(page.get, "count"))
        await timer.time("a search that finds nothing", partial(page.search, "nowhere", []))
        across = partial(page.search, "voucher RES000007", ["trip-7"])
        await timer.time("a search across the turns of an old conversation", across)
        await timer.time(
            "a filter that finds nothing", partial(page.get, "conversations", trouble="any")
        )
        if chromium := shutil.which("chromium"):
            times = await drawn(chromium, f"{page.url}/?token={TOKEN}", ".thought")
            report("viewer, first page drawn in Chromium", times)
            times = await drawn(chromium, f"{page.url}/?token={TOKEN}#view=overview", "#charts svg")
            report("viewer, overview drawn in Chromium", times)
    return first < 0.5 and overview < INDEXED_TARGET and timer.longest_pause < PAUSE_TARGET


async def drawn(chromium: str, url: str, selector: str) -> list[float]:
    """Seconds from navigating to the frame after the one that first has a `selector`."""
    from playwright.async_api import async_playwright

    watch = """window.drawn = new Promise((done) => {
        const look = () => requestAnimationFrame(
            document.querySelector("SELECTOR") ? () => done(performance.now()) : look);
        look();
    })""".replace("SELECTOR", selector)
    times = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        for _ in range(RUNS):
            page = await browser.new_page()
            await page.add_init_script(watch)
            await page.goto(url)
            times.append(await asyncio.wait_for(page.evaluate("window.drawn"), 30) / 1000)
            await page.close()
    return times


def indexing(state_dir: Path) -> None:
    """The processor time of `stats` with no index, and after a purge."""

    def processor_seconds(*args: str) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command(state_dir, *args)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    delete_indexes(state_dir)
    print(f"building the index from nothing: {processor_seconds('stats'):.1f} s of CPU")
    thought = {"event": "thought", "v": 1, "ts": datetime.now(UTC), "id": "a", "conversation": "a"}
    with (state_dir / LIVE).open("ab") as file:
        file.write(orjson.dumps(thought) + b"\n")
    command(state_dir, "stats")
    print(f"purge: {processor_seconds('purge', '--conversation', 'a'):.1f} s of CPU")
    print(f"stats after it: {processor_seconds('stats'):.1f} s of CPU")


def delete_indexes(state_dir: Path) -> None:
    for index in state_dir.glob("index-*"):
        index.unlink()


def measure(state_dir: Path) -> bool:
    """Whether the targets are met."""
    if not log_files(state_dir):
        state_dir.mkdir(exist_ok=True)
        grow(state_dir, range(LINES // 2))
    sizes = [file.stat().st_size for file in log_files(state_dir)]
    print(f"log: {sum(sizes) >> 20} MB in {len(sizes)} files; load {os.getloadavg()[0]:.1f}")
    indexing(state_dir)
    viewer_is_quick = asyncio.run(viewer(state_dir))
    print(f"index: {sum(file.stat().st_size for file in state_dir.glob('index-*')) >> 20} MB")
    whole = stats(state_dir, LINES // 2)
    part = stats(state_dir, LINES // 2 - 1001, "--since", "2026-01-01T00:16:41Z")
    runs = [command(state_dir, "tail", "-n", "20") for _ in range(RUNS)]
    assert all(output.count(b"called cancel") == 20 for *_, output in runs)
    tail = report("tail -n 20", [seconds for seconds, *_ in runs])
    return viewer_is_quick and max(whole, part) < INDEXED_TARGET and tail < 0.5


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        return 0 if measure(Path(sys.argv[1] if sys.argv[1:] else folder)) else 1


if __name__ == "__main__":
    sys.exit(main())

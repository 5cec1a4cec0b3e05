"""How the log's readers do on a million lines: `python benchmarks/log_scale.py`.

It needs about 700 MB in the temporary directory, and exits with 1 if a target is missed.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

import orjson
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from proxy.admin.viewer import add_routes
from proxy.thoughts.files import LIVE, log_files

LINES = 1_000_000
RUNS = 5
FILE_BYTES = 128 << 20
THOUGHT = "Rule: a basic economy fare is refunded only with insurance. Check the booking. " * 5
#: Runs the command, then prints its own peak memory. `ru_maxrss` would count the parent's too.
MEASURED = """
import sys
from proxy.cli import main
status = main()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
sys.exit(status)
"""


def grow(state_dir: Path, turns: range) -> None:
    """Add a thought line and a turn line for each turn, rotating as the proxy does."""
    usage = {"input_tokens": 90, "output_tokens": 200, "cache_read_input_tokens": 4000}
    thought = {"event": "thought", "round": 1, "source": "tool", "thought": THOUGHT}
    detail = {"request_id": "req_" + "0" * 24, "usage": usage, "stop_reason": "tool_use", "ms": 900}
    turn = {
        "event": "turn",
        "mode": "tool",
        "policy_version": "0a1b2c3d",
        "rounds": 2,
        "hidden_rounds": 1,
        "thoughts": 1,
        "usage": usage,
        "hidden_usage": usage,
        "round_details": [detail | {"hidden": True}, detail | {"hidden": False}],
        "tool_calls": ["cancel_reservation"],
        "timings": {"total_ms": 1801, "hidden_ms": 900, "added_ms": 1},
    }
    live, start = state_dir / LIVE, datetime(2026, 1, 1, tzinfo=UTC)
    for first in turns[::1000]:
        if live.exists() and live.stat().st_size > FILE_BYTES:
            live.rename(state_dir / f"thoughts-20260101T{first:012}.jsonl")
        with live.open("ab") as file:
            for n in range(first, first + 1000):
                names = {
                    "conversation": f"trip-{n // 8}",
                    "route": f"r{n % 3}",
                    "model": "scripted",
                }
                common = {"v": 1, "ts": start + timedelta(seconds=n), "id": f"{n:024x}", **names}
                file.writelines(orjson.dumps(line | common) + b"\n" for line in (thought, turn))


def command(state_dir: Path, *args: str) -> tuple[float, float, bytes]:
    """The seconds, peak megabytes and output of a whole command."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *args, "--state-dir", str(state_dir)],
        env={},
        capture_output=True,
        check=True,
        timeout=120,
    )
    return time.perf_counter() - began, int(done.stderr) / 1024, done.stdout


def stats(state_dir: Path, lines: int) -> float:
    seconds, megabytes, output = command(state_dir, "stats", "--json")
    assert orjson.loads(output)["total"]["turns"] == lines // 2
    print(f"stats, {lines:,} lines: {megabytes:.1f} MB at most, {seconds:.1f} s")
    return megabytes


def report(name: str, times: list[float]) -> float:
    print(f"{name}: median {median(times):.3f} s, slowest of {len(times)} {max(times):.3f} s")
    return median(times)


async def tick(times: list[float]) -> None:
    while True:
        began = time.perf_counter()
        await asyncio.sleep(0.001)
        times.append(time.perf_counter() - began)


async def viewer(state_dir: Path) -> float:
    app = web.Application()
    add_routes(app, state_dir)
    async with TestClient(TestServer(app)) as client:
        times = []
        for _ in range(RUNS):
            began = time.perf_counter()
            assert (await (await client.get("/api/log")).json())["records"]
            times.append(time.perf_counter() - began)
        slowest = report("viewer, first page of data", times)

        began, params = time.perf_counter(), {"q": "not in the log"}
        stalls: list[float] = []
        ticker = asyncio.create_task(tick(stalls))
        while (page := await (await client.get("/api/log", params=params)).json())["more"]:
            params["before"] = page["cursor"]
        ticker.cancel()
        print(f"viewer, a search of the whole log: {time.perf_counter() - began:.1f} s")
        print(f"meanwhile, the event loop's longest 1 ms sleep: {max(stalls) * 1000:.0f} ms")

        if chromium := shutil.which("chromium"):
            times = await drawn(chromium, str(client.make_url("/")))
            slowest = max(slowest, report("viewer, first page drawn in Chromium", times))
    return slowest


async def drawn(chromium: str, url: str) -> list[float]:
    """Seconds from navigating to the frame after the one that first holds a thought."""
    from playwright.async_api import async_playwright

    watch = """window.drawn = new Promise((done) => {
        const look = () => requestAnimationFrame(
            document.querySelector(".thought") ? () => done(performance.now()) : look);
        look();
    })"""
    times = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        for _ in range(RUNS):
            page = await browser.new_page()
            await page.add_init_script(watch)
            await page.goto(url)
            times.append(await asyncio.wait_for(page.evaluate("window.drawn"), 30) / 1000)
            await page.close()
    return times


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        state_dir = Path(folder)
        grow(state_dir, range(LINES // 20))
        small = stats(state_dir, LINES // 10)
        grow(state_dir, range(LINES // 20, LINES // 2))
        large = stats(state_dir, LINES)
        sizes = [file.stat().st_size for file in log_files(state_dir)]
        print(f"log: {sum(sizes) >> 20} MB in {len(sizes)} files; load {os.getloadavg()[0]:.1f}")
        runs = [command(state_dir, "tail", "-n", "20") for _ in range(RUNS)]
        assert all(output.count(b"called cancel") == 20 for *_, output in runs)
        tail = report("tail -n 20", [seconds for seconds, *_ in runs])
        first_page = asyncio.run(viewer(state_dir))
    return int(max(tail, first_page) >= 0.5 or large > small * 1.1)


if __name__ == "__main__":
    sys.exit(main())

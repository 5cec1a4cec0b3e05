"""Compare what a request costs in think-proxy and in other gateways, and print Markdown."""

import asyncio
import resource
import shlex
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import uvloop

from benchmarks.gateways import machine
from benchmarks.gateways.checks import Failed
from benchmarks.gateways.contestants import LABELS, missing, started
from benchmarks.gateways.figures import SIZES, Figures
from benchmarks.gateways.measure import OTHERS, Bench
from benchmarks.gateways.report import report
from benchmarks.gateways.workloads import TIMED

#: No round ends later than this, unless it is the first. The run fails at the limit.
ROUNDS_END_SECONDS = 280
LIMIT_SECONDS = 330
QUICK_CONTESTANTS = ["tuned", "tuned-orjson", "off", "on"]
QUICK_WORKLOADS = ["small", "stream", "agent", "think"]


def _some_of(valid: Iterable[str]) -> Callable[[str], list[str]]:
    def read(text: str) -> list[str]:
        names = text.lower().replace(",", " ").split()
        if not names or not set(names) <= set(valid):
            raise ArgumentTypeError(f"use some of {','.join(valid)}")
        return names

    return read


def _arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.gateways", description=__doc__)
    add, loads = parser.add_argument, (*TIMED, *OTHERS)
    add("-c", "--contestants", type=_some_of(LABELS), help=f"some of {','.join(LABELS)}")
    add("-w", "--workloads", type=_some_of(loads), help=f"some of {','.join(loads)}")
    add(
        "-s",
        "--size",
        choices=SIZES,
        default="full",
        help=f"below full, -c defaults to {','.join(QUICK_CONTESTANTS)} and -w to "
        f"{','.join(QUICK_WORKLOADS)}; tiny only shows that the harness works",
    )
    add("-r", "--rounds", type=int, help="instead of the size's own number")
    args = parser.parse_args()
    chosen = args.contestants or (LABELS if args.size == "full" else QUICK_CONTESTANTS)
    args.contestants = [name for name in LABELS if name in chosen or name == "direct"]
    args.workloads = args.workloads or (loads if args.size == "full" else QUICK_WORKLOADS)
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if sys.platform != "linux":
        parser.error("CPU time and memory are read from Linux's accounts, so this needs Linux")
    for reason in filter(None, map(missing, args.contestants)):
        parser.error(f"{reason}. Or leave it out with --contestants.")
    return args


async def _run(args: Namespace, figures: Figures) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the gateways are stopped too
        loop.add_signal_handler(number, task.cancel)
    deadline = perf_counter() + ROUNDS_END_SECONDS
    with TemporaryDirectory(prefix="think-bench-") as folder:
        async with asyncio.timeout(LIMIT_SECONDS), started("upstream", "", Path(folder)) as api:
            bench = Bench(args.contestants, api.url, Path(folder), figures)
            await bench.run(args.workloads, deadline)


def main() -> int:
    args, began = _arguments(), perf_counter()
    size = SIZES[args.size]
    figures = Figures(replace(size, rounds=args.rounds or size.rounds))
    setting = machine.describe(args.contestants)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        uvloop.run(_run(args, figures))
    except (Failed, TimeoutError) as error:
        print(f"the run failed: {str(error) or f'it took {LIMIT_SECONDS} s'}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 130
    command = shlex.join(["python", "-m", "benchmarks.gateways", *sys.argv[1:]])
    rounds = max(map(len, figures.alone.values()), default=0)
    took = f"`{command}` took {perf_counter() - began:.0f} s. Rounds: {rounds}."
    print(report(figures, f"{setting} {took}"))
    return 0


if __name__ == "__main__":
    sys.exit(main())

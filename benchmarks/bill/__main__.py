"""Simulate what several kinds of app would pay, with the proxy and without. See docs/cost.md."""

import asyncio
import sys
from argparse import ArgumentParser
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.bill.cache import CHARACTERS_A_TOKEN
from benchmarks.bill.made_up import made_up
from benchmarks.bill.replay import App, Bill, Failed, Guarding, Replay
from benchmarks.bill.tau import read_tau, read_tools
from benchmarks.bill.upstream import MODEL, THOUGHT_CHARACTERS
from proxy.errors import UserError
from proxy.text import table

APPS = {
    "no caching": App(),
    "no caching, and a clock": App(clock=True),
    "a clock, in native mode": App(clock=True, think="native"),
    "customers who pause for ten minutes": App(waits_for="customer"),
    "ten minutes before every request": App(waits_for="everything"),
    "the same, in native mode": App(waits_for="everything", think="native"),
    "its own markers": App(markers=True),
}
GUARDINGS = {
    "no call is stopped": Guarding(),
    "one change in three is stopped once": Guarding(3),
    "every change is stopped once": Guarding(1),
    "none is stopped, and each change has a judge": Guarding(asks=True),
}


@dataclass(frozen=True)
class Bills:
    alone: Bill
    alone_with_markers: Bill
    proxy: Bill
    proxy_without_cache: Bill


async def measure(replay: Replay, app: App) -> Bills:
    return Bills(
        await replay.directly(app),
        await replay.directly(replace(app, markers=True)),
        await replay.through_proxy(app, cache=True),
        await replay.through_proxy(app, cache=False),
    )


async def measure_guards(replay: Replay) -> list[list[str]]:
    """A table's rows."""
    app = App(markers=True)
    alone = await replay.directly(app)
    rows = [["guards", "stops", "judges", "bill"]]
    for name, guarding in GUARDINGS.items():
        bill = await replay.guarded(app, guarding)
        counts = (bill.stats["total"][key] for key in ("turns_with_stop", "judge_calls"))
        rows.append([name, *map(str, counts), f"{bill.dollars / alone.dollars:.3f}"])
    return rows


def report(results: dict[str, Bills]) -> None:
    rows = [["app", "alone", "proxy", "with --no-cache", "alone with markers", "proxy / no-cache"]]
    for name, bills in results.items():
        alone = bills.alone.dollars
        others = (bills.proxy, bills.proxy_without_cache, bills.alone_with_markers)
        ratios = [each.dollars / alone for each in others]
        ratios.append(bills.proxy.dollars / bills.proxy_without_cache.dollars)
        rows.append([name, f"${alone:.2f}", *(f"{ratio:.2f}" for ratio in ratios)])
    print("\nThe bill, as a multiple of the same app's alone, with no proxy and no thoughts:")
    print(*map(str.rstrip, table(rows)), sep="\n")


def main() -> int:
    parser = ArgumentParser(prog="python -m benchmarks.bill", description=__doc__)
    add = parser.add_argument
    add("--tau", metavar="FILE", type=Path, help="a τ-bench result file (default: made-up ones)")
    add("--tools", metavar="FILE", type=Path, help="the app's tool definitions, as a JSON list")
    add("--limit", metavar="N", type=int, help="replay only N conversations")
    add("--cold", action="store_true", help="let the cache expire between conversations")
    add("--only-guards", action="store_true", help="replay only the cases with guards")
    args = parser.parse_args()
    if args.limit is not None and args.limit < 1:
        parser.error("--limit must be at least 1")
    try:
        conversations = read_tau(args.tau)[: args.limit] if args.tau else made_up(args.limit or 30)
        if args.tools:
            tools = read_tools(args.tools)
            conversations = [replace(each, tools=tools) for each in conversations]
        turns = sum(1 for conversation in conversations for _ in conversation.turns())
        print(
            f"A simulation of {len(conversations):,} conversations with {turns:,} turns, "
            f"at the prices of {MODEL}.\nA token is {CHARACTERS_A_TOKEN} characters of JSON. "
            f"A thought of {THOUGHT_CHARACTERS} characters follows each tool result.\n"
            f"Conversations {'do not share' if args.cold else 'share'} a cached system prompt.",
            flush=True,
        )
        replay = Replay(conversations, args.cold)
        if not args.only_guards:
            results = {}
            for name, app in APPS.items():
                print(f"Replaying: {name}…", file=sys.stderr)
                results[name] = asyncio.run(measure(replay, app))
            report(results)
        if replay.can_be_guarded:
            print("\nGuards with thinking off, for an app that caches, as a multiple of its bill:")
            print(*map(str.rstrip, table(asyncio.run(measure_guards(replay)))), sep="\n")
    except (UserError, Failed) as error:
        print(f"bench-bill: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

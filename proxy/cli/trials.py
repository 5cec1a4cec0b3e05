"""What `compare` and `tune` share: their flags, and running trials at a terminal."""

import asyncio
import re
import signal
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path

from proxy.cli import options, process
from proxy.config import Config
from proxy.core.policy import routes
from proxy.core.wire.errors import ApiError
from proxy.errors import UserError
from proxy.lab.compare.folder import Folder
from proxy.lab.compare.jobs import Job
from proxy.lab.compare.runner import Heard, Runner, Terms, check_command
from proxy.lab.compare.summary import progress, telling
from proxy.lab.compare.trial import Result

#: The settings that both commands take as flags.
SETTINGS = (
    *("upstream", "platform", "auth", "aws_region"),
    *("policy", "policies", "guards", "state_dir", "store", "cache"),
)


def add_flags(parser: ArgumentParser, out: str) -> None:
    add = parser.add_argument
    add("--tasks", metavar="FILE", type=Path, required=True, help="one task a line, CSV or JSON")
    add("--parallel", metavar="N", type=whole, default=4, help="trials at a time (default 4)")
    add("--timeout", metavar="S", type=whole, default=1800, help="seconds a trial (default 1800)")
    add(
        "--out",
        metavar="DIR",
        type=Path,
        default=Path(out),
        help=f"where results go, and where a run resumes from (default ./{out})",
    )
    add("--route", metavar="R", default=routes.DEFAULT, help="take this route's settings")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("command", nargs=REMAINDER, metavar="-- CMD… {task}")


def command_of(args: Namespace, name: str) -> list[str]:
    words: list[str] = args.command[args.command[:1] == ["--"] :]
    check_command(words, name)
    if words == args.command and (late := [word for word in words if word.startswith("--")]):
        raise UserError(f"{late[0]} follows the command. Put {name}'s flags first, then -- CMD….")
    return words


def route_of(args: Namespace, config: Config) -> routes.Route:
    try:
        route = routes.named(config.routes, args.route)
    except ApiError as error:
        raise UserError(f"--route: {error}") from None
    for warning in options.bypass_warnings(route):
        process.say(warning)
    return route


def terms_of(args: Namespace, words: list[str], route: routes.Route, patience: int) -> Terms:
    return Terms(
        command=words,
        route=replace(route, policy="none", split=()),
        environment=partial(options.client_environment, route=route),
        parallel=args.parallel,
        timeout=args.timeout,
        budget=args.budget,
        patience=patience,
    )


def as_begun(terms: Terms, folder: Folder) -> Terms:
    """The same command resumes a folder that began without the cache, unless `cache` is set."""
    if terms.route.cache is not None or not folder.began_uncached:
        return terms
    process.say(f"{folder.path} began without cache markers, so it goes on without them.")
    return replace(terms, route=replace(terms.route, cache=False))


class TrialPrinter:
    """A line for each trial that ends, and each warning once."""

    def __init__(self, label: Callable[[Result], str]) -> None:
        self._label = label
        self._warned: set[str] = set()

    def __call__(self, result: Result, _: Heard) -> None:
        line = f"[{self._label(result)}] {progress(result)}"
        with suppress(OSError):
            print(line, file=sys.stderr, flush=True)
        for note in telling(result):
            if (warning := f"warning: {result.arm}: {note}.") not in self._warned:
                self._warned.add(warning)
                process.say(warning)


def run(runner: Runner, jobs: Sequence[Job], config: Config) -> int:
    """Returns the signal that ended the run, or 0."""
    caught = 0

    def interrupt(number: signal.Signals) -> None:
        nonlocal caught
        caught = number
        runner.halt(f"interrupted by {number.name}.")

    async def watched() -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
        await runner.run(jobs, config, process.say)

    asyncio.run(watched())
    return caught


def whole(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,7}", text.strip()) or not int(text):
        raise ArgumentTypeError(f"{text!r} is not valid. Use a whole number from 1 to 9999999.")
    return int(text)


def tokens(text: str) -> int:
    plain = re.sub(r"[,_](?=[0-9]{3}(?![0-9]))", "", text.strip().lower())
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+(?=[km]))?)([km]?)", plain)
    if found and (number := int(Decimal(found[1]) * {"": 1, "k": 10**3, "m": 10**6}[found[2]])):
        return number
    raise ArgumentTypeError(f"{text!r} is not valid. Write it like 500000, 500k or 2.5M.")

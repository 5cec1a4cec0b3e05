"""`think-proxy compare`: run the user's own tasks under several arms, and score them."""

import asyncio
import re
import signal
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from decimal import Decimal
from pathlib import Path

from proxy.cli import options, process
from proxy.config import Config
from proxy.config.policies import Policies
from proxy.core.policy import routes
from proxy.core.wire.errors import ApiError
from proxy.errors import UserError
from proxy.evals import arms, command, plot, show, summary, tasks
from proxy.evals.arms import Arm, Job
from proxy.evals.folder import Folder, opened
from proxy.evals.outcome import Result
from proxy.evals.report import Trial, score
from proxy.evals.runner import Runner, Terms
from proxy.text import count, one_line

#: Settings that change what a trial does, and so must stay the same when a run is resumed.
_FIXED = ("upstream", "only_with_tools", "max_rounds", "usage")


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tasks", metavar="FILE", type=Path, required=True, help="one task a line, CSV or JSON")
    add("--trials", metavar="N", type=_whole, default=5, help="tries of each task (default 5)")
    add(
        "--arm",
        metavar="MODE[:POLICY]",
        action="append",
        help="off, tool, native or on; repeat it (default: off, tool, tool:POLICY and native)",
    )
    add("--parallel", metavar="N", type=_whole, default=4, help="trials at a time (default 4)")
    add("--timeout", metavar="S", type=_whole, default=1800, help="seconds a trial (default 1800)")
    add("--budget", metavar="TOKENS", type=_tokens, help="stop at this many, such as 500k or 20M")
    add(
        "--out",
        metavar="DIR",
        type=Path,
        default=Path("comparison"),
        help="where results go, and where a run resumes from (default ./comparison)",
    )
    add("--route", metavar="R", default=routes.DEFAULT, help="take this route's settings")
    add("--json", action="store_true", help="print JSON instead of tables")
    options.add(parser, "upstream", "policy", "policies", "state_dir", "store")
    add("command", nargs=REMAINDER, metavar="-- CMD… {task}")


def main(args: Namespace) -> int:
    words = args.command[args.command[:1] == ["--"] :]
    command.check(words)
    if words == args.command and (late := [word for word in words if word.startswith("--")]):
        raise UserError(f"{late[0]} follows the command. Put compare's flags first, then -- CMD….")
    if args.arm and args.policy:
        raise UserError(f"--policy is for the default arms. Write --arm tool:{args.policy}.")
    config = options.load(args)
    try:
        route = routes.named(config.routes, args.route)
    except ApiError as error:
        raise UserError(f"--route: {error}") from None
    policies = Policies(config.policies)
    chosen = arms.parse(args.arm or [], args.policy or route.policy, policies)
    listed = tasks.read(args.tasks)
    if len(listed) * len(chosen) * args.trials > 1_000_000:
        raise UserError("that is over a million trials. Lower --trials, or list fewer tasks.")
    jobs = arms.schedule(chosen, listed, args.trials)
    terms = Terms(
        command=words,
        route=replace(route, policy="none"),
        environment=options.client_environment,
        parallel=args.parallel,
        timeout=args.timeout,
        budget=args.budget,
        patience=max(5, len(chosen) + 1),
    )
    process.make_state_dir(config)
    with opened(args.out) as folder:
        setup = {"command": words, "timeout": args.timeout}
        folder.adopt(setup | {key: getattr(route, key) for key in _FIXED}, chosen)
        used = {arm.policy for arm in chosen}
        frozen = folder.freeze({n: path for n, path in policies.paths().items() if n in used})
        caught, stopped = asyncio.run(_run(terms, folder, jobs, replace(config, policies=frozen)))
        _report(folder, chosen, jobs, args.json)
    if not (left := len(arms.remaining(jobs, folder.results))):
        return 0
    if stopped:
        process.say(f"stopped: {stopped}")
    process.say(f"{count(left, 'trial')} still to run. The same command resumes.")
    return 128 + caught if caught else 1


async def _run(terms: Terms, folder: Folder, jobs: list[Job], config: Config) -> tuple[int, str]:
    """The signal that ended the run, or 0, and why it stopped short, if it did."""
    queue = arms.remaining(jobs, folder.results)
    done, caught, warned = len(jobs) - len(queue), 0, set()

    def told(result: Result) -> None:
        nonlocal done
        done += result.success is not None
        with suppress(OSError):
            print(f"[{done}/{len(jobs)}] {summary.progress(result)}", file=sys.stderr, flush=True)
        for note in summary.telling(result):
            if (warning := f"warning: {result.arm}: {note}.") not in warned:
                warned.add(warning)
                process.say(warning)

    def interrupt(number: signal.Signals) -> None:
        nonlocal caught
        caught = number
        runner.halt(f"interrupted by {number.name}.")

    runner = Runner(terms, folder, told)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    process.say(
        f"{len(queue)} of {count(len(jobs), 'trial')} to run, {terms.parallel} at a time, "
        f"against {terms.route.upstream}. Results go to {folder.path}."
    )
    process.tune()
    await runner.run(queue, config, process.say)
    return caught, runner.stopped


def _report(folder: Folder, chosen: Sequence[Arm], jobs: Sequence[Job], as_json: bool) -> None:
    """Only what this command asked for: the folder may also hold other arms and tasks."""
    names = sorted((arm.name for arm in chosen), key=lambda name: name != "off")
    asked = {(job.arm.name, job.task, job.trial) for job in jobs}
    results = [r for r in folder.results if (r.arm, r.task, r.trial) in asked]
    results.sort(key=lambda result: names.index(result.arm))
    report = score(Trial(r.arm, r.task, r.success, str(r.trial)) for r in results)
    costs = [summary.cost(arm.name, results) for arm in report.arms]
    warnings = [warning for name in names for warning in summary.warnings(name, results)]
    if scored := any(cost.trials for cost in costs):
        folder.write("passk.svg", plot.as_svg(report).encode())
    if as_json:
        more = {"costs": [*map(asdict, costs)], "warnings": warnings, "tokens_spent": folder.spent}
        print(show.as_json(report, **more))
    elif scored:
        lines = [f"Warning: {warning}" for warning in warnings]
        lines.append(f"Spent {folder.spent:,} tokens in all. Plot: {folder.path / 'passk.svg'}")
        notes = "\n".join(map(one_line, lines))
        print(show.as_table(report), summary.cost_table(costs), notes, sep="\n\n", flush=True)


def _whole(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,7}", text.strip()) or not int(text):
        raise ArgumentTypeError(f"{text!r} is not valid. Use a whole number from 1 to 9999999.")
    return int(text)


def _tokens(text: str) -> int:
    plain = re.sub(r"[,_](?=[0-9]{3}(?![0-9]))", "", text.strip().lower())
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+(?=[km]))?)([km]?)", plain)
    if found and (tokens := int(Decimal(found[1]) * {"": 1, "k": 10**3, "m": 10**6}[found[2]])):
        return tokens
    raise ArgumentTypeError(f"{text!r} is not valid. Write it like 500000, 500k or 2.5M.")

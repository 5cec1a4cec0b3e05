"""`think-proxy compare`: run the user's own tasks under several arms, and score them."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import replace

from proxy.cli import options, process, trials
from proxy.config import Config
from proxy.config.arms import ComparedArm
from proxy.config.policies import Policies
from proxy.errors import UserError
from proxy.lab.compare.folder import Folder, opened, setup_of
from proxy.lab.compare.jobs import Job, parse_arms, read_tasks, remaining, schedule
from proxy.lab.compare.runner import Runner, Terms
from proxy.lab.compare.summary import sum_up
from proxy.lab.compare.trial import Result
from proxy.lab.score.passk import Scores
from proxy.lab.score.show import as_svg
from proxy.text import count, one_line

_UNEVEN_CACHE = (
    "off: version 0.1 ran trials of this arm without the cache markers that the others got, so "
    "don't compare its dollars with theirs. For a fair cost, start afresh with another --out."
)


def configure(parser: ArgumentParser) -> None:
    trials.add_flags(parser, out="comparison")
    add = parser.add_argument
    add("--trials", metavar="N", type=trials.whole, default=5, help="tries a task (default 5)")
    add(
        "--arm",
        metavar="MODE[:POLICY]",
        action="append",
        help="off, tool, native or on; repeat it (default: off, tool, tool:POLICY and native)",
    )
    add("--budget", metavar="TOKENS", type=trials.tokens, help="stop at this many, such as 20M")
    add(
        "--fail-under",
        metavar="RATE",
        type=_rate,
        help="exit with 3 if an arm other than off has a pass^1 below this, such as 0.8 or 80%%",
    )
    options.add(parser, *trials.SETTINGS, "log_content")


def main(args: Namespace) -> int:
    words = trials.command_of(args, "compare")
    if args.arm and args.policy:
        raise UserError(f"--policy is for the default arms. Write --arm tool:{args.policy}.")
    config = options.load_for_command(args)
    route = trials.route_of(args, config)
    policies = Policies(config.policies)
    chosen = parse_arms(args.arm or [], args.policy or route.policy, policies)
    listed = read_tasks(args.tasks)
    if len(listed) * len(chosen) * args.trials > 1_000_000:
        raise UserError("that is over a million trials. Lower --trials, or list fewer tasks.")
    jobs = schedule(chosen, listed, args.trials)
    terms = trials.terms_of(args, words, route, patience=max(5, len(chosen) + 1))
    process.make_state_dir(config)
    with opened(args.out) as folder:
        terms = trials.as_begun(terms, folder)
        folder.adopt(setup_of(words, args.timeout, terms.route, config), chosen)
        terms = replace(terms, route=folder.freeze_guards(terms.route))
        used = {arm.policy for arm in chosen}
        folder.freeze(
            {name: path.read_bytes() for name, path in policies.paths().items() if name in used}
        )
        caught, stopped = _run(terms, folder, jobs, replace(config, policies=folder.policies))
        scores = _show(folder, chosen, jobs, terms.route.cache is not False, args.json)
    if not (left := len(remaining(jobs, folder.results))):
        return 0 if args.fail_under is None else _gate(scores, args.fail_under)
    if stopped:
        process.say(f"stopped: {stopped}")
    process.say(f"{count(left, 'trial')} still to run. The same command resumes.")
    return 128 + caught if caught else 1


def _rate(text: str) -> float:
    try:
        rate = float(text.strip().removesuffix("%"))
    except ValueError:
        rate = math.nan
    if text.strip().endswith("%") or rate > 1:
        rate /= 100
    if not 0 <= rate <= 1:
        raise ArgumentTypeError(f"{text!r} is not a rate. Write it as 0.8 or 80%.")
    return rate


def _gate(scores: Scores, least: float) -> int:
    """The exit status. `off` is the baseline, and is held to the rate only if it is alone."""
    held = [arm for arm in scores.arms if arm.name != "off"] or scores.arms
    under = [arm for arm in held if round(arm.pass_k[0].value, 9) < round(least, 9)]
    for arm in under:
        rate = arm.pass_k[0].value
        process.say(f"{arm.name}: pass^1 is {rate:.1%}, which is under --fail-under {least:.1%}.")
    return 3 if under else 0


def _run(terms: Terms, folder: Folder, jobs: list[Job], config: Config) -> tuple[int, str]:
    """The signal that ended the run, or 0, and why it stopped short, if it did."""
    queue = remaining(jobs, folder.results)
    done = len(jobs) - len(queue)

    def label(result: Result) -> str:
        nonlocal done
        done += result.success is not None
        return f"{done}/{len(jobs)}"

    process.say(
        f"{len(queue)} of {count(len(jobs), 'trial')} to run, {terms.parallel} at a time, "
        f"against {terms.route.upstream}. Results go to {folder.path}."
    )
    process.tune()
    runner = Runner(terms, folder, trials.TrialPrinter(label))
    return trials.run(runner, queue, config), runner.stopped


def _show(
    folder: Folder, chosen: Sequence[ComparedArm], jobs: Sequence[Job], cache: bool, as_json: bool
) -> Scores:
    """Only what this command asked for: the folder may also hold other arms and tasks."""
    names = sorted((arm.name for arm in chosen), key=lambda name: name != "off")
    asked = {job.key for job in jobs}
    results = [result for result in folder.results if result.key in asked]
    found = sum_up(names, results)
    unmarked = [r for r in results if r.arm == "off" and r.success is not None and not r.cache]
    if cache and unmarked and len(names) > 1:
        found.warnings.append(_UNEVEN_CACHE)
    if scored := any(cost.trials for cost in found.costs):
        folder.write("passk.svg", as_svg(found.scores).encode())
    if as_json:
        print(found.as_json(folder.spent))
    elif scored:
        last = one_line(f"Spent {folder.spent} in all. Plot: {folder.path / 'passk.svg'}")
        print(found.as_text(), last, sep="\n\n", flush=True)
    return found.scores

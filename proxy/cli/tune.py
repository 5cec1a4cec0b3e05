"""`think-proxy tune`: improve a policy on the user's own tasks, and test it on held-out ones."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from importlib.util import find_spec

from proxy import extras
from proxy.cli import options, trials
from proxy.config.policies import Policies
from proxy.core.policy.prompt import BARE
from proxy.core.policy.routes import DEFAULT
from proxy.errors import UserError
from proxy.lab.compare.jobs import read_tasks
from proxy.lab.tune.plan import TuningPlan, split


def configure(parser: ArgumentParser) -> None:
    trials.add_flags(parser, out="tuning")
    add = parser.add_argument
    add("--model", metavar="M", required=True, help="the model that proposes edits")
    add(
        "--budget",
        metavar="TOKENS",
        type=trials.tokens,
        required=True,
        help="for all trials and proposals, such as 20M",
    )
    add(
        "--hold-out",
        metavar="PERCENT",
        type=_percent,
        default=50,
        help="the share of the tasks that is kept for the final test (default 50)",
    )
    add(
        "--trials",
        metavar="N",
        type=trials.whole,
        default=5,
        help="tries of each held-out task under each policy (default 5)",
    )
    add(
        "--proposals",
        metavar="N",
        type=trials.whole,
        default=10,
        help="the most rewrites to ask for (default 10)",
    )
    options.add(parser, *trials.SETTINGS, "think")


def main(args: Namespace) -> int:
    if not find_spec("gepa"):
        raise UserError(f"tune needs the package gepa, from the extra tune. {extras.hint('tune')}")
    words = trials.command_of(args, "tune")
    config = options.load_for_command(args)
    route = trials.route_of(args, config)
    policy = Policies(config.policies).get((args.policy or route.policy).strip().lower())
    if policy is BARE:
        raise UserError("none has no prompt to improve. Start from another --policy, as general.")
    think = config.routes[DEFAULT].think if args.think else route.think
    if think == "off":
        raise UserError("thinking is off, so no policy would be used. Add --think on.")
    if not args.model.strip():
        raise UserError("--model is empty. Name the model that proposes edits.")
    searched, held_out = split(read_tasks(args.tasks), args.hold_out)
    if 2 * len(held_out) * args.trials > 1_000_000:
        raise UserError("that is over a million trials. Lower --trials, or list fewer tasks.")
    plan = TuningPlan(
        policy, think, searched, held_out, args.trials, args.proposals, args.budget, args.model
    )
    # Late, since it takes seconds to import gepa and the SDK, and a mistake should not wait.
    from proxy.cli.tuning import run

    return run(plan, trials.terms_of(args, words, route, patience=5), config, args.out, args.json)


def _percent(text: str) -> int:
    digits = text.strip().removesuffix("%")
    if digits.isascii() and digits.isdigit() and len(digits) <= 2 and int(digits):
        return int(digits)
    raise ArgumentTypeError(f"{text!r} is not valid. Use a whole percentage from 1 to 99.")

"""`think-proxy outcomes`: add a help desk's export to the log."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path

from proxy.cli import options
from proxy.errors import UserError
from proxy.lab.outcomes import Matcher, NoMatch, read_outcomes, turns_named
from proxy.log.index import Index
from proxy.log.rollout.outcomes import record
from proxy.text import count, one_line


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="CSV or JSONL with conversation, success, reason")
    add("--route", metavar="R", type=str.lower, help="only for this route's conversations")
    add("--column", metavar="NAME", help="the column that says how it went, if it is not success")
    add("--good", metavar="A,B", action="append", default=[], help="its good values, as in 4,5")
    add("--users", action="store_true", help="the names are users' ids, in a split by user")
    options.add_state_dirs(parser)


def main(args: Namespace) -> int:
    good_values = [value.strip() for value in ",".join(args.good).split(",") if value.strip()]
    rows = read_outcomes(args.file, args.column, good_values, args.users)
    rated = [row for row in rows if row.success is not None]
    configs = options.load_each(args)
    _check_user(configs[0].state_dir)
    turns = []
    for config in configs:
        with closing(Index(config.state_dir, config.prices)) as index:
            turns += index.ask_when_complete(lambda log: turns_named(log, rated, args.route))
    matcher = Matcher(turns, args.route)

    outcomes, unmatched = [], []
    for row in rated:
        try:
            outcomes.append(matcher.outcome_for(row))
        except NoMatch as reason:
            unmatched.append(one_line(f"{row.where}: {row.name!r:.220} {reason}."))
    record(configs[0], outcomes)

    for line in unmatched:
        print(line)
    good = sum(bool(outcome.success) for outcome in outcomes)
    print(f"Recorded {count(len(outcomes), 'outcome')}: {good} good, {len(outcomes) - good} bad.")
    bad_values = sorted({row.rating for row in rated if not row.success})
    if good_values and bad_values:
        print(one_line(f"Taken as bad: {', '.join(bad_values):.200}."))
    if repeats := len(outcomes) - len({(o.conversation, o.user, o.owner) for o in outcomes}):
        print(f"{count(repeats, 'row')} replaced an earlier row for the same conversation.")
    if unrated := len(rows) - len(rated):
        print(f"Skipped {count(unrated, 'row')} with no rating.")
    if unmatched:
        print(f"{count(len(unmatched), 'row')} matched nothing.")
    return 1 if unmatched and not outcomes else 0


def _check_user(state_dir: Path) -> None:
    """The day's first line starts a new file, and the proxy could not write to one of root's."""
    if os.geteuid() == 0 and state_dir.exists() and state_dir.stat().st_uid != 0:
        raise UserError(f"{state_dir} is another user's. Run this as the user that runs the proxy.")

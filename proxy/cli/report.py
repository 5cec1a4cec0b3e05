"""`think-proxy report`: which arm of a route's split does better, from the log."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import closing
from functools import partial

from proxy.cli import options
from proxy.errors import UserError
from proxy.log.index import Index
from proxy.log.query import Query, parse_span
from proxy.log.rollout import conversations
from proxy.log.rollout.report import as_text, report


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print every figure as JSON")
    add("--route", metavar="R", type=str.lower, help="the route, if several have a split")
    add("--since", metavar="T", help="conversations begun since: 2h, 7d, or an ISO date or time")
    add("--until", metavar="T", help="conversations begun before then, written as for --since")
    options.add_state_dirs(parser)


def main(args: Namespace) -> int:
    since, until = parse_span(args.since, args.until)
    rows = conversations.Rows()
    configs = options.load_each(args)
    read = partial(conversations.read, by_turn=len(configs) > 1)
    for config in configs:
        with closing(Index(config.state_dir, config.prices)) as index:
            rows += index.ask_when_complete(read)
    found = report(rows, Query(route=args.route, since=since, until=until))
    if args.route and found["routes"] and args.route not in found["routes"]:
        known = ", ".join(found["routes"])
        raise UserError(f"--route {args.route}: the log has no split on it. It has on: {known}.")
    print(json.dumps(found, indent=2) if args.json else "\n\n".join(as_text(found)))
    return 0

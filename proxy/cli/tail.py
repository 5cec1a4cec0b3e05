"""`think-proxy tail`: read thoughts."""

import math
import re
import sys
import time
from argparse import ArgumentParser, Namespace
from io import TextIOWrapper

from proxy.cli import options
from proxy.errors import UserError
from proxy.text import one_line
from proxy.thoughts.follow import follow
from proxy.thoughts.pick import Picker
from proxy.thoughts.query import Query
from proxy.thoughts.read import Log
from proxy.thoughts.render import Renderer, json_line
from proxy.thoughts.times import parse_moment


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--follow", action="store_true", help="keep showing thoughts as they arrive")
    add("-n", metavar="N", help="the last N thoughts, or all (default 10; with --since, all)")
    add("--json", action="store_true", help="print the log's own lines")
    add("--route", metavar="R", type=str.lower, help="only this route")
    add("--conversation", metavar="C", help="only this conversation")
    add("--since", metavar="T", help="only since then: 30m, 2h, 7d, or an ISO date or time")
    add("--grep", metavar="RE", help="only thoughts that match this regular expression")
    options.add(parser, "state_dir")


def main(args: Namespace) -> int:
    since = None if args.since is None else parse_moment(args.since)
    count = _count(("all" if since else "10") if args.n is None else args.n)
    query = Query(conversation=args.conversation, route=args.route, since=since)
    picker = Picker(query, _pattern(args.grep))
    state_dir = options.load(args).state_dir
    renderer = Renderer.for_stream(sys.stdout)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8" if args.json else None, errors="replace")

    with Log(state_dir) as log:
        end = log.end()
        start = picker.rewind(query.chunks(log, end), count)
        if picker.left_out:
            _say(f"Leaving out {picker.left_out:,} earlier failures. A larger -n shows them.")
        if start is None and args.follow:
            _say(f"Waiting for thoughts in {state_dir}. Ctrl-C stops.")
        elif start is None and count:
            matching = " that match" if query != Query() or args.grep else ""
            _say(f"No thoughts{matching} in {state_dir}.")
        start = start or end
        for chunk in follow(log, start, _wait) if args.follow else log.forwards(start):
            for line, entry in picker.pick(chunk):
                sys.stdout.write(json_line(line) + "\n" if args.json else renderer.render(entry))
    return 0


def _wait() -> None:
    sys.stdout.flush()
    time.sleep(0.1)


def _say(text: str) -> None:
    print(one_line(text), file=sys.stderr)


def _count(text: str) -> float:
    if text.lower() == "all":
        return math.inf
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise UserError(f"-n: {text!r} is not valid. Use a whole number from 0 up, or all.")
    return int(text)


def _pattern(text: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(text) if text else None
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"--grep: {text!r} is not a regular expression: {error}.") from None

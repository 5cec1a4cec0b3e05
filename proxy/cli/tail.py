"""`think-proxy tail`: read thoughts."""

import math
import re
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from io import TextIOWrapper

from proxy.cli import options
from proxy.core.turn.entry import TurnEntry
from proxy.engine import aliases
from proxy.errors import UserError
from proxy.log.pick import Group, Picker
from proxy.log.query import Query, parse_span
from proxy.log.read import Log, follow
from proxy.log.render import Renderer, json_line
from proxy.text import one_line, some_of

#: How long a thought waits for its turn's content, while following.
_PATIENCE = timedelta(seconds=5)


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--follow", action="store_true", help="keep showing thoughts as they arrive")
    add("-n", metavar="N", help="the last N thoughts, or all (default 10; with --since, all)")
    add("--json", action="store_true", help="print the log's own lines")
    add("--route", metavar="R", type=str.lower, help="only this route")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--conversation", metavar="C", help="only this conversation")
    which("--transcript", metavar="C", help="print this conversation whole")
    add("--owner", dest="whose", metavar="WHO", help="only this value of the route's owner header")
    add("--since", metavar="T", help="only since then: 30m, 2h, 7d, or an ISO date or time")
    add("--until", metavar="T", help="only before then")
    add("--grep", metavar="RE", help="only thoughts, content and stops that match this regex")
    options.add(parser, "state_dir")


def main(args: Namespace) -> int:
    query, whole = _query(args), args.transcript is not None
    count = _count(("all" if query.since or whole else "10") if args.n is None else args.n)
    picker = Picker(query, _pattern(args.grep), every_turn=whole)
    state_dir = options.load(args).state_dir
    renderer = Renderer.for_stream(sys.stdout, folds=not whole and not args.grep)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8" if args.json else None, errors="replace")
    lacks_content = is_mixed = False
    last_reply: str | None = None

    def show(groups: Iterable[Group]) -> None:
        nonlocal lacks_content, is_mixed, last_reply
        for group in groups:
            last = group[-1][1]
            # A request that the proxy turned down has no content, whatever the setting.
            if isinstance(last, TurnEntry) and (last.rounds or not last.error):
                lacks_content |= not last.has_content
            if isinstance(last, TurnEntry) and last.link and last.link.reply:
                is_mixed |= last_reply not in (None, last.link.follows)
                last_reply = last.link.reply
            if args.json:
                sys.stdout.writelines(json_line(line) + "\n" for line, _ in group)
            else:
                sys.stdout.write(renderer.render([entry for _, entry in group]))

    def wait() -> None:
        show(picker.release(datetime.now(UTC) - _PATIENCE))
        sys.stdout.flush()
        time.sleep(0.1)

    with Log(state_dir) as log:
        if whole and query.owner is None:
            _check_one_owner(log, query)
        end = log.end()
        start = picker.rewind(query.chunks(log, end), count)
        if picker.left_out:
            _say(f"Leaving out {picker.left_out:,} earlier failures. A larger -n shows them.")
        if start is None and args.follow:
            _say(f"Waiting for thoughts in {state_dir}. Ctrl-C stops.")
        elif start is None and count:
            matching = " that match" if query != Query() or args.grep else ""
            _say(f"No {'turns' if whole else 'thoughts'}{matching} in {state_dir}.")
        start = start or end
        for chunk in follow(log, start, wait) if args.follow else log.forwards(start):
            show(picker.pick(chunk))
        show(picker.release())
    if whole and is_mixed and not args.grep:
        sys.stdout.flush()
        _say("These turns don't all follow one another. The viewer shows each branch apart.")
    if whole and lacks_content:
        sys.stdout.flush()
        _say("Some turns have no content. Start the proxy with --log-content to record it.")
    return 0


def _query(args: Namespace) -> Query:
    since, until = parse_span(args.since, args.until)
    if until and args.follow:
        raise UserError("-f keeps going, so it cannot be used with --until.")
    conversation = args.conversation if args.transcript is None else args.transcript
    conversation = conversation and aliases.as_kept(conversation)
    owner = args.whose and aliases.owner_given(args.whose)
    return Query(conversation, args.route, since=since, until=until, owner=owner)


def _check_one_owner(log: Log, query: Query) -> None:
    """A transcript of two owners' turns would read as one person's."""
    entries = (entry for chunk in query.chunks(log) for *_, entry in query.entries(chunk))
    if len(owners := sorted({entry.owner for entry in entries if entry.owner})) > 1:
        raise UserError(f"several owners use this name: {some_of(owners)}. Pick one with --owner.")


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

"""`think-proxy stats`: what the thinking costs, from the log."""

import json
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from io import TextIOWrapper
from typing import Any

from proxy.cli import options
from proxy.text import one_line, table
from proxy.thoughts.entries import TurnEntry
from proxy.thoughts.query import Query
from proxy.thoughts.read import Log
from proxy.thoughts.summary import summarise
from proxy.thoughts.times import parse_moment

_NAMES = ("route", "policy", "model", "mode")
#: A figure's key, the two lines of its heading, and its format.
_FIGURES = (
    ("turns", "", "turns", ","),
    ("thought_share", "with a", "thought", ".0%"),
    ("rounds_per_turn", "rounds", "a turn", ".2f"),
    ("hidden_input_tokens", "hidden", "input", ","),
    ("hidden_output_tokens", "hidden", "output", ","),
    ("hidden_seconds", "hidden", "seconds", ",.1f"),
    ("cache_hit_share", "cache", "hits", ".0%"),
    ("refusals", "", "refusals", ","),
    ("errors", "", "errors", ","),
)


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print every sum as JSON")
    add("--route", metavar="R", type=str.lower, help="only this route")
    add("--since", metavar="T", help="only since then: 30m, 2h, 7d, or an ISO date or time")
    options.add(parser, "state_dir")


def main(args: Namespace) -> int:
    query = Query(route=args.route, since=None if args.since is None else parse_moment(args.since))
    state_dir = options.load(args).state_dir
    with Log(state_dir) as log:
        entries = (entry for chunk in query.chunks(log) for *_, entry in query.entries(chunk))
        summary = summarise(entry for entry in entries if isinstance(entry, TurnEntry))
    if args.json:
        print(json.dumps(summary, indent=2))
    elif summary["groups"]:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        print(*_table(summary, shutil.get_terminal_size((1000, 24)).columns), sep="\n")
    else:
        matching = " that match" if query != Query() else ""
        print(one_line(f"No turns{matching} in {state_dir}."), file=sys.stderr)
    return 0


def _table(summary: dict[str, Any], width: int) -> Iterator[str]:
    groups, total = summary["groups"], summary["total"]
    rows = [*groups, total] if len(groups) > 1 else groups
    labels = [_label(row) if row is not total else ["total", "", "", ""] for row in rows]
    names = table([[""] * len(_NAMES), _NAMES, *labels], gap=2)
    headings = [[figure[line] for figure in _FIGURES] for line in (1, 2)]
    values = [
        ["-" if row[key] is None else format(row[key], spec) for key, *_, spec in _FIGURES]
        for row in rows
    ]
    figures = table(headings + values, right=True, gap=2)
    if len(names[0]) + 2 + len(figures[0]) <= width:
        yield from (f"{a}  {b}".rstrip() for a, b in zip(names, figures, strict=True))
    else:  # Too narrow to stand side by side, so each row's names go above its figures.
        yield from (line.rstrip() for line in figures[:2])
        for label, line in zip(labels, figures[2:], strict=True):
            yield from ("", "  ".join(label).rstrip(), line)
    if cut := total["usage_incomplete"]:
        yield f"\nTurns that were cut off, and may have cost more than is shown: {cut:,}."


def _label(group: dict[str, Any]) -> list[str]:
    policy = "@".join(filter(None, (group["policy"], (group["policy_version"] or "")[:8])))
    return [one_line((group | {"policy": policy})[name] or "-") for name in _NAMES]

"""`think-proxy backtest`: run guards over recorded conversations."""

import asyncio
import json
import shutil
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from proxy.cli import options
from proxy.config.schema import MB
from proxy.core.policy.guards import Guards
from proxy.errors import UserError
from proxy.guards import file
from proxy.lab.backtest import cases, show
from proxy.lab.backtest.files import Records
from proxy.lab.backtest.run import Options, as_enforced, backtest
from proxy.lab.backtest.strict import Strict
from proxy.progress import Progress
from proxy.text import one_line


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "records",
        metavar="RECORDS",
        nargs="+",
        type=Path,
        help="files or folders: the log with content, cases, or saved conversations",
    )
    add("--guards", dest="file", metavar="FILE", type=Path, required=True, help="the guards to try")
    add(
        "--now",
        metavar="TIME",
        help="what `now` is (default: the recorded time, or the present)",
    )
    add("--json", action="store_true", help="print JSON instead of a table")
    add(
        "--strict",
        action="store_true",
        help="exit 1 unless each case is stopped just as its `expect` or its label says",
    )
    add("--explain", action="store_true", help="show each stop with the values that decided it")
    add("--eval", dest="expression", metavar="EXPR", help="show this value at each covered call")
    add("--hooks", action="store_true", help="also call the guards' hooks, with the recorded calls")
    add("--ask", action="store_true", help="also run the judges, which is billed")
    add("--model", metavar="M", help="the judge for guards that name none (default: the agent's)")
    add("--route", metavar="R", help="whose upstream to ask (default: by model)")
    options.add(parser, "upstream")
    parser.set_defaults(refuses_repeats=True)


def main(args: Namespace) -> int:
    if not args.ask and (args.model or args.route or args.upstream):
        raise UserError("--model, --route and --upstream go with --ask.")
    guards = as_enforced(file.read(args.file))
    chosen = _options(args, guards)
    records = Records(args.records)
    judges = None
    if args.ask:
        from proxy.lab.backtest.judges import Judges  # it imports the SDK, which takes a second

        judges = Judges(options.load(args), guards, records.read(), args.model, args.route)
        chosen = replace(chosen, judge_for=judges.for_reply)
        for model, author in judges.authors.items():
            _tell(f"Asking {model} at {author.route.upstream} ...")
    elif args.hooks:
        sum(1 for _ in records.read())  # a bad file is refused before any hook is called

    summary, strict = show.Summary(guards), Strict()

    async def run(details: IO[str]) -> None:
        with Progress("Backtesting") as progress:
            for number, recording in enumerate(records.read(progress.show)):
                result = await backtest(guards, recording, chosen)
                summary.add(result)
                if args.strict:
                    strict.add(result)
                if args.json:
                    details.write((",\n" if number else "") + show.conversation_json(result))
                else:
                    details.write(show.details(result, args.explain))

    # Nothing is printed until every file has been read, and what waits is not kept in memory.
    with SpooledTemporaryFile(MB, "w+", encoding="utf-8") as details:
        asyncio.run(run(details))
        bill = judges.bill() if judges else None
        if args.json:
            head = '{\n  "conversations": [\n'
            rest = json.dumps(summary.as_json(records.notes, bill), indent=2)
            tail = "\n  ]," + rest.removeprefix("{")
        else:
            head, tail = "", summary.as_text(records.notes, bill, with_examples=not args.explain)
        details.seek(0)
        sys.stdout.write(head)
        shutil.copyfileobj(details, sys.stdout)
        print(tail)
    problems = strict.problems() if args.strict else []
    for problem in problems:
        _tell(f"--strict: {problem}")
    return 1 if problems else 0


def _options(args: Namespace, guards: Guards) -> Options:
    try:
        now = None if args.now is None else cases.moment(args.now)
    except ValueError as error:
        raise UserError(f"--now: {error}.") from None
    if args.expression is not None:
        from proxy.guards.expressions import BadExpression, check  # it needs the extra

        try:
            check(args.expression, guards.let, must_be_bool=False, on="let")
        except BadExpression as error:
            raise UserError(f"--eval: {error}") from None
    return Options(now, hooks=args.hooks, explain=args.explain, expression=args.expression)


def _tell(line: str) -> None:
    sys.stdout.flush()
    print(one_line(line), file=sys.stderr)

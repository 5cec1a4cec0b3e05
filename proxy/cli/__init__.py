"""The `think-proxy` command.

Each subcommand is a module with `configure(parser)` and `main(args)`. Only the one that runs is
imported, which keeps start-up short.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from proxy.errors import UserError
from proxy.text import printable

COMMANDS = {
    "serve": "run the proxy",
    "run": "run one command behind a private proxy",
    "demo": "see the whole job, with no key",
    "tail": "read thoughts",
    "policies": "list, show, start and draft policies",
    "check": "validate the config and the policies",
    "explain": "show what would be sent upstream for a request",
    "backtest": "run guards over recorded conversations",
    "case": "print a logged conversation as a case for backtest",
    "stats": "sum up cost and usage from the log",
    "outcomes": "import how conversations went, from a help desk's file",
    "report": "see which arm of a split does better",
    "score": "compute pass^k from result files",
    "compare": "run your own tasks under several arms",
    "tune": "improve a policy on your own tasks",
    "purge": "delete thoughts from the log and the store",
}


class _Parser(argparse.ArgumentParser):
    """Of a repeated flag, argparse keeps the last value and says nothing. This one tells the user.

    It refuses where the lost value would have held a safety setting, and for every flag of a
    command that calls `set_defaults(refuses_repeats=True)`. Otherwise it warns.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._given: dict[str, object] = {}
        self.register("action", None, _Store)
        self.register("action", "store", _Store)
        self.register("action", argparse.BooleanOptionalAction, _Switch)

    def store(self, namespace: argparse.Namespace, action: argparse.Action, value: object) -> None:
        if self._given.get(action.dest, value) != value:
            # A value may hold a password, so none is shown.
            problem = f"{'/'.join(action.option_strings)} was given more than once"
            if action.dest in ("guards", "config") or self.get_default("refuses_repeats"):
                self.exit(2, f"think-proxy: {problem}, but it takes one value. Remove the rest.\n")
            print(f"think-proxy: warning: {problem}. Only the last counts.", file=sys.stderr)
        self._given[action.dest] = value
        setattr(namespace, action.dest, value)


class _Store(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        parser.store(namespace, self, values)


class _Switch(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        parser.store(namespace, self, not str(flag).startswith("--no-"))


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale that lacks a character is no error
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(
        prog="think-proxy", description="A hidden think tool for Anthropic's Messages API."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:
            module = import_module(f"proxy.cli.{name}")
            module.configure(command)
            command.set_defaults(main=module.main)
    args = parser.parse_args(argv)
    if args.version:
        print("think-proxy", import_module("importlib.metadata").version("think-proxy"))
        return 0
    if "main" not in args:
        parser.print_help(sys.stderr)
        return 2
    try:
        status = int(args.main(args))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}."
        print(f"think-proxy: {printable(message)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status

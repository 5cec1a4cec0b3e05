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
    "stats": "sum up cost and usage from the log",
    "score": "compute pass^k from result files",
    "compare": "run your own tasks under several arms",
    "tune": "improve a policy on your own tasks",
    "purge": "delete thoughts from the log and the store",
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale that lacks a character is no error
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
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

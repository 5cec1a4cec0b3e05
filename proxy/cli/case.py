"""`think-proxy case`: print a logged conversation as a case for `backtest`."""

import sys
from argparse import ArgumentParser, Namespace

from proxy.cli import options
from proxy.engine import aliases
from proxy.log.case import case_text


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("conversation", metavar="CONVERSATION", help="its name, as tail and the viewer show it")
    add("--owner", dest="whose", metavar="WHO", help="the value of the route's owner header")
    options.add(parser, "state_dir")


def main(args: Namespace) -> int:
    owner = args.whose and aliases.owner_given(args.whose)
    config = options.load(args)
    text = case_text(config.state_dir, aliases.as_kept(args.conversation), owner, config.prices)
    sys.stdout.buffer.write(text.encode())
    return 0

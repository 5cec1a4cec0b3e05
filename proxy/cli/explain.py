"""`think-proxy explain REQUEST.json`: print the body that would go upstream, and say why."""

import asyncio
import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from proxy import text
from proxy.cli import options
from proxy.config.policies import Policies
from proxy.core.plan import Options
from proxy.core.policy import models, routes
from proxy.core.policy.prompt import tool_names
from proxy.core.turn.transcript import first_request
from proxy.core.wire import notes
from proxy.core.wire.codec import WrongShape
from proxy.core.wire.errors import ApiError
from proxy.core.wire.request import Request
from proxy.engine.run import prepare
from proxy.engine.storage import NoRecords
from proxy.errors import UserError
from proxy.guards.file import read as read_guards
from proxy.server.guarding import glob_problems


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("request", metavar="REQUEST.json", help="a request body; - reads stdin")
    parser.add_argument("--route", metavar="R", help="as the x-think-route header")
    parser.add_argument("--model", metavar="M", help="for a Bedrock or Vertex body, which has none")
    options.add(parser, "think", "policy", "policies", "guards", "cache")


def main(args: Namespace) -> int:
    data = sys.stdin.buffer.read() if args.request == "-" else Path(args.request).read_bytes()
    body = text.decode(data).encode()
    noted: list[str] = []
    try:
        body = _explain(args, body, noted)
    except WrongShape as reason:
        noted.append(notes.NOT_UNDERSTOOD.format(reason))
    except ApiError as error:
        raise UserError(f"{args.request}: {error}") from None
    for note in noted:
        print(f"note: {note}", file=sys.stderr)
    shown = json.dumps(json.loads(body), indent=2, ensure_ascii=False)
    print(
        text.UNSAFE.sub(lambda found: json.dumps(found[0])[1:-1].replace("\x7f", r"\u007f"), shown)
    )
    return 0


def _explain(args: Namespace, body: bytes, noted: list[str]) -> bytes:
    config, request = options.load(args), Request(body)
    request.model = request.model or args.model or ""
    if args.route:
        route = routes.named(config.routes, args.route)
    else:
        route = routes.for_model(config.routes, request.model)
    think, name = routes.overrides(route, args.think, args.policy)
    model = models.describe(request.model, config.model_table)
    guards = read_guards(Path(route.guards)) if route.guards else None
    asked = Options(route, think, Policies(config.policies).get(name), model, b"", guards=guards)
    tools = tool_names(request)
    noted += glob_problems(request, asked.policy, guards)
    plan = asyncio.run(prepare(request, asked, NoRecords()))
    noted += plan.notes
    added = plan.injection
    print(
        f"route {route.name}, mode {added.mode}, policy {added.policy}, to {route.upstream}\n"
        "Earlier hidden rounds are not shown: only the caller's credential finds them.",
        file=sys.stderr,
    )
    for guard in guards.each if guards else ():
        covered = [str(tool) for tool in tools if tool and guard.covers(tool)]
        covered += ["the reply"] if guard.on == "reply" else []
        if covered:
            mode = "enforce" if guard.enforced else "watch"
            line = f"guard {guard.name} ({guard.kind}, {mode}) covers {', '.join(covered)}"
            print(text.one_line(line), file=sys.stderr)
    return body if plan.is_unchanged else first_request(plan)

"""`think-proxy check`: find what would stop a start or break a request, without calling a model."""

import asyncio
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from proxy.cli import options
from proxy.config import Config
from proxy.config.arms import show_split
from proxy.config.policies import Policies, warnings
from proxy.core.history import records
from proxy.core.policy.routes import Route, named
from proxy.core.wire.errors import ApiError
from proxy.errors import UserError
from proxy.guards import fit
from proxy.guards.file import GuardFiles
from proxy.lab.tools import read_tools
from proxy.platforms.aws_signing import AwsSigner
from proxy.server import upstream
from proxy.server.exchange import Headers
from proxy.server.outgoing import Outgoing
from proxy.server.settings import check_routes
from proxy.server.upstream import Upstreams
from proxy.store import StoreError, open_store
from proxy.text import count, printable

_PROBE_SECONDS = 10


def configure(parser: ArgumentParser) -> None:
    options.add(parser)
    parser.add_argument(
        "--connect", action="store_true", help="see whether each upstream answers; costs no tokens"
    )
    parser.add_argument(
        "--tools",
        type=Path,
        metavar="FILE",
        help="your app's tools or a saved request, as JSON; the guards may name no others",
    )
    parser.add_argument(
        "--route", metavar="R", help="whose tools these are (default: each route's)"
    )


def main(args: Namespace) -> int:
    config = options.load(args)
    policies = Policies(config.policies)
    for warning in warnings(policies):
        print(printable(f"warning: {warning}"))
    problems = []
    for name in policies.paths():
        try:
            policies.get(name)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))
    check_routes(config, policies, guard_files := GuardFiles())
    if args.tools:
        _check_tools(config, args.tools, args.route, guard_files)
    elif args.route:
        raise UserError("--route says whose tools are in --tools. Give both, or neither.")
    if config.store or config.state_dir.exists():
        asyncio.run(_check_store(config))
    for route in config.routes.values():
        print(
            f"route {route.name}: think {route.think}, policy {route.policy}, to {route.upstream}"
        )
        if route.guards:
            each = guard_files.get(route.guards).each
            enforced = sum(guard.enforced for guard in each)
            print(f"route {route.name}: {count(len(each), 'guard')}, {enforced} of them enforced")
        if route.split:
            print(f"route {route.name}: split {show_split(dict(route.split))}")
    if args.connect and (failed := asyncio.run(_connect(config))):
        raise UserError(f"the upstream cannot be used for: {', '.join(failed)}.")
    print(f"ok: {count(len(config.routes), 'route')}, {len(policies.paths())} policies")
    return 0


def _check_tools(config: Config, file: Path, route_name: str | None, files: GuardFiles) -> None:
    tools = read_tools(file)
    try:
        chosen = [named(config.routes, route_name)] if route_name else config.routes.values()
    except ApiError as error:
        raise UserError(f"--route: {error}") from None
    paths = sorted({route.guards for route in chosen if route.guards})
    if not paths:
        raise UserError("--tools: there are no guards to check. Name their file with --guards.")
    problems = [
        f"{path}: {note.partition(': ')[2]}"
        for path in paths
        for note in fit.problems(files.get(path), tools)
    ]
    if problems:
        raise UserError("\n".join(problems))
    print(printable(f"{file}: it has each tool and argument that the guards name"))


async def _connect(config: Config) -> list[str]:
    """Say how each route's upstream answers. Returns the names of the routes that failed."""
    routes, upstreams, signer = config.routes.values(), Upstreams(), AwsSigner()
    try:
        results = await asyncio.gather(*(_probe(route, upstreams, signer) for route in routes))
    finally:
        await upstreams.close()
    for route, (_, words) in zip(routes, results, strict=True):
        print(printable(f"route {route.name}: {words}"), flush=True)
    return [route.name for route, (works, _) in zip(routes, results, strict=True) if not works]


async def _probe(route: Route, upstreams: Upstreams, signer: AwsSigner) -> tuple[bool, str]:
    """Ask for the list of models, with no credential. A refusal is an answer too."""
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            outgoing = Outgoing(route, "GET", "/v1/models", Headers())
            response = await upstreams.send(outgoing, None, decompress=False)
            response.close()
        if route.auth == "aws":
            await asyncio.to_thread(signer.credentials)
    except TimeoutError:
        return False, f"the upstream {route.upstream} gave no answer in {_PROBE_SECONDS} s."
    except upstream.ERRORS as error:
        return False, str(upstream.to_error(error, route))
    except ApiError as error:
        return False, f"the upstream answers, but the proxy {error}"
    # The proxy follows no redirect, and a gateway in front of a dead service answers so.
    if 300 <= response.status < 400 or response.status in (502, 503, 504):
        return False, f"the upstream {route.upstream} answers with status {response.status}."
    return True, f"the upstream answers (status {response.status} to a request with no key)"


async def _check_store(config: Config) -> None:
    """A replica or a full store answers reads too, so this writes a record that expires at once."""
    store = open_store(replace(config, store_days=1e-9))
    action = "read"
    try:
        await store.get([b"check"])
        action = "written"
        await store.put({b"check": records.placeholder("")})
    except StoreError as error:
        raise UserError(f"store: it cannot be {action} ({error}). Check --store.") from None
    finally:
        await store.backend.close()

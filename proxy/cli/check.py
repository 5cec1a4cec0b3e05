"""`think-proxy check`: find what would stop a start or break a request, without sending one."""

import asyncio
from argparse import ArgumentParser, Namespace

from proxy.cli import options
from proxy.config import Config
from proxy.config.policies import Policies
from proxy.errors import UserError
from proxy.server.settings import check_routes
from proxy.store import StoreError, open_store
from proxy.text import count, printable


def configure(parser: ArgumentParser) -> None:
    options.add(parser)


def main(args: Namespace) -> int:
    config = options.load(args)
    policies = Policies(config.policies)
    problems = []
    for name, path in policies.paths().items():
        try:
            if policies.get(name).lacks_native_form:
                print(printable(f"warning: {path}: it speaks of the think tool, so add `native`."))
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))
    check_routes(config, policies)
    if config.store or config.state_dir.exists():
        asyncio.run(_check_store(config))
    for route in config.routes.values():
        print(
            f"route {route.name}: think {route.think}, policy {route.policy}, to {route.upstream}"
        )
    print(f"ok: {count(len(config.routes), 'route')}, {len(policies.paths())} policies")
    return 0


async def _check_store(config: Config) -> None:
    store = open_store(config)
    try:
        await store.get([b"check"])
    except StoreError as error:
        raise UserError(f"store: it cannot be read ({error}). Check --store.") from None
    finally:
        await store.backend.close()

"""`think-proxy serve`."""

import shlex
import socket
from argparse import ArgumentParser, Namespace
from contextlib import AsyncExitStack, suppress

import uvloop
from yarl import URL

from proxy.cli import options, process
from proxy.config import Config
from proxy.config.arms import show_split
from proxy.core.policy.routes import DEFAULT
from proxy.errors import UserError
from proxy.server.serving import listen, running, url_of
from proxy.server.settings import Settings
from proxy.viewer.access import address

_MODES = {
    "on": "the think tool for Claude 3, Claude 4 and other servers' models;\n"
    "            native thinking for Claude 5 and later",
    "tool": "the think tool for every model",
    "native": "native thinking for every model",
    "off": "off",
}


def configure(parser: ArgumentParser) -> None:
    options.add(parser)


def main(args: Namespace) -> int:
    config = options.load(args)
    settings = Settings(config, process.warn)
    process.make_state_dir(config)
    bound = listen(config.host, config.port)
    _refuse_loop(config, bound)
    admin = _admin_listener(config) if config.admin else None
    banner = _banner(config, bound, admin)
    if config.workers > 1:
        from proxy.cli.workers import supervise

        return supervise(settings, bound, admin, banner)
    uvloop.run(_serve(settings, bound, admin, banner))
    return 0


async def _serve(
    settings: Settings, bound: socket.socket, admin: socket.socket | None, banner: str
) -> None:
    async with AsyncExitStack() as stack:
        listeners = await process.start_admin(
            stack, settings.config, admin, url_of(bound), settings.refresh
        )
        proxy = await stack.enter_async_context(running(settings, bound, process.warn, listeners))
        stop = process.on_stop(proxy.hurry)
        process.tune()
        print(banner, flush=True)
        await stop.wait()
        await proxy.drain(settings.config.grace_seconds)
        process.exit_soon()


def _admin_listener(config: Config) -> socket.socket:
    if config.admin_port is None and 0 < config.port < 65535:
        with suppress(UserError):  # nobody asked for this port, so any will do
            return listen(config.admin_host, config.port + 1)
    return listen(config.admin_host, config.admin_port or 0, "--admin-port")


def _refuse_loop(config: Config, bound: socket.socket) -> None:
    """The plain case. Any other loop is caught by the `Via` header, on the first request."""
    own = URL(url_of(bound))
    for route in config.routes.values():
        url = URL(route.upstream)
        host = "127.0.0.1" if url.host == "localhost" else url.host
        if (host, url.port) == (own.host, own.port):
            raise UserError(
                f"route {route.name}: the proxy would be its own upstream. "
                "Point --upstream at the API, and only the clients at the proxy."
            )


def _banner(config: Config, bound: socket.socket, admin: socket.socket | None) -> str:
    route, url = config.routes[DEFAULT], url_of(bound)
    lines = [
        f"think-proxy is listening on {url}",
        f"  clients   export ANTHROPIC_BASE_URL={url}",
        f"  upstream  {route.upstream}",
        f"  policy    {route.policy}",
        f"  mode      {_MODES[route.think]}",
        "            choose with --think or the x-think header: on, tool, native, off",
        f"  thoughts  think-proxy tail -f --state-dir {shlex.quote(str(config.state_dir))}",
    ]
    if route.split:
        lines.append(f"  split     {show_split(dict(route.split))}, in place of policy and mode")
    if route.guards:
        lines.append(f"  guards    {route.guards}")
    if others := [name for name in config.routes if name != DEFAULT]:
        lines.append(f"  routes    {', '.join(others)} (at {url}/r/NAME)")
    if admin:
        lines.append(f"  viewer    {address(url_of(admin), config)} (metrics at /metrics)")
    return "\n".join(lines)

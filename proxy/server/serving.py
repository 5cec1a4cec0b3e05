"""Start the proxy on a socket, keep its state tidy, and stop it."""

import asyncio
import random
import secrets
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from aiohttp import web

from proxy.config import Config
from proxy.config.schema import MB
from proxy.connections import Server
from proxy.core.history import records
from proxy.engine import purges
from proxy.engine.outbox import Fault, Listener, Outbox
from proxy.errors import UserError
from proxy.log.index import forget_expired
from proxy.log.write import LogFile
from proxy.server import Services
from proxy.server.app import Proxy
from proxy.server.settings import Settings, Warn
from proxy.server.traffic import Traffic
from proxy.server.upstream import Upstreams
from proxy.store import StoreError, open_store
from proxy.telemetry import traces
from proxy.telemetry.warnings import Warnings
from proxy.text import count

_FIRST_TIDY_SECONDS, _TIDY_SECONDS = 10, 3600


@asynccontextmanager
async def running(
    config: Config | Settings,
    bound: socket.socket,
    warn: Warn,
    listeners: Sequence[Listener] = (),
    instance: str = "",
    orphaned: asyncio.Event | None = None,
) -> AsyncIterator[Proxy]:
    """Serve on a bound socket. Leaving the block ends whatever still runs, with an error.

    `listeners` are added to the standard ones, as `cli` does with metrics. Workers share an
    `instance`, which goes in `Via` to detect loops. Once `orphaned` is set, the port is given up.
    """
    settings = config if isinstance(config, Settings) else Settings(config, warn)
    config = settings.config
    store = open_store(config)
    log = LogFile(
        config.state_dir,
        max_bytes=config.log_file_mb * MB,
        files=config.log_files,
        days=config.log_days,
    )
    services = Services(
        settings,
        Traffic(lambda: settings.config),
        Upstreams(settings.warn_once),
        store,
        Outbox(log, [*traces.listeners(warn), Warnings(warn), *listeners]),
        via=f"1.1 think-proxy-{instance or secrets.token_hex(6)}",
    )
    proxy = Proxy(services)
    server = Server(
        proxy.handle,
        lambda: settings.config.idle_seconds,
        settings.warn_once,
        handler_cancellation=True,
    )
    runner = web.ServerRunner(server, shutdown_timeout=1)
    chores = [asyncio.create_task(chore) for chore in (proxy.traffic.watch(), _tidy(services))]
    try:
        await runner.setup()
        site = web.SockSite(runner, bound, backlog=4096)
        await site.start()
        if orphaned:
            chores.append(asyncio.create_task(_give_way(orphaned, site, server)))
        yield proxy
    finally:
        if not proxy.traffic.draining:
            await proxy.traffic.drain(0)
            await services.outbox.flush(config.grace_seconds)
        for chore in chores:
            chore.cancel()
        await runner.cleanup()
        await services.upstreams.close()
        await store.backend.close()
        if lost := await services.outbox.close():
            warn(f"the log is blocked or failing: {count(lost, 'line')} could not be written.")


async def _give_way(orphaned: asyncio.Event, site: web.SockSite, server: Server) -> None:
    """Free the port for the next proxy, and send it the callers that keep a connection open."""
    await orphaned.wait()
    await site.stop()
    while True:
        server.close_idle()
        await asyncio.sleep(0.05)


async def _tidy(services: Services) -> None:
    """Delete what has expired: soon after the start, then every hour."""
    await asyncio.sleep(_FIRST_TIDY_SECONDS * random.uniform(0.5, 1.5))
    while True:
        services.outbox.prune()
        config = services.settings.config
        await asyncio.to_thread(purges.expire, config.state_dir, config.turn_seconds)
        await asyncio.to_thread(forget_expired, config.state_dir)
        records.forget_decoded()  # or a purged thought would stay in memory
        try:
            await services.store.backend.sweep()
        except StoreError as error:
            message = f"cannot expire old records: {error}"
            services.outbox.fault(Fault("store_write", message))
        await asyncio.sleep(_TIDY_SECONDS)


def listen(host: str, port: int, setting: str = "--port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # `::` means every address, but Python would leave out those of IPv4.
        both = ":" in host and not host.strip(":0") and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=both)
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]
        raise UserError(f"cannot listen on {host}:{port}: {reason}. Change {setting}.") from None


def url_of(bound: socket.socket) -> str:
    """Where a client on this machine reaches it."""
    host, port = bound.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

"""`serve --workers N`: processes that share one socket, under one that keeps them alive."""

import asyncio
import multiprocessing
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Semaphore

import uvloop

from proxy.cli import process
from proxy.errors import UserError
from proxy.server.listen import url_of
from proxy.server.serving import running
from proxy.server.settings import Settings

_SPAWN = multiprocessing.get_context("spawn")


def supervise(
    settings: Settings, bound: socket.socket, admin: socket.socket | None, banner: str
) -> int:
    instance, ready = secrets.token_hex(6), _SPAWN.Semaphore(0)

    def start() -> BaseProcess:
        """A new worker gets the last good settings."""
        worker = _SPAWN.Process(target=_work, args=(settings, bound, instance, ready, os.getpid()))
        worker.start()
        return worker

    async def run() -> None:
        async with AsyncExitStack() as stack:
            if admin:
                await process.start_admin(
                    stack, settings.config, admin, url_of(bound), lambda: settings.config
                )
            await _keep_alive(settings, start, ready, banner)

    with tempfile.TemporaryDirectory(prefix="think-proxy-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        asyncio.run(run())
    return 0


async def _keep_alive(
    settings: Settings, start: Callable[[], BaseProcess], ready: Semaphore, banner: str
) -> None:
    """A worker that cannot start ends the whole, so that whatever runs the proxy sees it."""
    workers: list[BaseProcess] = []
    stop = process.on_stop(lambda: None)
    try:
        while not stop.is_set():
            settings.refresh_all()
            for worker in [worker for worker in workers if not worker.is_alive()]:
                process.say(f"a worker ended with status {worker.exitcode}; starting another.")
                workers.remove(worker)
            new = [start() for _ in range(settings.config.workers - len(workers))]
            workers += new
            for _ in new:
                while not ready.acquire(False) and not stop.is_set():
                    if any((worker.exitcode or 0) > 0 for worker in new):
                        raise UserError("a worker failed to start.")
                    if not all(worker.is_alive() for worker in new):
                        break  # killed from outside
                    await asyncio.sleep(0.02)
            if banner:
                print(banner, flush=True)
                banner = ""
            await asyncio.sleep(0.1)
    finally:
        for worker in workers:
            worker.terminate()
        while any(worker.is_alive() for worker in workers):
            await asyncio.sleep(0.02)


def _work(
    settings: Settings, bound: socket.socket, instance: str, ready: Semaphore, parent: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until there is something to stop

    async def serve() -> None:
        listeners = []
        if settings.config.admin:
            from proxy.telemetry.metrics import Metrics

            listeners = [Metrics()]
        async with running(settings, bound, process.say, listeners, instance) as proxy:
            stop = process.on_stop(proxy.traffic.abort_all)
            process.tune()
            ready.release()
            while not stop.is_set() and os.getppid() == parent:
                await asyncio.sleep(0.05)
            await proxy.traffic.drain(settings.config.grace_seconds)

    uvloop.run(serve())

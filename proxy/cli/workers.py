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
from proxy.config import Config
from proxy.core.errors import UserError
from proxy.server.app import running

_SPAWN = multiprocessing.get_context("spawn")


def supervise(
    config: Config, listener: socket.socket, admin: socket.socket | None, banner: str
) -> int:
    instance, ready = secrets.token_hex(6), _SPAWN.Semaphore(0)

    def start() -> BaseProcess:
        worker = _SPAWN.Process(target=_work, args=(config, listener, instance, ready, os.getpid()))
        worker.start()
        return worker

    async def run() -> None:
        async with AsyncExitStack() as stack:
            if admin:
                await process.start_admin(stack, config, admin)
            await _keep_alive(config.workers, start, ready, banner)

    with tempfile.TemporaryDirectory(prefix="think-proxy-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        asyncio.run(run())
    return 0


async def _keep_alive(
    count: int, start: Callable[[], BaseProcess], ready: Semaphore, banner: str
) -> None:
    workers: list[BaseProcess] = []
    stop = process.on_stop(lambda: None)
    try:
        workers += [start() for _ in range(count)]
        for _ in workers:
            while not ready.acquire(False):
                if stop.is_set():
                    return
                if not all(worker.is_alive() for worker in workers):
                    raise UserError("a worker failed to start.")
                await asyncio.sleep(0.02)
        print(banner, flush=True)
        while not stop.is_set():
            for position, worker in enumerate(workers):
                if not worker.is_alive():
                    process.say(f"a worker ended with status {worker.exitcode}; starting another.")
                    workers[position] = start()
            await asyncio.sleep(0.1)
    finally:
        for worker in workers:
            worker.terminate()
        while any(worker.is_alive() for worker in workers):
            await asyncio.sleep(0.02)


def _work(
    config: Config, listener: socket.socket, instance: str, ready: Semaphore, parent: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until there is something to stop

    async def serve() -> None:
        metrics = None
        if config.admin:
            from proxy.admin.metrics import Metrics

            metrics = Metrics()
        async with running(config, listener, process.say, metrics, instance) as proxy:
            stop = process.on_stop(proxy.traffic.abort_all)
            process.tune()
            ready.release()
            while not stop.is_set() and os.getppid() == parent:
                await asyncio.sleep(0.05)
            await proxy.traffic.drain(proxy.services.settings.config.grace_seconds)

    uvloop.run(serve())

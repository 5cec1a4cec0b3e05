"""What every process that serves has in common."""

import asyncio
import atexit
import ctypes
import gc
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from proxy.config import Config
from proxy.engine.outbox import Listener
from proxy.errors import UserError
from proxy.store import ELSEWHERE
from proxy.text import count, printable
from proxy.threads import JobThread

if TYPE_CHECKING:
    from proxy.telemetry.metrics import Metrics

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_EXIT_SECONDS = 9
_MOST_WARNINGS = 100


def say(message: str) -> None:
    with suppress(OSError):  # standard error may be on the disk that is full
        print(f"think-proxy: {printable(message)}", file=sys.stderr, flush=True)


class _Warner:
    """Standard error for a process that serves. A pipe that nobody reads must not stop it."""

    def __init__(self) -> None:
        self._thread = JobThread("stderr")
        self._room = threading.Semaphore(_MOST_WARNINGS)
        self._lost = 0
        self.lock = threading.Lock()  # the exporter of traces warns from a thread of its own
        atexit.register(self._flush)

    def warn(self, message: str) -> None:
        if not self._room.acquire(blocking=False):
            self._lost += 1
            return
        text = f"think-proxy: {printable(message)}\n"
        if self._lost:
            text = f"think-proxy: standard error lost {count(self._lost, 'message')}.\n{text}"
            self._lost = 0
        self._thread.submit(partial(self._write, text.encode(errors="replace")))

    def _write(self, data: bytes) -> None:
        """Not through `sys.stderr`, whose lock a stuck thread would still hold at exit."""
        try:
            while data:
                data = data[os.write(2, data) :]
        except OSError:
            self._lost += 1
        self._room.release()

    def _flush(self) -> None:
        if self._thread.busy:
            self._thread.submit(lambda: None).wait(1)


_WARNER = _Warner()


def warn(message: str) -> None:
    """Like `say`, but it never blocks."""
    with _WARNER.lock:
        _WARNER.warn(message)


def make_state_dir(config: Config) -> None:
    try:
        config.state_dir.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"{config.state_dir}: cannot make the state directory: {error.strerror}. "
            "Change --state-dir."
        ) from None
    if config.store:
        with suppress(OSError):  # a full disk does not stop a start
            (config.state_dir / ELSEWHERE).touch(0o600)


def tune() -> None:
    """Call once start-up is done."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = 65536 if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):  # each turn takes two sockets
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    # A thread at work on a large request hands the interpreter back to the streams sooner.
    sys.setswitchinterval(0.001)
    # Requests make many short-lived containers and few cycles: collect less, and less often.
    gc.freeze()
    gc.set_threshold(10_000)
    # glibc gives a large body's memory back after each request, and faults it in for the next.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def on_stop(hurry: Callable[[], None]) -> asyncio.Event:
    """An event that SIGTERM or SIGINT sets. A second SIGINT calls `hurry`."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: hurry() if stop.is_set() else stop.set())
    return stop


def exit_soon() -> None:
    """Call once the turns have ended. If tidying up then hangs on a disk, SIGALRM ends it."""
    signal.alarm(_EXIT_SECONDS)


async def start_admin(
    stack: AsyncExitStack,
    config: Config,
    bound: socket.socket | None,
    proxy_url: str | None = None,
    current: Callable[[], Config] | None = None,
    metrics: "Metrics | None" = None,
) -> list[Listener]:
    """Returns the listeners that feed it. `current` gives the config after any reload."""
    if bound is None:
        return []

    from proxy.telemetry.metrics import Metrics
    from proxy.viewer.app import ProxyInfo, running

    metrics = metrics or Metrics()
    proxy = ProxyInfo(proxy_url, current or (lambda: config))
    admin = running(bound, config.state_dir, metrics, config.admin_token, proxy)
    await stack.enter_async_context(admin)
    return [metrics]

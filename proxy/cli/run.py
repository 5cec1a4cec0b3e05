"""`think-proxy run -- CMD`: a private proxy for one command.

The command keeps the terminal. The proxy runs in a thread and prints nothing until the command has
ended, while the main thread passes signals on and waits.
"""

import asyncio
import os
import signal
import socket
import sys
import threading
from argparse import REMAINDER, ArgumentParser, Namespace
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from proxy.cli import options, process
from proxy.config import Config
from proxy.core.policy.routes import DEFAULT
from proxy.errors import UserError
from proxy.server.serving import listen, running, url_of
from proxy.viewer.access import address

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_KEYS = {signal.SIGINT, signal.SIGQUIT}


def configure(parser: ArgumentParser) -> None:
    options.add(parser)
    parser.add_argument("command", nargs=REMAINDER, metavar="-- CMD…")


def main(args: Namespace) -> int:
    command = args.command[args.command[:1] == ["--"] :]
    if not command:
        raise UserError("name the command to run: think-proxy run -- CMD…")
    config = options.load_for_command(args)
    route = config.routes[DEFAULT]
    for warning in options.bypass_warnings(route):
        process.say(warning)
    process.make_state_dir(config)
    bound = listen(args.host or "127.0.0.1", config.port if args.port else 0)
    admin = listen(config.admin_host, config.admin_port or 0) if args.admin_port else None
    if admin:
        process.say(f"the viewer is at {address(url_of(admin), config)}")
    # Blocked before any thread starts, so that only `_wait` takes them.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    signal.signal(signal.SIGCHLD, lambda *_: None)
    started: Future[None] = Future()
    finished: Future[None] = Future()
    serve = _serve(config, bound, admin, started, finished)
    thread = threading.Thread(target=asyncio.run, args=(serve,))
    thread.start()
    try:
        started.result()
        try:
            child = os.posix_spawnp(
                command[0],
                command,
                options.client_environment(url_of(bound), route),
                setsigmask=before,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except OSError as error:
            process.say(f"cannot run {command[0]}: {error.strerror}.")
            return 127 if isinstance(error, FileNotFoundError) else 126
        process.tune()
        status = _wait(child)
    finally:
        finished.set_result(None)
        thread.join()
    return status if status >= 0 else 128 - status


async def _serve(
    config: Config,
    bound: socket.socket,
    admin: socket.socket | None,
    started: Future[None],
    finished: Future[None],
) -> None:
    async with AsyncExitStack() as stack:
        try:
            url = url_of(bound)
            listeners = await process.start_admin(stack, config, admin, url)
            warn = partial(_append, config.state_dir / "run.log")
            proxy = await stack.enter_async_context(running(config, bound, warn, listeners))
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        await asyncio.wrap_future(finished)
        # Nobody looks in run.log after a command that seemed to work.
        for warning in proxy.services.settings.warned:
            process.say(warning)


def _append(path: Path, message: str) -> None:
    with suppress(OSError), open(path, "a", opener=partial(os.open, mode=0o600)) as file:
        print(message, file=file)


def _wait(child: int) -> int:
    """The child's exit code. The terminal sends its keys' signals to the child by itself."""
    watched = {*_PASSED_ON, signal.SIGCHLD}
    while True:
        if sys.platform == "darwin":
            number = signal.sigwait(watched)
            typed = os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()
        else:
            info = signal.sigwaitinfo(watched)
            number, typed = info.si_signo, info.si_code > 0
        if number != signal.SIGCHLD and not (typed and number in _KEYS):
            os.kill(child, number)
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status)

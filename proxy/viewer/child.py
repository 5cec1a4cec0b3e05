"""The child process that reads the log, indexes it and answers the viewer.

A thread would share the interpreter's lock with the proxy, and so hold up its streams. The child
starts with the first question, and ends when its parent does, however that happens.
"""

import asyncio
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from proxy.config import Config

#: An HTTP status and a body.
Answer = tuple[int, bytes]
#: Takes the name of a question in `reader.py`, and its parameters.
Ask = Callable[[str, dict[str, str]], Awaitable[Answer]]


@asynccontextmanager
async def reader_process(state_dir: Path, config: "Callable[[], Config]") -> AsyncIterator[Ask]:
    """`config` gives the settings in force, whose prices may change."""
    child = _Child(state_dir)
    # One thread waits for the child, so questions take turns however many tabs ask.
    thread = ThreadPoolExecutor(1, "reader")

    async def ask(question: str, params: dict[str, str]) -> Answer:
        message = question, params, config().prices
        return await asyncio.get_running_loop().run_in_executor(thread, child.ask, message)

    try:
        yield ask
    finally:
        child.stop()
        thread.shutdown(wait=False, cancel_futures=True)


class _Child:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Connection | None = None
        self._is_stopped = False

    def ask(self, message: object) -> Answer:
        """It blocks. If the child has died, the next question starts another."""
        try:
            pipe = self._pipe or self._start()
            pipe.send(message)
            answer: Answer = pipe.recv()
        except (OSError, EOFError):
            self._kill()
            if self._pipe:
                self._pipe.close()
                self._pipe = None
            return 500, b"The process that reads the log has ended, or cannot start."
        return answer

    def stop(self) -> None:
        """For any thread. SQLite undoes a slice that is cut short."""
        self._is_stopped = True
        self._kill()

    def _start(self) -> Connection:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._state_dir)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the proxy.
            )
        if self._is_stopped:
            self._kill()
        return self._pipe

    def _kill(self) -> None:
        if process := self._process:
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # It is stuck on a disk.
                process.wait(1)


def _answer_questions(state_dir: Path) -> None:
    from proxy.viewer.reader import Reader

    os.nice(5)  # on a busy machine, turns come first
    reader, pipe = Reader(state_dir), Connection(sys.stdin.fileno())
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(reader.answer(*pipe.recv()))


if __name__ == "__main__":
    _answer_questions(Path(sys.argv[1]))

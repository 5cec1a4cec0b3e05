"""Work that must not hold up the event loop: a large request, or a disk that hangs."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_LARGE = 2 << 20
#: Most jobs take less, and blocking that long costs far less than being woken by the event loop.
_BRIEF_SECONDS = 0.001


async def compute(size: int, work: Callable[..., T], *arguments: object) -> T:
    """Call `work`, in a thread if the `size` in bytes of what it works on is large."""
    return await asyncio.to_thread(work, *arguments) if size > _LARGE else work(*arguments)


class ThreadJob(Generic[T]):
    __slots__ = ("_running", "_value", "_waiters", "_work", "done", "error")
    _value: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self.error: Exception | None = None
        self._waiters: list[Callable[[], object]] = []
        self._running = threading.Lock()
        self._running.acquire()
        self.done = False

    def wait(self, seconds: float) -> bool:
        """Block until the job is done, or for so long. Returns whether it is done."""
        return self._running.acquire(True, seconds) or self.done

    def when_done(self, callback: Callable[[], object]) -> None:
        """Have the event loop call this once the job is done, or call it now if it is."""
        if self.done:
            callback()
            return
        self._waiters.append(partial(asyncio.get_running_loop().call_soon_threadsafe, callback))
        if self.done:  # the thread may have looked for waiters just before
            self._wake()

    async def finish(self) -> None:
        """Wait without blocking. If this is cancelled, a job that has not begun is dropped."""
        finished = asyncio.Event()
        self.when_done(finished.set)
        try:
            await finished.wait()
        finally:
            self._work = None

    def result(self) -> T:
        """What the work returned or raised, once it is done."""
        if self.error:
            raise self.error
        return self._value

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            if work:
                self._value = work()
        except Exception as error:
            self.error = error
        self.done = True
        self._wake()
        self._running.release()

    def _wake(self) -> None:
        while self._waiters:
            # The other thread may take a waiter first, and the event loop may have closed.
            with suppress(IndexError, RuntimeError):
                self._waiters.pop()()


class JobThread:
    """Runs jobs one at a time, in order, on a thread that starts with the first.

    Python's own executors don't fit. They join their threads at exit, so one stuck call defeats
    SIGTERM, and handing a call to one costs more than a write to the log does.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: SimpleQueue[ThreadJob[Any] | None] | None = None
        self._newest: ThreadJob[Any] | None = None

    @property
    def busy(self) -> bool:
        return self._newest is not None and not self._newest.done

    def submit(self, work: Callable[[], T]) -> ThreadJob[T]:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_run, args=[self._jobs], name=self._name, daemon=True).start()
        job = self._newest = ThreadJob(work)
        self._jobs.put(job)
        return job

    def attempt(self, work: Callable[[], T]) -> ThreadJob[T]:
        """As `submit`, but block for a moment, so that the job is usually done on return."""
        is_next = not self.busy
        job = self.submit(work)
        if is_next:
            job.wait(_BRIEF_SECONDS)
        return job

    def stop(self) -> None:
        """The thread ends after the jobs that it has."""
        if self._jobs is not None:
            self._jobs.put(None)
        self._jobs = None


def _run(jobs: "SimpleQueue[ThreadJob[Any] | None]") -> None:
    while job := jobs.get():
        job.run()

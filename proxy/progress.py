"""Show how far a long job has come, on one line of a terminal.

with Progress("Reading the log") as progress:
    progress.show(0.42)
"""

import sys
from time import monotonic
from typing import Self

#: A job that is over sooner shows nothing.
_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.2


class Progress:
    """It writes to standard error, and only if that is a terminal. The line is wiped at the end."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._is_terminal = sys.stderr.isatty()
        self._next_at = monotonic() + _QUIET_SECONDS
        self._width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            self._draw("")

    def show(self, done: float | str) -> None:
        """Takes a share from 0 to 1, or words such as `120 conversations`."""
        if self._is_terminal and monotonic() >= self._next_at:
            self._next_at = monotonic() + _REDRAW_SECONDS
            words = done if isinstance(done, str) else f"{done:.0%}"
            self._draw(f"{self._job}: {words}")

    def _draw(self, line: str) -> None:
        print("\r" + line.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(line)

"""Write the log: an entry becomes a line, and a batch of lines is one append under a lock.

So workers never tear or lose a line. A line is with the kernel before `write` returns, and outlives
a killed process.
"""

import fcntl
import json
import os
import re
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import orjson
import structlog

from proxy.core.turn.entry import AnyEntry, parse, parse_outcome
from proxy.engine import purges
from proxy.log.files import LIVE, log_files

_DAY = 86400


def _render(_logger: Any, _method: str, event: structlog.typing.EventDict) -> bytes:
    entry: AnyEntry = event["event"]
    line = msgspec.to_builtins(entry)
    if not entry.ts.microsecond:  # readers may sort by this text, so it has one length
        line["ts"] = line["ts"].replace("Z", ".000000Z")
    try:
        return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
    except TypeError:
        # Many readers refuse a lone surrogate, so it is logged as U+FFFD.
        text = json.dumps(line, ensure_ascii=False, separators=(",", ":"), default=str)
        return re.sub("[\ud800-\udfff]", "\ufffd", text).encode() + b"\n"


#: It returns each line, for the outbox to gather.
_LOGGER = structlog.BoundLogger(structlog.ReturnLogger(), [_render], {})


class LogFile:
    """The live file. It rotates when it is full, and on the first write of a new UTC day."""

    def __init__(self, state_dir: Path, *, max_bytes: float, files: int, days: float) -> None:
        self._dir = state_dir
        self._path = str(state_dir / LIVE)
        self._max_bytes = max_bytes
        self._files = files
        self._days = days
        self._fd = self._inode = self._end = -1

    def line_of(self, entry: AnyEntry) -> bytes:
        line: bytes = _LOGGER.msg(entry)
        return line

    def write(self, lines: deque[bytes]) -> None:
        """Takes out the lines that it has written, and leaves no part of another behind.

        Raises `OSError` if the disk fails or is full.
        """
        try:
            while lines:
                status = self._lock()
                fitting = self._fitting(lines, status.st_size)
                is_old = status.st_mtime // _DAY < (time.time() - 1) // _DAY
                if status.st_size and (is_old or not fitting):
                    self._rotate()
                    continue
                fitting = fitting or [lines[0]]  # one long line may have a file to itself
                self._append(b"".join(self._unpurged(fitting)), status.st_size)
                for _ in fitting:
                    lines.popleft()
        finally:
            if self._fd >= 0:
                fcntl.flock(self._fd, fcntl.LOCK_UN)

    def prune(self) -> None:
        """Delete what is past the retention, the live file too if it has lain idle so long."""
        oldest = time.time() - self._days * _DAY
        paths = log_files(self._dir)
        for position, path in enumerate(paths):
            with suppress(FileNotFoundError):
                if len(paths) - position > self._files or path.stat().st_mtime < oldest:
                    path.unlink()

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = self._end = -1

    def _lock(self) -> os.stat_result:
        """Lock the file that now has the live name. Another worker may have rotated ours."""
        while True:
            if self._fd < 0:
                self._dir.mkdir(0o700, parents=True, exist_ok=True)
                self._fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
                self._inode = os.fstat(self._fd).st_ino
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            try:
                if (status := os.stat(self._path)).st_ino == self._inode:
                    return status
            except FileNotFoundError:
                pass
            self.close()

    def _fitting(self, lines: deque[bytes], size: int) -> list[bytes]:
        """The first lines, as many as a file of this size has room for."""
        fitting = []
        for line in lines:
            if (size := size + len(line)) > self._max_bytes:
                break
            fitting.append(line)
        return fitting

    def _unpurged(self, lines: list[bytes]) -> list[bytes]:
        """Call it under the lock. A purge that it does not hear of will then find the lines."""
        recent = purges.recent(self._dir)

        def is_purged(line: bytes) -> bool:
            entry = parse(line) or parse_outcome(line)
            return entry is not None and any(purge.takes(entry) for purge in recent)

        return [line for line in lines if not is_purged(line)] if recent else lines

    def _rotate(self) -> None:
        os.rename(self._path, self._dir / f"thoughts-{datetime.now(UTC):%Y%m%dT%H%M%S%f}.jsonl")
        self._lock()
        self.prune()

    def _append(self, data: bytes, size: int) -> None:
        if size and size != self._end and os.pread(self._fd, 1, size - 1) != b"\n":
            data = b"\n" + data  # a crash left half a line
        try:
            written = os.write(self._fd, data)
            while written < len(data):
                written += os.write(self._fd, data[written:])
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._fd, size)
            raise
        self._end = size + written

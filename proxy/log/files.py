"""Where the log's files are, and the version of their format."""

import os
import time
from pathlib import Path

LIVE = "thoughts.jsonl"
VERSION = 1
#: `purge` touches this file, so that the index and an open page know to start again.
PURGE_STAMP = "last-purge"


def log_files(state_dir: Path) -> list[Path]:
    """The files that exist, oldest first. The live one, if there is one, is last."""
    rotated = sorted(state_dir.glob("thoughts-[0-9]*T[0-9]*.jsonl"))
    live = state_dir / LIVE
    return [*rotated, live] if live.exists() else rotated


def edition(state_dir: Path) -> tuple[str, bytes]:
    """Changes when lines go: by a purge, by retention, or because the log was started anew."""
    try:
        with log_files(state_dir)[0].open("rb") as oldest:
            return last_purge(state_dir), oldest.read(100)
    except (OSError, IndexError):
        return last_purge(state_dir), b""


def last_purge(state_dir: Path) -> str:
    """Changes with each purge. That overwrites lines in place, so no size or time shows it."""
    try:
        return str((state_dir / PURGE_STAMP).stat().st_mtime_ns)
    except OSError:
        return ""


def stamp_purge(state_dir: Path) -> None:
    """The time is set by hand, since the file system's own clock ticks in milliseconds."""
    stamp, now = state_dir / PURGE_STAMP, time.time_ns()
    stamp.unlink(missing_ok=True)  # Another account may have made it.
    stamp.touch(0o600)
    os.utime(stamp, ns=(now, now))

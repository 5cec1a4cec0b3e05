"""Linux's accounts of a process and all its descendants."""

import os
import time
from contextlib import suppress
from pathlib import Path


def tree(pid: int) -> list[int]:
    found = [pid]
    for parent in found:
        for children in Path(f"/proc/{parent}/task").glob("*/children"):
            with suppress(OSError):  # the thread has ended
                found += map(int, children.read_text().split())
    return found


def cpu_seconds(pids: list[int]) -> float:
    """User and system time of all threads, living or not, and of children that have ended."""
    total = 0.0
    for pid in pids:
        with suppress(OSError):
            # The clock that clock_getcpuclockid(3) names. It counts nanoseconds, /proc only ticks.
            total += time.clock_gettime(~pid << 3 | 2)
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            total += (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    return total


def resident_bytes(pids: list[int]) -> int:
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(rollup.partition("\nRss:")[2].split()[0]) << 10 for rollup in rollups)

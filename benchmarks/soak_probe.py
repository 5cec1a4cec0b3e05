"""`think-proxy`, plus a line of JSON about the process on each SIGUSR1. Linux only."""

import asyncio
import json
import os
import signal
import sys
import time
from pathlib import Path

from proxy.cli import main


def report(*_: object) -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    state = {
        "tasks": len(asyncio.all_tasks()),
        "sockets": sum(path.is_socket() for path in Path("/proc/self/fd").iterdir()),
        "rss_mb": pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "cpu": time.process_time(),
    }
    os.write(1, json.dumps(state).encode() + b"\n")


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, report)
    sys.exit(main())

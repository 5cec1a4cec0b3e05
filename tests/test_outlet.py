"""Lines that wait for a blocked file are bounded, keep their order, and are counted if lost."""

import errno
import threading

import pytest

from proxy import outlet
from tests.support.proxies import until


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(outlet, "_PATIENCE_SECONDS", 0.01)


async def test_the_queue_is_bounded_and_no_line_goes_uncounted():
    unblocked, written = threading.Event(), []

    def write(line):
        unblocked.wait()
        if line.startswith(b"1"):
            raise OSError(errno.ENOSPC, "full")
        written.append(line[:1])

    lines = outlet.Outlet("test", write, 30_000)
    for digit in (b"0", b"1", b"2"):
        lines.write(digit * 10_000)
    with pytest.raises(OSError, match="blocked, and 3 lines wait"):
        lines.write(b"3")
    unblocked.set()
    await until(lambda: not lines.waiting())
    assert (lines.take_lost(), lines.take_lost()) == (1, 0)
    lines.write(b"4")
    assert lines.stop(lambda: None, 20) == 0 and written == [b"0", b"2", b"4"]

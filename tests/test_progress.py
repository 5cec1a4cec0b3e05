import sys

import pytest

from proxy import progress
from proxy.progress import Progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_job_shows_on_a_terminal_only(monkeypatch, capsys, is_terminal):
    now = 0
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with Progress("Reading") as shown:
        shown.show(0.1)
        now = 2
        shown.show(0.5)
        shown.show(0.6)
    expected = f"\rReading: 50%\r\r{' ' * 12}\r" if is_terminal else ""
    assert capsys.readouterr() == ("", expected)

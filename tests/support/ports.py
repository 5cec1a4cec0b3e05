"""A port that refuses every connection, and that no other program can take meanwhile."""

import atexit
import socket
from functools import cache


@cache
def refusing_port():
    """This process keeps it bound, and never listens on it."""
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    atexit.register(held.close)
    return held.getsockname()[1]


def refusing_url():
    return f"http://127.0.0.1:{refusing_port()}"

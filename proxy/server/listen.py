"""Bound sockets, and their URLs."""

import socket

from proxy.errors import UserError


def listen(host: str, port: int, setting: str = "--port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]
        raise UserError(f"cannot listen on {host}:{port}: {reason}. Change {setting}.") from None


def url_of(bound: socket.socket) -> str:
    """Where a client on this machine reaches it."""
    host, port = bound.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

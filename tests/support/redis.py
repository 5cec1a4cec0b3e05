"""A real Redis on loopback."""

import socket
import subprocess
import time
from contextlib import contextmanager

from tests.support.proxies import program

PASSWORD = "redis-test-password"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def redis_server(folder, *options, port=None, tls=False):
    """Yields the URL and the process."""
    port = port or free_port()
    listen = ["--port", "0", "--tls-port", port] if tls else ["--port", port]
    command = [program("redis-server"), *listen, "--bind", "127.0.0.1", "--save", ""]
    command += ["--dir", folder, "--requirepass", PASSWORD, *options]
    with subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None, "redis-server did not start"
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.02)
            yield f"redis{'s' * tls}://:{PASSWORD}@127.0.0.1:{port}/0", process
        finally:
            process.kill()

"""How to add a missing extra to this copy of the proxy, however it was installed."""

import os
import platform
import shlex
import sys
import sysconfig
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path


def hint(extra: str) -> str:
    """A sentence on how to install one of the extras in pyproject.toml."""
    if extra == "guards" and not _cel_has_a_wheel():
        return (
            "Its CEL library has no build for this Python. Install think-proxy under Python 3.11 "
            "to 3.14, neither free-threaded nor on musl."
        )
    if os.environ.get("IN_THINK_PROXY_IMAGE"):  # set in deploy/Dockerfile
        return f"Build the image again, with {extra} among its EXTRAS."
    packages = []
    for line in requires("think-proxy") or ():
        package, _, marker = line.partition(";")
        if f"extra == '{extra}'" in marker.replace('"', "'"):
            packages.append(package.strip())
    return f"Run: {install_command(*packages)}"


def install_command(*packages: str) -> str:
    """It names the packages themselves, since the proxy's own source may be gone by now."""
    prefix = Path(sys.prefix)
    if (prefix / "pipx_metadata.json").exists():
        command = ["pipx", "inject", prefix.name]
    elif find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install"]
    else:  # uv leaves pip out of the environments that it makes
        command = ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*command, *packages])


def _cel_has_a_wheel() -> bool:
    is_musl = sys.platform == "linux" and platform.libc_ver()[0] != "glibc"
    is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
    return sys.version_info < (3, 15) and not is_musl and not is_free_threaded

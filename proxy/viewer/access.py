"""The viewer's token. Every user of a machine can reach its loopback, so there always is one."""

import secrets
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from proxy.config import Config

TOKEN_FILE = "viewer.token"


def address(url: str, config: Config) -> str:
    """What to print for the admin listener at `url`. A configured token is never printed."""
    if config.admin_token:
        return f"{url}/"
    return f"{url}/?token={own_token(config.state_dir)}"


@cache
def own_token(state_dir: Path) -> str:
    """The token for when none is configured. It is kept, so that links outlast a restart.

    On a full or read-only disk it lasts as long as this process.
    """
    path = state_dir / TOKEN_FILE
    with suppress(OSError, ValueError):
        is_private = not path.stat().st_mode & 0o077
        if is_private and (kept := path.read_text().strip()):
            return kept
    token = secrets.token_hex(24)
    with suppress(OSError):
        # A temporary file is for its owner alone from the start.
        with tempfile.NamedTemporaryFile("w", dir=state_dir, delete=False) as file:
            file.write(token)
        Path(file.name).replace(path)
    return token

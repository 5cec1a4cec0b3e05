"""Where hidden rounds wait for the next turn: SQLite on one machine, Redis for replicas."""

from pathlib import Path

from proxy.config import Config
from proxy.config.schema import SQLITE
from proxy.store.interface import Backend, Store, StoreError

__all__ = ["ELSEWHERE", "Store", "StoreError", "open_store"]

#: An empty file in the state directory. It tells `purge` that a proxy there was given a `store`.
ELSEWHERE = "store-is-elsewhere"


def open_store(config: Config) -> Store:
    """Nothing is opened until the first call, so a store that is down does not stop a start."""
    backend: Backend
    url, timeout = config.store, config.store_timeout_seconds
    lifetime = config.store_days * 86400
    if url.startswith(("redis://", "rediss://")):
        from proxy.store.redis import Redis

        backend = Redis(url, lifetime, timeout)
    else:
        from proxy.store.sqlite import Sqlite

        path = Path(url.removeprefix(SQLITE)) if url else config.state_dir / "turns.db"
        backend = Sqlite(path, lifetime, timeout)
    return Store(backend, timeout)

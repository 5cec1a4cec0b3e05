"""The store for replicas. A key is `think-proxy:1:HEX`; a value is `WRITTEN RECORD`."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from redis import ReadOnlyError, RedisError, ResponseError
from redis import asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from proxy.errors import UserError
from proxy.store.interface import (
    CHORE_SECONDS,
    MOST_BYTES,
    Doomed,
    StoreError,
    TooMuch,
    TracesRemain,
    refresh_after,
)

_PREFIX = "think-proxy:1:"
_CONNECTIONS = 32
_WRITING = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")
# ARGV: the lifetime, and the time left below which a use renews it, both in milliseconds.
# Then, for a look-up, the most bytes to return; for a write, the values.
_GET = """
local values, size = {}, 0
for i, key in ipairs(KEYS) do
    local value = redis.pcall('GET', key)
    values[i] = type(value) == 'string' and value
    size = size + (values[i] and #value or 0)
    if size > tonumber(ARGV[3]) and #KEYS > 1 then
        return false
    end
    if values[i] and redis.call('PTTL', key) < tonumber(ARGV[2]) then
        redis.pcall('PEXPIRE', key, ARGV[1])
    end
end
return values"""
_PUT = """
local values = {}
for i, key in ipairs(KEYS) do
    values[i] = false
    if not redis.call('SET', key, ARGV[i + 2], 'NX', 'PX', ARGV[1]) then
        local value = redis.pcall('GET', key)
        values[i] = type(value) == 'string' and value
        if redis.call('PTTL', key) < tonumber(ARGV[2]) then
            redis.call('PEXPIRE', key, ARGV[1])
        end
    end
end
return values"""


class Redis:
    def __init__(self, url: str, lifetime: float, timeout: float) -> None:
        try:
            pool = redis.BlockingConnectionPool.from_url(
                url,
                max_connections=_CONNECTIONS,
                timeout=None,
                socket_connect_timeout=timeout,
                # Turns have their own deadline. The library's default of 5 s would cut it short.
                socket_timeout=max(timeout, CHORE_SECONDS),
                retry=Retry(NoBackoff(), 1),  # a pooled connection may have died since its last use
            )
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):
            raise UserError(
                "store: the Redis URL is not valid. Use redis://:PASSWORD@HOST:PORT/DB, "
                "with special characters in the password percent-encoded."
            ) from None
        self._client: Any = redis.Redis.from_pool(pool)
        self._get = self._client.register_script(_GET)
        self._put = self._client.register_script(_PUT)
        renew_below = lifetime - refresh_after(lifetime)
        self._times = [max(1, int(lifetime * 1000)), int(renew_below * 1000)]
        self._timeout = timeout
        self._last_call_failed = False

    async def get(self, keys: list[bytes]) -> dict[bytes, bytes]:
        names = [_PREFIX + key.hex() for key in keys]
        values = await self._run(self._get, names, [MOST_BYTES])
        if values is None:
            raise TooMuch
        return _by_key(keys, values)

    async def put(self, records: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        values = [b"%.3f %s" % (time.time(), value) for value in records.values()]
        first = await self._run(self._put, [_PREFIX + key.hex() for key in records], values)
        return {
            key: data for key, data in _by_key([*records], first).items() if data != records[key]
        }

    async def _run(self, script: Any, names: list[str], arguments: list[Any]) -> Any:
        async with asyncio.timeout(self._timeout):
            with _errors():
                try:
                    return await self._run_once(script, names, arguments)
                except ResponseError:  # such as a replica's refusal to write
                    return await self._run_once(script, names, arguments)

    async def _run_once(self, script: Any, names: list[str], arguments: list[Any]) -> Any:
        """After a failover, open connections still lead to the old server. So connect anew."""
        if self._last_call_failed:
            self._last_call_failed = False
            await self._client.connection_pool.disconnect(inuse_connections=False)
        try:
            return await script(names, [*self._times, *arguments])
        except BaseException:  # a call that misses its deadline is cancelled
            self._last_call_failed = True
            raise

    async def purge(self, doomed: Doomed) -> int:
        count = 0
        with _errors():
            async for pairs in self._batches():
                if dead := [key for key, value in pairs if doomed(*_open(value))]:
                    count += await self._client.delete(*dead)
            try:
                await self._rewrite_files()
            except ResponseError:  # a managed Redis often forbids these commands
                advice = (
                    "Redis would not rewrite its files, which may still hold the text. "
                    "Have its administrator run BGREWRITEAOF and BGSAVE."
                )
                raise TracesRemain(advice) from None
        return count

    async def visit(self, see: Callable[[bytes, float], object]) -> None:
        with _errors():
            async for pairs in self._batches():
                for _, value in pairs:
                    see(*_open(value))

    async def _batches(self) -> AsyncIterator[list[tuple[bytes, bytes]]]:
        cursor = None
        while cursor != 0:
            cursor, keys = await self._client.scan(cursor or 0, _PREFIX + "*", 500)
            values = await self._client.mget(keys) if keys else []
            yield [(key, value) for key, value in zip(keys, values, strict=True) if value]

    async def _rewrite_files(self) -> None:
        """The append-only file and the snapshot hold deleted text until they are written anew."""
        state = await self._when_idle()
        if state.get("aof_enabled"):
            await self._client.bgrewriteaof()
            if (await self._when_idle()).get("aof_last_bgrewrite_status") != "ok":
                raise StoreError("Redis failed to rewrite its append-only file")
        # A Redis that keeps nothing on disk must not start now.
        if state.get("rdb_saves") or (await self._client.config_get("save")).get("save"):
            await self._client.bgsave()
            if (await self._when_idle()).get("rdb_last_bgsave_status") != "ok":
                raise StoreError("Redis failed to rewrite its snapshot")

    async def _when_idle(self) -> dict[str, Any]:
        """Wait until Redis writes no file. One that it began earlier has the old text."""
        deadline = time.monotonic() + CHORE_SECONDS
        while time.monotonic() < deadline:
            state: dict[str, Any] = await self._client.info("persistence")
            if not any(state.get(name) for name in _WRITING):
                return state
            await asyncio.sleep(0.05)
        raise StoreError(f"Redis is still rewriting its files after {CHORE_SECONDS} s")

    async def sweep(self) -> None:
        """Redis expires keys by itself. When it rewrites its files is its operator's choice."""

    async def close(self) -> None:
        await self._client.aclose()


def _by_key(keys: list[bytes], values: list[bytes | None]) -> dict[bytes, bytes]:
    pairs = zip(keys, values, strict=True)
    return {key: value.partition(b" ")[2] for key, value in pairs if value}


def _open(value: bytes) -> tuple[bytes, float]:
    written, _, record = value.partition(b" ")
    try:
        return record, float(written)
    except ValueError:
        return value, 0


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except ReadOnlyError:
        raise StoreError("Redis: it is a replica, which takes no writes") from None
    except (RedisError, OSError) as error:
        raise StoreError(f"Redis: {type(error).__name__}") from None

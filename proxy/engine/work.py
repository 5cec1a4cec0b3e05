"""Keep the work on one large request from holding up everyone else's."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_LARGE = 2 << 20


async def compute(size: int, work: Callable[..., T], *arguments: object) -> T:
    """Call `work`, in a thread if the `size` in bytes of what it works on is large."""
    return await asyncio.to_thread(work, *arguments) if size > _LARGE else work(*arguments)

"""Run the `redact` patterns in helper processes, where a slow one holds up no request.

Python's `re` can be neither stopped nor run beside the event loop in a thread. The libraries that
can (`regex`, RE2) match differently or lack lookarounds, and would miss what `re` finds.
"""

import asyncio
import pickle
import re
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Collection, Sequence
from contextlib import suppress

from proxy.engine import patterns as helper_program

#: A text, and whether it may be JSON.
Text = tuple[str, bool]

_HELPERS = 4
_MOST_WAITING = 1000
#: The processor time that one job may take, and what each million characters adds to it.
_SECONDS = 1.0
_SECONDS_A_MILLION = 0.5
_NAME_SIZE = 200


class Redactor:
    """Helpers start when they are first needed, so without patterns there are none."""

    def __init__(self) -> None:
        self._idle: list[Process] = []
        self._free = asyncio.Semaphore(_HELPERS)
        self._jobs = 0

    @property
    def backed_up(self) -> bool:
        """Some jobs are waiting for a helper."""
        return self._jobs > _HELPERS

    async def redact(
        self, patterns: Sequence[re.Pattern[str]], texts: Collection[Text]
    ) -> tuple[dict[Text, str], str | None]:
        """The redacted texts. If some are missing, also the reason why."""
        done: dict[Text, str] = {}
        if self._jobs >= _MOST_WAITING:
            return done, "too many texts were waiting for the redact patterns"
        self._jobs += 1
        try:
            async with self._free:
                # Names go first and the longest last, so that a slow text takes little with it.
                in_order = sorted(texts, key=lambda text: max(len(text[0]), _NAME_SIZE))
                await self._run(patterns, in_order, done)
        except (asyncio.IncompleteReadError, ConnectionError):
            return done, "a redact pattern ran too long"
        except OSError as error:
            return done, f"the process that redacts did not start ({error.strerror})"
        finally:
            self._jobs -= 1
        return done, None

    async def close(self) -> None:
        while self._idle:
            await _stop(self._idle.pop())

    async def _run(
        self, patterns: Sequence[re.Pattern[str]], texts: list[Text], done: dict[Text, str]
    ) -> None:
        seconds = _SECONDS + _SECONDS_A_MILLION * sum(len(text) for text, _ in texts) / 1e6
        helper = await self._helper()
        assert helper.stdin and helper.stdout
        try:
            helper.stdin.write(pickle.dumps((patterns, texts, seconds)))
            for text in texts:
                size = int.from_bytes(await helper.stdout.readexactly(8))
                answer = await helper.stdout.readexactly(size)
                done[text] = answer.decode("utf-8", "surrogatepass")
        except BaseException:
            await _stop(helper)
            raise
        self._idle.append(helper)

    async def _helper(self) -> Process:
        while self._idle:
            helper = self._idle.pop()
            assert helper.stdin
            if helper.returncode is None and not helper.stdin.is_closing():
                return helper
        # With -I and -S it reads no settings and no site packages, and starts quickly.
        command = (sys.executable, "-I", "-S", helper_program.__file__)
        return await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
        )


async def _stop(helper: Process) -> None:
    assert helper.stdin and helper.stdout
    if not helper.stdout.at_eof():  # else it has ended by itself
        with suppress(ProcessLookupError):
            helper.kill()
    helper.stdin.close()
    await helper.stdout.read()
    await helper.wait()

"""Hand each event to every listener. Whatever a listener does, the turn goes on."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress

from proxy.engine.events import (
    Event,
    FaultEvent,
    Listener,
    ListenerError,
    ThoughtEvent,
    TurnEvent,
    traceback_of,
)
from proxy.engine.redactor import Redactor

_BATCH_SECONDS = 0.05
_CLOSING_SECONDS = 2


class Listeners:
    def __init__(self, listeners: Sequence[Listener]) -> None:
        self._listeners = listeners
        self._batch: list[TurnEvent] | None = None
        self._pending: set[asyncio.Task[None]] = set()
        self.redactor = Redactor()

    def tell(self, event: Event) -> list[str]:
        """Returns a note for each listener that lost the event."""
        if isinstance(event, FaultEvent):
            self.fault(event)
            return []
        if isinstance(event, TurnEvent) and event.uneventful:
            # A burst of such turns costs less in a batch.
            if self._batch is not None:
                self._batch.append(event)
                return []
            self._batch = []
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)
        return self._tell(event)

    def fault(self, event: FaultEvent) -> None:
        for listener in self._listeners:
            with suppress(Exception):  # to report it would be one more fault for the same listener
                listener.fault(event)

    def in_background(self, telling: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Run the telling of an event that must be redacted first. It may outlive its request."""
        task = asyncio.create_task(telling)
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)
        return task

    async def caught_up(self) -> None:
        """Wait until the listeners have heard every event that was sent before now."""
        if self._pending:
            await asyncio.wait(self._pending)
        self.flush()

    def flush(self) -> None:
        batch, self._batch = self._batch or [], None
        for event in batch:
            self._tell(event)

    async def close(self) -> None:
        """Tell what is still owed, and stop the redactor and the listeners."""
        if self._pending:
            _, late = await asyncio.wait(self._pending, timeout=_CLOSING_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)
        self.flush()
        await self.redactor.close()
        for listener in self._listeners:
            with suppress(Exception):
                listener.close()

    def _tell(self, event: ThoughtEvent | TurnEvent) -> list[str]:
        lost = []
        for listener in self._listeners:
            try:
                if isinstance(event, TurnEvent):
                    listener.turn(event)
                else:
                    listener.thought(event)
            except ListenerError as error:
                self.fault(error.fault)
                lost.append(error.fault.message)
            except Exception as error:
                message = f"internal error in {type(listener).__name__}:\n{traceback_of(error)}"
                self.fault(FaultEvent("internal", message))
        return lost

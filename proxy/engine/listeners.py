"""Hand each event to every listener."""

import asyncio
from collections.abc import Sequence

from proxy.engine.events import FaultEvent, Listener, ListenerError, ThoughtEvent, TurnEvent

_BATCH_SECONDS = 0.05


class Listeners:
    """`thought` and `turn` return a note for each listener that lost the event."""

    def __init__(self, listeners: Sequence[Listener]) -> None:
        self._listeners = listeners
        self._batch: list[TurnEvent] | None = None

    def thought(self, event: ThoughtEvent) -> list[str]:
        lost = []
        for listener in self._listeners:
            try:
                listener.thought(event)
            except ListenerError as error:
                self.fault(error.fault)
                lost.append(error.fault.message)
        return lost

    def turn(self, event: TurnEvent) -> list[str]:
        if event.summary.usage is None and not event.error and not event.notes:
            # Nothing was read and nothing went wrong. A burst of such turns costs less in a batch.
            if self._batch is not None:
                self._batch.append(event)
                return []
            self._batch = []
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)
        return self._turn(event)

    def fault(self, event: FaultEvent) -> None:
        for listener in self._listeners:
            listener.fault(event)

    def flush(self) -> None:
        batch, self._batch = self._batch or [], None
        for event in batch:
            self._turn(event)

    def _turn(self, event: TurnEvent) -> list[str]:
        lost = []
        for listener in self._listeners:
            try:
                listener.turn(event)
            except ListenerError as error:
                self.fault(error.fault)
                lost.append(error.fault.message)
        return lost

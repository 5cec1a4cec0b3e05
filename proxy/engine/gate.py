"""The one way from a request to the listeners. No event passes it before it is clean."""

import asyncio

from proxy.config import Config
from proxy.core.wire import notes
from proxy.core.wire.codec import dumps
from proxy.engine.aliases import LONGEST_NAME
from proxy.engine.cleaning import cleaned
from proxy.engine.events import Event, FaultEvent, TurnEvent
from proxy.engine.listeners import Listeners
from proxy.engine.patterns import MARK
from proxy.engine.redactor import Text

SHORTEST_SECRET = 8  # anything shorter is a stand-in, and would match ordinary words
WITHHELD = "[not logged: it could not be redacted]"
_LONGEST_WAIT = 0.5  # seconds that a reply's end waits for its lines to be redacted


class Gate:
    """`secrets` are the request's credentials. Notes on what was lost are added to `notes`."""

    __slots__ = ("_last", "_listeners", "_notes", "_patterns", "_secrets")

    def __init__(
        self, listeners: Listeners, config: Config, secrets: list[str], notes: list[str]
    ) -> None:
        self._listeners = listeners
        self._patterns = config.redact
        self._secrets = secrets
        self._notes = notes
        self._last: asyncio.Task[None] | None = None

    def send(self, event: Event) -> None:
        if self._patterns:
            self._last = self._listeners.in_background(self._redact_and_tell(event, self._last))
        else:
            self._tell(event if self._is_clean(event) else cleaned(event, self.scrub))

    async def wait(self) -> None:
        """Give the listeners time to hear what was sent, unless other requests are in the way."""
        if self._last:
            await asyncio.sleep(0)  # by then this request's job has been counted
            if not self._listeners.redactor.backed_up:
                await asyncio.wait([self._last], timeout=_LONGEST_WAIT)

    def scrub(self, text: str, may_be_json: bool = False) -> str:
        for secret in self._secrets:
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, "[credential]")
                if may_be_json:
                    text = text.replace(dumps(secret)[1:-1].decode(), "[credential]")
        return text

    def _is_clean(self, event: Event) -> bool:
        """Most events have no credential and nothing to cut. One look at their JSON tells."""
        if isinstance(event, FaultEvent) or len(event.about.model or "") > LONGEST_NAME:
            return False
        if isinstance(event, TurnEvent):
            summary = event.summary
            if event.error or event.content or summary.refusal or summary.checkpoint:
                return False
        try:
            whole = dumps(event)
        except RecursionError:
            return False
        for secret in self._secrets:
            if len(secret) >= SHORTEST_SECRET and dumps(secret)[1:-1] in whole:
                return False
        return True

    async def _redact_and_tell(self, event: Event, before: asyncio.Task[None] | None) -> None:
        """Go over the event twice: to collect its texts, and to put their redacted forms in."""
        if before:
            await asyncio.wait([before])
        texts: dict[Text, None] = {}

        def collect(text: str, may_be_json: bool = False) -> str:
            texts[self.scrub(text, may_be_json), may_be_json] = None
            return text

        def look_up(text: str, may_be_json: bool = False) -> str:
            if not isinstance(event, FaultEvent) and _may_be_cut(text, event.about.conversation):
                return MARK
            return redacted.get((self.scrub(text, may_be_json), may_be_json), WITHHELD)

        cleaned(event, collect)
        redacted, why_not = await self._listeners.redactor.redact(self._patterns, texts)
        ready = cleaned(event, look_up)
        if why_not:
            note = notes.REDACT_FAILED.format(why_not)
            self._listeners.fault(FaultEvent("redact", note))
            if note not in self._notes:
                self._notes.append(note)
                if isinstance(ready, TurnEvent):
                    ready.notes.append(note)
        self._tell(ready)

    def _tell(self, event: Event) -> None:
        for lost in self._listeners.tell(event):
            if lost not in self._notes:
                self._notes.append(lost)


def _may_be_cut(text: str, conversation: str | None) -> bool:
    """A long name was cut as it came in, for the store's keys, and may end in half a secret."""
    return text == conversation and len(text) >= LONGEST_NAME

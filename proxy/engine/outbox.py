"""The one way out for a turn's entries: redact them, tell the listeners, and write them in batches.

    put ─▶ redact ─▶ listeners ─▶ lines ─▶ one write, on a thread ─▶ the reply may end

A reply waits for its turn's line, so a killed process loses no answered turn, and a busy log slows
callers before it fills memory. It does not wait while the queue is stuck, behind a disk that hangs
or a pattern that runs out of time. A write holds up the event loop for a millisecond at most.
"""

import asyncio
import sys
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from proxy.core.turn.entry import AnyEntry, ThoughtEntry, TurnEntry
from proxy.core.wire import notes
from proxy.engine.patterns import Matcher
from proxy.engine.redact import Redaction, cleaned, is_clean, withheld
from proxy.text import count
from proxy.threads import JobThread, ThreadJob

MOST_BYTES = 64 << 20
#: The memory that a queued line takes beside its own bytes, roughly.
_OVERHEAD = 200
#: And that an entry takes beside its long texts, while it waits for the patterns.
_ENTRY_OVERHEAD = 6000
#: With several, a pattern that is slow on one text holds up no other turn.
_REDACTING_THREADS = 4
#: Turns that no reply waits for gather for so long, since a write costs more than a line does.
_TICK_SECONDS = 0.05
#: A write that takes longer than this is blocked.
_BLOCKED_SECONDS = 0.5
#: No reply waits longer. For as long again after redaction has failed, none waits at all.
_LONGEST_WAIT = 10
#: A proxy that is stopping gives up on a write that has hung for so long.
_HUNG_SECONDS = 5
_CLOSING_SECONDS = 2


class Fault(NamedTuple):
    """Something went wrong in the proxy itself, its store or its log."""

    kind: str
    message: str
    lines_lost: int = 0


def traceback_of(error: BaseException) -> str:
    """For a fault. An exception's message may hold a credential or a thought, so it is left out."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


class Listener:
    """Metrics and traces are listeners. They get clean entries, before the log. Never wait here."""

    def thought(self, entry: ThoughtEntry) -> None:
        pass

    def turn(self, entry: TurnEntry) -> None:
        pass

    def fault(self, fault: Fault) -> None:
        pass

    def close(self) -> None:
        """The proxy is stopping, and no more entries will come. This one may wait a moment."""


class Tracer(Listener):
    """A listener that also hears when things begin, since the upstream is told a span's id."""

    def begin_turn(self, turn_id: str, traceparent: str, tracestate: str) -> str | None:
        """Given the caller's headers. Returns the trace's id, if this turn is traced."""
        return None

    def begin_round(self, turn_id: str) -> str | None:
        """Returns the `traceparent` that names the round's span, if this turn is traced."""
        return None

    def forget_turn(self, turn_id: str) -> None:
        """The turn will have no entry."""


class LogWriter(Protocol):
    """`log.write` provides it. All but `line_of` may block."""

    def line_of(self, entry: AnyEntry) -> bytes: ...

    def write(self, lines: deque[bytes]) -> None:
        """Takes out the lines that it has written. Raises `OSError` if it can't write the rest."""

    def prune(self) -> None: ...

    def close(self) -> None: ...


@dataclass(slots=True, eq=False)
class Ticket:
    """An entry on its way to the log."""

    #: Its turn's notes on what did not reach the log, which the outbox adds to.
    losses: list[str]
    #: What it counts against `MOST_BYTES`.
    size: int = 0
    #: Set while it is clean, but waits for an earlier entry of its turn.
    entry: AnyEntry | None = None
    line: bytes = b""
    #: It has been written, or lost.
    done: bool = False


class Outbox:
    def __init__(self, log: LogWriter, listeners: Sequence[Listener]) -> None:
        self._log = log
        self._listeners = listeners
        self.tracer = next((each for each in listeners if isinstance(each, Tracer)), Tracer())
        self._loop = asyncio.get_running_loop()
        self._thread = JobThread("log")
        self._timer: asyncio.TimerHandle | None = None
        self._redactors = ThreadPoolExecutor(_REDACTING_THREADS, "redact")
        #: How many entries are queued, at any stage, and their size.
        self._queued = self._bytes = 0
        #: For each turn that has entries waiting for the patterns, its entries in order.
        self._redacting: dict[str, deque[Ticket]] = {}
        self._to_write: list[Ticket] = []
        #: The replies that wait for their line, and since when.
        self._waiting: dict[Ticket, tuple[asyncio.Future[None], float]] = {}
        #: The running write, when it began, and when a blocked one was last reported.
        self._writing: ThreadJob[None] | None = None
        self._writing_since = self._reported = 0.0
        self._redaction_stuck_until = 0.0
        self._lost = 0

    def put(self, entry: AnyEntry, redaction: Redaction, losses: list[str]) -> Ticket:
        ticket = Ticket(losses)
        self._queued += 1
        if not self._timer:  # after a quiet moment there is nothing to gather
            self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
            self._loop.call_soon(self._write)
        elif isinstance(entry, ThoughtEntry):  # someone may be watching, with `tail -f`
            self._loop.call_soon(self._write)
        if redaction.patterns:
            # A copy, since its turn goes on to change the entry.
            self._redact(ticket, replace(entry), redaction)
        elif line := self._line_if_clean(entry, redaction.secrets, losses):
            self._pass_on(ticket, replace(entry), line)
        else:
            self._pass_on(ticket, cleaned(entry, redaction.secrets))
        return ticket

    async def wait(self, ticket: Ticket) -> None:
        """Wait until the entry is in the log, unless the queue is stuck."""
        if ticket.done or self._is_stuck():
            return
        written = self._loop.create_future()
        self._waiting[ticket] = written, monotonic()
        self._loop.call_soon(self._write)  # other replies that end just now join the batch
        await written

    def fault(self, fault: Fault) -> None:
        for listener in self._listeners:
            with suppress(Exception):  # to report it would be one more fault for the same listener
                listener.fault(fault)

    def prune(self) -> None:
        self._thread.submit(self._log.prune)

    async def caught_up(self) -> None:
        """Wait until the listeners have heard of every turn that has ended."""
        turns = set(self._redacting)
        while not turns.isdisjoint(self._redacting):
            await asyncio.sleep(0.01)

    async def flush(self, seconds: float) -> None:
        """Give the queue so long to empty."""
        deadline = monotonic() + seconds
        while self._queued and monotonic() < deadline and self._write_age() < _HUNG_SECONDS:
            self._write()
            await asyncio.sleep(0.005)

    async def close(self) -> int:
        """Returns how many lines were lost since the start, those that are still queued too."""
        self._redactors.shutdown(wait=False, cancel_futures=True)
        await self.flush(_CLOSING_SECONDS)
        if self._timer:
            self._timer.cancel()
        self._thread.submit(self._log.close)
        self._thread.stop()
        for listener in self._listeners:
            with suppress(Exception):
                listener.close()
        return self._lost + self._queued

    def _line_if_clean(self, entry: AnyEntry, secrets: list[str], losses: list[str]) -> bytes:
        """The line of a turn that needs no change, as most without content don't. Else nothing."""
        if not isinstance(entry, TurnEntry) or entry.has_content or losses:
            return b""
        try:
            line = self._log.line_of(entry)
        except (RecursionError, TypeError):  # an upstream may put anything in its `usage`
            return b""
        return line if is_clean(line, secrets) else b""

    def _redact(self, ticket: Ticket, entry: AnyEntry, redaction: Redaction) -> None:
        """Have a thread run the patterns. If it can't, the entry goes on without its texts."""

        def work() -> tuple[AnyEntry, str]:
            matcher = Matcher(redaction.patterns)
            clean = cleaned(entry, redaction.secrets, matcher.redact)
            return clean, "a redact pattern ran too long" if matcher.ran_out else ""

        def give_up(reason: str) -> None:
            self._redacted(ticket, withheld(entry, redaction.secrets), reason)

        def done(job: asyncio.Future[tuple[AnyEntry, str]]) -> None:
            if job.cancelled():
                give_up("the proxy had to stop")
            elif error := job.exception():
                give_up(f"the patterns failed with {type(error).__name__}")
            else:
                self._redacted(ticket, *job.result())

        self._redacting.setdefault(entry.id, deque()).append(ticket)
        if self._bytes >= MOST_BYTES:
            return give_up("too much was waiting for the redact patterns")
        try:
            self._loop.run_in_executor(self._redactors, work).add_done_callback(done)
        except RuntimeError:
            return give_up("no thread could run the patterns")
        self._resize(ticket, _memory_of(entry))

    def _redacted(self, ticket: Ticket, entry: AnyEntry, why_withheld: str) -> None:
        if why_withheld:
            note = notes.REDACT_FAILED.format(why_withheld)
            ticket.losses.append(note)
            self.fault(Fault("redact", note))
            self._redaction_stuck_until = monotonic() + _LONGEST_WAIT
        ticket.entry = entry
        in_order = self._redacting[entry.id]
        while in_order and (ready := in_order[0].entry):
            self._pass_on(in_order.popleft(), ready)
        if not in_order:
            del self._redacting[entry.id]
        self._loop.call_soon(self._write)

    def _pass_on(self, ticket: Ticket, entry: AnyEntry, line: bytes = b"") -> None:
        """Give a clean entry to the listeners, and queue its line, which may be at hand."""
        if ticket.losses and isinstance(entry, TurnEntry):
            entry.notes += tuple(dict.fromkeys(ticket.losses))
        for listener in self._listeners:
            try:
                if isinstance(entry, TurnEntry):
                    listener.turn(entry)
                elif isinstance(entry, ThoughtEntry):
                    listener.thought(entry)
            except Exception as error:
                message = f"internal error in {type(listener).__name__}:\n{traceback_of(error)}"
                self.fault(Fault("internal", message))
        ticket.entry = None
        self._resize(ticket, 0)
        if self._bytes >= MOST_BYTES and self._write_age() > _BLOCKED_SECONDS:
            return self._lose([ticket], "writing is blocked, and the queue is full")
        # A copy, because orjson leaves kilobytes of spare room behind what it returns.
        ticket.line = bytes(memoryview(line or self._log.line_of(entry)))
        self._resize(ticket, len(ticket.line) + _OVERHEAD)
        self._to_write.append(ticket)

    def _write(self) -> None:
        """Hand all the lines that are ready to the thread, unless it is at work."""
        if self._to_write and self._writing is None:
            batch, self._to_write = self._to_write, []
            self._writing_since = monotonic()
            lines = deque([ticket.line for ticket in batch])
            job = self._writing = self._thread.attempt(partial(self._log.write, lines))
            job.when_done(partial(self._written, job, batch, lines))

    def _written(self, job: ThreadJob[None], batch: list[Ticket], left: deque[bytes]) -> None:
        self._writing = None
        how_many = len(batch) - len(left)
        for ticket in batch[:how_many]:
            self._finish(ticket)
        if left:
            reason = getattr(job.error, "strerror", None) or type(job.error).__name__
            self._lose(batch[how_many:], reason)
        if self._waiting:
            self._write()

    def _lose(self, tickets: list[Ticket], reason: str) -> None:
        note = notes.LOG_WRITE.format(reason)
        self._lost += len(tickets)
        self.fault(Fault("log_write", f"{note}. Lost since the start: {self._lost}.", len(tickets)))
        for ticket in tickets:
            ticket.losses.append(note)
            self._finish(ticket)

    def _finish(self, ticket: Ticket) -> None:
        ticket.done, ticket.line = True, b""
        self._resize(ticket, 0)
        self._queued -= 1
        self._release(ticket)

    def _release(self, ticket: Ticket) -> None:
        """Let the reply that waits for this line go on, if there is one."""
        written, _ = self._waiting.pop(ticket, (None, 0))
        if written and not written.done():  # it is done if the caller has hung up
            written.set_result(None)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick) if self._queued else None
        self._write()
        now, stuck = monotonic(), self._is_stuck()
        for ticket, (_, since) in list(self._waiting.items()):
            if stuck or now - since > _LONGEST_WAIT:
                self._release(ticket)
        if self._write_age() > _BLOCKED_SECONDS and now - self._reported > 1:
            self._reported = now
            message = f"the log is blocked or slow, with {count(self._queued, 'line')} in memory."
            self.fault(Fault("log_write", message))

    def _is_stuck(self) -> bool:
        return self._write_age() > _BLOCKED_SECONDS or monotonic() < self._redaction_stuck_until

    def _write_age(self) -> float:
        """A busy event loop hears late that a write has ended, which is not the disk's fault."""
        is_running = self._writing is not None and not self._writing.done
        return monotonic() - self._writing_since if is_running else 0

    def _resize(self, ticket: Ticket, size: int) -> None:
        self._bytes += size - ticket.size
        ticket.size = size


def _memory_of(entry: AnyEntry) -> int:
    """Roughly what an entry holds before its texts are cut."""
    texts = []
    if isinstance(entry, ThoughtEntry):
        texts = [entry.thought]
    elif isinstance(entry, TurnEntry) and entry.content:
        parts = (*entry.content.input, *entry.content.output, *entry.withheld)
        texts = [part.text for part in parts]
    return _ENTRY_OVERHEAD + sum(map(sys.getsizeof, texts))

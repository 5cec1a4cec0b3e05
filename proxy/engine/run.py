"""Run one turn. The core makes each decision; this file does the waiting.

Whoever calls `run_turn` provides an `Upstream` and a `Caller`. `server.adapters` does so over HTTP.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec.structs import asdict

from proxy.config.schema import MB, Config
from proxy.core.history import visits
from proxy.core.history.records import Asking, ReadFailed, Stored
from proxy.core.plan import Options, Plan, make_plan
from proxy.core.turn import content
from proxy.core.turn.actions import (
    Action,
    Failed,
    Finished,
    NextRound,
    Note,
    RoundEnd,
    Send,
    Thought,
)
from proxy.core.turn.machine import TurnMachine
from proxy.core.turn.review import Review, Verdict
from proxy.core.wire.codec import WrongShape
from proxy.core.wire.errors import ApiError, Failure
from proxy.core.wire.request import TOO_DEEP, Request
from proxy.engine.journal import Journal
from proxy.engine.storage import Records
from proxy.threads import compute

T = TypeVar("T")


class Response(Protocol):
    """The upstream's answer to one round, in the Messages API's own shape."""

    status: int
    request_id: str | None
    #: The body is server-sent events, and not one JSON value.
    streams: bool

    async def read(self) -> bytes:
        """The next part of the body, or nothing at its end. Raises `ApiError`."""

    def failure(self, body: bytes) -> Failure:
        """What an error status with this body means."""

    def release(self) -> None:
        """The round is over, and the connection may be used again."""

    def abort(self) -> None:
        """Hang up, which is what makes the upstream stop."""


class Upstream(Protocol):
    async def send(self, body: bytes | None) -> Response:
        """Start a round. With None, send the caller's own bytes. Raises `ApiError`."""


class Caller(Protocol):
    async def send(self, data: bytes) -> None:
        """Send part of a stream. Waits while the caller is behind."""

    async def finish(self, end: Finished, before_end: Callable[[], Awaitable[None]]) -> None:
        """Awaits `before_end` just before the last bytes: a caller cut off earlier is a failure."""

    async def fail(self, end: Failed) -> None: ...


class Reviewer(Protocol):
    #: The verdicts of the running review, for the log of a turn that is cut off.
    so_far: list[Verdict]

    async def review(self, review: Review) -> list[Verdict]:
        """Each guard's verdict on each call that it covers. A guard's failure is a verdict too."""


async def run_turn(
    request: Request,
    options: Options,
    storage: Records,
    upstream: Upstream,
    caller: Caller,
    journal: Journal,
    config: Config,
    reviewer: Reviewer | None = None,
) -> None:
    """Raises `WrongShape` or `ApiError` if no plan can be made. Nothing has been sent by then.

    Options with guards need a `reviewer`.
    """
    if config.log_content:
        journal.entry.content = await compute(
            request.size, content.of_request, request, options.owner
        )
    plan = await prepare(request, options, storage)
    request.release()  # the plan has all that the rounds need, so free the parsed body
    journal.take_plan(plan)

    machine = TurnMachine(plan, line_limit=int(config.max_line_mb * MB))
    rounds = _Rounds(machine, storage, upstream, caller, journal, reviewer, request.size)
    has_reply = False
    try:
        with options.account.stake(request.size if plan.bets_on_cache else 0):
            end = await rounds.run()
        # The caller may send its next request as soon as it has the end of this reply.
        if isinstance(end, Finished):
            await rounds.keep(end.records)
            has_reply = True
            # An error that only repeats the request names markers too, but then the resend fails.
            options.account.is_rejected |= plan.cache == "rejected"
    finally:
        # This gives actions only if the turn was cut off.
        for action in machine.abandon(reviewer.so_far if reviewer else ()):
            rounds.tell_journal(action)
        machine.describe(journal.entry, rounds.has_sent)
        if plan.cache in ("added", "unpaid") and (billed := journal.entry.usage):
            options.account.settle(asdict(billed))
        if plan.landmark and (not has_reply or journal.entry.refused):
            with suppress(ReadFailed):
                now = options.arrival.now
                await serve(visits.give_back(plan.landmark, plan.conversation, now), storage)

    if isinstance(end, Finished):
        await caller.finish(end, before_end=journal.end_and_wait)
    else:
        await journal.end_and_wait(end.failure)
        await caller.fail(end)


async def prepare(request: Request, options: Options, storage: Records) -> Plan:
    """Make the plan, and look up in the store whatever it asks for on the way."""
    # Most of a request is decoded only when it is needed, so these can come at any step.
    try:
        return await serve(make_plan(request, options), storage, request.size)
    except RecursionError:
        problem = TOO_DEEP
    except ValueError as error:
        problem = f"the request body is not valid JSON: {error}"
    # With thinking off nothing has to be changed, so it is for the upstream to judge the body.
    raise WrongShape(problem) if options.think == "off" else ApiError(400, problem)


class _Done(NamedTuple, Generic[T]):
    value: T


async def serve(work: Asking[T], storage: Records, size: int = 0) -> T:
    """Run work to its end, and answer what it asks of the store. `size` is that of its input."""
    asked = await compute(size, _step, work.send, None)
    while not isinstance(asked, _Done):
        answer = await (storage.put(asked) if isinstance(asked, dict) else storage.get(asked))
        if answer is None:
            asked = await compute(size, _step, work.throw, ReadFailed())
        else:
            size += sum([len(answer[key]) for key in asked if key in answer])
            asked = await compute(size, _step, work.send, answer)
    result: T = asked.value
    return result


def _step(go_on: Callable[[Any], Any], answer: object) -> Any:
    try:
        return go_on(answer)
    except StopIteration as done:  # it can't be raised out of a thread
        return _Done(done.value)


class _Rounds:
    """Carries bytes between the upstream, the machine and the caller."""

    def __init__(
        self,
        machine: TurnMachine,
        storage: Records,
        upstream: Upstream,
        caller: Caller,
        journal: Journal,
        reviewer: Reviewer | None,
        size: int,
    ) -> None:
        self._machine = machine
        self._storage = storage
        self._kept: Stored = {}
        self._upstream = upstream
        self._caller = caller
        self._journal = journal
        self._reviewer = reviewer
        self._size = size
        #: Whether the caller gets any of the stream. If so, even a failed turn's content is logged.
        self.has_sent = False

    async def run(self) -> Finished | Failed:
        while isinstance(end := await self._round(), NextRound):
            if end.jitter:  # only a retry waits
                await asyncio.sleep(end.wait + random.uniform(0.5, 1) * end.jitter)
        return end

    async def keep(self, records: Stored) -> None:
        """Store these. A reply that ended with its first call has been stored already."""
        new = {key: data for key, data in records.items() if data not in self._kept.values()}
        self._kept = records
        if new:
            with suppress(ReadFailed):  # the storage has left a note
                await serve(visits.keep(new), self._storage)

    async def _round(self) -> NextRound | Finished | Failed:
        """Send one request upstream, and give the machine its answer or its failure."""
        machine, response = self._machine, None
        body = await compute(self._size, machine.start_round)
        detail = self._journal.start_round()
        try:
            sending = self._upstream.send(body)
            del body  # a round can last minutes, and this copy of the history is not needed
            response = await sending
            detail.request_id = response.request_id
            actions = await self._read(response)
        except BaseException as error:  # a cancelled turn must hang up on the upstream too
            if response:
                response.abort()
            if not isinstance(error, ApiError):
                raise
            accepted = response is not None and response.status < 300
            actions = machine.fail(Failure.of(error), accepted=accepted)
        else:
            if response.streams and isinstance(actions[-1], Failed):
                response.abort()
            else:
                response.release()
        finally:
            self._journal.end_round(detail)

        *rest, end = actions
        await self._act_on(rest)
        if isinstance(end, Review):
            assert self._reviewer
            *rest, end = machine.reviewed(await self._reviewer.review(end))
            await self._act_on(rest)
        assert isinstance(end, NextRound | Finished | Failed)
        if isinstance(end, Failed) and end.streams:
            self.has_sent |= bool(end.data)
        return end

    async def _read(self, response: Response) -> list[Action]:
        """Read until the round ends. Returns the machine's last actions, which end in its end."""
        machine = self._machine
        if response.streams:
            while chunk := await response.read():
                actions = machine.feed(chunk)
                # A round ends at `message_stop`, which may be long before the socket closes.
                if actions and isinstance(actions[-1], RoundEnd):
                    return actions
                await self._act_on(actions)
                del chunk, actions  # many streams wait at once, and should hold nothing
            return machine.close()
        parts = []
        while chunk := await response.read():
            parts.append(chunk)
        if response.status < 300:
            return machine.receive(b"".join(parts))
        return machine.fail(response.failure(b"".join(parts)), accepted=False)

    async def _act_on(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                # Some apps run a call as soon as they have it, hang up, and go on.
                if not self._kept and (early := self._machine.early_records()):
                    await self.keep(early)
                self.has_sent = True
                await self._caller.send(action.data)
            else:
                self.tell_journal(action)

    def tell_journal(self, action: Action) -> None:
        if isinstance(action, Thought):
            self._journal.thought(action)
        elif isinstance(action, Note):
            self._journal.note(action.text)

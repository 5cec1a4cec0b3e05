"""A request to `/v1/messages` or `count_tokens`: read it, plan it, run it, store and log it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic

from proxy.config import Config
from proxy.config.schema import MB
from proxy.core.history.plan import Plan, Stored, Wish, advance, prepare
from proxy.core.policy import models, routes
from proxy.core.policy.inject import BARE, Policy
from proxy.core.policy.routes import Route
from proxy.core.turn import report
from proxy.core.turn.machine import Done, Turn
from proxy.core.wire import notes
from proxy.core.wire.codec import Json, WrongShape
from proxy.core.wire.errors import ApiError
from proxy.core.wire.failures import Failure
from proxy.core.wire.request import Request
from proxy.errors import UserError
from proxy.server import body, credentials
from proxy.server.exchange import Exchange
from proxy.server.journal import Journal
from proxy.server.relay import relay
from proxy.server.rounds import Rounds
from proxy.server.settings import Settings
from proxy.server.traffic import Traffic
from proxy.server.upstream import Call, Upstreams
from proxy.store import Store, StoreError

_UPSTREAM_ERROR = b'{"error":{"type":"upstream_error","message":"relayed unread"}}'


@dataclass(slots=True)
class Services:
    settings: Settings
    traffic: Traffic
    upstreams: Upstreams
    store: Store
    journal: Journal


class Messages:
    """`address` makes the upstream call for a route, once the route is known."""

    def __init__(
        self,
        services: Services,
        config: Config,
        exchange: Exchange,
        address: Callable[[Route], Call],
        logged: bool,
    ) -> None:
        self._services = services
        self._config = config
        self._exchange = exchange
        self._address = address
        self._unlogged = logged
        self._given = list(exchange.secrets)
        self._turn: Turn | None = None
        self._facts = report.UNREAD
        self._thoughts = 0
        self._wire: bytes | None = None
        self._request: Request | None = None

    async def serve(self, route: Route | None) -> None:
        exchange, config = self._exchange, self._config
        headers = exchange.request.headers
        if route is None and any(each.models for each in config.routes.values()):
            with suppress(WrongShape, _Unreadable):
                route = routes.for_model(config.routes, (await self._read()).model)
        route = route or config.routes[routes.DEFAULT]
        call = self._address(route)
        think, name = routes.overrides(route, headers.get("x-think"), headers.get("x-think-policy"))
        policy = self._policy(name) if think != "off" or name != route.policy else BARE
        plan = None
        try:
            if think != "off" or route.meter:
                plan = await self._plan(route, think, policy)
        except WrongShape as reason:
            exchange.notes.append(notes.NOT_UNDERSTOOD.format(reason))
        except _Unreadable as unreadable:
            if think != "off":
                raise unreadable.error from None
        self._request = None
        await (self._run(plan, call) if plan else self._relay(call))

    def log(self, failure: Failure | None) -> None:
        """Write the turn's line, if it is still owed."""
        if self._unlogged:
            self._unlogged = False
            if turn := self._turn:
                turn.abandon()
                self._log_thoughts()
                self._facts = report.describe(turn, self._exchange.notes)
            self._services.journal.turn(self._exchange, self._facts, failure, self._config)

    def _policy(self, name: str) -> Policy:
        settings, noted = self._services.settings, self._exchange.notes
        try:
            policy = settings.policies.get(name)
        except UserError as error:
            raise ApiError(400, str(error)) from None
        if settings.stale or name in settings.policies.stale:
            noted.append(notes.BROKEN_EDIT)
        return policy

    async def _read(self) -> Request:
        if self._request is None:
            exchange, config = self._exchange, self._config
            hold = partial(self._services.traffic.hold, exchange, config=config)
            if self._wire is None:
                self._wire = await body.read(exchange, config.max_body_mb, hold)
            try:
                data = self._wire
                if encoding := exchange.request.headers.get("Content-Encoding"):
                    data = await body.decompress(exchange, data, encoding, config.max_body_mb, hold)
                self._request = await exchange.compute(Request, data)
            except ApiError as error:
                raise _Unreadable(error) from None
            model = credentials.scrub(self._request.model, exchange.secrets)
            exchange.about["model"] = model[:200] or None
        return self._request

    async def _plan(self, route: Route, think: str, policy: Policy) -> Plan:
        exchange, request = self._exchange, await self._read()
        wish = Wish(
            think,
            policy,
            models.describe(request.model, self._config.model_table),
            credentials.scope(route, self._given),
            exchange.about["conversation"],
            route.only_with_tools,
        )
        steps, stored = prepare(request, wish, exchange.notes), None
        while True:
            step = await exchange.compute(advance, steps, stored)
            if isinstance(step, Plan):
                return step
            stored = await self._look_up(step)

    async def _look_up(self, keys: list[bytes]) -> Stored:
        try:
            stored = await self._services.store.get(keys)
        except StoreError as error:
            self._store_failed("store_read", notes.STORE_READ.format(error))
            return None
        return {key: credentials.unseal(value, self._given) for key, value in stored.items()}

    async def _run(self, plan: Plan, call: Call) -> None:
        exchange, config, services = self._exchange, self._config, self._services
        exchange.mode = plan.injection.mode
        exchange.about |= {"conversation": plan.conversation, "policy": plan.injection.policy}
        if exchange.mode != "off":
            self._wire = None
        self._turn = Turn(plan, call.route, exchange.notes, int(config.max_line_mb * MB))
        rounds = Rounds(exchange, self._turn, services.upstreams, call, config.max_relay_mb)
        outcome = await rounds.run(self._log_thoughts, self._wire)
        if isinstance(outcome, Done) and outcome.records:
            await rounds.flush()
            sealed = {k: credentials.seal(v, self._given) for k, v in outcome.records.items()}
            try:
                await services.store.put(sealed)
            except StoreError as error:
                self._store_failed("store_write", notes.STORE_WRITE.format(error))
        self.log(outcome if isinstance(outcome, Failure) else None)
        await rounds.finish(outcome)

    async def _relay(self, call: Call) -> None:
        began, limit = monotonic(), self._config.max_relay_mb
        details: Json = {"request_id": None, "usage": None, "hidden": False, "stop_reason": None}
        self._facts = report.UNREAD | {"rounds": 1, "round_details": [details]}
        try:
            status, details["request_id"] = await relay(
                self._exchange, self._services.upstreams, call, limit, self._wire
            )
        finally:
            details["ms"] = round((monotonic() - began) * 1000, 2)
        self.log(Failure(status, _UPSTREAM_ERROR, False) if status >= 400 else None)

    def _log_thoughts(self) -> None:
        assert self._turn is not None
        thoughts = self._turn.thoughts
        for thought in thoughts[self._thoughts :]:
            self._services.journal.thought(self._exchange, thought, self._config)
        self._thoughts = len(thoughts)

    def _store_failed(self, kind: str, note: str) -> None:
        self._exchange.notes.append(note)
        self._services.journal.fault(kind, note)


class _Unreadable(Exception):
    """The body can't be parsed. That is an error only if the proxy has to change it."""

    def __init__(self, error: ApiError) -> None:
        self.error = error

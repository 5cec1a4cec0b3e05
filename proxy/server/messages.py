"""A Messages or token-count request: read it, pick its options, and hand it to the engine."""

from dataclasses import replace
from functools import lru_cache

from proxy.config.arms import parts_of
from proxy.core.history import threads
from proxy.core.history.visits import Arrival
from proxy.core.plan import Options
from proxy.core.policy import cache, models, routes
from proxy.core.policy.guards import Guards
from proxy.core.policy.prompt import BARE, INTERLEAVED, Policy, needs_interleaving
from proxy.core.policy.routes import Route
from proxy.core.wire import notes
from proxy.core.wire.codec import WrongShape, dumps
from proxy.core.wire.errors import ApiError
from proxy.core.wire.request import Request
from proxy.engine import aliases, split
from proxy.engine.run import run_turn
from proxy.engine.storage import Storage
from proxy.errors import UserError
from proxy.server import Services, guarding
from proxy.server.adapters import HttpCaller, HttpUpstream
from proxy.server.credentials import anonymity_warning, credential_of, owner_of
from proxy.server.exchange import Exchange, decompress, read_body
from proxy.server.outgoing import Outgoing, address
from proxy.server.relay import relay_turn
from proxy.threads import compute


class Messages:
    def __init__(self, services: Services, exchange: Exchange) -> None:
        self._services = services
        self._exchange = exchange
        self._journal = exchange.journal
        self._config = exchange.config
        self._request: Request | None = None

    async def serve(self, named_route: Route | None) -> None:
        route = named_route or await self._route_by_model()
        outgoing = address(self._exchange, route, self._services.via)
        headers = self._exchange.request.headers
        think, name = routes.overrides(route, headers.get("x-think"), headers.get("x-think-policy"))
        if route.split and (arm := await self._arm(route)):
            think, name = parts_of(arm)
        # A wrong name in the header is an error even with thinking off.
        policy = self._policy(name) if think != "off" or name != route.policy else BARE
        is_turn = self._exchange.endpoint.purpose == "messages"
        guards = None
        if route.guards and is_turn:
            guards = guarding.guards_of(route, self._exchange, self._services)
        try:
            return await self._run(outgoing, think, policy, guards)
        except WrongShape as reason:
            problem = str(reason)
        except _Unreadable as unreadable:
            if think != "off":
                raise unreadable.error from None
            problem = str(unreadable.error).rstrip(".")
        # The body is not understood, so it goes on as it came.
        self._refuse_if_guarded(route, problem)
        self._journal.note(notes.NOT_UNDERSTOOD.format(problem))
        self._request = None
        await relay_turn(self._exchange, self._services, outgoing)

    async def _run(
        self, outgoing: Outgoing, think: str, policy: Policy, guards: Guards | None
    ) -> None:
        exchange, journal, services = self._exchange, self._journal, self._services
        request = await self._read()
        if guards and request.table("thread"):
            journal.withdraw()  # the SDKs send the whole history instead, and that is the turn
            raise threads.unsupported("this route's guards need to see all of the conversation")
        journal.entry.user = aliases.of_user(request.user_id)
        if guards or policy.check_before:
            guards = guarding.for_request(
                guards, request, outgoing.route, policy, exchange, services
            )
        options = self._options(request, outgoing.route, think, policy, guards)
        if needs_interleaving(request, options.mode, options.model):
            # A copy, since a body that is not understood goes on with the caller's own headers.
            outgoing = replace(outgoing, headers=outgoing.headers.copy())
            more = exchange.endpoint.ask_for_beta(INTERLEAVED, request, outgoing.headers)
            outgoing.headers.update(more)
        if (think != "off" or guards) and (warning := anonymity_warning(exchange, outgoing.route)):
            services.settings.warn_once(warning)
        reviewer = None
        if guards:
            reviewer = guarding.reviewer_for(guards, request, outgoing, exchange, services)
        credentials, secrets = exchange.credentials, exchange.secrets
        state_dir = self._config.state_dir
        storage = Storage(services.store, state_dir, credentials, secrets, journal, self._hold)
        wants_stream = dumps(request.fields.get("stream")) == b"true"  # it may be undecoded
        upstream = HttpUpstream(exchange, services, outgoing, wants_stream=wants_stream)
        upstream.relays_redirects = not (guards and guards.enforced)
        caller = HttpCaller(exchange, upstream)
        await run_turn(request, options, storage, upstream, caller, journal, self._config, reviewer)

    def _options(
        self, request: Request, route: Route, think: str, policy: Policy, guards: Guards | None
    ) -> Options:
        exchange, entry = self._exchange, self._journal.entry
        owner = owner_of(exchange, route)
        is_turn = exchange.endpoint.purpose == "messages"
        # Large requests have accounts of their own, or one could use up the credit of hundreds.
        scale = request.size.bit_length() // 2
        return Options(
            route,
            think,
            policy,
            models.describe(request.model, self._config.model_table),
            owner,
            entry.conversation,
            guards,
            credential_of(exchange, route),
            Arrival(entry.ts.timestamp(), entry.id[-12:], is_turn),
            is_arm=bool(entry.arm or route.conversation),
            account=_account(owner, route.upstream, request.model[:200], think, policy.name, scale),
        )

    async def _arm(self, route: Route) -> str | None:
        """The request's arm of the route's split. One that has none gets a note."""
        exchange, journal, services = self._exchange, self._journal, self._services
        headers = exchange.request.headers
        if not route.locked and ("x-think" in headers or "x-think-policy" in headers):
            journal.note(notes.SPLIT_OVERRIDDEN)
            return None
        try:
            request = await self._read()
            request.continued_id()  # which raises if `thread` has the wrong shape
        except (WrongShape, _Unreadable, ValueError, RecursionError):
            journal.note(notes.SPLIT_UNREAD)
            return None
        owner_of(exchange, route)  # a request that lacks its owner header starts no conversation
        journal.entry.user = aliases.of_user(request.user_id)
        is_turn = exchange.endpoint.purpose == "messages"
        policies = services.settings.policies
        return await split.assign(
            route, services.store, policies, journal, request, is_turn=is_turn
        )

    async def _route_by_model(self) -> Route:
        known = self._config.routes
        if any(route.models for route in known.values()):
            try:
                model = (await self._read()).model
            except (WrongShape, _Unreadable):
                self._refuse_if_guarded(known[routes.DEFAULT], "its body is not understood")
            else:
                self._exchange.route_is_known = True
                return routes.for_model(known, model)
        return known[routes.DEFAULT]

    def _refuse_if_guarded(self, route: Route, reason: str) -> None:
        if self._exchange.endpoint.purpose == "messages":
            guarding.refuse_unread(route, self._exchange, self._services, reason)

    def _policy(self, name: str) -> Policy:
        settings = self._services.settings
        try:
            policy = settings.policies.get(name)
        except UserError as error:
            raise ApiError(400, str(error)) from None
        if settings.stale or name in settings.policies.stale:
            self._journal.note(notes.BROKEN_EDIT)
        return policy

    async def _read(self) -> Request:
        if self._request is None:
            exchange, limit = self._exchange, self._config.max_body_mb
            if exchange.body is None:
                exchange.body = await read_body(exchange, limit, self._hold)
            try:
                data = exchange.body
                if encoding := exchange.request.headers.get("Content-Encoding"):
                    data = await decompress(exchange, data, encoding, limit, self._hold)
                self._request = await compute(len(data), exchange.endpoint.read_request, data)
            except ApiError as error:
                raise _Unreadable(error) from None
            self._journal.entry.model = self._request.model or None
        return self._request

    def _hold(self, size: int) -> None:
        """Count bytes that this request keeps in memory against `max_held_mb`."""
        self._services.traffic.hold(self._exchange, size, self._config)


@lru_cache(maxsize=4096)
def _account(*kind: object) -> cache.Account:
    """Each worker keeps its own, for each kind of request."""
    return cache.Account()


class _Unreadable(Exception):
    """The body can't be parsed. That is an error only if the proxy has to change it."""

    def __init__(self, error: ApiError) -> None:
        self.error = error

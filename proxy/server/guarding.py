"""Guards over HTTP: refuse what they can't read, fit them to a request, and make its reviewer."""

import fnmatch
import re
from dataclasses import replace
from time import monotonic

from proxy.core.policy.guards import Guard, Guards
from proxy.core.policy.prompt import Policy, tool_definitions, tool_names
from proxy.core.policy.routes import Route
from proxy.core.turn.entry import JudgeCall
from proxy.core.wire import notes
from proxy.core.wire.codec import Json, dumps
from proxy.core.wire.errors import ApiError
from proxy.core.wire.request import Request
from proxy.guards import fit, hook
from proxy.guards.facts import Conversation
from proxy.guards.reviewer import GuardReviewer
from proxy.server import Services
from proxy.server.exchange import Exchange
from proxy.server.judging import Judge
from proxy.server.outgoing import Outgoing

#: Where a POST is known to have no model write a reply. Any other may, in a dialect of its own.
_NO_MODEL_CALL = re.compile(
    r"/(files|skills|embeddings|oauth|event_logging|guardrail)(/|$)|count[-_]tokens|/cancel$"
)
#: What `_fit` has found lately. An app sends the same tools with every request.
_fitted: dict[object, tuple[Guards | None, list[str]]] = {}
_MOST_FITTED = 64


def guards_of(route: Route, exchange: Exchange, services: Services) -> Guards | None:
    if not route.guards:
        return None
    files = services.settings.guards
    guards = files.get(route.guards)
    if route.guards in files.stale:
        exchange.journal.note(notes.BROKEN_EDIT)
    return guards


def may_call_a_model(exchange: Exchange) -> bool:
    """For a request that is not a Messages one."""
    is_post = exchange.request.method == "POST"
    unknown = is_post and not _NO_MODEL_CALL.search(exchange.endpoint.path)
    return unknown or bool(exchange.endpoint.only_relayed)


def refuse_unread(route: Route, exchange: Exchange, services: Services, reason: str) -> None:
    """A model call is about to be relayed unread. Raises `ApiError` if a guard might cover it."""
    possible = [route]
    if not exchange.route_is_known:  # the model, which was not read, may belong to another route
        possible += [each for each in exchange.config.routes.values() if each.models]
    for each in possible:
        if not (guards := guards_of(each, exchange, services)):
            continue
        if guards.enforced:
            raise ApiError(
                400,
                f"route {each.name} enforces guards, which can't read this request: {reason}. "
                'Send it as a Messages request, or name a route that has guards = "".',
            )
        exchange.journal.note(notes.NOT_GUARDED.format(reason))
        services.settings.warn_once(f"route {each.name}: guards could not read a relayed request.")


def for_request(
    guards: Guards | None,
    request: Request,
    route: Route,
    policy: Policy,
    exchange: Exchange,
    services: Services,
) -> Guards | None:
    """The guards, knowing the request's tools. What does not fit those is said once."""
    guards, problems = _fit(request, policy, guards)
    for note in problems:
        if services.settings.warn_once(f"route {route.name}: {note}"):
            exchange.journal.note(note)
    return guards


def glob_problems(request: Request, policy: Policy, guards: Guards | None) -> list[str]:
    """A note for each tool or argument that the policy or the guards name in vain."""
    return _fit(request, policy, guards)[1]


def _fit(
    request: Request, policy: Policy, guards: Guards | None
) -> tuple[Guards | None, list[str]]:
    try:
        names = tool_names(request)
        # Names are quick to read, but they don't tell one toolset from another.
        types = [tool.get("type") for tool in tool_definitions(request)] if None in names else []
        key = (dumps([names, types]), policy, guards)
        if key in _fitted:
            return _fitted[key]
        tools = tool_definitions(request)
    except (ValueError, RecursionError):
        return guards, []  # planning will say what is wrong with it
    problems = []
    if names:  # an app's side requests, as for a title, have no tools
        problems += [
            notes.GLOB_UNMATCHED.format(f"{glob!r} in policy {policy.name}'s check_before")
            for glob in policy.check_before
            if not fnmatch.filter(map(str, names), glob)
        ]
        problems += fit.problems(guards, tools) if guards else ()
    if guards:
        guards = replace(guards, declared=fit.declared(tools))
    if len(_fitted) == _MOST_FITTED:
        _fitted.clear()
    _fitted[key] = guards, problems
    return guards, problems


def reviewer_for(
    guards: Guards, request: Request, outgoing: Outgoing, exchange: Exchange, services: Services
) -> GuardReviewer:
    """Call this before the request is planned, which adds to it and then lets go of it."""
    system, tools = request.fields.get("system"), request.fields.get("tools")
    user_id = request.user_id
    conversation = Conversation(request.messages, system, user_id, tools)
    judge = Judge(guards, request, outgoing, exchange, services)

    async def ask_model(fields: Json, asked: JudgeCall) -> Json:
        _allow_silence(exchange, guards.ask_seconds)
        return await judge.ask(fields, asked)

    async def call_hook(guard: Guard, event: Json) -> bytes:
        _allow_silence(exchange, guard.hook_seconds)
        entry = exchange.journal.entry  # by now, an unnamed conversation has been given a name
        about = {"session_id": entry.conversation, "user_id": user_id, "route": entry.route}
        return await hook.ask(guard, event, about)

    return GuardReviewer(
        guards,
        conversation,
        ask_model,
        call_hook,
        size=request.size,
        keeps_details=exchange.config.log_thoughts,
    )


def _allow_silence(exchange: Exchange, seconds: float) -> None:
    """A wait that has a limit of its own does not count toward `idle_seconds`."""
    exchange.moved = max(exchange.moved, monotonic() + seconds)

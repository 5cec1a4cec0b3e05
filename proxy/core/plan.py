"""From a request and its options to the plan that a turn starts from. Begin at `make_plan`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from proxy.core.history import links, threads, visits
from proxy.core.history.digests import Given, digest
from proxy.core.history.keys import Chain, History, Scope
from proxy.core.history.lookup import Found, Lookup
from proxy.core.history.records import Asking, ReadFailed, ReplyRecord, Step, ThreadRecord
from proxy.core.history.restore import Unfinished, reminders_before, restore
from proxy.core.history.visits import Arrival, Landmark
from proxy.core.policy import cache, context_editing
from proxy.core.policy.guards import Guards
from proxy.core.policy.models import Model, version_of
from proxy.core.policy.prompt import BARE, Injection, Policy, inject, lookalikes, tool_names
from proxy.core.policy.routes import Route
from proxy.core.wire import notes
from proxy.core.wire.blocks import THINKING, as_blocks, call_names, is_failure, without_thinking
from proxy.core.wire.codec import Json, WrongShape, dumps, pack, skim, split_piece
from proxy.core.wire.request import Request

_MESSAGES_IN_A_PIECE = 32


class Options(Struct):
    """What the route and the headers ask for."""

    route: Route
    #: `on`, `tool`, `native` or `off`.
    think: str
    policy: Policy
    model: Model
    #: By default a digest of the credential. A record is found only by the owner that wrote it.
    owner: bytes
    #: The caller's name for the conversation, if it gave one.
    label: str | None = None
    guards: Guards | None = None
    #: Tokens that expire share an `owner`. This digest tells them apart. Empty means `owner`.
    credential: bytes = b""
    arrival: Arrival = field(default_factory=Arrival)
    #: It is in a split or a comparison. Even with thinking off, it then gets cache markers.
    is_arm: bool = False
    #: What cache markers have saved on this caller's requests.
    account: cache.Account = field(default_factory=cache.Account)

    @property
    def mode(self) -> str:
        return self.model.mode if self.think == "on" else self.think


class ToolResult(NamedTuple):
    call_id: str
    name: str
    is_error: bool


class Plan(Struct):
    """The request as it goes upstream, and what is needed to store the reply."""

    options: Options
    injection: Injection
    conversation: str
    #: What the reply's keys and the log's link rest on.
    start: links.Start
    #: The earlier reply from which an unnamed chat has taken its name.
    landmark: Landmark | None = None
    #: Every field but `messages`.
    fields: Json = field(default_factory=dict)
    #: The messages before the unfinished reply, as `pieces`.
    history: list[bytes] = field(default_factory=list)
    unfinished: Unfinished = field(default_factory=Unfinished)
    #: System messages that must be said again after each hidden round: see `reminders_before`.
    reminders: list[Json] = field(default_factory=list)
    #: The policy that was injected, which may be an earlier version of the one in `options`.
    policy: Policy | None = None
    #: `create` or `continue` in a thread whose position must be stored.
    thread: str | None = None
    #: `thinking` as the caller gave it.
    asked_thinking: Any = None
    #: The names of the caller's tools. One without a name counts as None.
    tools: list[object] = field(default_factory=list)
    #: The results that this request brings, of the last reply's calls.
    tool_results: list[ToolResult] = field(default_factory=list)
    #: `added` if it gets the proxy's markers. Else why not, as in the log's field of this name.
    cache: str = "off"
    #: The markers have nothing to read yet. The next turn must have them too, if they are to pay.
    bets_on_cache: bool = False
    #: The fields that got a marker, as they were before.
    unmarked: Json = field(default_factory=dict)
    #: How many hidden rounds were put back.
    restored: int = 0
    #: The restored blocks that the caller has not seen, and that no error may give away.
    hidden: list[Json] = field(default_factory=list)
    drops_earlier_thinking: bool = False
    #: The reply must be one document, so text that comes before a thought is hidden.
    holds_text: bool = False
    #: Nothing was added or restored, so the first round sends the caller's own bytes.
    is_unchanged: bool = False
    #: The proxy has changed this request or an earlier one, which may break a signature.
    has_interfered: bool = True
    notes: list[str] = field(default_factory=list)

    @property
    def guards(self) -> Guards | None:
        return self.options.guards

    @property
    def enforces(self) -> bool:
        return self.guards is not None and self.guards.enforced

    @property
    def has_prefill(self) -> bool:
        echo = self.unfinished.echo
        return bool(echo) and echo[-1]["type"] == "text"

    def drop_thinking(self) -> bool:
        """Leave out every thinking block. Returns whether there was any."""
        if not self.has_interfered or self._wants_mismatch_error():
            return False
        unfinished = self.unfinished
        history = split_piece(b",".join(self.history))
        kept_history = without_thinking(history)
        kept_unfinished = without_thinking(unfinished.messages)
        if kept_history == history and kept_unfinished == unfinished.messages:
            return False
        self.history = pieces(kept_history)
        unfinished.messages = kept_unfinished
        unfinished.steps = [_without_thinking(step) for step in unfinished.steps]
        self.drops_earlier_thinking = True
        self.is_unchanged = False
        return True

    def drop_markers(self) -> bool:
        """Leave out the proxy's cache markers from now on. Returns whether there were any."""
        if self.cache != "added":
            return False
        self.cache, self.bets_on_cache = "rejected", False
        self.fields |= self.unmarked
        return True

    def _wants_mismatch_error(self) -> bool:
        """A caller may ask for the API's 400, in order to learn that its history changed."""
        thinking = self.asked_thinking
        binding = thinking.get("block_binding") if type(thinking) is dict else None
        return type(binding) is dict and binding.get("prefix_mismatch_behavior") == "error"


def make_plan(request: Request, options: Options) -> Asking[Plan]:
    """Raises `WrongShape` for a body to pass on unchanged, and `ApiError` for one to refuse."""
    credential = options.credential or options.owner
    scope = Scope.of(options.owner, credential, request.user_id, options.label)
    if message_id := request.continued_id():
        owners = [*dict.fromkeys([options.owner, credential])]
        is_off = options.think == "off" and not options.route.split
        position = yield from threads.position(message_id, owners, is_off)
        try:
            return _plan_continuation(request, options, scope, message_id, position)
        except WrongShape as reason:  # passed on unchanged, it could meet a tool that nobody hides
            if position is None:
                raise
            raise threads.unsupported(f"this continuation is not understood: {reason}") from None

    tools, mode, noted = tool_names(request), options.mode, []
    if mode != "off" and options.route.only_with_tools and not tools:
        mode = "off"
        noted.append(notes.NO_TOOLS)
    policy = BARE if mode == "off" else options.policy
    history = History(request, scope, (mode, policy.name))
    lookup = Lookup(history)
    found: Found = []
    name, landmark = options.label, None
    try:
        if history.echoes:
            found = yield from lookup.find(credential)
        if mode != "off":
            policy = yield from lookup.signed_policy(found, mode, policy)
        if not name and options.arrival.is_turn and (landmark := lookup.last_named()):
            name = yield from visits.claim_name(history, landmark, options.arrival)
    except ReadFailed:
        pass  # the engine has left a note, and the turn goes on with what was found
    name = name or (found[-1][1].conversation if found else options.arrival.new_name)

    plan = Plan(options, Injection(), name, links.start_of(history), landmark, tools=tools)
    plan.notes = [*noted, *dict.fromkeys(lookup.notes)]
    plan.asked_thinking = request.get("thinking")
    plan.thread = "create" if request.table("thread").get("type") == "create" else None
    if history.echoes:
        last = history.echoes[-1]
        plan.tool_results = _tool_results(request.messages[last.stop :], call_names(last.blocks))
    if mode != "off":
        plan.policy = policy
        plan.injection, noted = inject(request, mode, policy, options.model, tools)
        plan.notes += noted
    visit = lookup.last_visit()
    is_cached = bool(visit and visit.cached and cache.is_alive(visit.at, options.arrival.now))
    _plan_cache(plan, request, is_cached)
    if mode == "off":
        hid_rounds = any(_needs_restoring(record) for _, record in found)
        plan.is_unchanged = not hid_rounds and plan.cache != "added"
        plan.has_interfered = bool(found)
        if plan.is_unchanged and not (found or plan.guards):
            return plan  # it has one round, which sends the caller's own bytes
    _restore(plan, history, found)
    return plan


def _needs_restoring(record: ReplyRecord) -> bool:
    """With thinking off, think calls can't go back. Rounds that were stopped without them can."""
    return bool(record.steps and not record.injection.hides) or record.drops_earlier_thinking


def _restore(plan: Plan, history: History, found: Found) -> None:
    """Put the earlier hidden rounds back, and keep of the request what its rounds will send."""
    request = history.request
    restored = restore(request.messages, history.echoes, found, plan.injection.hides)
    whole = restored.messages + restored.unfinished.messages
    context_editing.allow_for_restored(request.fields, whole, restored.hidden)
    _keep_request(plan, request, restored.messages)
    plan.unfinished = restored.unfinished
    plan.unfinished.messages = [_packed(message) for message in restored.unfinished.messages]
    plan.restored = restored.rounds
    plan.hidden = restored.hidden
    plan.notes += restored.notes


def _plan_continuation(
    request: Request, options: Options, scope: Scope, message_id: str, record: ThreadRecord | None
) -> Plan:
    """The upstream holds a thread's history, prompt and tools, so nothing is added or restored."""
    if record is None:
        record = ThreadRecord(
            options.arrival.new_name, Injection(), message_id, {}, [], (None, None)
        )
    injection, tools = record.injection, tool_names(request)
    if tools:
        alike = (*injection.lookalikes, *lookalikes(tools))
        injection = replace(injection, has_tools=True, lookalikes=alike)
    # If the thread's past is not known, its id stands for it.
    past = digest(options.owner, dumps(message_id))
    so_far = record.so_far or Chain(Given(past, past), past, past)
    history = History(request, scope, (injection.mode, injection.policy), so_far)
    start = links.Start(scope, history.chain, so_far.place, [])
    plan = Plan(options, injection, options.label or record.conversation, start, tools=tools)
    version = None if options.mode == "off" else options.policy.version
    if (options.mode, version) != (injection.mode, injection.policy_version):
        was_skipped = injection.mode == "off" and options.route.only_with_tools
        plan.notes.append(notes.NO_TOOLS if was_skipped else notes.THREAD_FIXED)
    plan.thread = "continue"
    plan.tool_results = _tool_results(request.messages, record.calls)
    plan.asked_thinking = request.get("thinking")
    threads.resume(request, record)
    _plan_cache(plan, request, record.cached)
    plan.has_interfered = injection.mode != "off"
    plan.is_unchanged = not plan.has_interfered and plan.cache != "added"
    _keep_request(plan, request, request.messages)
    return plan


def _keep_request(plan: Plan, request: Request, messages: list[Json]) -> None:
    plan.fields = _packed(request.fields)
    plan.history = pieces(messages)
    plan.holds_text = _holds_text(request, plan)
    _keep_reminders(plan, messages)


def _plan_cache(plan: Plan, request: Request, is_cached: bool) -> None:
    """`is_cached` says that the last turn left its prefix in the cache."""
    options = plan.options
    wanted = options.route.cache
    if wanted is None:  # other servers may refuse a marker, and the clouds do for older models
        wanted = version_of(request.model) >= (3, 7)
    if not wanted or (plan.injection.mode == "off" and not options.is_arm):
        return
    plan.cache = cache.decide(request, plan.injection.has_tools or bool(plan.tools))
    if plan.cache != "added":
        return
    if options.account.is_rejected:
        plan.cache = "rejected"
    elif not is_cached and options.account.credit < 0:
        plan.cache = "unpaid"
    else:
        plan.bets_on_cache = not is_cached
        plan.unmarked = _packed(cache.mark_system(request))


def _keep_reminders(plan: Plan, messages: list[Json]) -> None:
    if reminders := reminders_before(messages, len(messages)):
        plan.reminders = [_packed(message) for message in reminders]
        plan.injection = replace(plan.injection, repeats_reminders=True)


def _holds_text(request: Request, plan: Plan) -> bool:
    structured = request.table("output_config").get("format") or request.get("output_format")
    may_hide_rounds = plan.injection.may_hide_rounds or plan.enforces
    return may_hide_rounds and bool(structured or plan.options.route.hold_text)


def _tool_results(messages: list[Json], calls: Mapping[str, str]) -> list[ToolResult]:
    """The results in these messages, of the calls in `calls`."""
    return [
        ToolResult(call, calls[call], is_failure(block))
        for message in (messages if calls else ())
        for block in as_blocks(skim(message.get("content")))
        if block["type"] == "tool_result" and (call := str(block.get("tool_use_id"))) in calls
    ]


def _packed(fields: Json) -> Json:
    return {key: pack(value) for key, value in fields.items()}


def pieces(messages: list[Json]) -> list[bytes]:
    """Messages as JSON, several to a piece and without the list's brackets.

    Small steps let other threads run, and the slice sheds the encoder's spare capacity.
    """
    starts = range(0, len(messages), _MESSAGES_IN_A_PIECE)
    return [dumps(messages[at : at + _MESSAGES_IN_A_PIECE])[1:-1] for at in starts]


def _without_thinking(step: Step) -> Step:
    kept = [n for n, block in enumerate(step.content) if block["type"] not in THINKING]
    hidden = [position for position, n in enumerate(kept) if n in step.hidden]
    return Step([step.content[n] for n in kept], hidden, step.results)

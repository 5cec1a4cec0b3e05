"""Turn a caller's request into a plan for its turn: restore, then inject.

`prepare` is a generator. It yields the keys that it needs, is sent what the store has for them,
and returns the plan. That keeps the order of decisions here and the waiting in the server.
"""

import re
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from proxy.core.history import records, threads
from proxy.core.history.keys import Chain, History, made_key
from proxy.core.history.records import PolicyRecord, Step
from proxy.core.history.restore import Found, Lead, find, has_thinking, hidden_thinking, restore
from proxy.core.policy.inject import Injection, Policy, inject, tool_names
from proxy.core.policy.models import Model
from proxy.core.wire import notes
from proxy.core.wire.blocks import THINKING, as_blocks, call_names, without_thinking
from proxy.core.wire.codec import Json, WrongShape, dumps, loads, pack, skim, split
from proxy.core.wire.errors import ApiError
from proxy.core.wire.request import TOO_DEEP, Request

#: What the store has for the keys, or None if it failed.
Stored = Mapping[bytes, bytes] | None
_THOUGHT = re.compile(rb'\{"thought":("(?:[^"\\]++|\\.)*+")')


@dataclass(frozen=True, slots=True)
class Wish:
    """What the route and the headers ask for."""

    think: str
    policy: Policy
    model: Model
    #: A digest of the credential. No record is found outside the scope that wrote it.
    scope: bytes
    label: str | None = None
    only_with_tools: bool = False

    @property
    def mode(self) -> str:
        return self.model.mode if self.think == "on" else self.think


@dataclass(slots=True)
class Plan:
    """All that a turn needs. It holds the only copy of the request."""

    injection: Injection
    scope: bytes
    conversation: str
    chain: Chain
    fields: Json
    #: The messages before the lead, as JSON, several to a piece.
    history: list[bytes] = field(default_factory=list)
    lead: Lead = field(default_factory=Lead)
    policy: Policy | None = None
    #: `create` or `continue` in a thread whose position must be stored.
    thread: str | None = None
    asked_thinking: Any = None
    tool_results: list[str] = field(default_factory=list)
    restored: int = 0
    #: Earlier thinking was left out for this turn.
    fresh: bool = False
    structured: bool = False

    @property
    def has_prefill(self) -> bool:
        return bool(self.lead.echo) and self.lead.echo[-1]["type"] == "text"

    def body(self, fields: Json, tail: list[Json], *, history: bool = True) -> bytes:
        """A request with these fields, whose messages are the history and then `tail`."""
        pieces = [*(self.history if history else ()), *_pieces(tail)]
        parts = [part for piece in pieces for part in (b",", piece)][1:]
        return b"".join([dumps({**fields, "messages": []})[:-2], *parts, b"]}"])

    def drop_thinking(self) -> bool:
        """Leave out every thinking block. Returns whether there was any."""
        _, before = split(b'{"messages":[%s]}' % b",".join(self.history))
        after, lead = without_thinking(before), without_thinking(self.lead.messages)
        if after == before and lead == self.lead.messages:
            return False
        self.history, self.lead.messages, self.fresh = _pieces(after), lead, True
        self.lead.steps = [_without_thinking(step) for step in self.lead.steps]
        return True

    def restored_thoughts(self) -> list[str]:
        sent = (*self.history, dumps(self.lead.messages)) if self.restored else ()
        return [loads(text) for part in sent for text in _THOUGHT.findall(part)]


def prepare(request: Request, wish: Wish, noted: list[str]) -> Generator[list[bytes], Stored, Plan]:
    """Raises `WrongShape` for a body to pass on unchanged, and `ApiError` for one to refuse."""
    thread = request.table("thread")
    if thread.get("type") == "continue" and wish.think != "off":
        stored = yield [records.thread_key(wish.scope, str(thread.get("previous_message_id")))]
        try:
            return _continue_thread(request, wish, threads.position(stored), noted)
        except WrongShape as reason:  # passed on unchanged, it would meet a tool that nobody hides
            raise threads.unsupported(f"this continuation is not understood: {reason}") from None

    history = History(request, wish.scope, wish.label)
    tools = tool_names(request)
    mode = wish.mode
    plan = Plan(Injection(), wish.scope, "", history.chain, request.fields)
    if mode != "off":
        plan.thread = "create" if thread.get("type") == "create" else None
        if wish.only_with_tools and not tools:
            noted.append(notes.NO_TOOLS)
            mode = "off"
    if history.echoes:
        last = history.echoes[-1]
        plan.tool_results = _answered(request.messages[last.stop :], call_names(last.blocks))

    found: Found = []
    if mode != "off" and history.echoes:
        found = find(history.echoes, (yield from _look_up(history)), noted)
        plan.chain = history.chain
    plan.conversation = wish.label or (found[-1][1].conversation if found else history.opening())
    if mode == "off":
        plan.fields = {}
        return plan

    policy = wish.policy
    if version := _signed_version(found, mode, policy):
        stored = yield [key := records.policy_key(policy.name, version)]
        kept = records.decode((stored or {}).get(key, b""), PolicyRecord)
        policy = kept.policy if kept else policy
        noted.append(notes.POLICY_PINNED if kept else notes.POLICY_LOST)
    plan.policy = policy
    plan.asked_thinking = request.get("thinking")
    plan.injection = inject(request, mode, policy, wish.model, tools, noted)
    restored = restore(request.messages, history.echoes, found, plan.injection.hides, noted)
    plan.history, plan.lead = _pieces(restored.messages), restored.lead
    plan.lead.messages = [_packed(message) for message in plan.lead.messages]
    plan.fields, plan.restored = _packed(request.fields), restored.rounds
    plan.structured = _is_structured(request)
    return plan


def _look_up(history: History) -> Generator[list[bytes], Stored, Mapping[bytes, bytes]]:
    """One batch, unless a chain rests on a call that was not made here and must be linked anew."""
    stored = yield history.keys() + history.anchors
    if stored is not None and not all(anchor in stored for anchor in history.anchors):
        made = yield [made_key(echo.call) for echo in history.echoes if echo.call]
        history.link(made or ())
        stored = yield history.keys()
    return stored or {}


def advance(steps: Generator[list[bytes], Stored, Plan], stored: Stored) -> list[bytes] | Plan:
    """Run `prepare` up to its next need of the store, or to its end. Begin with None."""
    try:
        return steps.send(stored)
    except StopIteration as stop:
        plan: Plan = stop.value
        return plan
    except RecursionError:
        raise ApiError(400, TOO_DEEP) from None
    except ValueError as error:
        raise ApiError(400, f"the request body is not valid JSON: {error}") from None


def _continue_thread(
    request: Request, wish: Wish, record: records.ThreadRecord, noted: list[str]
) -> Plan:
    injection = record.injection
    if injection.mode == "off":
        noted.append(notes.NO_TOOLS)
    elif (wish.mode, wish.policy.version) != (injection.mode, injection.policy_version):
        noted.append(notes.THREAD_FIXED)
    if tool_names(request):
        injection = replace(injection, has_tools=True)
    start = Chain(bytes.fromhex(record.chain[0]), record.chain[1])
    history = History(request, wish.scope, wish.label, start)
    answered, asked = _answered(request.messages, record.calls), request.get("thinking")
    threads.resume(request, record)
    structured = _is_structured(request)
    return Plan(
        injection,
        wish.scope,
        wish.label or record.conversation,
        history.chain,
        _packed(request.fields),
        _pieces(request.messages),
        thread="continue",
        asked_thinking=asked,
        tool_results=answered,
        structured=structured,
    )


def _is_structured(request: Request) -> bool:
    return bool(request.table("output_config").get("format") or request.get("output_format"))


def _signed_version(found: Found, mode: str, policy: Policy) -> str | None:
    """The earlier version of this policy that the history's thinking is signed under, if any."""
    if all(record.injection.policy_version == policy.version for _, record in found):
        return None
    for echo, record in reversed(found):
        if has_thinking(echo.blocks) or (not record.showed_thinking and hidden_thinking(record)):
            was = record.injection
            same = (was.mode, was.policy) == (mode, policy.name)
            return was.policy_version if same and was.policy_version != policy.version else None
        if record.fresh:
            break
    return None


def _answered(messages: list[Json], names: Mapping[str, str]) -> list[str]:
    """The names of the calls whose results these messages bring."""
    return [
        names[call]
        for message in (messages if names else ())
        for block in as_blocks(skim(message.get("content")))
        if block["type"] == "tool_result" and (call := str(block.get("tool_use_id"))) in names
    ]


def _pieces(messages: list[Json]) -> list[bytes]:
    """Small steps let other threads run, and the slice sheds the encoder's spare capacity."""
    return [dumps(messages[at : at + 32])[1:-1] for at in range(0, len(messages), 32)]


def _packed(fields: Json) -> Json:
    return {key: pack(value) for key, value in fields.items()}


def _without_thinking(step: Step) -> Step:
    kept = [n for n, block in enumerate(step.content) if block["type"] not in THINKING]
    hidden = [position for position, n in enumerate(kept) if n in step.hidden]
    return Step([step.content[n] for n in kept], hidden, step.results)

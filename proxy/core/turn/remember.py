"""What to store about a finished turn, so that a later one can restore it."""

from copy import copy

from msgspec import Struct
from msgspec.structs import replace

from proxy.core.history import digests, records
from proxy.core.history.digests import Said
from proxy.core.history.keys import EARLY, Chain, policy_keys, thread_key
from proxy.core.history.records import PolicyRecord, ReplyRecord, Step, ThreadRecord, Visit
from proxy.core.history.restore import Unfinished, is_said
from proxy.core.plan import Plan
from proxy.core.policy import cache
from proxy.core.turn.reply import Reply
from proxy.core.turn.transcript import NOTED, Transcript, to_thoughts
from proxy.core.wire import usage
from proxy.core.wire.blocks import (
    THINKING,
    call_names,
    has_thinking,
    identity,
    without_marker,
)
from proxy.core.wire.codec import Json, dumps, plain
from proxy.core.wire.rounds import Round, wants_results
from proxy.core.wire.sse import BrokenStream


class _WholeTurn(Struct):
    """A finished turn, from both sides."""

    #: What the model wrote and was told, with the unfinished reply that it went on from.
    steps: list[Step]
    #: The blocks that the caller now has of that reply, and their digests.
    shown: list[Json]
    said: Said
    #: The message id that the caller got.
    shown_id: str
    #: The id that a thread goes on from, or None if it stands at a call that has no answer.
    last_id: str | None
    #: As in a `Visit`.
    cached: bool = False


def finished_records(
    plan: Plan, transcript: Transcript, reply: Reply, first: Round, last: Round
) -> dict[bytes, bytes]:
    """`last` is the round that ended the turn, which the transcript does not have yet."""
    # A round may call both `think` and the caller's tools. The think results are stored, and
    # go upstream with the caller's results in the next turn.
    try:
        step = transcript.add(last, to_thoughts(last, NOTED) if wants_results(last) else {})
    except BrokenStream:
        if reply.untouched:  # a stream that is only passed on may hold anything
            return {}
        raise
    all_answered = len(step.results) == sum(block.think for block in last.blocks)
    turn = _WholeTurn(
        transcript.steps(),
        plan.start.begun + reply.content(),
        reply.said(plan.start),
        shown_id=str(first.message.get("id")),
        last_id=str(last.message.get("id")) if all_answered else None,
        cached=_is_cached(plan, last),
    )
    return _turn_records(plan, turn)


def early_records(plan: Plan, transcript: Transcript, running: Round) -> dict[bytes, bytes]:
    """For an app that hangs up as soon as it has a whole call. It adds to `transcript`."""
    so_far = copy(running)
    so_far.blocks = [block for block in running.blocks if block.closed]
    transcript.add(so_far, to_thoughts(so_far, NOTED))
    steps = transcript.steps()
    shown = [
        block | {"thinking": ""} if plan.injection.blanks and "thinking" in block else block
        for step in steps
        for position, block in enumerate(step.content)
        if position not in step.hidden
    ]
    said = digests.of_reply(plan.options.owner, shown)
    if not (call := said.call):
        return {}  # its key covers its words, which may go on
    turn = _WholeTurn(steps, shown, said, "", None, _is_cached(plan, running))
    stored = _turn_records(replace(plan, thread=None, unfinished=Unfinished()), turn)
    if call in stored:  # records never change, so that key is left to the whole reply
        stored[call + EARLY] = stored.pop(call)
    return stored


def paused_records(plan: Plan, transcript: Transcript, reply: Reply) -> dict[bytes, bytes]:
    """For a turn whose thread was lost. Its position is left out, so the next request misses it."""
    shown, said = plan.start.begun + reply.content(), reply.said(plan.start)
    turn = _WholeTurn(transcript.steps(), shown, said, shown_id="", last_id=None)
    return _turn_records(replace(plan, thread=None), turn)


def _is_cached(plan: Plan, last: Round) -> bool:
    if plan.bets_on_cache:
        return True
    return plan.cache == "added" and cache.saving(usage.billed([last.usage])) > 0


def _turn_records(plan: Plan, turn: _WholeTurn) -> dict[bytes, bytes]:
    options, start = plan.options, plan.start
    shown, said = turn.shown, turn.said
    stored = {}
    # The API refuses an empty reply in a history, so no caller will send one back.
    if is_said(shown):
        keys = start.chain.keys(said, start.scope.who_digest, start.scope.pair)
        name = "" if options.label else plan.conversation
        made, now = records.tag(plan.conversation), options.arrival.now
        stored = dict.fromkeys(
            keys.visits, dumps(Visit(made, keys.context, now, name, turn.cached))
        )
        record = _reply_record(plan, turn.steps, shown)
        thinks = record.showed_thinking or any(has_thinking(s.content) for s in record.steps)
        # Thinking that the proxy had no hand in needs no record.
        signed = thinks and (plan.injection.mode != "off" or plan.guards is not None)
        if record.steps:
            stored |= dict.fromkeys(keys.exact, dumps(record))
        elif signed or record.drops_earlier_thinking:
            stored[keys.exact[0]] = dumps(record)
        if signed and (policy := plan.policy):
            key, _ = policy_keys(policy.name, policy.version)
            stored[key] = dumps(PolicyRecord(policy))
    if plan.thread:
        position = _thread_record(plan, turn, start.chain.after_reply(said))
        stored[thread_key(options.owner, turn.shown_id)] = dumps(position)
    return stored


def _reply_record(plan: Plan, steps: list[Step], shown: list[Json]) -> ReplyRecord:
    written = {
        identity(block): block.get("thinking")
        for step in steps
        for block in step.content
        if block["type"] in THINKING
    }
    record = ReplyRecord(plan.conversation, plan.injection, unique_ids=digests.unique_ids(shown))
    for block in shown:
        if block["type"] not in THINKING:
            continue
        record.showed_thinking = True
        name = identity(block)
        if name not in written:
            record.dropped_thinking.append(name)
        elif not block.get("thinking") and type(text := written[name]) is str and text:
            record.summaries[name] = text
    earlier = plan.unfinished.record
    if plan.drops_earlier_thinking or (earlier and earlier.drops_earlier_thinking):
        record.drops_earlier_thinking = True
    if any(step.hidden for step in steps):
        # The caller moves its cache markers on with each turn, and the API allows only four.
        record.steps = [
            Step([without_marker(block) for block in step.content], step.hidden, step.results)
            for step in steps
        ]
    return record


def _thread_record(plan: Plan, turn: _WholeTurn, chain: Chain) -> ThreadRecord:
    last = turn.steps[-1]
    return ThreadRecord(
        plan.conversation,
        plan.injection,
        turn.last_id,
        call_names(last.content),
        last.results,
        (plan.asked_thinking, plain(plan.fields.get("thinking"))),
        chain,
        turn.cached,
    )

"""What a turn of the log cost, in all and for thinking."""

from typing import Annotated

import msgspec

from proxy.config.clouds import VERTEX
from proxy.core.turn.entry import JudgeCall, RoundDetail, TurnEntry, Usage
from proxy.core.wire.usage import LARGEST_COUNT
from proxy.prices import (
    FREE,
    UNKNOWN,
    USUAL_RATES,
    Dollars,
    Place,
    Price,
    Prices,
    Tokens,
    is_vertex_id,
)

#: The caller hung up, perhaps while the model was at work.
_CALLER_LEFT = 499
_OVERLOADED = 529
#: A refusal that comes before any output is billed or not by its category.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
_FREE_REFUSALS = ("cyber", "cryptanalysis", "general_harms", None)

Count = Annotated[int, msgspec.Meta(ge=-LARGEST_COUNT, le=LARGEST_COUNT)]


class CacheWrites(msgspec.Struct, frozen=True, gc=False):
    ephemeral_1h_input_tokens: Count | None = None


class OutputDetails(msgspec.Struct, frozen=True, gc=False):
    thinking_tokens: Count | None = None


class ServerToolUse(msgspec.Struct, frozen=True, gc=False):
    web_search_requests: Count | None = None


class RoundUsage(msgspec.Struct, frozen=True, gc=False):
    """One request's `usage` as the upstream gave it, so any part may be missing."""

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation: CacheWrites | None = None
    output_tokens_details: OutputDetails | None = None
    server_tool_use: ServerToolUse | None = None
    #: `fast` has a price of its own.
    speed: str | None = None
    #: So has `us`.
    inference_geo: str | None = None
    #: The steps within the request, such as a compaction. A step may name its own `model`.
    iterations: "tuple[RoundUsage, ...] | None" = None
    model: str | None = None
    #: Of a step. `fallback_message` is the answer of another model, after a refusal.
    type: str | None = None


class Cost(msgspec.Struct, gc=False):
    total: Dollars = Dollars()
    #: Two parts of the total: rounds of thought with native thinking, and the guards' judges.
    thinking: Dollars = Dollars()
    judges: Dollars = Dollars()
    #: What the proxy's cache markers saved, which may be below zero. None without them or a price.
    cache_saving: float | None = None
    #: Whether those markers failed to find the turn before. None if there is no telling.
    missed_cache: bool | None = None


class Charge(msgspec.Struct, gc=False):
    """One run of a model. A round is one, unless the upstream lists steps, such as a compaction."""

    tokens: Tokens
    #: None if the price or the usage is unknown.
    price: Price | None
    #: The whole round counts as thinking: it was hidden, and not because of a guard.
    is_thinking: bool = False
    #: The part of the round's output that was native thinking. None if the upstream did not say.
    thinking_tokens: int | None = None


def cost_of(turn: TurnEntry, prices: Prices) -> Cost:
    return add_up(turn, charges_of(turn, prices), prices)


def judge_cost(turn: TurnEntry, judge: JudgeCall, prices: Prices) -> Dollars:
    """A guard's judge is billed like a turn of one round, by whoever serves the turn."""
    if judge.usage is None:
        return UNKNOWN
    alone = msgspec.structs.replace(turn, model=judge.model, usage=None, usage_incomplete=False)
    alone.round_details, alone.guards = (RoundDetail(usage=judge.usage),), ()
    alone.error = alone.refusal = alone.hidden_usage = None
    return cost_of(alone, prices).total


def charges_of(turn: TurnEntry, prices: Prices) -> list[Charge]:
    """In order. Each is priced alone, since a long context raises the price of that run only."""
    if turn.usage is None and _was_rejected(turn):
        return []
    charges = []
    stopped = [check.round for check in turn.guards if check.outcome == "stopped"]
    for number, (round_, usage) in enumerate(_rounds(turn), 1):
        if stopped and (number in stopped or turn.mode == "off"):
            round_ = msgspec.structs.replace(round_, hidden=False)  # Priced as a call is.
        steps = usage.iterations or ()
        if steps and any(step.input_tokens or step.output_tokens for step in steps):
            *earlier, last = [_charge(turn, prices, round_, usage, step) for step in steps]
            if steps[-1].type == "fallback_message":
                for charge in earlier:
                    if not charge.tokens.output:  # It refused, in a category that is not logged.
                        charge.price = None
            charges += earlier
        else:
            last = _charge(turn, prices, round_, usage, usage)
        if not last.tokens.context:  # Every request has some input, so none was reported.
            if round_.stop_reason is None and turn.usage is not None:
                continue  # It failed before it was billed, or else `usage_incomplete` says so.
            last.price = None
        # These two are given only for the round as a whole.
        details, tools = usage.output_tokens_details, usage.server_tool_use
        last.thinking_tokens = details.thinking_tokens if details else None
        last.tokens.searches = (tools.web_search_requests or 0) if tools else 0
        if round_.stop_reason == "refusal" and not (usage.output_tokens or last.tokens.output):
            last.price, last.thinking_tokens = _price_of_refusal(turn, last.price), 0
        charges.append(last)
    return charges


def add_up(turn: TurnEntry, charges: list[Charge], prices: Prices) -> Cost:
    # Plain numbers are quicker than `Dollars`, and this runs for every line of the log.
    total = thinking = 0.0
    total_known = thinking_known = not turn.usage_incomplete
    for charge in charges:
        price = charge.price
        amount = price.of(charge.tokens) if price else UNKNOWN
        total += amount.known
        total_known &= amount.complete
        if charge.is_thinking:
            thinking += amount.known
            thinking_known &= amount.complete
        elif charge.thinking_tokens:
            thinking += price.of(Tokens(output=charge.thinking_tokens)).known if price else 0
            thinking_known &= price is not None and price.complete
        elif charge.thinking_tokens is None:
            thinking_known &= turn.mode != "native" and charge.tokens.context > 0
    cost = Cost(Dollars(total, total_known), Dollars(thinking, thinking_known))
    if turn.guards:
        cost.judges = sum((judge_cost(turn, each, prices) for each in turn.judges), Dollars())
        cost.total += cost.judges
    if turn.cache == "added":
        cost.cache_saving = _cache_saving(charges)
    if turn.cache in ("added", "unpaid") and charges:
        cost.missed_cache = _missed_cache(turn, charges[0].tokens)
    return cost


def _cache_saving(charges: list[Charge]) -> float | None:
    savings = [charge.price.saving_on(charge.tokens) for charge in charges if charge.price]
    return sum(savings) if savings else None


def _missed_cache(turn: TurnEntry, first: Tokens) -> bool | None:
    """A turn has missed if what its first run wrote to the cache cost more than its reading saved.

    So has one that got no markers because they had not paid. That says nothing of a conversation's
    first turn, or of a prompt too short to be cached.
    """
    if not (turn.restored or turn.tool_results or (turn.link and turn.link.follows)):
        return None
    if turn.cache == "unpaid":
        return True
    if first.input == first.context:
        return None
    return USUAL_RATES.saving_on(first) < 0


def _charge(
    turn: TurnEntry, prices: Prices, round_: RoundDetail, usage: RoundUsage, step: RoundUsage
) -> Charge:
    writes = step.cache_creation_input_tokens or 0
    for_an_hour = (step.cache_creation.ephemeral_1h_input_tokens or 0) if step.cache_creation else 0
    tokens = Tokens(
        step.input_tokens or 0,
        step.output_tokens or 0,
        max(writes - for_an_hour, 0),
        for_an_hour,
        step.cache_read_input_tokens or 0,
    )
    fast, place = usage.speed == "fast", _place(turn, usage)
    price = prices.find(step.model or turn.model, turn.ts, tokens.context, fast, place)
    return Charge(tokens, price, round_.hidden, thinking_tokens=0)


def _place(turn: TurnEntry, usage: RoundUsage) -> Place:
    if turn.region:
        return Place.ANYWHERE if turn.region == "global" else Place.REGION
    if turn.provider == VERTEX.provider or is_vertex_id(turn.model or ""):
        return Place.UNKNOWN  # A gateway chose the endpoint, or the line has no `region`.
    return Place.US_ONLY if usage.inference_geo == "us" else Place.ANYWHERE


def _price_of_refusal(turn: TurnEntry, usual: Price | None) -> Price | None:
    """Of one that came before any output. Its `usage` has tokens whether or not it is billed."""
    if turn.refusal is None:
        return None
    if turn.refusal.category in _FREE_REFUSALS:
        return FREE
    return usual if turn.refusal.category in _BILLED_REFUSALS else None


def _was_rejected(turn: TurnEntry) -> bool:
    """The proxy or the upstream turned the request down, so no model ran."""
    if turn.error is None or turn.rounds > 1 or turn.usage_incomplete:
        return False
    status = turn.error.status or 0
    return turn.rounds == 0 or 400 <= status < _CALLER_LEFT or status == _OVERLOADED


def _rounds(turn: TurnEntry) -> list[tuple[RoundDetail, RoundUsage]]:
    """Each round and its usage. If those can't be read: the hidden rounds as one, and the rest."""
    if turn.round_details:
        try:
            return [
                (each, msgspec.convert(each.usage or {}, RoundUsage)) for each in turn.round_details
            ]
        except msgspec.ValidationError:
            pass
    total = msgspec.structs.astuple(turn.usage or Usage())
    hidden = msgspec.structs.astuple(turn.hidden_usage or Usage())
    rest = [whole - part for whole, part in zip(total, hidden, strict=True)]
    last = RoundDetail(stop_reason=turn.stop_reason), RoundUsage(*rest)
    return [(RoundDetail(hidden=True), RoundUsage(*hidden)), last] if any(hidden) else [last]

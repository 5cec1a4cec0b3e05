"""What the `cache` setting saves or would save, and why it misses, judged from token counts.

The log holds no prompts. So a turn is taken to start with all of the input of its conversation's
turn before, and the counts show whether the cache agreed.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from proxy.core.turn.entry import TurnEntry
from proxy.log.cost import Charge
from proxy.log.figures import Figures
from proxy.prices import Tokens

LIFE_SECONDS = 300
#: A warning needs this many turns that missed, and this share of the turns that could tell.
MIN_MISSES, MIN_MISS_SHARE = 3, 0.25
#: The fewest tokens that the API caches, for the models that need more than 1,024.
_MINIMUMS = (
    (re.compile("haiku-4-5|opus-4-[56]"), 4096),
    (re.compile("3-haiku|3-5-haiku|opus-4-7"), 2048),
)
_LARGEST_MINIMUM = 4096

CAUSES = {
    "prompt_changes": "the system prompt or the tools change between requests, as with a clock. "
    "Move what changes into the newest message.",
    "history_changes": "the app changes or drops earlier messages. Only add to the end.",
    "pauses": "turns are over five minutes apart, so the cache expires. The app can set markers "
    "of its own that last an hour.",
    "too_short": "the prompts are under the model's minimum, of up to 4,096 tokens. "
    "That costs nothing extra.",
    "no_caching": "the upstream has no prompt cache, or does not report one.",
    "never_read": "no request starts like an earlier one. Look for a clock or an id in the system "
    "prompt, or turn cache off.",
}


class LastRun(NamedTuple):
    """How a conversation's turn left the cache."""

    ended: float
    #: The input tokens of its last run of the model, and how many of them were in the cache.
    context: float
    cached: float


class CacheFigures(msgspec.Struct, gc=False):
    """What one turn shows about the cache. Each field adds up."""

    #: With the setting off: the turns that used no cache, and what it would have saved on them.
    uncached_turns: int = 0
    estimated_saving: float = 0
    #: With it on: the turns that got markers, and what those saved.
    with_markers: int = 0
    saving: float = 0
    hits: int = 0
    #: Turns that wrote to the cache, and seem to open a conversation.
    openings: int = 0
    #: Misses, by their likely cause.
    prompt_changes: int = 0
    history_changes: int = 0
    pauses: int = 0
    too_short: int = 0
    no_caching: int = 0


CACHE_FIGURES = CacheFigures.__struct_fields__
MISSES = [name for name in CACHE_FIGURES if name in CAUSES]


def last_run(turn: TurnEntry, charges: list[Charge]) -> LastRun | None:
    """None if the turn says nothing about the cache. With thinking off, no markers are added."""
    if turn.mode == "off" or not charges or not charges[0].tokens.context:
        return None
    tokens = charges[-1].tokens
    return LastRun(turn.ts.timestamp(), float(tokens.context), float(_cached(tokens)))


def review(turn: TurnEntry, charges: list[Charge], before: LastRun | None) -> CacheFigures:
    """For a turn that has a `last_run`. `before` is that of the conversation's turn before."""
    started = turn.ts.timestamp() - turn.timings.total_ms / 1000
    expired = before is not None and started - before.ended > LIFE_SECONDS
    if turn.cache == "added":
        return _judge(turn, charges, before, expired)
    if turn.cache == "off" and not any(_cached(charge.tokens) for charge in charges):
        return _estimate(turn, charges, None if expired else before)
    return CacheFigures()


def warning(sums: Figures, in_order: Callable[[], Sequence[str]]) -> dict[str, Any] | None:
    """The commonest cause of the misses, if there are enough of them to mention.

    A tie goes to the cause that came first. `in_order` tells which, and is slow.
    """
    misses = {cause: sums[cause] for cause in MISSES}
    if not sums["hits"] and sum(misses.values()) < MIN_MISSES:
        misses = {"never_read": sums["openings"]}
    missed = sum(misses.values())
    if missed < max(MIN_MISSES, MIN_MISS_SHARE * (missed + sums["hits"])):
        return None
    commonest = [cause for cause, count in misses.items() if count == max(misses.values())]
    cause = commonest[0]
    if len(commonest) > 1:
        cause = next((each for each in in_order() if each in commonest), cause)
    return {"cause": cause, "missed_turns": missed, "of_turns": missed + sums["hits"]}


def _estimate(turn: TurnEntry, charges: list[Charge], before: LastRun | None) -> CacheFigures:
    """Each run would have read the input of the run before, and written the rest."""
    if before is None and len(charges) == 1 and not (turn.tool_calls or turn.tool_results):
        return CacheFigures()  # It may be a one-shot request, which gets no markers.
    found = CacheFigures(uncached_turns=charges[0].price is not None)
    minimum = _minimum(turn.model or "")
    earlier = int(before.context) if before else 0
    for charge in charges:
        context = charge.tokens.context
        if (price := charge.price) and context >= minimum:
            read = earlier if minimum <= earlier <= context else 0
            cached = price.of(Tokens(cache_write=context - read, cache_read=read))
            found.estimated_saving += price.of(Tokens(input=context)).known - cached.known
        earlier = context
    return found


def _judge(
    turn: TurnEntry, charges: list[Charge], before: LastRun | None, expired: bool
) -> CacheFigures:
    """A turn is a hit if it read most of what the turn before it left in the cache."""
    found = CacheFigures(with_markers=charges[0].price is not None)
    for charge in charges:
        if price := charge.price:
            tokens = charge.tokens
            plain = Tokens(tokens.context, tokens.output, searches=tokens.searches)
            found.saving += price.of(plain).known - price.of(tokens).known

    first = charges[0].tokens
    # An input that shrank belongs to another conversation of the same name, or was compacted.
    expected = before.cached if before and before.context <= first.context else 0
    if not any(_cached(charge.tokens) for charge in charges):
        is_claude = "claude" in (turn.model or "").lower()
        if is_claude and charges[-1].tokens.context < _LARGEST_MINIMUM:
            found.too_short = 1
        else:
            found.no_caching = 1
    elif first.cache_read > expected / 2:
        found.hits = 1
    elif not expected:
        found.openings = 1
    elif expired:
        found.pauses = 1
    elif first.cache_read:
        found.history_changes = 1
    else:
        found.prompt_changes = 1
    return found


def _cached(tokens: Tokens) -> int:
    return tokens.context - tokens.input


@lru_cache(maxsize=256)
def _minimum(model: str) -> int:
    return next((tokens for names, tokens in _MINIMUMS if names.search(model.lower())), 1024)

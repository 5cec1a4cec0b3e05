"""The figures of a turn. Each adds up, so one shape serves a turn, a conversation and a month.

A new figure is a field of `_Turn` and a line that sets it. The index then rebuilds itself with a
column for it, and the figure is in `stats --json` and in the viewer's answers. If you change what
a figure means, raise `VERSION` in `index.py`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from proxy.core.turn.entry import Entry, TurnEntry
from proxy.log.cost import Cost, cost_of
from proxy.prices import Prices


class _Turn(Struct, gc=False):
    turns: int = 1
    #: Averages are of the answered turns. Otherwise an outage would make a policy look cheap.
    answered_turns: int = 0
    answered_rounds: float = 0
    answered_seconds: float = 0
    rejected_turns: int = 0
    turns_refused_by_proxy: int = 0
    native_turns: int = 0
    turns_with_thought: int = 0
    turns_with_content: int = 0
    thoughts: float = 0
    rounds: float = 0
    hidden_rounds: float = 0
    seconds: float = 0
    hidden_seconds: float = 0

    input_tokens: float = 0
    output_tokens: float = 0
    cache_read_tokens: float = 0
    hidden_input_tokens: float = 0
    hidden_output_tokens: float = 0
    #: Native thinking, in the turns where the upstream counted it.
    thinking_tokens: float = 0
    known_dollars: float = 0
    known_thinking_dollars: float = 0
    #: The turns that may have cost or used more than they added to the figures above.
    usage_incomplete: int = 0
    turns_of_unknown_cost: int = 0
    turns_of_unknown_thinking_cost: int = 0
    turns_of_unknown_tokens: int = 0
    turns_of_unknown_thinking_tokens: int = 0

    #: The turns that got the proxy's cache markers and have a price, and the dollars that saved.
    marked_turns: int = 0
    cache_saving: float = 0
    #: The later turns of conversations that the proxy would cache, and those that missed the cache.
    cache_chances: int = 0
    cache_misses: int = 0

    refusals: int = 0
    errors: int = 0
    rounds_lost: int = 0
    turns_with_tool_error: int = 0
    #: Any of the four above.
    failed_turns: int = 0

    turns_with_hold: int = 0
    turns_with_stop: int = 0
    turns_with_would_stop: int = 0
    turns_that_gave_up: int = 0
    turns_handed_over: int = 0
    #: The judges' dollars are part of `known_dollars`. Their tokens are in no other figure.
    judge_calls: int = 0
    judge_input_tokens: float = 0
    judge_output_tokens: float = 0
    known_judge_dollars: float = 0
    turns_of_unknown_judge_cost: int = 0


NAMES: tuple[str, ...] = _Turn.__struct_fields__
_OUTCOMES = ("passed", "stopped", "would_stop", "held")
_SEQUELS = ("repeated", "changed", "dropped", "gave_up")
#: What is counted of each guard's checks. An undecided one is also stopped, or would be.
GUARD_NAMES = (*_OUTCOMES, "undecided", *_SEQUELS)

#: Figures by name, of one turn or of many.
Figures = dict[str, float]


class Group(NamedTuple):
    """The names by which turns are summed. Each is a field of the log: see `names_of`."""

    route: str | None = None
    policy: str | None = None
    policy_version: str | None = None
    model: str | None = None
    mode: str | None = None


#: Callers choose the model's name, so past this many groups the rest are summed as `OTHER`.
MAX_GROUPS = 1000
OTHER = Group("(other)")


def names_of(entry: Entry) -> tuple[str | None, ...]:
    """The values of the entry's `Group`. A thought has only some of them."""
    if not isinstance(entry, TurnEntry):
        return entry.route, entry.policy, None, entry.model, None
    if is_refused_by_proxy(entry):
        return entry.route, None, entry.policy_version, entry.model, None
    return entry.route, entry.policy, entry.policy_version, entry.model, entry.mode


def is_refused_by_proxy(entry: Entry) -> bool:
    """Its line says `none` and `off`, but it got no further than, say, a mistyped policy's name."""
    is_unsent = isinstance(entry, TurnEntry) and entry.error is not None and not entry.rounds
    return is_unsent and entry.policy == "none"


def figures_of(turn: TurnEntry, cost: Cost) -> Figures:
    return total([dict(zip(NAMES, astuple(_measure(turn, cost)), strict=True))])


def row_of(turn: TurnEntry, prices: Prices) -> tuple[float, ...]:
    """The turn's figures in the order of `NAMES`. A count that no float holds raises an error."""
    return astuple(_measure(turn, cost_of(turn, prices)))


def guard_rows(turn: TurnEntry) -> dict[str, tuple[int, ...]]:
    """The counts of each guard that judged something, in the order of `GUARD_NAMES`."""
    said: dict[str, list[str | None]] = {}
    for check in turn.guards:
        doubt = "undecided" if check.undecided else None
        said.setdefault(check.name, []).extend((check.outcome, check.next, doubt))
    return {guard: tuple(map(words.count, GUARD_NAMES)) for guard, words in said.items()}


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def total(many: Iterable[Figures]) -> Figures:
    """With nothing to add, every figure is zero."""
    sums: Figures = dict.fromkeys(NAMES, 0)
    for figures in many:
        for name, value in figures.items():
            sums[name] = sums.get(name, 0) + value
    return sums


def _measure(turn: TurnEntry, cost: Cost) -> _Turn:
    """Counts become floats, since an upstream may report one that no 64-bit integer holds."""
    found = _Turn(
        native_turns=turn.mode == "native",
        turns_with_thought=turn.thoughts > 0,
        turns_with_content=turn.has_content,
        thoughts=float(turn.thoughts),
        rounds=float(turn.rounds),
        hidden_rounds=float(turn.hidden_rounds),
        seconds=turn.timings.total_ms / 1000,
        hidden_seconds=turn.timings.hidden_ms / 1000,
        refusals=turn.refused,
        errors=turn.error is not None,
        rounds_lost=_lost_rounds(turn),
        turns_with_tool_error=bool(turn.tool_errors),
    )
    found.failed_turns = turn.failed or found.turns_with_tool_error or found.rounds_lost
    if _is_rejected(turn):
        found.rejected_turns = 1
        found.turns_refused_by_proxy = is_refused_by_proxy(turn)
    else:
        found.answered_turns = 1
        found.answered_rounds = found.rounds
        found.answered_seconds = found.seconds
    _count_tokens(found, turn)
    _count_dollars(found, cost)
    if turn.guards:
        _count_checks(found, turn)
    return found


def _count_tokens(found: _Turn, turn: TurnEntry) -> None:
    usage, hidden = turn.usage, turn.hidden_usage
    if usage:
        found.input_tokens = float(usage.all_input)
        found.output_tokens = float(usage.output_tokens)
        found.cache_read_tokens = float(usage.cache_read_input_tokens)
    if hidden:
        found.hidden_input_tokens = float(hidden.all_input)
        found.hidden_output_tokens = float(hidden.output_tokens)
    found.usage_incomplete = turn.usage_incomplete
    found.turns_of_unknown_tokens = turn.usage_incomplete or (usage is None and turn.rounds > 0)
    if turn.thinking_tokens is None:
        found.turns_of_unknown_thinking_tokens = found.native_turns and found.answered_turns
    else:
        found.thinking_tokens = float(turn.thinking_tokens)


def _count_dollars(found: _Turn, cost: Cost) -> None:
    found.known_dollars = cost.total.known
    found.known_thinking_dollars = cost.thinking.known
    found.known_judge_dollars = cost.judges.known
    found.turns_of_unknown_cost = not cost.total.complete
    found.turns_of_unknown_thinking_cost = not cost.thinking.complete
    found.turns_of_unknown_judge_cost = not cost.judges.complete
    if cost.cache_saving is not None:
        found.marked_turns = 1
        found.cache_saving = cost.cache_saving
    if cost.missed_cache is not None:
        found.cache_chances = 1
        found.cache_misses = cost.missed_cache


def _count_checks(found: _Turn, turn: TurnEntry) -> None:
    outcomes = {check.outcome for check in turn.guards}
    found.turns_with_hold = "held" in outcomes
    found.turns_with_stop = "stopped" in outcomes
    found.turns_with_would_stop = "would_stop" in outcomes
    found.turns_that_gave_up = turn.gave_up
    found.turns_handed_over = turn.handed_over
    if judges := turn.judges:
        used = turn.judge_usage
        found.judge_calls = len(judges)
        found.judge_input_tokens = float(used.all_input)
        found.judge_output_tokens = float(used.output_tokens)


def _is_rejected(turn: TurnEntry) -> bool:
    """The proxy or the upstream gave an error before any model had answered."""
    if turn.error is None or turn.usage_incomplete or turn.thoughts or turn.hidden_rounds:
        return False
    if turn.usage is None:  # It was relayed unread, and has this error if its status was one.
        return not turn.rounds or turn.error.type == "upstream_error"
    return not turn.usage.all_input and not turn.usage.output_tokens


def _lost_rounds(turn: TurnEntry) -> bool:
    return bool(turn.notes) and any(note.startswith("rounds_lost:") for note in turn.notes)

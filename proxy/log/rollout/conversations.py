"""Each conversation of a split, with its arm, its outcome and its figures, from any number of logs.

What is counted is what was assigned. So for requests with no name, a "conversation" is all that
one `metadata.user_id` did. Its turns, and its outcome, may each be in another replica's log.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from proxy.log.lookup import IndexedLog
from proxy.log.rollout.outcomes import Chat, Chats, Outcome, all_chats, all_outcomes, holding
from proxy.log.tables import SECOND
from proxy.prices import Dollars

#: Each arm that takes new conversations, and its part of them.
Shares = tuple[tuple[str, float], ...]


class Start(NamedTuple):
    """The turn in which a conversation was given its arm. `unit` is the key that it went by.

    `at` is when the request came, so that a slow arm's conversations don't seem to begin later.
    """

    at: int
    route: str
    unit: int
    arm: str
    weights: str


class Turns(NamedTuple):
    """One turn, or the sum of a conversation's turns in one file that have the same names."""

    first_at: int
    route: str
    unit: int
    conversation: int
    #: None if they stayed out of the split.
    arm: str | None
    policy_version: str | None
    number: int
    dollars: float
    of_unknown_cost: float
    seconds: float
    failed: float
    checked: float
    stopped: float


@dataclass
class Rows:
    """What one index holds about splits. Several add up."""

    starts: list[Start] = field(default_factory=list)
    turns: list[Turns] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    chats: list[Chat] = field(default_factory=list)

    def __add__(self, other: "Rows") -> "Rows":
        """Logs may overlap, as with last week's copy. A turn counts once, if read `by_turn`."""
        return Rows(
            self.starts + other.starts,
            list(dict.fromkeys(self.turns + other.turns)),
            self.outcomes + other.outcomes,
            self.chats + other.chats,
        )


@dataclass
class Conversation:
    arm: str
    began: int
    shares: Shares
    success: bool | None = None
    dollars: Dollars = field(default_factory=Dollars)
    seconds: float = 0
    #: Some turn ended in an error or a refusal.
    failed: bool = False
    #: A guard judged some call.
    checked: bool = False
    #: The model tried a call that a guard stopped, or would have stopped.
    stopped: bool = False
    #: Some turn was served by another arm, as can happen while the store is down.
    changed_arm: bool = False
    policy_versions: set[str] = field(default_factory=set)


class Found(NamedTuple):
    """A route's conversations, and what could not be counted, within some span of time."""

    conversations: list[Conversation]
    #: How many conversations have an arm, but no first turn in the logs.
    headless: int
    #: How many names have an outcome for this route, but no turn.
    unmatched: int
    #: How many turns stayed out of the split.
    left_out: int


_ARM_TURNS = "FROM arms CROSS JOIN turns USING (id) JOIN groups ON groups.id = turns.group_id"


def read(indexed: IndexedLog, by_turn: bool = False) -> Rows:
    """`by_turn` gives each turn a row of its own, which takes far more memory."""
    starts = f"""SELECT at - CAST(seconds * {SECOND} AS INTEGER), route, unit, arm, weights
        {_ARM_TURNS} WHERE weights IS NOT NULL"""
    turns = f"""SELECT min(turns.at), route, unit, conversation, arm, policy_version, count(*),
            total(known_dollars), total(turns_of_unknown_cost), total(seconds),
            total(errors + refusals), total(checked), total(turns_with_stop + turns_with_would_stop)
        {_ARM_TURNS} JOIN lines ON lines.id = arms.id
        GROUP BY groups.id, unit, conversation, arm {", turns.at" if by_turn else ""}"""
    return Rows(
        [Start(*row) for row in indexed.select(starts)],
        [Turns(*row) for row in indexed.select(turns)],
        all_outcomes(indexed),
        all_chats(indexed),
    )


def on_route(rows: Rows, route: str, is_within: Callable[[int], bool]) -> Found:
    """A conversation counts only if its first turn is in the logs, and in that turn's arm.

    `is_within` chooses conversations by when they began. Their later turns and outcomes count.
    """
    by_unit: dict[int, Conversation] = {}
    starts = sorted(start for start in rows.starts if start.route == route)
    shares = {weights: _shares(weights) for weights in {start.weights for start in starts}}
    for start in starts:
        by_unit.setdefault(start.unit, Conversation(start.arm, start.at, shares[start.weights]))

    headless, left_out = set(), 0
    for turns in (each for each in rows.turns if each.route == route):
        if turns.arm is None:
            left_out += turns.number if is_within(turns.first_at) else 0
        elif conversation := by_unit.get(turns.unit):
            _add(conversation, turns)
        elif is_within(turns.first_at):
            headless.add(turns.unit)

    chats, given, unmatched = Chats(rows.chats), defaultdict(list), set()
    for outcome in rows.outcomes:
        subjects = chats.meant_by(outcome)
        for subject in subjects:
            given[subject].append(outcome)
        is_timely = starts and outcome.at >= starts[0].at and is_within(outcome.at)
        if is_timely and not subjects and outcome.route in (route, None):
            unmatched.add(outcome.conversation or outcome.user)
    for unit, conversation in by_unit.items():
        if latest := holding(given[route, unit]):
            conversation.success = bool(latest.success)
    chosen = [each for each in by_unit.values() if is_within(each.began)]
    return Found(chosen, len(headless), len(unmatched), left_out)


def _add(conversation: Conversation, turns: Turns) -> None:
    conversation.dollars += Dollars(turns.dollars, complete=not turns.of_unknown_cost)
    conversation.seconds += turns.seconds
    conversation.failed |= bool(turns.failed)
    conversation.checked |= bool(turns.checked)
    conversation.stopped |= bool(turns.stopped)
    if turns.arm != conversation.arm:
        conversation.changed_arm = True
    elif turns.policy_version:
        conversation.policy_versions.add(turns.policy_version)


def _shares(weights: str) -> Shares:
    """So that 1 to 9 and 10 to 90 are the same."""
    taking = {arm: weight for arm, weight in orjson.loads(weights).items() if weight > 0}
    whole = sum(taking.values())
    return tuple(sorted((arm, float(f"{weight / whole:.9g}")) for arm, weight in taking.items()))

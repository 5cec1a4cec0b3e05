"""Outcomes in the log: write some, and say which one holds for a conversation.

    record(config, [new_outcome("ticket-1", False, "wrong refund", source="viewer")])

The report, the viewer and `backtest` all go by `Chats` and `holding`, so they can't disagree.
Conversations and users are the index's keys here: see `tables.py`.
"""

import math
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from proxy.config.schema import MB, Config
from proxy.core.turn.entry import OutcomeEntry
from proxy.engine import patterns
from proxy.engine.redact import cleaned
from proxy.log.lookup import IndexedLog, json_list
from proxy.log.write import LogFile


class Outcome(NamedTuple):
    """A row of the index."""

    at: int
    id: int
    size: int
    #: None stands for every route.
    route: str | None
    conversation: int | None
    #: A line of version 0.1 has both, since a posted name could then be a user's id.
    user: int | None
    #: None takes back the presses before it.
    success: int | None
    #: It came from the viewer's buttons.
    pressed: int


class Chat(NamedTuple):
    """A conversation on one route. `unit` is itself, or its user if a split went by that."""

    route: str
    conversation: int
    unit: int


class Standing(NamedTuple):
    """How a conversation went."""

    outcome: OutcomeEntry | None
    #: What the app or the help desk said last, if a press lies over it.
    reported: OutcomeEntry | None
    #: A split went by its user, so the outcome holds for all of that user's unnamed chats.
    by_user: bool


#: What an outcome counts for: a route and a unit.
Subject = tuple[str, int]

_OUTCOMES = f"SELECT {', '.join(Outcome._fields)} FROM outcomes"
_CHATS = """SELECT route, conversation, conversation
    FROM conversations JOIN groups ON groups.id = group_id WHERE route IS NOT NULL"""
_USERS_CHATS = """SELECT DISTINCT route, conversation, unit
    FROM arms JOIN lines USING (id) JOIN groups ON groups.id = lines.group_id
    WHERE arm IS NOT NULL AND unit != conversation"""
_IN_KEYS = "IN (SELECT value FROM json_each(:keys))"


def record(config: Config, outcomes: Iterable[OutcomeEntry]) -> None:
    """Redact them and add them to the log, beside any running proxy. Blocks; raises `OSError`."""
    match = partial(patterns.redact, config.redact) if config.redact else None
    # Retention is left to the proxy, whose config a command may not have been given.
    size = config.log_file_mb * MB
    with closing(
        LogFile(config.state_dir, max_bytes=size, files=sys.maxsize, days=math.inf)
    ) as log:
        log.write(deque(log.line_of(cleaned(outcome, [], match)) for outcome in outcomes))


class Chats:
    """The conversations that outcomes may be about."""

    def __init__(self, chats: Iterable[Chat]) -> None:
        self._by_name: dict[int | None, set[Chat]] = defaultdict(set)
        self._by_user: dict[int | None, set[Chat]] = defaultdict(set)
        for chat in chats:
            self._by_name[chat.conversation].add(chat)
            if chat.unit != chat.conversation:
                self._by_user[chat.unit].add(chat)

    def meant_by(self, outcome: Outcome) -> set[Subject]:
        """The conversation that it names, or else the user."""
        chats = _on_its_route(outcome, self._by_name.get(outcome.conversation, ()))
        chats = chats or _on_its_route(outcome, self._by_user.get(outcome.user, ()))
        # In older logs, customers who opened alike share a name, which is then no one user's.
        is_shared = len({chat.unit for chat in chats} - {outcome.conversation}) > 1
        return {(chat.route, chat.conversation if is_shared else chat.unit) for chat in chats}

    def given(self, outcomes: Iterable[Outcome]) -> dict[int, set[Outcome]]:
        """The outcomes of each conversation. Chats that a split took for one user share theirs."""
        found = defaultdict(set)
        for outcome in outcomes:
            for route, unit in self.meant_by(outcome):
                chats = self._by_user.get(unit) or self._by_name[unit]
                for chat in chats:
                    if chat.route == route:
                        found[chat.conversation].add(outcome)
        return found


def _on_its_route(outcome: Outcome, chats: Iterable[Chat]) -> list[Chat]:
    return [chat for chat in chats if outcome.route in (None, chat.route)]


def holding(outcomes: Iterable[Outcome]) -> Outcome | None:
    """The latest of one subject's outcomes, leaving out the presses that were taken back."""
    is_taken_back = False
    for outcome in sorted(outcomes, key=_age, reverse=True):
        if outcome.success is None:
            is_taken_back = True
        elif not (outcome.pressed and is_taken_back):
            return outcome
    return None


def _age(outcome: Outcome) -> tuple[int, int]:
    return outcome.at, outcome.id


def all_outcomes(indexed: IndexedLog) -> list[Outcome]:
    return [Outcome(*row) for row in indexed.select(_OUTCOMES)]


def all_chats(indexed: IndexedLog) -> list[Chat]:
    return [Chat(*row) for row in indexed.select(f"{_CHATS} UNION ALL {_USERS_CHATS}")]


def standing(indexed: IndexedLog, conversation: int) -> Standing:
    given = _by_conversation(indexed, _outcomes_near(indexed, [conversation]))[conversation]
    latest = holding(given)
    reported = holding(each for each in given if not each.pressed)
    return Standing(
        _entry(indexed, latest),
        _entry(indexed, reported) if reported != latest else None,
        by_user=bool(_chats(indexed, _USERS_CHATS, "conversation", [conversation])),
    )


def successes(indexed: IndexedLog, since: int | None = None) -> dict[int, bool | None]:
    """Whether each conversation that has an outcome went well.

    With `since`, it is those that got a line since then, and None if that left them no outcome.
    """
    if since is None:
        given = _by_conversation(indexed, all_outcomes(indexed))
        latest = {key: holding(outcomes) for key, outcomes in given.items()}
        return {key: bool(outcome.success) for key, outcome in latest.items() if outcome}
    rows = indexed.select(f"{_OUTCOMES} WHERE at >= :since", since=since)
    changed = list(_by_conversation(indexed, [Outcome(*row) for row in rows]))
    given = _by_conversation(indexed, _outcomes_near(indexed, changed))
    latest = {key: holding(given[key]) for key in changed}
    return {key: bool(outcome.success) if outcome else None for key, outcome in latest.items()}


def _outcomes_near(indexed: IndexedLog, conversations: Sequence[int]) -> list[Outcome]:
    """All that may be meant for these: by their names, their users, or those users' other chats."""
    users = [chat.unit for chat in _chats(indexed, _USERS_CHATS, "conversation", conversations)]
    others = [chat.conversation for chat in _chats(indexed, _USERS_CHATS, "unit", users)]
    sql = f"{_OUTCOMES} WHERE conversation {_IN_KEYS} OR user {_IN_KEYS}"
    keys = json_list([*conversations, *users, *others])
    return [Outcome(*row) for row in indexed.select(sql, keys=keys)]


def _by_conversation(indexed: IndexedLog, outcomes: Sequence[Outcome]) -> dict[int, set[Outcome]]:
    names = [outcome.conversation for outcome in outcomes]
    named = _chats(indexed, _CHATS, "conversation", names)
    of_users = _chats(indexed, _USERS_CHATS, "conversation", names)
    users = [outcome.user for outcome in outcomes] + [chat.unit for chat in of_users]
    return Chats([*named, *_chats(indexed, _USERS_CHATS, "unit", users)]).given(outcomes)


def _chats(indexed: IndexedLog, sql: str, column: str, keys: Sequence[int | None]) -> list[Chat]:
    rows = indexed.select(f"{sql} AND {column} {_IN_KEYS}", keys=json_list(keys))
    return [Chat(*row) for row in rows]


def _entry(indexed: IndexedLog, outcome: Outcome | None) -> OutcomeEntry | None:
    lines = indexed.line(outcome.id, outcome.size).outcomes() if outcome else ()
    return next((entry for *_, entry in lines), None)

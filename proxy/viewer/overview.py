"""The overview: the log's figures in all, over time, and side by side."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from proxy.log.figures import OTHER, Figures, Group, total
from proxy.log.lookup import IndexedLog, json_list
from proxy.log.query import Query
from proxy.log.rollout import outcomes
from proxy.log.tables import SECOND, microseconds

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_BAR_SECONDS = (_MINUTE, 300, 900, _HOUR, 3 * _HOUR, 6 * _HOUR, _DAY)
MAX_BARS = 60
#: How many names get a colour in the charts, and a row in a table. The rest share one.
MAX_SERIES, MAX_ROWS = 5, 100

#: A name, and a policy's version.
Key = tuple[str, str]
_REST: Key = ("(other)", "")
_SIDES: dict[str, Callable[[Group], Key]] = {
    "route": lambda group: (group.route or "", ""),
    "policy": lambda group: (group.policy or "", group.policy_version or ""),
    "model": lambda group: (group.model or "", ""),
}
#: The figures that the page knows by other names than `stats` does.
PAGE_NAMES = {
    "answered_turns": "answered",
    "rejected_turns": "rejected",
    "turns_refused_by_proxy": "refused_by_proxy",
    "turns_with_thought": "with_thought",
    "turns_of_unknown_tokens": "tokens_unknown",
    "thinking_tokens": "native_tokens",
    "turns_of_unknown_thinking_tokens": "native_tokens_unknown",
    "known_dollars": "dollars",
    "turns_of_unknown_cost": "dollars_unknown",
    "known_thinking_dollars": "thinking_dollars",
    "turns_of_unknown_thinking_cost": "thinking_dollars_unknown",
    "failed_turns": "failed",
    "errors": "error",
    "refusals": "refusal",
    "turns_with_tool_error": "tool_error",
    "turns_with_hold": "held",
    "turns_with_stop": "stopped",
    "turns_with_would_stop": "would_stop",
    "turns_that_gave_up": "gave_up",
    "turns_handed_over": "handed_over",
    "known_judge_dollars": "judge_dollars",
    "turns_of_unknown_judge_cost": "judge_dollars_unknown",
}
_GROUP = ", ".join(Group._fields)
#: The groups of some conversations' turns, with each one's main group first. The report goes by
#: the first arm on a route, so that arm leads. After that, the group with the most turns does.
_MAIN_GROUP_FIRST = f"""
SELECT conversation, max(ifnull(at >= :since, 1) AND ifnull(at < :until, 1)), {_GROUP} FROM (
    SELECT lines.id, at, conversation, {_GROUP}, arm = first_value(arm)
        OVER (PARTITION BY conversation, route ORDER BY arm IS NULL, lines.id) AS in_first_arm
    FROM lines JOIN groups ON groups.id = group_id LEFT JOIN arms ON arms.id = lines.id
    WHERE conversation IN (SELECT value FROM json_each(:keys)) AND event = 'turn'
)
GROUP BY conversation, {_GROUP} ORDER BY total(in_first_arm) DESC, count(*) DESC, min(id)
"""


def for_page(figures: Figures) -> Figures:
    return {PAGE_NAMES.get(name, name): value for name, value in figures.items()} | {
        "tokens": figures["input_tokens"] + figures["output_tokens"],
        "hidden_tokens": figures["hidden_input_tokens"] + figures["hidden_output_tokens"],
        "ms": figures["seconds"] * 1000,
        "answered_ms": figures["answered_seconds"] * 1000,
        "hidden_ms": figures["hidden_seconds"] * 1000,
    }


def overview(indexed: IndexedLog, query: Query, zone: int) -> dict[str, Any]:
    """`zone` is the reader's clock in seconds ahead of UTC, so that days start at midnight.

    `start` and `end` are the times of the period's first and last turn.
    """
    first_turn, last_turn = indexed.span(query) or (0, 0)
    start, end = first_turn // SECOND, last_turn // SECOND
    width = _bar_seconds(end - start)
    shift = zone // _MINUTE * _MINUTE
    first = (start + shift) // width * width - shift
    groups = indexed.sums_over_time(query, first * SECOND, width * SECOND)
    bars = (end - first) // width + 1 if groups else 0
    sums = {group: total(by_bar.values()) for group, by_bar in groups.items()}
    went = _outcomes(indexed, query)
    return {
        "start": start,
        "end": end,
        "since": query.since and query.since.timestamp(),
        "until": query.until and query.until.timestamp(),
        "bars": [first + bar * width for bar in range(bars)],
        "bar_seconds": width,
        "total": for_page(total(sums.values())),
        "overflow": OTHER in groups,
        "sides": {side: _side(key, groups, sums, went, bars) for side, key in _SIDES.items()},
        "guards": _guards(indexed, query),
        "outcomes": _count(went, groups),
        "progress": indexed.progress,
    }


def _guards(indexed: IndexedLog, query: Query) -> list[dict[str, Any]]:
    """Those whose rule was broken most often come first."""
    found = indexed.guards(query)
    ranked = sorted(found, key=lambda key: -found[key]["stopped"] - found[key]["would_stop"])
    return [
        {"route": route or "", "name": name, "figures": found[route, name]}
        for route, name in ranked
    ]


def _outcomes(indexed: IndexedLog, query: Query) -> dict[Group, list[bool]]:
    """For each group, whether its conversations went well, of those that have an outcome.

    A conversation counts only in its main group, so a title call is not blamed for its chat.
    """
    given = outcomes.successes(indexed)
    since, until = (moment and microseconds(moment) for moment in (query.since, query.until))
    rows = indexed.select(_MAIN_GROUP_FIRST, keys=json_list(given), since=since, until=until)
    found: dict[Group, list[bool]] = defaultdict(list)
    for key, is_in_period, *names in rows:
        success = given.pop(key, None)
        if success is not None and is_in_period:
            found[Group(*names)].append(success)
    return found


def _count(by_group: dict[Group, list[bool]], groups: Iterable[Group]) -> dict[str, int]:
    successes = [success for group in groups for success in by_group[group]]
    good = sum(successes)
    return {"good": good, "bad": len(successes) - good}


def _bar_seconds(span: int) -> int:
    least = (span + 1) / MAX_BARS
    return next((each for each in _BAR_SECONDS if each >= least), math.ceil(least / _DAY) * _DAY)


def _side(
    key_of: Callable[[Group], Key],
    groups: dict[Group, dict[int, Figures]],
    sums: dict[Group, Figures],
    went: dict[Group, list[bool]],
    bars: int,
) -> dict[str, Any]:
    """A table's `rows` and the charts' `series` for one kind of name, the busiest first."""
    members: dict[Key, list[Group]] = defaultdict(list)
    for group in groups:
        members[_REST if group == OTHER else key_of(group)].append(group)
    turns = {key: sum(sums[group]["turns"] for group in own) for key, own in members.items()}
    ranked = sorted(members, key=lambda key: (-turns[key], key))

    def top(most: int) -> list[tuple[dict[str, Any], list[Group]]]:
        named = [key for key in ranked if key != _REST][:most]
        kept = [(key, members[key]) for key in named]
        if rest := [group for key in members.keys() - set(named) for group in members[key]]:
            kept.append((_REST, rest))
        return [
            ({"name": key[0], "version": key[1], "is_rest": key == _REST}, own) for key, own in kept
        ]

    def over_time(own: list[Group]) -> list[Figures]:
        return [
            for_page(total(groups[group][bar] for group in own if bar in groups[group]))
            for bar in range(bars)
        ]

    return {
        "rows": [
            {
                **names,
                "figures": for_page(total(sums[group] for group in own)),
                "outcomes": _count(went, own),
            }
            for names, own in top(MAX_ROWS)
        ],
        "series": [{**names, "bars": over_time(own)} for names, own in top(MAX_SERIES)],
    }

"""What `report` says about a route's split: figures as JSON, and that JSON as text.

rows = index.ask_when_complete(conversations.read)
print(*as_text(report(rows, Query())), sep="\\n")
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import combinations
from math import ceil, floor, log10

from proxy.config.arms import show_split
from proxy.core.wire.codec import Json
from proxy.log.figures import ratio
from proxy.log.query import Query
from proxy.log.rollout import evidence
from proxy.log.rollout.conversations import Conversation, Found, Rows, Shares, on_route
from proxy.log.rollout.evidence import Count, Difference, Period
from proxy.log.tables import SECOND, microseconds
from proxy.prices import Dollars, show
from proxy.text import one_line, table

VERSION = 1
#: A warning that comes by chance teaches people to ignore warnings.
_WARNING_ALPHA = 0.01
#: No forecast is made for a smaller gap than this, or from fewer outcomes in an arm than this.
_SMALLEST_GAP, _FEWEST_OUTCOMES = 0.01, 10
_STOPPED = "broke a guard's rule"

#: A conversation's part in a count, or None if it has none.
Measure = Callable[[Conversation], float | None]
Gaps = dict[tuple[str, str], Difference]


class _Experiment:
    """The conversations by period and arm. A period is all the time under one set of weights."""

    def __init__(self, conversations: Sequence[Conversation]) -> None:
        self.conversations = conversations
        self.periods: dict[Shares, dict[str, list[Conversation]]] = {}
        for each in conversations:
            self.periods.setdefault(each.shares, defaultdict(list))[each.arm].append(each)
        named = {arm for shares in self.periods for arm, _ in shares}
        self.arms = sorted(named, key=lambda arm: (arm != "off", arm))
        #: The arms that have ever taken new conversations beside another.
        shared = {arm for shares in self.periods if len(shares) > 1 for arm, _ in shares}
        self.rivals = [arm for arm in self.arms if arm in shared]
        by_age = sorted(conversations, key=lambda each: each.began)
        self.shares_now = dict(by_age[-1].shares) if by_age else {}
        last_shared = next((each.shares for each in reversed(by_age) if len(each.shares) > 1), ())
        #: The rivals of the last split that had several arms. The others have been taken out.
        self.finalists = [arm for arm in self.rivals if arm in dict(last_shared)]
        #: If no guard has judged a call, it would mislead to say that none was stopped.
        self.has_guards = any(each.checked for each in conversations)

    def of_arm(self, arm: str) -> list[Conversation]:
        return [each for each in self.conversations if each.arm == arm]

    def counts(self, measure: Measure) -> list[Period]:
        return [
            {arm: _count(own, measure) for arm, own in period.items()}
            for period in self.periods.values()
        ]

    def gaps(self, measure: Measure, alpha: float = evidence.ALPHA) -> Gaps:
        return evidence.differences(self.counts(measure), self.rivals, alpha)

    def added(self, arm: str, measure: Measure) -> float | None:
        """What a conversation of this arm has, over one of the other arms."""
        pairs = []
        for period in self.periods.values():
            others = [each for other, own in period.items() if other != arm for each in own]
            pairs.append((_count(period.get(arm, []), measure), _count(others, measure)))
        return evidence.mean_difference(pairs)


def _count(conversations: Sequence[Conversation], measure: Measure) -> Count:
    values = [value for value in map(measure, conversations) if value is not None]
    return Count(sum(values), len(values))


def report(rows: Rows, query: Query) -> Json:
    """Without a route, it is of the one that last began a conversation.

    The query's times choose conversations by when they began. Their later turns and outcomes count.
    """
    routes = sorted({turns.route for turns in rows.turns})
    route = query.route or (max(rows.starts).route if rows.starts else next(iter(routes), None))
    found = on_route(rows, route or "", lambda at: _is_within(at, query))
    experiment = _Experiment(found.conversations)
    success = experiment.gaps(lambda each: each.success)
    stopped = experiment.gaps(lambda each: each.stopped)
    # An arm that has left can still be the winner. But it gets no more outcomes, so it must not
    # keep the others from a verdict for ever.
    ranked = experiment.rivals
    if not evidence.winner(success, ranked):
        ranked = experiment.finalists
    winner = evidence.winner(success, ranked)
    verdict, more = _verdict(experiment, ranked, success, winner)
    if not found.conversations and (query.since or query.until):
        verdict = "No conversation was given an arm in that time."

    warnings = [*_doubts(experiment), *_not_counted(found)]
    if gone := [arm for arm in experiment.rivals if arm not in ranked]:
        warnings.append(f"The verdict leaves out what has left the split: {', '.join(gone)}.")
    if not query.route and (others := [each for each in routes if each != route]):
        warnings.append(f"Other routes have a split too: {', '.join(others)}. Pick one by --route.")
    return {
        "v": VERSION,
        "route": route,
        "routes": routes,
        "shares": experiment.shares_now,
        "weights_changed": len(experiment.periods) > 1,
        "confidence": 1 - evidence.ALPHA,
        "arms": [_arm(experiment, arm) for arm in experiment.arms],
        "comparisons": [
            {
                "arm": arm,
                "baseline": baseline,
                "success": _interval(success.get((arm, baseline))),
                "stopped": _interval(stopped[arm, baseline]) if experiment.has_guards else None,
            }
            for baseline, arm in combinations(experiment.rivals, 2)
            if (arm, baseline) in stopped
        ],
        "warnings": warnings,
        "winner": winner,
        "more_conversations": more,
        "verdict": verdict,
    }


def _is_within(at: int, query: Query) -> bool:
    is_early = query.since and at < microseconds(query.since)
    is_late = query.until and at >= microseconds(query.until)
    return not is_early and not is_late


def _arm(experiment: _Experiment, arm: str) -> Json:
    own = experiment.of_arm(arm)
    successes, labelled = _count(own, lambda each: each.success)
    stopped, failed = sum(each.stopped for each in own), sum(each.failed for each in own)
    dollars = sum((each.dollars for each in own), Dollars())
    return {
        "name": arm,
        "conversations": len(own),
        "labelled": labelled,
        "successes": successes,
        "stopped": stopped,
        "failed": failed,
        "labelled_share": ratio(labelled, len(own)),
        "success_rate": ratio(successes, labelled),
        "stopped_share": ratio(stopped, len(own)) if experiment.has_guards else None,
        "failed_share": ratio(failed, len(own)),
        # These are for one conversation. `dollars` is null unless all of the cost is known.
        "dollars": ratio(dollars.known, len(own)) if dollars.complete else None,
        "known_dollars": ratio(dollars.known, len(own)),
        "seconds": ratio(sum(each.seconds for each in own), len(own)),
        "added_dollars": experiment.added(arm, lambda each: each.dollars.exact),
        "added_seconds": experiment.added(arm, lambda each: each.seconds),
    }


def _interval(gap: Difference | None) -> Json | None:
    return {"value": gap.value, "low": gap.low, "high": gap.high} if gap else None


# The last sentence


def _verdict(
    experiment: _Experiment, rivals: list[str], all_gaps: Gaps, winner: str | None
) -> tuple[str, int | None]:
    """The sentence, and how many more conversations it asks for, if it does."""
    gaps = {pair: gap for pair, gap in all_gaps.items() if set(pair) <= set(rivals)}
    if not experiment.conversations:
        return "No conversation has been given an arm yet.", None
    if not rivals:
        return "Only one arm has taken new conversations at a time, so none can be compared.", None
    if not gaps:
        return "No arm can be called better until two arms have outcomes.", None

    def against(arm: str) -> list[tuple[str, Difference]]:
        return [(other, gap) for (one, other), gap in gaps.items() if one == arm]

    compared = [arm for arm in rivals if against(arm)]
    leader = winner or max(compared, key=lambda arm: min(gap.value for _, gap in against(arm)))
    # The nearest rival is the one with the best rate, of those that are not yet beaten.
    other, gap = min(against(leader), key=lambda pair: (pair[1].low > 0, pair[1].value))
    if winner:
        rival = other if len(rivals) == 2 else f"every other arm, the closest being {other}"
        return (
            f"{winner} is better than {rival}: its success rate is {_points(gap.value)} points "
            f"higher (between {_points(gap.low)} and {_points(gap.high)})."
        ), None
    if gap.low > 0:
        unmet = next(arm for arm in rivals if arm != leader and (leader, arm) not in gaps)
        return (
            f"No winner yet: {leader} is better than {other}, but it and {unmet} have no outcomes "
            "from a time when both took new conversations."
        ), None
    return _forecast(experiment, leader, other, gap)


def _forecast(
    experiment: _Experiment, leader: str, other: str, gap: Difference
) -> tuple[str, int | None]:
    shares = experiment.shares_now
    if idle := [arm for arm in (leader, other) if arm not in shares]:
        return (
            f"No winner: {leader} and {other} can't be told apart, and {idle[0]} takes no new "
            "conversations."
        ), None
    labelled = [_count(experiment.of_arm(arm), lambda c: c.success).of for arm in (leader, other)]
    is_early = min(labelled) < _FEWEST_OUTCOMES or not gap.variance
    # With so little to go by, it plans for a large gain, at the rate that takes longest to judge.
    assumed = 0.1 if is_early else max(gap.value, _SMALLEST_GAP)
    spread = 0.25 if is_early else gap.variance / gap.weight
    outcomes = evidence.outcomes_needed(gap, assumed, spread, (shares[leader], shares[other]))
    with_outcome = _count(experiment.conversations, lambda each: each.success is not None)
    more = _two_digits(outcomes * with_outcome.of / with_outcome.some)
    if assumed == gap.value:
        return (
            f"No winner yet: {leader} is {_points(gap.value)} points ahead of {other}, and it "
            f"needs about {more:,} more conversations to show that, if the gap is real."
        ), more
    return (
        f"No winner yet: it needs about {more:,} more conversations to show a "
        f"{100 * assumed:.0f}-point gap between {leader} and {other}, if there is one."
    ), more


def _two_digits(number: float) -> int:
    step: int = 10 ** max(1, floor(log10(number)) - 1)
    return ceil(number / step) * step


def _points(share: float, sign: str = "") -> str:
    return format(100 * share, f"{sign}.1f")


# Reasons to distrust it


def _doubts(experiment: _Experiment) -> Iterator[str]:
    if misfits := [arm for arm in experiment.rivals if not _fits_weights(experiment, arm)]:
        yield (
            f"The shares of {' and '.join(misfits)} don't fit the weights. Lines may be missing "
            "from the logs, or the app may choose names by the arm that they get."
        )
    labelled = experiment.gaps(lambda each: each.success is not None, _WARNING_ALPHA)
    for (arm, other), gap in labelled.items():
        if gap.low > 0:
            yield (
                f"{arm} is labelled more often than {other}, by {_points(gap.value)} points. If "
                "good and bad conversations are not labelled alike, the success rates mislead."
            )
    for arm in experiment.arms:
        if since := _since_last_edit(experiment.of_arm(arm)):
            yield (
                f"The policy of {arm} was edited midway, so its figures mix versions. "
                f"Use --since {since:%Y-%m-%dT%H:%M:%SZ} to see only the last."
            )
    if changed := sum(each.changed_arm for each in experiment.conversations):
        yield (
            f"Conversations that changed arm, because the store failed or lost them: {changed:,}. "
            "Each counts in its first arm."
        )


def _since_last_edit(conversations: Sequence[Conversation]) -> datetime | None:
    """The first whole second from which all that began had one version. None if all of them did."""
    versions: set[str] = set()
    for each in sorted(conversations, key=lambda each: each.began, reverse=True):
        versions |= each.policy_versions
        if len(versions) > 1:
            return datetime.fromtimestamp(each.began // SECOND + 1, UTC)
    return None


def _not_counted(found: Found) -> Iterator[str]:
    if found.headless:
        yield (
            "Conversations that don't count, because their first turn is not in the logs: "
            f"{found.headless:,}. Check log_days, and that every replica's log is given."
        )
    if found.unmatched:
        yield (
            f"Outcomes that match no conversation of this split: {found.unmatched:,}. Check their "
            "names, that a user's id is posted as user_id, and that every replica's log is given."
        )
    if found.left_out:
        yield (
            f"Turns that stayed out of the split: {found.left_out:,}. Their note, no_arm, says why."
        )


def _fits_weights(experiment: _Experiment, arm: str) -> bool:
    periods = [
        (Count(len(period.get(arm, [])), sum(map(len, period.values()))), dict(shares).get(arm, 0))
        for shares, period in experiment.periods.items()
    ]
    return evidence.fits_share(periods, _WARNING_ALPHA / len(experiment.rivals))


# As text


def as_text(found: Json) -> Iterator[str]:
    """Paragraphs. The last one is the verdict."""
    if found["arms"]:
        yield one_line(f"Route {found['route']}, last split as {show_split(found['shares'])}.")
        cells = columns(found)
        headings = table([[heading] for heading in cells[0]])
        figures = table(list(zip(*[column.values() for column in cells], strict=True)), right=True)
        yield "\n".join(f"{a}   {b}" for a, b in zip(headings, figures, strict=True))
    if lines := [*differences(found)]:
        yield "\n".join(map(one_line, lines))
    for warning in found["warnings"]:
        yield one_line(f"Warning: {warning}")
    yield one_line(found["verdict"])


def columns(found: Json) -> list[dict[str, str]]:
    """Each arm's cells, by their rows' headings."""
    cells = [_cells(arm) for arm in found["arms"]]
    if all(arm["stopped_share"] is None for arm in found["arms"]):
        for column in cells:
            del column[_STOPPED]
    return cells


def _cells(arm: Json) -> dict[str, str]:
    def figure(key: str, spec: str) -> str:
        return "-" if arm[key] is None else format(arm[key], spec)

    cost = Dollars(arm["known_dollars"] or 0, complete=arm["dollars"] is not None)
    added = arm["added_dollars"]
    return {
        "": arm["name"],
        "conversations": figure("conversations", ","),
        "with an outcome": figure("labelled_share", ".1%"),
        "success rate": figure("success_rate", ".1%"),
        _STOPPED: figure("stopped_share", ".1%"),
        "had an error or refusal": figure("failed_share", ".1%"),
        "dollars a conversation": show(cost) if arm["conversations"] else "-",
        "  over the other arms": "-" if added is None else _signed_dollars(added),
        "seconds a conversation": figure("seconds", ",.1f"),
        "  over the other arms ": figure("added_seconds", "+z,.1f"),
    }


def _signed_dollars(amount: float) -> str:
    return ("-" if amount < 0 else "+") + show(Dollars(abs(amount)))


def differences(found: Json) -> Iterator[str]:
    measures = {"success": "success rate"}
    if any(arm["stopped"] for arm in found["arms"]):
        measures["stopped"] = _STOPPED
    for each in found["comparisons"]:
        for key, title in measures.items():
            if gap := each[key]:
                value, low, high = (_points(gap[part], "+z") for part in ("value", "low", "high"))
                pair = f"{each['arm']} minus {each['baseline']}"
                yield f"{pair}, {title}: {value} points ({low} to {high})"
    if found["weights_changed"] and found["comparisons"]:
        yield "The weights changed, so go by these differences, and not by the table's rates."

"""What `stats` says: the sums of the log as JSON, and that JSON as tables and sentences."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from proxy.log import figures
from proxy.log.figures import OTHER, Figures, ratio
from proxy.log.lookup import IndexedLog
from proxy.log.query import Query
from proxy.prices import Dollars, show
from proxy.text import cells, one_line, table

Row = dict[str, Any]
#: The two lines of a column's heading, and how to get a row's cell.
Column = tuple[str, str, Callable[[Row], str]]

_NAMES = ("route", "policy", "model", "mode")
_SENTENCE_WIDTH = 100
#: How many models or rows a warning names.
_NAMED = 5
#: A warning needs this many turns that missed the cache, and this share of those that could tell.
_FEWEST_MISSES, _LEAST_MISS_SHARE = 3, 0.25


def summarise(indexed: IndexedLog, query: Query) -> Row:
    """`groups`, sorted by their names, the `total`, `guards` and `cache`."""
    sums = indexed.sums(query)
    order = sorted(sums, key=lambda group: (group == OTHER, [name or "" for name in group]))
    overall = figures.total(sums.values())
    counts, in_all = indexed.count_conversations(query)
    return {
        "groups": [
            group._asdict() | _with_ratios(sums[group], counts.get(group, 0)) for group in order
        ],
        "total": _with_ratios(overall, in_all),
        "guards": [
            {"route": route, "name": name, **found}
            for (route, name), found in indexed.guards(query).items()
        ],
        "cache": {
            "marked_turns": overall["marked_turns"],
            "saving": _rounded(overall["cache_saving"], 8) if overall["marked_turns"] else None,
            "warnings": [
                group._asdict() | _misses(sums[group])
                for group in order
                if _often_misses(sums[group])
            ],
        },
    }


def _misses(sums: Figures) -> Row:
    return {"missed_turns": sums["cache_misses"], "of_turns": sums["cache_chances"]}


def _often_misses(sums: Figures) -> bool:
    return sums["cache_misses"] >= max(_FEWEST_MISSES, _LEAST_MISS_SHARE * sums["cache_chances"])


def _with_ratios(sums: Figures, conversations: int) -> Row:
    dollars = _rounded(sums["known_dollars"], 8)
    thinking_dollars = _rounded(sums["known_thinking_dollars"], 8)
    judge_dollars = _rounded(sums["known_judge_dollars"], 8)
    return {name: sums[name] for name in figures.NAMES} | {
        "known_dollars": dollars,
        "known_thinking_dollars": thinking_dollars,
        "known_judge_dollars": judge_dollars,
        "judge_dollars": None if sums["turns_of_unknown_judge_cost"] else judge_dollars,
        "dollars": None if sums["turns_of_unknown_cost"] else dollars,
        "thinking_dollars": None if sums["turns_of_unknown_thinking_cost"] else thinking_dollars,
        "conversations": conversations,
        "dollars_per_conversation": (
            None if sums["turns_of_unknown_cost"] else ratio(dollars, conversations)
        ),
        "rounds_lost_share": ratio(sums["rounds_lost"], sums["turns"]),
        "seconds": _rounded(sums["seconds"], 3),
        "answered_seconds": _rounded(sums["answered_seconds"], 3),
        "hidden_seconds": _rounded(sums["hidden_seconds"], 3),
        "thought_share": ratio(sums["turns_with_thought"], sums["answered_turns"]),
        "rounds_per_turn": ratio(sums["answered_rounds"], sums["answered_turns"]),
        "failed_share": ratio(sums["failed_turns"], sums["turns"]),
        "cache_saving": _rounded(sums["cache_saving"], 8),
        "cache_hit_share": ratio(sums["cache_read_tokens"], sums["input_tokens"]),
    }


def _rounded(amount: float, digits: int) -> float:
    return round(float(amount), digits)


def _number(key: str, spec: str = ",") -> Callable[[Row], str]:
    return lambda row: "-" if row[key] is None else format(row[key], spec)


def _dollars(key: str) -> Callable[[Row], str]:
    return lambda row: show(Dollars(row[f"known_{key}"], row[key] is not None))


def _dollars_each(key: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        if not row[key]:
            return "-"
        each = _rounded(row["known_dollars"] / row[key], 8)
        return show(Dollars(each, row["dollars"] is not None))

    return cell


_USAGE: Sequence[Column] = (
    ("", "turns", _number("turns")),
    ("with a", "thought", _number("thought_share", ".0%")),
    ("rounds", "a turn", _number("rounds_per_turn", ".2f")),
    ("hidden", "input", _number("hidden_input_tokens")),
    ("hidden", "output", _number("hidden_output_tokens")),
    ("hidden", "seconds", _number("hidden_seconds", ",.1f")),
    ("cache", "hits", _number("cache_hit_share", ".0%")),
    ("", "refusals", _number("refusals")),
    ("", "errors", _number("errors")),
)
_MONEY: Sequence[Column] = (
    ("cost", "in all", _dollars("dollars")),
    ("for", "thinking", _dollars("thinking_dollars")),
    ("cost", "a turn", _dollars_each("answered_turns")),
)
_CONVERSATIONS: Sequence[Column] = (
    ("", "conversations", _number("conversations")),
    ("cost a", "conversation", _dollars_each("conversations")),
)
_NATIVE: Column = (
    "native",
    "tokens",
    lambda row: f"{row['thinking_tokens']:,}" if row["thinking_tokens"] else "-",
)
_JUDGES: Column = ("for", "judges", _dollars("judge_dollars"))
_GUARDS: Sequence[Column] = (
    ("", "passed", _number("passed")),
    ("", "stopped", _number("stopped")),
    ("would", "stop", _number("would_stop")),
    ("of those,", "undecided", _number("undecided")),
    ("", "held", _number("held")),
    ("then", "repeated", _number("repeated")),
    ("", "changed", _number("changed")),
    ("", "dropped", _number("dropped")),
    ("", "gave up", _number("gave_up")),
)


def as_text(summary: Row, width: int) -> Iterator[str]:
    """A table with nothing to say is left out."""
    groups, total = summary["groups"], summary["total"]
    yield from _table(groups, total, _USAGE, width)
    if total["known_dollars"] or total["thinking_tokens"]:
        native = [_NATIVE] if total["thinking_tokens"] else []
        judges = [_JUDGES] if total["judge_calls"] else []
        yield ""
        yield from _table(groups, total, [*_MONEY, *judges, *native], width)
    if total["conversations"] > 1:
        yield ""
        yield from _table(groups, total, _CONVERSATIONS, width)
    if guards := summary["guards"]:
        labels = [[one_line(row["route"] or "-"), one_line(row["name"])] for row in guards]
        yield ""
        yield from _labelled(("route", "guard"), labels, guards, _GUARDS, width)
    yield from _paragraphs(_findings(total, summary["cache"]), width)


def warnings(summary: Row, width: int) -> Iterator[str]:
    """What the operator should put right."""
    return _paragraphs(_problems(summary), width)


def _table(groups: list[Row], total: Row, columns: Sequence[Column], width: int) -> Iterator[str]:
    rows = [*groups, total] if len(groups) > 1 else groups
    labels = [_label(row) if row is not total else ["total", "", "", ""] for row in rows]
    return _labelled(_NAMES, labels, rows, columns, width)


def _labelled(
    headings: Sequence[str],
    labels: list[list[str]],
    rows: list[Row],
    columns: Sequence[Column],
    width: int,
) -> Iterator[str]:
    names = table([[""] * len(headings), headings, *labels], gap=2)
    tops, bottoms, getters = zip(*columns, strict=True)
    values = [[cell(row) for cell in getters] for row in rows]
    numbers = table([tops, bottoms, *values], right=True, gap=2)
    if cells(names[0]) + 2 + len(numbers[0]) <= width:
        yield from (f"{a}  {b}".rstrip() for a, b in zip(names, numbers, strict=True))
    else:  # Too narrow to stand side by side, so each row's names go above its figures.
        yield from (line.rstrip() for line in numbers[:2])
        for label, line in zip(labels, numbers[2:], strict=True):
            yield from ("", "  ".join(label).rstrip(), line)


def _label(group: Row) -> list[str]:
    policy = "@".join(filter(None, (group["policy"], (group["policy_version"] or "")[:8])))
    return [one_line((group | {"policy": policy})[name] or "-") for name in _NAMES]


def _findings(total: Row, savings: Row) -> Iterator[str]:
    if cut := total["usage_incomplete"]:
        yield f"Turns that were cut off, and may have cost more than is shown: {cut:,}."
    if rejected := total["rejected_turns"]:
        yield f"Turns that were rejected before a model ran, and are in no average: {rejected:,}."
    if lost := total["rounds_lost"]:
        yield (
            f"Turns whose earlier hidden rounds did not come back: {lost:,} "
            f"({total['rounds_lost_share']:.1%}). The note rounds_lost in the log says why."
        )
    if gave_up := total["turns_that_gave_up"]:
        yield f"Turns that ended with the guards' give_up text: {gave_up:,}."
    if handed_over := total["turns_handed_over"]:
        yield f"Of those, turns that were handed over by a call to the app: {handed_over:,}."
    if (saving := savings["saving"]) is not None:
        effect = "saved" if saving >= 0 else "added"
        yield f"The proxy's cache markers {effect} {show(Dollars(abs(saving)))}."


def _problems(summary: Row) -> Iterator[str]:
    worst_first = sorted(summary["cache"]["warnings"], key=lambda each: -each["missed_turns"])
    for each in worst_first[:_NAMED]:
        yield (
            f"Warning: {' '.join(_label(each)[:3])} missed the cache in "
            f"{each['missed_turns']:,} of {each['of_turns']:,} turns."
        )
    if worst_first:
        yield (
            "A turn misses the cache if the system prompt, the tools or an earlier message has "
            "changed, as with a clock, or if it comes over five minutes after the last. Move what "
            "changes into the newest message. For long pauses, set markers that last an hour."
        )
    if unknown := summary["total"]["turns_of_unknown_cost"]:
        yield f"Turns whose cost is unknown, or known only in part (+): {unknown:,}."
    unpriced = sorted(
        {
            one_line(group["model"][:100])
            for group in summary["groups"]
            if group["model"] and group["input_tokens"] and group["dollars"] is None
            if not group["known_dollars"]
        }
    )
    if unpriced:
        names = ", ".join(unpriced[:_NAMED]) + (" and others" if len(unpriced) > _NAMED else "")
        yield f'No price is known for {names}. Set one in the config, under [prices."MODEL"].'


def _paragraphs(sentences: Iterator[str], width: int) -> Iterator[str]:
    for sentence in sentences:
        yield ""
        yield from textwrap.wrap(sentence, min(width, _SENTENCE_WIDTH), break_on_hyphens=False)

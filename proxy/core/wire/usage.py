"""Token counts: what was billed, and what the caller is told."""

from collections.abc import Iterable
from typing import Any

from proxy.core.wire.codec import Json

COUNTS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
#: An upstream may report any number. Counts are added up as floats, which are exact up to here.
LARGEST_COUNT = 2**53
_CACHE_SIDE = ("cache_creation_input_tokens", "cache_read_input_tokens")
_OUTPUT_SIDE = ("output_tokens", "output_tokens_details", "server_tool_use")


def billed(usages: Iterable[Json]) -> dict[str, int]:
    """Totals over rounds. Compaction and advisors are counted only in a round's `iterations`."""
    totals = dict.fromkeys(COUNTS, 0)
    for usage in usages:
        steps = usage.get("iterations")
        for name in COUNTS:
            count = _count(usage, name)
            if type(steps) is list:
                count = max(count, sum(_count(step, name) for step in steps))
            totals[name] += count
    return totals


def reported(usages: list[Json], style: str) -> Json:
    """The `usage` of a turn of several rounds.

    Agents size their context from the input counts, so `context` gives the last round's.
    """
    total: Json = {}
    for usage in usages:
        total = _add(total, usage)
    if style == "context":
        total = usages[-1] | {name: total[name] for name in _OUTPUT_SIDE if name in total}
    if any(type(usage.get("iterations")) is list for usage in usages):
        # Where there is such a list, clients take its sum for the bill.
        total["iterations"] = [step for usage in usages for step in _iterations(usage)]
    # A count that is left out would keep, in a stream, the first round's value.
    total |= {name: _count(total, name) for name in COUNTS}
    return total | {"think_proxy": {"rounds": len(usages), **billed(usages)}}


def uncached(usage: Json) -> Json:
    """The fields of a `usage` that would differ had nothing been cached, as they would then be."""
    changed: Json = {}
    if cached := sum(_count(usage, name) for name in _CACHE_SIDE):
        changed = dict.fromkeys(_CACHE_SIDE, 0)
        changed["input_tokens"] = _count(usage, "input_tokens") + cached
        if type(usage.get("cache_creation")) is dict:
            changed["cache_creation"] = dict.fromkeys(usage["cache_creation"], 0)
    steps = usage.get("iterations")
    if type(steps) is list:
        folded = [step | uncached(step) if type(step) is dict else step for step in steps]
        if folded != steps:
            changed["iterations"] = folded
    return changed


def thinking_tokens(usage: Json) -> int | None:
    """The part of a round's output that was native thinking, if the upstream says."""
    details = usage.get("output_tokens_details")
    count = details.get("thinking_tokens") if type(details) is dict else None
    return count if type(count) is int and abs(count) <= LARGEST_COUNT else None


def _iterations(usage: Json) -> list[Any]:
    if type(steps := usage.get("iterations")) is list and steps:
        return steps
    step = {"type": "message", **{name: _count(usage, name) for name in COUNTS}}
    return [step | {"cache_creation": usage.get("cache_creation")}]


def _count(usage: Any, name: str) -> int:
    value = usage.get(name) if type(usage) is dict else 0
    return value if type(value) is int and abs(value) <= LARGEST_COUNT else 0


def _add(first: Any, second: Any) -> Any:
    if type(first) is dict and type(second) is dict:
        return first | {key: _add(first.get(key), value) for key, value in second.items()}
    if type(first) is type(second) and type(first) in (int, list):
        return first + second
    return first if second is None else second

"""Each target, and how the figures stand against it."""

from collections.abc import Iterator
from statistics import median

from benchmarks.gateways.contestants import LABELS
from benchmarks.gateways.figures import Figures, Key, Slice

#: What is compared, the target, the measure, the measure under load, and the verdict.
Row = tuple[str, str, str, str, str]

#: A workload, another contestant, and the most that `on` may take, as a multiple of its CPU time.
_AT_MOST = [
    ("small", "tuned", 2.2),
    ("small", "nemo", 1.2),
    ("stream", "tuned", 1.3),
    ("agent", "tuned-orjson", 2.0),
]


def rows(figures: Figures) -> Iterator[Row]:
    for load, other, limit in _AT_MOST:
        what, target = f"CPU, {load}: on ÷ {LABELS[other]}", f"at most {limit:g} ×"
        ratios = _ratios(figures.alone, load, other)
        loaded = _ratios(figures.loaded, load, other)
        if not ratios or not loaded:
            yield what, target, "", "", "not run"
            continue
        ratio = median(ratios)
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        verdict = "met" if ratio <= limit else "**missed**"
        verdict += figures.mark(load, other)
        yield what, target, f"{ratio:.2f} ×{spread}", f"{median(loaded):.2f} ×", verdict


def _ratios(table: dict[Key, list[Slice]], load: str, other: str) -> list[float]:
    """One for each round, so that what slowed the whole round cancels."""
    pairs = zip(table.get((load, "on"), ()), table.get((load, other), ()), strict=False)
    return [ours.cpu_each / theirs.cpu_each for ours, theirs in pairs if theirs.cpu]

"""pass^k, and intervals for a mean over tasks.

Per-task values are bounded, few and often skewed, and there the t interval and the bootstrap are
too narrow: they have no width at all when every task agrees. Both intervals here allow for a task
at a bound that the sample happened to miss.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from math import comb, log1p, sqrt
from statistics import NormalDist, fmean


def pass_k(successes: int, trials: int, k: int) -> float:
    """The chance that k of a task's trials, drawn without replacement, all succeeded."""
    return comb(successes, k) / comb(trials, k)


def interval(values: Iterable[float], alpha: float) -> tuple[float, float]:
    """A 1 - alpha confidence interval for the mean of values between 0 and 1."""
    counts = Counter(values)
    mirrored = Counter({1 - value: count for value, count in counts.items()})
    limit = NormalDist().inv_cdf(alpha / 2) ** 2
    return _lowest(counts, limit), 1 - _lowest(mirrored, limit)


def paired_interval(gaps: Iterable[float], alpha: float) -> tuple[float, float]:
    """The same for differences: the normal interval, after giving each arm one outright win."""
    padded = [*gaps, -1.0, 1.0]
    mean = fmean(padded)
    error = sqrt(fmean((gap - mean) ** 2 for gap in padded) / len(padded))
    margin = -NormalDist().inv_cdf(alpha / 2) * error
    return max(mean - margin, -1.0), min(mean + margin, 1.0)


def _lowest(counts: Counter[float], limit: float) -> float:
    """The lowest mean that the score test or the likelihood ratio test accepts.

    Near a bound each rejects too readily, one on either side, so both must agree.
    """
    observed = sum(value * count for value, count in counts.items()) / counts.total()

    def rejected(mean: float) -> bool:
        gaps = [(value - mean, count) for value, count in counts.items()]
        # The likeliest distribution with this mean weighs each task by 1 / (1 + tilt * gap).
        tilt = _edge(lambda t: sum(n * gap / (1 + t * gap) for gap, n in gaps) > 0, 0, 1 / mean)
        score = tilt * counts.total() * (observed - mean)
        ratio = 2 * sum(n * log1p(tilt * gap) for gap, n in gaps)
        return min(score, ratio) > limit

    return _edge(rejected, 0.0, observed) if observed > 1e-7 else 0.0


def _edge(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Bisect for the point at which a condition stops holding."""
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low

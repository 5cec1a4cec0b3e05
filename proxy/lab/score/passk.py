"""From trials to scores: pass^k for each arm, and paired differences between arms.

Per-task values are bounded, few and often skewed, and there the t interval and the bootstrap are
too narrow: they have no width at all when every task agrees. Both intervals here allow for a task
at a bound that the sample happened to miss.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from math import asin, comb, dist, exp, hypot, log1p, pi, sqrt
from statistics import NormalDist, fmean, median_low, pstdev

from proxy.text import count

ALPHA = 0.05

# The successes and trials of each task.
Tally = dict[str, tuple[int, int]]

#: Two imaginary tasks, one won by each arm.
_WINS = (-1.0, 1.0)
_MOST_TASKS = 1_000_000


@dataclass(frozen=True)
class Trial:
    """One try of a task. `success` is None when the upstream or the harness failed instead."""

    arm: str
    task: str
    success: bool | None
    number: str | None = None


@dataclass(frozen=True)
class Estimate:
    """A mean over the tasks that have at least k trials, with its 95% interval."""

    k: int
    tasks: int
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ArmScore:
    name: str
    tasks: int
    trials: int
    successes: int
    left_out: int
    min_trials: int
    max_trials: int
    pass_k: list[Estimate]


@dataclass(frozen=True)
class Need:
    """The tasks, in all, that would likely show the gap seen at pass^k, if that gap is real."""

    k: int
    tasks: int


@dataclass(frozen=True)
class Comparison:
    """`arm` minus `baseline` over their shared tasks, and the k at which either one wins."""

    arm: str
    baseline: str
    tasks: int
    differences: list[Estimate]
    better_at: list[int]
    worse_at: list[int]
    #: None if an arm has won, or if there is no gap to go by.
    to_settle: Need | None


@dataclass(frozen=True)
class Scores:
    arms: list[ArmScore]
    comparisons: list[Comparison]
    notes: list[str]


def score(trials: Iterable[Trial], notes: Sequence[str] = ()) -> Scores:
    """Score `off`, then each arm as it first appears, and compare each with every earlier one."""
    groups: dict[str, list[Trial]] = {}
    for trial in sorted(trials, key=lambda trial: trial.arm != "off"):
        groups.setdefault(trial.arm, []).append(trial)
    tallies = {name: _tally(group) for name, group in groups.items()}
    arms = [_arm(name, tallies[name], len(group)) for name, group in groups.items()]
    pairs = list(combinations([arm for arm in arms if arm.tasks], 2))
    comparisons = [_compare(b.name, a.name, tallies, ALPHA / len(pairs)) for a, b in pairs]
    notes = [*notes, *(note for arm in arms for note in _arm_notes(arm, groups[arm.name]))]
    notes += [note for a, b in pairs for note in _pair_notes(a.name, b.name, tallies)]
    return Scores(arms, comparisons, notes)


def _tally(trials: list[Trial]) -> Tally:
    wins = Counter(trial.task for trial in trials if trial.success)
    tries = Counter(trial.task for trial in trials if trial.success is not None)
    return {task: (wins[task], tries[task]) for task in sorted(tries)}


def _ks(sizes: Sequence[int]) -> list[int]:
    """Up to the highest k that most tasks reach, so that one lost trial doesn't cost a whole k."""
    top = median_low(sizes) if sizes else 0
    return [k for k in range(1, top + 1) if k <= 16 or k.bit_count() == 1 or k == top]


def _estimate(k: int, values: list[float]) -> Estimate:
    return Estimate(k, len(values), fmean(values), *interval(values, ALPHA))


def _arm(name: str, tally: Tally, attempts: int) -> ArmScore:
    sizes = [n for _, n in tally.values()]
    return ArmScore(
        name=name,
        tasks=len(tally),
        trials=sum(sizes),
        successes=sum(c for c, _ in tally.values()),
        left_out=attempts - sum(sizes),
        min_trials=min(sizes, default=0),
        max_trials=max(sizes, default=0),
        pass_k=[
            _estimate(k, [pass_k(c, n, k) for c, n in tally.values() if n >= k]) for k in _ks(sizes)
        ],
    )


def _compare(arm: str, baseline: str, tallies: dict[str, Tally], alpha: float) -> Comparison:
    new, old = tallies[arm], tallies[baseline]
    shared = {task: min(new[task][1], old[task][1]) for task in new if task in old}
    gaps = {
        k: {t: pass_k(*new[t], k) - pass_k(*old[t], k) for t in shared if shared[t] >= k}
        for k in _ks(list(shared.values()))
    }
    z = joint_z(list(gaps.values()), alpha)
    differences = [
        Estimate(k, len(each), fmean(each.values()), *paired_interval(each.values(), z))
        for k, each in gaps.items()
    ]
    # The verdict is read off the intervals that are shown, so the two can't disagree.
    better_at = [e.k for e in differences if e.low > 0]
    worse_at = [e.k for e in differences if e.high < 0]
    needs = [Need(k, n) for k, each in gaps.items() if (n := tasks_needed([*each.values()], z))]
    least = min(needs, key=lambda need: need.tasks, default=None)
    to_settle = None if better_at or worse_at else least
    return Comparison(arm, baseline, len(shared), differences, better_at, worse_at, to_settle)


def _arm_notes(arm: ArmScore, trials: list[Trial]) -> Iterable[str]:
    if arm.left_out:
        lost = len({trial.task for trial in trials}) - arm.tasks
        yield (
            f"{arm.name}: left out {count(arm.left_out, 'trial')} with an upstream or "
            "infrastructure error" + (f", and so {count(lost, 'whole task')}." if lost else ".")
        )
    if arm.min_trials != arm.max_trials:
        yield (
            f"{arm.name}: trial counts differ between tasks, from {arm.min_trials} to "
            f"{arm.max_trials}. pass^k uses the tasks with at least k trials."
        )
    seen = Counter((t.task, t.number) for t in trials if t.number and t.success is not None)
    for (task, number), times in seen.most_common(1):
        if times > 1:
            yield (
                f"{arm.name}: trial numbers repeat (task {task} has trial {number} {times} times), "
                "and every row was counted. Remove copies, or give each set-up its own arm."
            )


def _pair_notes(first: str, second: str, tallies: dict[str, Tally]) -> Iterable[str]:
    a, b = tallies[first], tallies[second]
    shared = a.keys() & b.keys()
    if a.keys() != b.keys():
        yield (
            f"{first} and {second} have different tasks: {len(shared)} shared, "
            f"{len(a) - len(shared)} only in the first, {len(b) - len(shared)} only in the second."
        )
    if uneven := sum(a[task][1] != b[task][1] for task in shared):
        yield f"{first} and {second} have different trial counts on {count(uneven, 'shared task')}."


def pass_k(successes: int, trials: int, k: int) -> float:
    """The chance that k of a task's trials, drawn without replacement, all succeeded."""
    return comb(successes, k) / comb(trials, k)


def interval(values: Iterable[float], alpha: float) -> tuple[float, float]:
    """A 1 - alpha confidence interval for the mean of values between 0 and 1."""
    counts = Counter(values)
    mirrored = Counter({1 - value: count for value, count in counts.items()})
    limit = NormalDist().inv_cdf(alpha / 2) ** 2
    return _lowest(counts, limit), 1 - _lowest(mirrored, limit)


def paired_interval(gaps: Iterable[float], z: float) -> tuple[float, float]:
    """For differences: `z` standard errors each way, after giving each arm one outright win."""
    padded = [*gaps, *_WINS]
    mean = fmean(padded)
    margin = z * pstdev(padded) / sqrt(len(padded))
    return max(mean - margin, -1.0), min(mean + margin, 1.0)


def joint_z(gaps_by_k: Sequence[Mapping[str, float]], alpha: float) -> float:
    """The `z` at which the intervals of all k hold together, but for a risk of alpha.

    Neighbouring k rise and fall together, so dividing alpha among them would waste most of it.
    Hotelling's tube formula charges only for the angle between each k and the next.
    """
    tasks = sorted({task for gaps in gaps_by_k for task in gaps})
    vectors = [_direction(gaps, tasks) for gaps in gaps_by_k]
    angle = sum(2 * asin(min(dist(a, b) / 2, 1)) for a, b in pairwise(vectors))

    def risk(z: float) -> float:
        return 2 * NormalDist().cdf(-z) + angle / pi * exp(-z * z / 2)

    return _edge(lambda z: risk(z) > alpha, 0, 8)


def tasks_needed(gaps: Sequence[float], z: float) -> int | None:
    """How many tasks like these would exclude 0 four times in five. None if no number would."""
    gap, spread = abs(fmean(gaps)), pstdev(gaps)
    luck = NormalDist().inv_cdf(0.8) * spread

    def is_enough(tasks: int) -> bool:
        padded = tasks + len(_WINS)
        mean = gap * tasks / padded
        variance = (tasks * (spread**2 + gap**2) + len(_WINS)) / padded - mean**2
        return mean - z * sqrt(variance / padded) > luck / sqrt(tasks)

    counts = range(len(gaps) + 1, _MOST_TASKS)
    at = bisect_left(counts, True, key=is_enough)
    return counts[at] if at < len(counts) else None


def _direction(gaps: Mapping[str, float], tasks: Sequence[str]) -> list[float]:
    """Each task's distance from the mean, as a vector of length 1."""
    mean = fmean([*gaps.values(), *_WINS])
    vector = [gaps.get(task, mean) - mean for task in tasks] + [win - mean for win in _WINS]
    length = hypot(*vector)
    return [part / length for part in vector]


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

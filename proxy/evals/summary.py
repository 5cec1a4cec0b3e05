"""What a comparison adds to `score`: the cost of a success, and reasons to distrust an arm."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from proxy.evals.outcome import Result
from proxy.evals.show import grid
from proxy.text import count, one_line

#: Notes that mean that an arm is not what its name says, or that something held it back.
_TELLING = (
    "own_think_tool",
    "no_native_thinking",
    "no_native_form",
    "no_tools",
    "not_understood",
    "refusal",
    "round_cap",
    "store_read_failed",
    "store_write_failed",
    "thinking_dropped",
)


@dataclass(frozen=True)
class Cost:
    """Totals over the trials that count, failures included, divided by the successes."""

    arm: str
    trials: int
    successes: int
    thoughts_per_trial: float | None
    tokens_per_success: float | None
    output_tokens_per_success: float | None
    seconds_per_success: float | None


def cost(arm: str, results: Sequence[Result]) -> Cost:
    counted = [r for r in results if r.arm == arm and r.success is not None]
    wins = sum(bool(r.success) for r in counted)
    return Cost(
        arm,
        len(counted),
        wins,
        _ratio(sum(r.thoughts for r in counted), len(counted)),
        _ratio(sum(r.tokens for r in counted), wins),
        _ratio(sum(r.usage.get("output_tokens", 0) for r in counted), wins),
        _ratio(sum(r.seconds for r in counted), wins),
    )


def cost_table(costs: Sequence[Cost]) -> str:
    rows = [
        ["", *(c.arm for c in costs)],
        ["successes", *(f"{c.successes} of {c.trials}" for c in costs)],
        ["thoughts a trial", *(_figure(c.thoughts_per_trial, 1) for c in costs)],
        ["tokens a success", *(_figure(c.tokens_per_success, 0) for c in costs)],
        ["  of them output", *(_figure(c.output_tokens_per_success, 0) for c in costs)],
        ["seconds a success", *(_figure(c.seconds_per_success, 1) for c in costs)],
    ]
    return "\n".join(grid(rows))


def telling(result: Result) -> list[str]:
    return [note for note in result.notes if note.partition(":")[0] in _TELLING]


def warnings(arm: str, results: Sequence[Result]) -> Iterator[str]:
    own = [r for r in results if r.arm == arm]
    counted = [r for r in own if r.success is not None]
    found = Counter(note for r in counted for note in telling(r))
    found += Counter(r.reason for r in counted if r.reason == "timed out")
    for note, times in found.items():
        yield f"{arm}: in {times} of {count(len(counted), 'trial')}, {note}."
    if arm != "off" and counted and not any(r.thoughts for r in counted):
        yield f"{arm}: no thought was logged in any trial."
    lost = Counter(r.reason for r in own if r.success is None)
    for reason, times in lost.most_common(1):
        yield f"{arm}: {count(times, 'attempt')} did not count because of this: {reason}"


def progress(result: Result) -> str:
    """One line for a trial that has just ended."""
    task = result.task if len(result.task) <= 40 else result.task[:39] + "…"
    line = f"{result.outcome:7}  {result.arm} #{result.trial}  {task}"
    line += f"  ({result.tokens:,} tokens, {result.seconds:.1f} s)"
    return one_line(line if result.success else f"{line}  {result.output}: {result.reason}")


def _ratio(total: float, among: int) -> float | None:
    return total / among if among else None


def _figure(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"

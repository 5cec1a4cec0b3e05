"""One trial's result: what it cost, and how it ended, by its exit status and its turns."""

import re
from collections.abc import Sequence
from typing import Literal

import msgspec

from proxy.core.turn.entry import Error, TurnEntry, Usage
from proxy.core.wire.usage import billed
from proxy.lab.score.results import RESULTS_VERSION
from proxy.log.cost import add_up, charges_of, cost_of
from proxy.prices import UNKNOWN, Dollars, Prices, show

NO_CALLS = (
    "the command sent no Messages request to the proxy. It must use ANTHROPIC_BASE_URL, "
    "path included"
)
_CALLER_LEFT = 499
#: The request was wrong or too large, or the model would not stop thinking: the arm's own doing.
_EARNED = (400, 413, 422)
_OUT_OF_MONEY = re.compile(r"credit balance|usage limit|spend(ing)? limit", re.IGNORECASE)


class Spending(msgspec.Struct, frozen=True):
    tokens: int = 0
    dollars: Dollars = Dollars()
    #: Hidden rounds and native thinking. None if the upstream did not count the latter.
    thinking_tokens: int | None = 0
    thinking_dollars: Dollars = Dollars()
    #: Whether some reply came with no usage, so that more than `tokens` were used.
    usage_missing: bool = False

    def __add__(self, other: "Spending") -> "Spending":
        mine, theirs = self.thinking_tokens, other.thinking_tokens
        return Spending(
            self.tokens + other.tokens,
            self.dollars + other.dollars,
            None if mine is None or theirs is None else mine + theirs,
            self.thinking_dollars + other.thinking_dollars,
            self.usage_missing or other.usage_missing,
        )

    def __str__(self) -> str:
        dollars = show(self.dollars).replace("unknown", "dollars unknown")
        return f"{self.show_tokens(self.tokens)} tokens ({dollars})"

    def show_tokens(self, tokens: float) -> str:
        """A count that comes from this spending, marked as dollars are if it is not all known."""
        if not self.usage_missing:
            return f"{tokens:,.0f}"
        return f"{tokens:,.0f}+" if tokens else "unknown"


#: For a reply whose tokens were billed, but not reported.
UNREPORTED = Spending(dollars=UNKNOWN, usage_missing=True)


def unpriced(tokens: int) -> Spending:
    """For tokens that were counted by a release that kept no prices."""
    return Spending(tokens, UNKNOWN, None, UNKNOWN)


def spending_of_turn(turn: TurnEntry, prices: Prices) -> Spending:
    charges = charges_of(turn, prices)
    cost = add_up(turn, charges, prices)
    hidden = sum(each.tokens.context + each.tokens.output for each in charges if each.is_thinking)
    native = [charge.thinking_tokens for charge in charges if not charge.is_thinking]
    uncounted = turn.mode == "native" and None in native
    # Every request has some input, so a reply that counts none has reported no usage.
    missing = turn.error is None and any(not charge.tokens.context for charge in charges)
    thinking = None if uncounted or missing else hidden + sum(filter(None, native))
    missing |= any(not judge.usage for judge in turn.judges)
    tokens = _tokens(turn.usage) + _tokens(turn.judge_usage)
    return Spending(tokens, cost.total, thinking, cost.thinking, missing)


def spending_of_answer(turn: TurnEntry, prices: Prices) -> Spending:
    """For one reply that came straight from the upstream."""
    tokens = _tokens(turn.usage)
    return Spending(tokens, cost_of(turn, prices).total) if tokens else UNREPORTED


def _tokens(usage: Usage | None) -> int:
    return usage.all_input + usage.output_tokens if usage else 0


Ending = Literal["success", "failure", "upstream_error", "infrastructure_error"]


class Result(msgspec.Struct, kw_only=True):
    """One line of the results file. `success` is None for an attempt that does not count."""

    v: int = RESULTS_VERSION
    task: str
    arm: str
    trial: int
    success: bool | None
    outcome: Ending
    reason: str | None = None
    tokens: int
    seconds: float
    usage: dict[str, int] = {}
    turns: int = 0
    thoughts: int = 0
    notes: tuple[str, ...] = ()
    policy_version: str | None = None
    conversation: str = ""
    output: str = ""
    #: These two are None in older results. Their `off` arm never got cache markers.
    cost: Spending | None = None
    cache: bool | None = None

    @property
    def key(self) -> tuple[str, str, int]:
        return self.arm, self.task, self.trial

    @property
    def spending(self) -> Spending:
        return self.cost or unpriced(self.tokens)


def usage_of(turns: Sequence[TurnEntry]) -> dict[str, int]:
    used = [usage for turn in turns for usage in (turn.usage, turn.judge_usage) if usage]
    return billed(map(msgspec.structs.asdict, used))


def how_it_ended(status: int | None, turns: Sequence[TurnEntry]) -> tuple[Ending, str | None]:
    """The ending and its reason. `status` is None for a command that ran out of time."""
    if not turns:
        return "infrastructure_error", NO_CALLS
    if status == 0:
        return "success", None
    if error := _unrecovered(turns):
        return "upstream_error", f"{error.status} {error.type}: {error.message}"
    if status is None:
        return "failure", "timed out"
    last = turns[-1]
    if status > 0 and last.error and last.error.status == _CALLER_LEFT:
        if last.hidden_rounds:  # the arm's own rounds may be what took too long
            return "failure", "the command gave up waiting while the model thought"
        return "upstream_error", "the command gave up waiting for the upstream"
    return "failure", f"exit status {status}" if status > 0 else f"killed by signal {-status}"


def _unrecovered(turns: Sequence[TurnEntry]) -> Error | None:
    """The last error that was not the agent's fault and that no retry made good.

    A later good turn is taken for the retry if it brings the results of the same tools.
    """
    standing: dict[tuple[str, ...], Error] = {}
    answered = False
    for turn in turns:
        error, step = turn.error, turn.tool_results
        if not error:
            answered = True
            standing.pop(step, None)
        elif error.status == _CALLER_LEFT:
            continue
        elif _is_earned(error, answered):
            standing.pop(step, None)
        else:
            standing[step] = error
    return next(reversed(standing.values()), None)


def _is_earned(error: Error, answered: bool) -> bool:
    """A 400 before the model has said anything is a fault in the set-up."""
    if error.status == 400:
        return answered and not _OUT_OF_MONEY.search(error.message or "")
    return error.status in _EARNED

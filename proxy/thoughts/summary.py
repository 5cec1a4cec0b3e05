"""Sum turns by route, policy version, model and mode, in bounded memory."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from proxy.thoughts.entries import TurnEntry

KEYS = ("route", "policy", "policy_version", "model", "mode")
#: Callers choose the model's name, so past this many groups the rest share one.
MAX_GROUPS = 1000
_OTHER = ("(other)", None, None, None, None)


@dataclass(slots=True)
class Sums:
    turns: int = 0
    turns_with_thought: int = 0
    thoughts: int = 0
    rounds: int = 0
    hidden_rounds: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    hidden_input_tokens: int = 0
    hidden_output_tokens: int = 0
    hidden_cache_read_tokens: int = 0
    seconds: float = 0
    hidden_seconds: float = 0
    refusals: int = 0
    errors: int = 0
    usage_incomplete: int = 0

    def add(self, turn: TurnEntry) -> None:
        self.turns += 1
        self.turns_with_thought += turn.thoughts > 0
        self.thoughts += turn.thoughts
        self.rounds += turn.rounds
        self.hidden_rounds += turn.hidden_rounds
        if usage := turn.usage:
            self.input_tokens += usage.all_input
            self.output_tokens += usage.output_tokens
            self.cache_read_tokens += usage.cache_read_input_tokens
        if hidden := turn.hidden_usage:
            self.hidden_input_tokens += hidden.all_input
            self.hidden_output_tokens += hidden.output_tokens
            self.hidden_cache_read_tokens += hidden.cache_read_input_tokens
        self.seconds += turn.timings.total_ms / 1000
        self.hidden_seconds += turn.timings.hidden_ms / 1000
        self.refusals += turn.refused
        self.errors += turn.error is not None
        self.usage_incomplete += turn.usage_incomplete

    def figures(self) -> dict[str, Any]:
        return asdict(self) | {
            "seconds": round(self.seconds, 3),
            "hidden_seconds": round(self.hidden_seconds, 3),
            "thought_share": _ratio(self.turns_with_thought, self.turns),
            "rounds_per_turn": _ratio(self.rounds, self.turns),
            "cache_hit_share": _ratio(self.cache_read_tokens, self.input_tokens),
        }


def summarise(turns: Iterable[TurnEntry]) -> dict[str, Any]:
    """`groups`, sorted by their names, and the `total`."""
    groups: dict[tuple[str | None, ...], Sums] = {}
    total = Sums()
    for turn in turns:
        key = (turn.route, turn.policy, turn.policy_version, turn.model, turn.mode)
        sums = groups.get(key)
        if sums is None:
            sums = groups.setdefault(key if len(groups) < MAX_GROUPS else _OTHER, Sums())
        sums.add(turn)
        total.add(turn)
    order = sorted(groups, key=lambda key: (key == _OTHER, [name or "" for name in key]))
    return {
        "groups": [dict(zip(KEYS, key, strict=True)) | groups[key].figures() for key in order],
        "total": total.figures(),
    }


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None

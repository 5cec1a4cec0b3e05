"""What a turn of the log cost, in all and for thinking."""

import msgspec

from proxy.prices import UNKNOWN, Dollars, Prices, Tokens
from proxy.thoughts.entries import TurnEntry, Usage


class Cost(msgspec.Struct, frozen=True, gc=False):
    total: Dollars = Dollars()
    #: Hidden rounds, and the model's own thinking in the others.
    thinking: Dollars = Dollars()

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.total + other.total, self.thinking + other.thinking)


def cost_of(turn: TurnEntry, prices: Prices) -> Cost:
    def of(usage: Usage | None) -> Dollars:
        price = prices.find(turn.model, turn.ts)
        if usage is None or price is None:
            return UNKNOWN
        write, read = usage.cache_creation_input_tokens, usage.cache_read_input_tokens
        known = price.of(Tokens(usage.input_tokens, usage.output_tokens, write, 0, read)).known
        return Dollars(known, not turn.usage_incomplete)

    return Cost(of(turn.usage), of(turn.hidden_usage))

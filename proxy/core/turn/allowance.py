"""Keep what the caller sees of a turn within its `max_tokens`, which the API applies per round."""

from proxy.core.wire.blocks import THINKING
from proxy.core.wire.codec import Json, dumps, plain
from proxy.core.wire.rounds import Block, Round

_MOST_BYTES_A_TOKEN = 8


def shown_tokens(round_: Round) -> int:
    """At most how many of a hidden round's output tokens the caller saw. Thinking is not counted.

    The API gives one count for the whole round, so this goes by the sizes of the blocks.
    """
    written = [block for block in round_.blocks if _model_wrote(block)]
    shown = sum(_size(block) for block in written if not block.hidden)
    output = round_.usage.get("output_tokens")
    if not shown or type(output) is not int or output < 1:
        return shown  # a token is at least a byte
    hidden = sum(_size(block) for block in written if block.hidden)
    return max(1, min(shown, output - max(1, hidden // _MOST_BYTES_A_TOKEN)))


def remaining(fields: Json, shown: int) -> object:
    """`max_tokens` for a later round."""
    limit = plain(fields.get("max_tokens"))
    if type(limit) is not int:
        return limit
    thinking = plain(fields.get("thinking"))
    budget = thinking.get("budget_tokens") if type(thinking) is dict else None
    # The API wants it above a thinking budget, and a lower budget would make the cache miss.
    least = budget + 1 if type(budget) is int else 1
    return min(limit, max(limit - shown, least))


def _model_wrote(block: Block) -> bool:
    return block.kind not in THINKING and not block.kind.endswith("_result")


def _size(block: Block) -> int:
    value = block.value()
    said = value.get("text") or value.get("input") or value.get("content") or ""
    return len(dumps(said)) - 2  # less the quotes or brackets around it

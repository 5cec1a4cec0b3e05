"""The thoughts in a round: its think calls, and in native mode its thinking summaries."""

from collections.abc import Iterator
from contextlib import suppress

from proxy.core.turn.events import Thought
from proxy.core.wire.rounds import Round
from proxy.core.wire.sse import BrokenStream


def thoughts_in(round_: Round, number: int, native: bool) -> Iterator[Thought]:
    for block in round_.blocks:
        if block.think or (native and block.kind == "thinking"):
            with suppress(BrokenStream):  # keep the part that came before the damage
                block.value()
            text = block.text()
            if block.think or text:
                source = "tool" if block.think else "native"
                yield Thought(number, source, text, round_.cut_short(block))

"""What the machine keeps count of in a turn."""

from dataclasses import dataclass

from proxy.core.wire.rounds import Round


@dataclass(slots=True)
class Progress:
    """What a turn has done so far. Only the machine writes it."""

    rounds: list[Round]
    #: The rounds that another followed on from.
    hidden: list[Round]
    thoughts: list[str]
    #: Rounds whose think calls were answered.
    answered: int = 0
    retries: int = 0
    #: Each of these two is forgiven once in a turn.
    had_cut_thought: bool = False
    had_empty_round: bool = False
    usage_incomplete: bool = False

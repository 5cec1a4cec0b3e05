"""What the machine keeps count of in a turn."""

from dataclasses import dataclass, field

from proxy.core.wire.codec import Json
from proxy.core.wire.rounds import Round


@dataclass(slots=True)
class Checkpoint:
    """Calls that were held back for a second look, and what the model did then."""

    #: The round whose calls were held, counted from 1.
    round: int
    #: The `tool_use` blocks that were held, and those that the caller got in the end.
    held: list[Json]
    then: list[Json] = field(default_factory=list)
    #: `repeated`, `changed` or `dropped`. None if the turn failed or was cut off first.
    outcome: str | None = None


@dataclass(slots=True)
class Progress:
    """What a turn has done so far. Only the machine writes it."""

    rounds: list[Round] = field(default_factory=list)
    #: The hidden rounds. A round that failed and was retried is not one of them.
    hidden: list[Round] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    #: Rounds whose think calls were answered.
    answered: int = 0
    retries: int = 0
    #: Each of these two is forgiven once in a turn.
    had_cut_thought: bool = False
    had_empty_round: bool = False
    usage_incomplete: bool = False
    checkpoint: Checkpoint | None = None

    def opening_round(self) -> Round:
        """The round whose `message_start` the caller got."""
        return self.hidden[0] if self.hidden else self.rounds[-1]

"""How guards say "I can't tell", which is never the same as "it didn't happen"."""

from dataclasses import dataclass
from typing import Literal

#: An `error` is the rule's own. A `fact` is missing, unfinished or unreadable in the conversation.
#: One that is `lost` was there, but not in the log that is being replayed.
Kind = Literal["error", "fact", "lost"]


class Undecided(Exception):
    """A rule can't be worked out. The message says what was missing."""

    def __init__(self, why: str, kind: Kind = "error") -> None:
        super().__init__(why)
        self.kind = kind


@dataclass(frozen=True)
class Unknown:
    """Stands in the place of a value, so that it stops only the rules that look at it."""

    why: str
    kind: Kind = "fact"
    #: It is about a call that has no result yet.
    is_pending: bool = False

    def error(self) -> Undecided:
        return Undecided(self.why, self.kind)


@dataclass(frozen=True)
class Doubt(Unknown):
    """An unknown that is either true or false. A rule that holds both ways does not need it."""

    #: What tells it from other doubts with the same words.
    about: object = None


class Text(str):
    """A tool's result that is only words, so it has no fields."""

    #: What to say to a rule that asks it for one.
    unreadable: Unknown
    #: Its blocks. An MCP server sends a list of texts as a block for each.
    parts: list[str]

"""How guards say "I can't tell", which is never the same as "it didn't happen"."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

#: An `error` is the rule's own. A `fact` is missing, unfinished or unreadable in the conversation.
#: One that is `lost` was there, but not in the log that is being replayed.
Kind = Literal["error", "fact", "lost"]


class Undecided(Exception):
    """A rule can't be worked out. The message says what was missing."""

    def __init__(self, why: str, kind: Kind = "error") -> None:
        super().__init__(why)
        self.kind = kind

    def unknown(self) -> "Unknown":
        return Unknown(str(self), self.kind)


@dataclass(frozen=True)
class Unknown:
    """Stands in the place of a value, so that it stops only the rules that look at it."""

    why: str
    kind: Kind = "fact"
    #: What `== null` gives. It is how a rule asks whether a call is unfinished.
    is_null: bool | None = None

    def error(self) -> Undecided:
        return Undecided(self.why, self.kind)


@dataclass(frozen=True)
class Perhaps:
    """An item that may not be in its list."""

    item: Any
    cause: Unknown
    #: It stands for any number of such items.
    is_many: bool = False


def foremost(causes: Iterable[Unknown]) -> Unknown:
    """The one to report. What a log has lost comes first, since it may have decided the rule."""
    return max(causes, key=lambda cause: cause.kind == "lost")


class Text(str):
    """A tool's result that is only words, so it has no fields."""

    #: What to say to a rule that asks it for one.
    unreadable: Unknown
    #: Its blocks. An MCP server sends a list of texts as a block for each.
    parts: list[str]

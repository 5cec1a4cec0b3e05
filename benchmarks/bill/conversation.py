"""A finished conversation in the Messages API's format, as the app saw it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass
class Conversation:
    name: str
    system: str
    tools: list[Json]
    #: Users and the assistant take turns, and each `content` is a list of blocks.
    messages: list[Json]
    #: What the recorded model thought, by the index of the message that it wrote next.
    thoughts: dict[int, list[str]] = field(default_factory=dict)

    def turns(self) -> Iterator[tuple[list[Json], Json]]:
        """Each request's messages, and the assistant's message that answered them."""
        for index, message in enumerate(self.messages):
            if message["role"] == "assistant":
                yield self.messages[:index], message

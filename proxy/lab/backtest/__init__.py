"""Run guards over recorded conversations.

`files` finds the conversations in saved files and in the log, and `cases` reads each as a
`Recording`, with `messages`, `requests` and `claude_code` for the forms that apps save.
`run` puts its replies to the proxy's own reviewer, with `judges` for an `ask`.
`strict` holds the verdicts against what the case expects, and `show` words the result.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct

from proxy.core.wire.codec import Json
from proxy.guards.facts import HOLE
from proxy.prices import Dollars


class Setting(Struct, frozen=True):
    """What the proxy knew of a request besides its messages. None where the recording is silent."""

    system: Any = None
    user_id: object = None
    tools: list[Json] | None = None
    model: str | None = None
    route: str | None = None
    time: datetime | None = None


@dataclass(eq=False, repr=False)
class Message:
    """One message, in the Messages API's form."""

    role: str
    blocks: list[Json]
    #: The message before it in its branch of the conversation.
    before: "Message | None"
    #: Messages are missing between the two.
    gap_before: bool
    #: Its place in the recording: from 1, and in words.
    number: int
    where: str
    setting: Setting
    stop_reason: object = None

    def history(self) -> list[Json]:
        """The messages before it."""
        messages = [HOLE] if self.gap_before else []
        earlier = self.before
        while earlier:
            messages.append({"role": earlier.role, "content": earlier.blocks})
            if earlier.gap_before:
                messages.append(HOLE)
            earlier = earlier.before
        return messages[::-1]


class Stop(NamedTuple):
    """An item of a case's `expect`."""

    #: A call's id, or the number of the message whose text is stopped.
    target: str | int
    guard: str
    undecided: bool


@dataclass
class Recording:
    """One conversation."""

    id: str
    #: Where a reader finds it.
    source: str
    #: The name by which a hook knows it.
    session_id: str
    #: None if it has no label.
    success: bool | None = None
    #: The stops that must happen. None if it does not say.
    expect: list[Stop] | None = None
    #: The model's messages that are to be judged.
    replies: list[Message] = field(default_factory=list)

    @property
    def title(self) -> str:
        return self.source if self.id == self.source else f"{self.id} ({self.source})"


@dataclass
class Bill:
    """What the judges cost."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    dollars: Dollars = field(default_factory=Dollars)

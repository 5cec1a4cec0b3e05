"""The shape of a scripted conversation. `conversations.py` holds the demo's."""

from dataclasses import dataclass

from proxy.core.wire.codec import Json

MODEL = "scripted-demo"


@dataclass(frozen=True)
class ToolCall:
    name: str
    input: Json
    result: str = ""
    fails: bool = False


@dataclass(frozen=True)
class Thinking:
    """A summary of native thinking."""

    summary: str


@dataclass(frozen=True)
class ScriptedRefusal:
    explanation: str


@dataclass(frozen=True)
class Outage:
    """The upstream answers 529, and the app gives up."""


ScriptItem = str | ToolCall | Thinking | ScriptedRefusal | Outage


@dataclass(frozen=True)
class Conversation:
    label: str
    policy: str
    #: What the customer says, each with the upstream's rounds that follow it.
    exchanges: tuple[tuple[str, tuple[tuple[ScriptItem, ...], ...]], ...]
    #: The `x-think` header.
    think: str = "tool"

    def rounds(self) -> list[tuple[ScriptItem, ...]]:
        return [round_ for _, rounds in self.exchanges for round_ in rounds]

    def calls(self) -> list[ToolCall]:
        """Calls of the app's own tools."""
        steps = (step for round_ in self.rounds() for step in round_)
        return [step for step in steps if isinstance(step, ToolCall) and step.name != "think"]

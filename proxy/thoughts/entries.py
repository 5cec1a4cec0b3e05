"""The log's lines as its readers see them. `docs/log.md` describes each field."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec


class Usage(msgspec.Struct, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0

    @property
    def all_input(self) -> int:
        return self.input_tokens + self.cache_creation_input_tokens + self.cache_read_input_tokens


class Timings(msgspec.Struct, frozen=True):
    total_ms: float = 0
    hidden_ms: float = 0


class Refusal(msgspec.Struct):
    category: str | None = None
    explanation: str | None = None


class Error(msgspec.Struct):
    status: int | None = None
    type: str | None = None
    message: str | None = None


class _Line(msgspec.Struct, tag_field="event"):
    v: Literal[1]
    ts: Annotated[datetime, msgspec.Meta(tz=True)]
    id: str
    conversation: str | None = None
    route: str | None = None
    policy: str | None = None
    model: str | None = None


class ThoughtEntry(_Line, tag="thought"):
    round: int = 1
    source: str = "tool"
    thought: str | None = None
    truncated: bool = False


class TurnEntry(_Line, tag="turn"):
    mode: str | None = None
    policy_version: str | None = None
    rounds: int = 0
    hidden_rounds: int = 0
    thoughts: int = 0
    usage: Usage | None = None
    hidden_usage: Usage | None = None
    usage_incomplete: bool = False
    tool_results: tuple[str, ...] = ()
    tool_calls: tuple[str, ...] = ()
    stop_reason: str | None = None
    refusal: Refusal | None = None
    error: Error | None = None
    restored: int = 0
    notes: tuple[str, ...] = ()
    timings: Timings = Timings()

    @property
    def refused(self) -> bool:
        return self.refusal is not None or self.stop_reason == "refusal"

    @property
    def failed(self) -> bool:
        return self.refused or self.error is not None


Entry = ThoughtEntry | TurnEntry
_DECODER: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)


def parse(line: bytes) -> Entry | None:
    """None for a line that is torn, purged, of another version or not ours at all."""
    try:
        entry = _DECODER.decode(line)
    except (ValueError, RecursionError):
        return None
    return entry if 1 < entry.ts.year < 9999 else None  # The rest have no local time.

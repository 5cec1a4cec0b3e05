"""Where an event's texts lose their credentials and whatever `redact` matches.

Every text that came from the caller or the upstream goes through `clean` here, and is cut only
afterwards. The proxy's own words stay: a turn's id, its route, policy and mode, a note's code,
and the API's fixed names.
"""

from dataclasses import replace
from typing import Any, Protocol, TypeVar

from proxy.core.turn.content import Content
from proxy.core.turn.summary import Refusal, RoundSummary, Summary
from proxy.core.wire.codec import Json
from proxy.core.wire.usage import COUNTS
from proxy.engine import aliases
from proxy.engine.aliases import LONGEST_NAME
from proxy.engine.events import About, Event, FaultEvent, ThoughtEvent, TurnError, TurnEvent

E = TypeVar("E", bound=Event)

LONGEST_TEXT = 8000
_DEEPEST_USAGE = 8
#: Readers count and price by these, so a broad pattern such as `\d+` must not change them.
_API_WORDS = frozenset(
    (
        *COUNTS,
        *("cache_creation", "ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens"),
        *("output_tokens_details", "thinking_tokens", "server_tool_use", "web_search_requests"),
        *("iterations", "model", "speed", "type"),
        *("end_turn", "max_tokens", "pause_turn", "refusal", "stop_sequence", "tool_use"),
        *("text", "tool_call", "tool_result", "image", "document", "user", "assistant", "system"),
    )
)


class Clean(Protocol):
    def __call__(self, text: str, may_be_json: bool = False) -> str: ...


def cleaned(event: E, clean: Clean) -> E:
    """A copy of the event that listeners may see."""
    cleaner = _Cleaner(clean)
    changes: dict[str, Any]
    if isinstance(event, TurnEvent):
        changes = cleaner.turn(event)
    elif isinstance(event, ThoughtEvent):
        changes = {"about": cleaner.about(event.about), "text": event.text and clean(event.text)}
    else:
        assert isinstance(event, FaultEvent)
        changes = {"message": cleaner.note(event.message)}
    return replace(event, **changes)


class _Cleaner:
    def __init__(self, clean: Clean) -> None:
        self._clean = clean

    def turn(self, event: TurnEvent) -> dict[str, Any]:
        error, content, clean = event.error, event.content, self._clean
        if error:
            error = TurnError(error.status, clean(error.type)[:80], clean(error.message)[:1000])
        if content:
            parts = self._parts(content.input), self._parts(content.output)
            content = Content(self._name(content.user_id), *parts)
        return {
            "about": self.about(event.about),
            "summary": self._summary(event.summary),
            "trips": [replace(t, request_id=self._name(t.request_id)) for t in event.trips],
            "notes": [self.note(note) for note in event.notes],
            "error": error,
            "content": content,
        }

    def about(self, about: About) -> About:
        name = about.conversation
        return replace(
            about,
            conversation=name and aliases.alias(name, self._clean(name)),
            model=self._name(about.model),
            tracestate=about.tracestate and self._clean(about.tracestate),
        )

    def note(self, note: str) -> str:
        code, colon, explanation = note.partition(": ")
        if colon and code.isidentifier():
            return code + colon + self._clean(explanation)
        return self._clean(note)

    def _summary(self, summary: Summary) -> Summary:
        refusal, checkpoint = summary.refusal, summary.checkpoint
        if refusal:
            explanation = refusal.explanation and self._clean(refusal.explanation)[:LONGEST_TEXT]
            refusal = Refusal(self._name(refusal.category), explanation)
        if checkpoint:
            held, then = self._parts(checkpoint.held), self._parts(checkpoint.then)
            checkpoint = replace(checkpoint, held=held, then=then)
        return replace(
            summary,
            rounds=[self._round(round_) for round_ in summary.rounds],
            tool_results=[self._word(name) for name in summary.tool_results],
            tool_errors=[self._word(name) for name in summary.tool_errors],
            tool_calls=[self._word(name) for name in summary.tool_calls],
            stop_reason=self._name(summary.stop_reason),
            refusal=refusal,
            checkpoint=checkpoint,
        )

    def _round(self, round_: RoundSummary) -> RoundSummary:
        usage, stop_reason = self._usage(round_.usage), self._name(round_.stop_reason)
        return replace(round_, usage=usage, stop_reason=stop_reason)

    def _usage(self, value: Any, depth: int = 0) -> Any:
        """An upstream may put anything in its `usage`."""
        if depth > _DEEPEST_USAGE:
            return None
        if isinstance(value, dict):
            return {self._word(key): self._usage(each, depth + 1) for key, each in value.items()}
        if isinstance(value, list):
            return [self._usage(each, depth + 1) for each in value]
        return self._word(value) if isinstance(value, str) else value

    def _parts(self, parts: list[Json]) -> list[Json]:
        return [self._part(part) for part in parts]

    def _part(self, part: Json) -> Json:
        names = {
            key: self._word(part[key]) for key in ("type", "role", "name", "id") if key in part
        }
        if "text" not in part:
            return part | names
        text = self._clean(part["text"], may_be_json=part["type"] != "text")
        cut = {"cut": len(text) - LONGEST_TEXT} if len(text) > LONGEST_TEXT else {}
        return part | names | {"text": text[:LONGEST_TEXT]} | cut

    def _name(self, name: str | None) -> str | None:
        return name and self._word(name)

    def _word(self, word: str) -> str:
        return word if word in _API_WORDS else self._clean(word)[:LONGEST_NAME]

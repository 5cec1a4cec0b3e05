"""Take credentials, and whatever `redact` matches, out of an entry before anyone hears of it.

Every string in the entry is cleaned, unless its field is in `_OWN`. So a new field can't leak.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace
from regex import Pattern

from proxy.core.turn.entry import (
    LONGEST_PART,
    AnyEntry,
    Error,
    GuardCheck,
    Line,
    OutcomeEntry,
    Part,
    Refusal,
    ThoughtEntry,
    TurnEntry,
)
from proxy.core.wire.codec import dumps
from proxy.core.wire.usage import COUNTS
from proxy.engine import aliases
from proxy.engine.aliases import LONGEST_NAME

#: Applies the patterns to a text, given whether it may be JSON and how much of it is kept.
Match = Callable[[str, bool, int | None], str]

REDACTED = "[redacted]"
CREDENTIAL = "[credential]"
WITHHELD = "[not logged: it could not be redacted]"
SHORTEST_SECRET = 8  # anything shorter is a stand-in, and would match ordinary words

#: The fields that hold only the proxy's own words, or names from its config.
_OWN = {
    Line: ("ts", "id", "route", "policy", "owner", "user", "link"),
    ThoughtEntry: ("source",),
    TurnEntry: ("mode", "policy_version", "provider", "cache", "trace_id", "arm", "weights"),
    OutcomeEntry: ("source", "name_as_user"),
    GuardCheck: ("name", "outcome", "next"),
}
#: A string is cut to `LONGEST_NAME`, unless its field has a length here.
_LONGEST = {
    (ThoughtEntry, "thought"): None,
    (Refusal, "explanation"): 8000,
    (OutcomeEntry, "reason"): 1000,
    (GuardCheck, "why"): 1000,
    (Error, "type"): 80,
    (Error, "message"): 1000,
}
_SHORTEST_LIMIT = min(filter(None, [LONGEST_NAME, *_LONGEST.values()]))
#: With all but its quotes blanked out, a line shows at one look whether any string is too long.
_BLANK_OUT = bytes(byte if byte == ord('"') else ord(" ") for byte in range(256))
_TOO_LONG = b" " * (_SHORTEST_LIMIT + 1)
#: Readers count and price by these, so a broad pattern such as `\d+` must not change them.
_API_WORDS = frozenset(
    (
        *COUNTS,
        *("cache_creation", "ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens"),
        *("output_tokens_details", "thinking_tokens", "server_tool_use", "web_search_requests"),
        *("iterations", "model", "speed", "fast", "type", "fallback_message"),
        *("inference_geo", "us", "global"),
        *("bio", "cryptanalysis", "cyber", "frontier_llm", "general_harms", "reasoning_extraction"),
        *("end_turn", "max_tokens", "pause_turn", "refusal", "stop_sequence", "tool_use"),
        *("text", "tool_call", "tool_result", "image", "document", "user", "assistant", "system"),
    )
)
_NO_TEXT = frozenset((type(None), bool, int, float))
_DEEPEST = 12  # an upstream may put anything in its `usage`

S = TypeVar("S", bound=Struct)


class Redaction(NamedTuple):
    #: The request's credentials. The route's own are added as they come into use.
    secrets: list[str]
    patterns: tuple[Pattern[str], ...] = ()


def cleaned(entry: AnyEntry, secrets: list[str], match: Match | None = None) -> AnyEntry:
    """A copy of the entry that listeners and the log may see."""
    return _Cleaner(secrets, match).struct(entry, 0)


def withheld(entry: AnyEntry, secrets: list[str]) -> AnyEntry:
    """A copy with its figures and none of its texts, for when the patterns can't be run."""
    return cleaned(entry, secrets, lambda text, may_be_json, keep: WITHHELD)


def is_clean(line: bytes, secrets: list[str]) -> bool:
    """Whether an encoded entry plainly has nothing to take out, cut or mend.

    Most have not, and this is much cheaper than `cleaned`. In doubt, the answer is no.
    """
    if not line.isascii() or b"\\" in line:  # an escape could hide a secret
        return False
    text = line.decode()
    if any(len(secret) >= SHORTEST_SECRET and secret in text for secret in secrets):
        return False
    return _TOO_LONG not in line.translate(_BLANK_OUT)


def without_secrets(text: str, secrets: list[str], may_be_json: bool = False) -> str:
    for secret in secrets:
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, CREDENTIAL)
            if may_be_json:
                text = text.replace(dumps(secret)[1:-1].decode(), CREDENTIAL)
    return text


class _Cleaner:
    __slots__ = ("_match", "_secrets")

    def __init__(self, secrets: list[str], match: Match | None) -> None:
        self._secrets = secrets
        self._match = match

    def struct(self, given: S, depth: int) -> S:
        values = list(astuple(given))
        for at, name, longest in _fields_to_clean(type(given)):
            if type(value := values[at]) in _NO_TEXT or value == ():
                continue
            if name == "conversation":
                values[at] = self._conversation(value)
            elif name == "notes":
                values[at] = tuple([self._note(note) for note in value])
            else:
                values[at] = self._value(value, longest, depth)
        return type(given)(*values)

    def _value(self, value: Any, longest: int | None, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            if longest == LONGEST_NAME and value in _API_WORDS:
                return value
            return self._text(value, longest)[:longest]
        if kind in _NO_TEXT:
            return value
        if (depth := depth + 1) > _DEEPEST:
            return None
        if kind is Part:
            return self._part(value, depth)
        if isinstance(value, Struct):
            return self.struct(value, depth)
        if kind is dict:
            return {
                self._value(key, longest, depth): self._value(each, longest, depth)
                for key, each in value.items()
            }
        if kind in (list, tuple):
            return kind([self._value(each, longest, depth) for each in value])
        return None  # it can't be searched, so it is not logged

    def _conversation(self, name: str) -> str:
        # A long name was cut as it came in, for the store's keys, and may end in half a secret.
        name = aliases.readable(name)
        redacted = REDACTED if self._match and len(name) >= LONGEST_NAME else self._text(name)
        return name if redacted == name else aliases.alias(name, redacted)

    def _note(self, note: str) -> str:
        """Its code is the proxy's own word."""
        code, colon, explanation = note.partition(": ")
        if colon and code.isidentifier():
            return code + colon + self._text(explanation)
        return self._text(note)

    def _part(self, part: Part, depth: int) -> Part:
        names = self.struct(replace(part, text=None), depth)
        if part.text is None:
            return names
        may_be_json = part.type != "text"
        whole = without_secrets(part.text, self._secrets, may_be_json)
        text = self._match(whole, may_be_json, LONGEST_PART) if self._match and whole else whole
        # Matches may have been shorter than the mark that takes their place.
        cut = max(len(whole), len(text)) - LONGEST_PART
        return replace(names, text=text[:LONGEST_PART], cut=max(0, cut))

    def _text(self, text: str, keep: int | None = None) -> str:
        text = without_secrets(text, self._secrets)
        return self._match(text, False, keep) if self._match and text else text


@cache
def _fields_to_clean(kind: type[Struct]) -> list[tuple[int, str, int | None]]:
    """The position, name and greatest length of each field that may hold someone else's words."""
    own = {name for base, names in _OWN.items() if issubclass(kind, base) for name in names}
    return [
        (at, name, _LONGEST.get((kind, name), LONGEST_NAME))
        for at, name in enumerate(kind.__struct_fields__)
        if name not in own
    ]

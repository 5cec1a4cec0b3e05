"""A turn's entry: the one record of it, from the core to the log's readers.

To add a field to the log, declare it here with a default, and set it in `turn/summary.py`,
or in `engine/journal.py` if it needs a clock or a header. Its text is redacted, and it is written
and read back, with no further code. `docs/log.md` describes each field.
"""

import re
from datetime import datetime
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Struct

from proxy.core.wire.usage import billed

VERSION: Final = 1
#: How many characters of a `Part` are kept. A backtest needs all that the guards read.
LONGEST_PART = 100_000
#: The name under which a policy's `check_before` is logged among the guards.
CHECK_BEFORE = "check_before"
#: What stands for the tool's name in a check of the reply's text.
REPLY = "(reply)"


class Usage(Struct, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0

    @property
    def all_input(self) -> int:
        return self.input_tokens + self.cache_creation_input_tokens + self.cache_read_input_tokens


class RoundDetail(Struct):
    request_id: str | None = None
    #: As the upstream gave it. None if the reply was relayed unread.
    usage: dict[str, Any] | None = None
    hidden: bool = False
    stop_reason: str | None = None
    #: How long it took, and how far into the turn it began.
    ms: float = 0
    start_ms: float = 0
    #: The `id` and `model` of the upstream's message.
    response_id: str | None = None
    response_model: str | None = None


class Part(Struct, frozen=True, omit_defaults=True):
    """One piece of what was said."""

    #: `text`, `tool_call`, `tool_result`, or the type of a block that is only named, as `image`.
    type: str
    role: str | None = None
    #: The tool's name, or a document's title or media type.
    name: str | None = None
    #: The call's id, which its result has too.
    id: str | None = None
    #: The words, the result, or a call's arguments as JSON.
    text: str | None = None
    #: How many characters were cut from the end of `text`.
    cut: int = 0
    is_error: bool = False
    #: The round that a part of the reply came from. None for what the proxy says on giving up.
    round: int | None = None
    #: The `toolset_name` of a call or a result, and a result's `status`.
    toolset: str | None = None
    status: str | None = None
    #: Of a result that is not one text block: each block's type, and its number of lines in `text`.
    blocks: tuple[tuple[str, int], ...] = ()
    #: It begins a message other than the first of the input.
    opens: bool = False


class Content(Struct):
    user_id: str | None = None
    #: What the caller sent since the last reply, and what it was sent back.
    input: tuple[Part, ...] = ()
    output: tuple[Part, ...] = ()
    #: The request's tools, each with its arguments, or None if its schema leaves them open.
    #: A toolset goes by its type. None if the turn had no call and no check.
    tools: dict[str, tuple[str, ...] | None] | None = None
    #: A measure of the user's messages, without `input` and with it. If the first is not the
    #: second of the turn before, the caller has changed its history.
    size_before: int | None = None
    size_after: int | None = None
    #: `user_id` came as a number. It is kept as text, so that it is redacted as text is.
    user_id_is_number: bool = False


class _Checkpoint(Struct):
    """How lines of version 0.1 tell of held calls. `parse` turns it into checks."""

    round: int = 1
    #: `repeated`, `changed` or `dropped`. None if the turn ended first.
    outcome: str | None = None
    held: tuple[Part, ...] = ()
    then: tuple[Part, ...] = ()


class JudgeCall(Struct):
    """The request in which a model was asked a guard's question."""

    model: str = ""
    request_id: str | None = None
    #: As the upstream gave it. None if no reply came.
    usage: dict[str, Any] | None = None
    #: At the prices of that moment. None if they are unknown.
    dollars: float | None = None
    ms: float = 0


class GuardCheck(Struct):
    """One reviewer's verdict on one call, or on the reply's text."""

    name: str = ""
    tool: str = ""
    #: `passed`, `stopped`, in watch mode `would_stop`, or `held` for a second look.
    outcome: str = "passed"
    #: The guard's `say`, the judge's reason, or what was missing.
    why: str | None = None
    #: The guard could not be worked out, which counts against the call.
    undecided: bool = False
    round: int = 1
    #: What the model did then: `repeated`, `changed`, `dropped` or `gave_up`. None if cut off.
    next: str | None = None
    #: None if no model was asked, as when the call already had its verdict.
    judge: JudgeCall | None = None
    #: The call or the text, if it did not pass. It has its `text` only with `log_content`.
    call: Part | None = None
    #: None for the reply's text.
    call_id: str | None = None


class Timings(Struct, frozen=True):
    total_ms: float = 0
    #: The time spent in hidden rounds, and the time spent outside any round.
    hidden_ms: float = 0
    added_ms: float = 0


class Refusal(Struct):
    category: str | None = None
    explanation: str | None = None


class Error(Struct):
    status: int | None = None
    type: str | None = None
    message: str | None = None


_Digest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]


class Link(Struct, frozen=True):
    """Where a turn stands in its conversation. See `history/links.py`."""

    #: The `reply` of the turn before it. None for a first turn.
    follows: _Digest | None
    request: _Digest
    #: None until the turn has ended, and if it failed.
    reply: _Digest | None = None


class Line(Struct, tag_field="event"):
    """What every entry has. A name is None if the turn ended before it was known."""

    v: Literal[1]
    ts: Annotated[datetime, msgspec.Meta(tz=True)]
    id: str
    conversation: str | None = None
    route: str | None = None
    policy: str | None = None
    model: str | None = None
    #: Digests, from `engine/aliases.py`, of a route's owner header and of `metadata.user_id`.
    #: A conversation is its owner and its name together.
    owner: str | None = None
    user: str | None = None


class ThoughtEntry(Line, tag="thought"):
    round: int = 1
    source: str = "tool"
    #: None with `log_thoughts = false`.
    thought: str | None = None
    truncated: bool = False
    #: How far into the turn it ended.
    elapsed_ms: float = 0
    #: The turn's entry will have content.
    content_follows: bool = False
    #: As in the turn's entry.
    named: bool | None = None
    link: Link | None = None


class TurnEntry(Line, tag="turn"):
    policy_version: str | None = None
    mode: str | None = None
    #: The arm of the route's `split` that served it. None outside an experiment.
    arm: str | None = None
    #: The split as it stood, on the one turn in which a new conversation was given its arm.
    weights: dict[str, float] | None = None
    #: Whether the caller or the route named the conversation. If not, its name is random.
    named: bool | None = None
    #: None if the request was not read.
    link: Link | None = None
    rounds: int = 0
    hidden_rounds: int = 0
    thoughts: int = 0
    #: None if it is unknown, which is not the same as zero.
    usage: Usage | None = None
    hidden_usage: Usage | None = None
    #: The part of the output that was native thinking. None if the upstream did not say.
    thinking_tokens: int | None = None
    #: A round was cut off, so more may have been billed.
    usage_incomplete: bool = False
    round_details: tuple[RoundDetail, ...] = ()
    tool_results: tuple[str, ...] = ()
    #: Those of `tool_results` that were errors.
    tool_errors: tuple[str, ...] = ()
    tool_calls: tuple[str, ...] = ()
    stop_reason: str | None = None
    restored: int = 0
    notes: tuple[str, ...] = ()
    timings: Timings = Timings()
    #: Who serves the model, by OpenTelemetry's names, such as `aws.bedrock` or `gcp.vertex_ai`.
    provider: str | None = None
    #: On Vertex, the location in the request's path, which the price depends on.
    region: str | None = None
    trace_id: str | None = None
    #: As `Plan.cache`.
    cache: str = "off"
    # Long texts come last, because a redact pattern that runs out of time loses all that follows.
    refusal: Refusal | None = None
    error: Error | None = None
    guards: tuple[GuardCheck, ...] = ()
    #: In a turn with checks, the calls and texts that the caller never got, with their rounds.
    withheld: tuple[Part, ...] = ()
    #: None without `log_content`.
    content: Content | None = None

    @property
    def has_content(self) -> bool:
        return self.content is not None

    @property
    def refused(self) -> bool:
        return self.refusal is not None or self.stop_reason == "refusal"

    @property
    def failed(self) -> bool:
        return self.refused or self.error is not None

    @property
    def stops(self) -> list[GuardCheck]:
        """The checks that found a rule broken: they stopped a call or a text, or would have."""
        return [check for check in self.guards if check.outcome not in ("passed", "held")]

    @property
    def holds(self) -> list[GuardCheck]:
        return [check for check in self.guards if check.outcome == "held"]

    @property
    def objections(self) -> list[GuardCheck]:
        """The stops and the holds together."""
        return [check for check in self.guards if check.outcome != "passed"]

    @property
    def gave_up(self) -> bool:
        return any(note.startswith("gave_up:") for note in self.notes)

    @property
    def handed_over(self) -> bool:
        """Whether it gave up, and ended in the proxy's own call."""
        return self.gave_up and bool(self.tool_calls)

    @property
    def judges(self) -> list[JudgeCall]:
        return [check.judge for check in self.guards if check.judge]

    @property
    def judge_usage(self) -> Usage:
        """What the judges used, which `usage` leaves out."""
        return Usage(**billed([judge.usage for judge in self.judges if judge.usage]))


class OutcomeEntry(Line, tag="outcome"):
    """How a conversation went. Of several, the one with the latest `ts` holds.

    With no `route`, it is for a conversation of this name on any route. Beside a
    `conversation`, `user` only says whose words the reason is.
    """

    #: None takes back the viewer's earlier presses.
    success: bool | None = False
    reason: str | None = None
    #: `api`, `import` or `viewer`.
    source: str = "api"
    #: What `user` would be, should the name given as `conversation` be a `metadata.user_id`.
    name_as_user: str | None = None


#: What a turn leaves in the log. Outcomes come later, and have a parser of their own.
Entry = ThoughtEntry | TurnEntry
AnyEntry = Entry | OutcomeEntry
_OUTCOMES = msgspec.json.Decoder(OutcomeEntry)
_DECODER: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
#: A turn still counts if one of these is damaged.
_DETAILS = ("round_details", "link", "content")
_HAS_CHECKPOINT = re.compile(rb'"checkpoint": ?\{')


def parse(line: bytes) -> Entry | None:
    """None for a line that is torn, purged, of another version or not ours at all."""
    try:
        entry = _decode(line)
        if isinstance(entry, TurnEntry) and _HAS_CHECKPOINT.search(line):
            _add_checkpoint(entry, line)
    except (ValueError, RecursionError):
        return None
    return entry if 1 < entry.ts.year < 9999 else None  # The rest have no local time.


def parse_outcome(line: bytes) -> OutcomeEntry | None:
    """None for any other line."""
    try:
        outcome = _OUTCOMES.decode(line) if b'"success"' in line else None
    except (ValueError, RecursionError):
        return None
    return outcome if outcome and 1 < outcome.ts.year < 9999 else None


def _add_checkpoint(entry: TurnEntry, line: bytes) -> None:
    field = _FIELDS.decode(line).get("checkpoint", b"null")
    old = msgspec.json.decode(field, type=_Checkpoint | None)
    if old is None:
        return
    holds = []
    for call in old.held:
        check = GuardCheck(CHECK_BEFORE, call.name or "", "held", round=old.round, call=call)
        check.call_id = call.id
        # The outcome was the whole round's, so `changed` may mean that another tool was called.
        came_again = any(later.name == call.name for later in old.then)
        check.next = "dropped" if old.outcome == "changed" and not came_again else old.outcome
        holds.append(check)
    entry.guards = tuple(sorted([*entry.guards, *holds], key=lambda check: check.round))


def _decode(line: bytes) -> Entry:
    try:
        return _DECODER.decode(line)
    except msgspec.ValidationError as error:
        fields = _FIELDS.decode(line)
        for name in _DETAILS:
            if f"`$.{name}" in str(error) and fields.pop(name, None) is not None:
                return _decode(msgspec.json.encode(fields))
        raise

"""What the store holds, and how the core asks for it. Each record is JSON with `v`, its version.

Its first field tells `purge` what it is, even if the rest is sealed or damaged:

- `conversation`: a reply or a thread's position, which hold what was said, or an arm;
- `made`: a record that holds only digests, and goes with the conversation that has this `tag`;
- `policy`: a policy's text, which belongs to no conversation and no owner.

Those of a conversation end in a `Stamp`, except the oldest.
"""

import re
from collections.abc import Generator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct, field

from proxy.core.history.digests import digest, unique_ids
from proxy.core.history.keys import Chain
from proxy.core.policy.prompt import Injection, Policy
from proxy.core.wire.blocks import THINKING, as_blocks, live_calls
from proxy.core.wire.codec import Json, WrongShape, dumps, loads, loads_or_none

T = TypeVar("T")
Stored = Mapping[bytes, bytes]
#: Work that needs the store, which the core can't reach. It yields a list of keys, and is sent what
#: is stored under them. Or it yields records to write, and is sent those that were there first.
Asking = Generator[list[bytes] | dict[bytes, bytes], Stored, T]

VERSION = 1
_SMALL = 4096  # bytes
_NAME = re.compile(rb'\{"conversation":("(?:[^"\\]++|\\.)*+")')
_TAG = re.compile(rb'\{"made":"([0-9a-f]+)"')
_STAMP = re.compile(rb',"of":\["(\w*)","(\w*)"\]\}\Z')
_LONGEST_STAMP = 80  # bytes


class ReadFailed(Exception):
    """Thrown into `Asking` work, since to go on would take a failure for a miss."""


class Step(Struct):
    """One assistant message of a turn, as the model wrote it, and the proxy's answers to it."""

    content: list[Json]
    #: Positions in `content` that the caller did not see.
    hidden: list[int] = field(default_factory=list)
    #: The results of its hidden calls, or one text block that says why its words were stopped.
    results: list[Json] = field(default_factory=list)


class ReplyRecord(Struct):
    """What is needed to restore one reply. `name=` gives a field's name in the stored format."""

    conversation: str
    injection: Injection
    #: The whole turn, or nothing if the caller saw all of it.
    steps: list[Step] = field(default_factory=list)
    #: Identities of the thinking blocks and server calls that the caller saw.
    unique_ids: list[str] = field(default_factory=list, name="marks")
    showed_thinking: bool = False
    #: Text of the thinking blocks that the caller got blank, by identity.
    summaries: dict[str, str] = field(default_factory=dict)
    #: Thinking blocks that the caller saw, but that the model's history no longer holds.
    dropped_thinking: list[str] = field(default_factory=list, name="ghosts")
    #: The reply was written with all earlier thinking left out. The API wants it to stay out.
    drops_earlier_thinking: bool = field(default=False, name="fresh")
    v: int = VERSION

    def fits(self, echo: list[Json]) -> bool:
        """Two replies with the same words are still two if their signatures or server calls differ.

        Clients may drop those blocks, so an echo with none may be either.
        """
        echoed = unique_ids(echo)
        return not echoed or not set(echoed).isdisjoint(self.unique_ids)

    def has_hidden_thinking(self) -> bool:
        return any(
            position in step.hidden and block["type"] in THINKING
            for step in self.steps
            for position, block in enumerate(step.content)
        )

    def check(self) -> None:
        for step in self.steps:
            _check_results(step.results, [c.get("id") for c in live_calls(as_blocks(step.content))])


class ThreadRecord(Struct):
    """Where a thread stands, under the message id that the caller saw."""

    conversation: str
    injection: Injection
    #: The id to continue from. None if the upstream holds a think call that can't be answered.
    last_id: str | None
    #: The last round's calls, by id, with their names, and the results that the proxy owes.
    calls: dict[str, str]
    results: list[Json]
    #: `thinking` as the caller gave it on creation, and as it went upstream.
    thinking: tuple[Any, Any]
    #: None in the oldest records.
    so_far: Chain | None = None
    #: As in a `Visit`.
    cached: bool = False
    v: int = VERSION

    def check(self) -> None:
        _check_results(self.results, [*self.calls])


class PolicyRecord(Struct):
    """A policy's text, kept for the conversations whose thinking was signed under it."""

    policy: Policy
    v: int = VERSION


class Visit(Struct):
    """A reply was given here, with or without a thought. See `visits`."""

    made: str
    context: bytes
    #: When its turn began, in seconds since 1970.
    at: float
    #: The name that the proxy gave its conversation. Empty if the caller gave one.
    name: str
    #: Its turn left a prefix in the prompt cache that is worth reading again.
    cached: bool = False
    v: int = VERSION


class Claim(Struct):
    """The first turn to take something. `way` is the same if that request is sent again."""

    made: str
    way: bytes
    #: Sets apart two that claim at once in the same way.
    by: str = ""
    v: int = VERSION


class ArmRecord(Struct):
    """The arm that a conversation keeps. See `split`."""

    conversation: str
    #: None if it stays out of the split. It then keeps the route's own mode and policy.
    arm: str | None
    #: The split that the arm was drawn from.
    weights: dict[str, float] | None = None
    #: When its first request came, and how many messages that had.
    at: float = 0
    messages: int = 0
    v: int = VERSION


def _check_results(results: list[Json], calls: list[object]) -> None:
    for result in as_blocks(results):
        answers_a_call = "tool_use_id" in result and result["tool_use_id"] in calls
        if not answers_a_call and result["type"] != "text":
            raise WrongShape("a result answers no call")


Record = TypeVar("Record", ReplyRecord, ThreadRecord, PolicyRecord, Visit, Claim, ArmRecord)


def decode(data: bytes | None, kind: type[Record]) -> Record | None:
    """None for a record that is missing, damaged, or from a later release."""
    if data is None:
        return None
    try:
        try:
            record = msgspec.json.decode(data, type=kind)
        except ValueError:  # msgspec refuses lone surrogates, which real histories hold
            record = msgspec.convert(loads(data), kind)
        if isinstance(record, ReplyRecord | ThreadRecord):
            record.check()
    except (ValueError, RecursionError, WrongShape):
        return None
    return record if record.v == VERSION else None


def decode_reply(data: bytes) -> ReplyRecord | None:
    """Every turn of a conversation needs the same records again, so small ones are kept decoded.

    They are shared, and must not be changed. They are found by the bytes that the store has just
    returned, so one that has been purged is never used again.
    """
    return _decode_small(data) if len(data) <= _SMALL else decode(data, ReplyRecord)


@lru_cache(maxsize=2048)
def _decode_small(data: bytes) -> ReplyRecord | None:
    return decode(data, ReplyRecord)


def forget_decoded() -> None:
    _decode_small.cache_clear()


def tag(conversation: str) -> str:
    return digest(dumps(conversation)).hex()


def placeholder(made: str) -> bytes:
    """A record that only has to be there. `made` is a `tag`, or empty for one that is nobody's."""
    return dumps({"made": made, "v": VERSION})


def is_shared(data: bytes) -> bool:
    """Whether it holds nothing that anyone said, and newer records may rest on it."""
    return data.startswith((b'{"policy":', b'{"made":'))


def conversation_of(data: bytes) -> str | None:
    """The name in a record that holds what was said. The rest may be sealed or damaged."""
    found = _NAME.match(data)
    name: str | None = loads_or_none(found[1]) if found else None
    return name


def tag_of(data: bytes) -> str | None:
    """The `tag` of a record's conversation, whether it holds that or the name."""
    if found := _TAG.match(data):
        return found[1].decode()
    return None if (name := conversation_of(data)) is None else tag(name)


class Stamp(NamedTuple):
    """Whose a record is, for `purge`: the log's `owner` and `user`. Either may be empty."""

    owner: str = ""
    user: str = ""

    def put_on(self, record: bytes) -> bytes:
        """As a last field, which every decoder skips."""
        if record.startswith((b'{"policy":', b'{"made":""')) or not record.endswith(b"}"):
            return record
        return b'%b,"of":%b}' % (record[:-1], dumps(self))

    @classmethod
    def of(cls, record: bytes) -> "Stamp":
        found = _STAMP.search(record[-_LONGEST_STAMP:])
        return cls(found[1].decode(), found[2].decode()) if found else cls()

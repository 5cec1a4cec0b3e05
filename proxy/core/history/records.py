"""What the store holds: records of replies, calls made, threads' positions and policy versions.

Each is JSON with `v`, the format's version.
"""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from proxy.core.history.keys import digest
from proxy.core.policy.inject import Injection, Policy
from proxy.core.wire.blocks import as_blocks, live_calls
from proxy.core.wire.codec import Json, WrongShape, dumps, loads

VERSION = 1


@dataclass(slots=True)
class Step:
    """One assistant message of a turn, as the model wrote it, and the proxy's answers to it."""

    content: list[Json]
    #: Positions in `content` that the caller did not see.
    hidden: list[int] = field(default_factory=list)
    #: Results of its think calls.
    results: list[Json] = field(default_factory=list)


@dataclass(slots=True)
class ReplyRecord:
    conversation: str
    injection: Injection
    #: The whole turn, or nothing if the caller saw all of it.
    steps: list[Step] = field(default_factory=list)
    #: Identities of the thinking blocks and server calls that the caller saw.
    marks: list[str] = field(default_factory=list)
    showed_thinking: bool = False
    #: Text of the thinking blocks that the caller got blank, by identity.
    summaries: dict[str, str] = field(default_factory=dict)
    #: Thinking blocks that the caller saw, but that the model's history no longer holds.
    ghosts: list[str] = field(default_factory=list)
    #: The reply was written with all earlier thinking left out, so that stays out.
    fresh: bool = False
    v: int = VERSION

    def check(self) -> None:
        for step in self.steps:
            _check_results(step.results, [c.get("id") for c in live_calls(as_blocks(step.content))])


@dataclass(slots=True)
class ThreadRecord:
    """Where a thread stands, under the message id that the caller saw."""

    conversation: str
    injection: Injection
    #: The id to continue from. None if the upstream holds a think call that can't be answered.
    last_id: str | None
    #: The last round's calls, by id, with their names, and the results that the proxy owes.
    calls: dict[str, str]
    results: list[Json]
    chain: tuple[str, bool]
    #: `thinking` as the caller gave it on creation, and as it went upstream.
    thinking: tuple[Any, Any]
    v: int = VERSION

    def check(self) -> None:
        bytes.fromhex(self.chain[0])
        _check_results(self.results, [*self.calls])


@dataclass(slots=True)
class PolicyRecord:
    policy: Policy
    v: int = VERSION

    def check(self) -> None:
        """Its types say it all."""


def _check_results(results: list[Json], calls: list[object]) -> None:
    for result in as_blocks(results):
        if "tool_use_id" not in result or result["tool_use_id"] not in calls:
            raise WrongShape("a result answers no call")


Record = TypeVar("Record", ReplyRecord, ThreadRecord, PolicyRecord)
_DECODERS: dict[type, msgspec.json.Decoder[Any]] = {
    kind: msgspec.json.Decoder(kind) for kind in (ReplyRecord, ThreadRecord, PolicyRecord)
}


def decode(data: bytes, kind: type[Record]) -> Record | None:
    """None for a record that is damaged, or from a later release."""
    try:
        try:
            record: Record = _DECODERS[kind].decode(data)
        except ValueError:
            record = msgspec.convert(loads(data), kind)
        record.check()
    except (ValueError, RecursionError, WrongShape):
        return None
    return record if record.v == VERSION else None


def made(conversation: str) -> bytes:
    """The record under a `made_key`. It only has to be there, and to go with its conversation."""
    return dumps({"made": digest(dumps(conversation)).hex(), "v": VERSION})


def is_shared(data: bytes) -> bool:
    """Whether it holds nothing that anyone said, and newer records may rest on it."""
    return data.startswith((b'{"policy":', b'{"made":'))


def belongs_to(data: bytes, conversation: str) -> bool:
    """Reads only the first field, so it works on a record that is sealed or damaged."""
    return data.startswith((b'{"conversation":%s,' % dumps(conversation), made(conversation)))


def thread_key(scope: bytes, message_id: str) -> bytes:
    return digest(scope, b"thread", dumps(message_id))


def policy_key(name: str, version: str | None) -> bytes:
    return digest(b"policy", dumps([name, version]))

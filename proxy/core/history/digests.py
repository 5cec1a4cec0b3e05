"""What messages say, as digests, without the formatting that clients change.

Every request repeats its whole history, so each part is digested once and then remembered.
"""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import Generic, TypeVar

from msgspec import Struct

from proxy.core.wire.blocks import (
    THINKING,
    as_blocks,
    identity,
    is_failure,
    live_calls,
    role,
    squash,
    without_marker,
)
from proxy.core.wire.codec import Json, dumps, plain, skim

T = TypeVar("T")

_RANDOM = re.compile(r"[A-Za-z0-9-]{16,}")
#: A UUID, or 22 or more letters and digits that are not a word and a number.
_UNGUESSABLE = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?![A-Za-z]{0,12}[0-9]+$)[A-Za-z0-9]{22,}"
)
_SIGNATURE = 48  # characters; a shorter one may be a placeholder
#: Claude Code opens its system prompt with this block, which changes from request to request.
_ATTRIBUTION = "x-anthropic-billing-header:"
_WHOLE_FLOAT = re.compile(rb"(?<=\d)\.0(?=[,}\]])")
#: The fields that say what a block holds. Clients add and drop others as they echo it.
_FIELDS = ("source", "title", "context", "tool", "tool_name", "file_id")
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_YEAR = r"20[2-9]\d"  # an earlier one is no clock's, and may be a customer's birthday
_DATE_OR_TIME = re.compile(
    rf"""(?=[0-9A-W])(?:
        \d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s?[AaPp]\.?[Mm]\b)? | \d\d?\s?[AaPp][Mm]\b
        | {_YEAR}[-/.年]\d\d?[-/.月]\d\d? | \b\d\d?[-/.]\d\d?[-/.](?:20)?[2-9]\d\b
        | \b(?:{_DAY}\s{_MONTH}|{_MONTH}\s{_DAY}),?\s{_YEAR}
        | \b(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day\b|,)
        | \b1[7-9]\d{{8}}(?:\d{{3}}|\.\d+)?\b  # seconds or milliseconds since 1970
    )""",
    re.VERBOSE,
)


def digest(*parts: bytes) -> bytes:
    hashed = sha256()
    for part in parts:
        hashed.update(b"%d:%b" % (len(part), part))
    return hashed.digest()[:16]


class Memo(Generic[T]):
    """Results by the bytes that they came from. Put only digests in it: `purge` can't reach it.

    When `size` results have been added, those that were not used meanwhile are forgotten.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._newer: dict[bytes, T] = {}
        self._older: dict[bytes, T] = {}

    def get(self, source: bytes, make: Callable[..., T], *arguments: object) -> T:
        key = sha256(source).digest()
        if key in self._newer:
            return self._newer[key]
        value = self._older.get(key) or make(*arguments)
        if len(self._newer) >= self._size:
            self._older, self._newer = self._newer, {}
        self._newer[key] = value
        return value


class Given(Struct, frozen=True, cache_hash=True, array_like=True):
    """What the model was given: a prompt with its tools, or the messages between two replies."""

    exact: bytes
    #: The same without what apps change later: a prompt's dates and times, and results' bodies.
    loose: bytes


class Said(Struct, frozen=True, cache_hash=True):
    """A reply. A digest is empty if the reply has no such part."""

    #: Its text and its first call, which is all that some clients send back.
    words: bytes
    #: All of it but its thinking, which clients drop.
    whole: bytes
    #: The key of its first call, if that has a random id.
    call: bytes
    #: Its thinking blocks and server calls. With a real signature, this is a key by itself.
    unique: bytes
    is_signed: bool
    #: Its compaction block.
    summary: bytes


_PROMPTS: Memo[Given] = Memo(1_000)
_EXCHANGES: Memo[tuple[Given, Said]] = Memo(10_000)


def of_prompt(system: object, tools: object) -> Given:
    return _PROMPTS.get(dumps((system, tools)), _of_new_prompt, system, tools)


def _of_new_prompt(system: object, tools: object) -> Given:
    listed = sorted(dumps(without_marker(tool), sort=True) for tool in plain(tools) or ())
    blocks = system_blocks(system)
    undated = [_undated(block) if block["type"] == "text" else block for block in blocks]
    return Given(digest(*listed, *substance(blocks)), digest(*listed, *substance(undated)))


def of_exchange(owner: bytes, asked: list[Json], reply: list[Json]) -> tuple[Given, Said]:
    """Takes a reply's messages, and those since the reply before it."""
    return _EXCHANGES.get(dumps((owner, asked, reply)), _of_new_exchange, owner, asked, reply)


def _of_new_exchange(owner: bytes, asked: list[Json], reply: list[Json]) -> tuple[Given, Said]:
    return of_messages(asked), of_reply(owner, blocks_in(reply))


def of_messages(messages: list[Json]) -> Given:
    exact, loose = [], []
    for message in messages:
        speaker, blocks = dumps(role(message)), as_blocks(skim(message.get("content")))
        results = [block for block in blocks if block["type"] == "tool_result"]
        failures = bytes([is_failure(result) for result in results])
        exact.append(digest(speaker, failures, *substance(blocks)))
        loose.append(digest(speaker, *substance(blocks, True)) if results else exact[-1])
    return Given(digest(*exact), digest(*loose))


def of_reply(owner: bytes, blocks: list[Json]) -> Said:
    text = words(blocks)
    if all(block["type"] == "text" for block in blocks):  # the usual reply, made quick
        whole = digest(text)
        return Said(whole, whole, b"", b"", False, b"")
    calls = [whole_call(call) for call in live_calls(blocks)]
    others = [identity(b) for b in blocks if b["type"] not in ("text", "tool_use", *THINKING)]
    unique = unique_ids(blocks)
    summaries = [b["content"] for b in blocks if b["type"] == "compaction" and b.get("content")]
    return Said(
        words=digest(text, *calls[:1]),
        whole=digest(text, *map(dumps, others), *calls),
        call=call_key(owner, blocks),
        unique=digest(owner, dumps(unique), text) if unique else b"",
        is_signed=any(len(str(block.get("signature"))) >= _SIGNATURE for block in blocks),
        summary=digest(dumps(summaries[-1])) if summaries else b"",
    )


def call_key(owner: bytes, blocks: list[Json]) -> bytes:
    """The key of a reply's first call if its id is random, and else nothing.

    Clients rewrite a call's input before they echo it: Claude Code trims commands and edits, and
    the Vercel AI SDK fills in a schema's defaults. So an id too long to guess or repeat stands for
    its call. A shorter one, or one that could be a clock's reading, needs the input as well.
    """
    if not (calls := live_calls(blocks)):
        return b""
    call = calls[0]
    call_id, name = str(call.get("id")), str(call.get("name"))
    tail = call_id.rpartition("_")[2]
    # Some servers make an id from a counter, with or without the tool's name.
    if len(set(tail)) <= 8 or (len(name) > 7 and name in tail):
        return b""
    if _UNGUESSABLE.fullmatch(tail):
        return sha256(owner + dumps((call_id, name))).digest()[:16]
    return sha256(owner + whole_call(call)).digest()[:16] if _RANDOM.fullmatch(tail) else b""


def blocks_in(messages: list[Json]) -> list[Json]:
    return [block for message in messages for block in as_blocks(message.get("content"))]


def system_blocks(system: object) -> list[Json]:
    blocks = as_blocks(plain(system) or None)
    return [block for block in blocks if not str(block.get("text")).startswith(_ATTRIBUTION)]


def words(blocks: list[Json]) -> bytes:
    """The text of a reply, however it is spaced and split into blocks."""
    return b"".join([squash(block["text"]) for block in blocks if block["type"] == "text"])


def unique_ids(blocks: list[Json]) -> list[str]:
    """The identities of the thinking blocks and server calls, which no two replies share."""
    return [
        identity(block)
        for block in blocks
        if block["type"] in THINKING or ("id" in block and block["type"].endswith("_tool_use"))
    ]


def whole_call(call: Json) -> bytes:
    data = dumps([call.get("id"), call.get("name"), call.get("input") or {}], sort=True)
    return _WHOLE_FLOAT.sub(b"", data) if b".0" in data else data  # JavaScript echoes 2.0 as 2


def substance(blocks: list[Json], results_by_id: bool = False) -> list[bytes]:
    """A user's message or a system prompt. With `results_by_id`, tool results may be cleared."""
    parts, text = [], []
    for block in blocks:
        if (kind := block["type"]) == "text":
            text.append(squash(block["text"]))
            continue
        parts.append(dumps([kind, block.get("tool_use_id")]))
        if kind == "tool_result" and results_by_id:
            continue
        for name in _FIELDS:
            if (value := block.get(name)) is not None:
                parts.append(dumps(_without_nulls(value), sort=True))
        if isinstance(inner := block.get("content"), list | str) and kind == "tool_result":
            parts += substance(as_blocks(inner))
        elif inner is not None:
            parts.append(dumps(inner, sort=True))
    return [*parts, b"".join(text)]


def _undated(block: Json) -> Json:
    return block | {"text": _DATE_OR_TIME.sub("", block["text"])}


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    return value

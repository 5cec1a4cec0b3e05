"""The keys under which a reply's hidden rounds are stored, and found again in a later history.

A reply whose first call has a random id is keyed by that call alone. Any other reply is keyed by
a chain: the last such call (or else the system prompt), every message since, the user's id, the
conversation's label and the reply's own text. The owner is in every key.

A chain may rest only on a call that the store saw made. One that an app pastes into every
conversation, as an example, looks just as random and tells nobody apart.

Clients rewrite a call's input before they echo it: Claude Code trims commands and edits, and the
Vercel AI SDK fills in a schema's defaults. So an id too long to guess or repeat stands for its call
without the input. A shorter one, or one that could be a clock's reading, needs the input as well.

Keys are part of the stored format: a change here must keep finding what earlier releases stored.
"""

import re
from collections.abc import Container
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from proxy.core.wire.blocks import THINKING, as_blocks, identity, live_calls, role, squash
from proxy.core.wire.codec import Json, dumps, skim
from proxy.core.wire.request import Request

_RANDOM = re.compile(r"[A-Za-z0-9-]{16,}")
#: A UUID, or 22 or more letters and digits that are not a word and a number.
_UNGUESSABLE = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?![A-Za-z]{0,12}[0-9]+$)[A-Za-z0-9]{22,}"
)
_WHOLE_FLOAT = re.compile(rb"(?<=\d)\.0(?=[,}\]])")
_SIGNATURE = 48  # characters; a shorter one may be a placeholder
#: Claude Code opens its system prompt with this block, which changes from request to request.
_ATTRIBUTION = "x-anthropic-billing-header:"
#: The fields that say what a block holds. Clients add and drop others as they echo it.
_SUBSTANCE = ("source", "title", "context", "tool", "tool_name", "file_id")


def digest(*parts: bytes) -> bytes:
    return sha256(b"".join([b"%d:%b" % (len(part), part) for part in parts])).digest()[:16]


class Chain(NamedTuple):
    """A digest of the conversation so far. It is `anchored` once it rests on a call."""

    link: bytes
    anchored: bool = False
    #: Whose conversation the caller says it is. Unlike the system prompt, it outlasts an anchor.
    who: bytes = b""

    def after(self, messages: list[Json]) -> "Chain":
        link = self.link
        for message in messages:
            blocks = as_blocks(skim(message.get("content")))
            link = digest(link, dumps(role(message)), *_substance(blocks, self.anchored))
        return Chain(link, self.anchored, self.who)


@dataclass(slots=True)
class Echo:
    """An earlier reply as the caller sent it back: `messages[start:stop]`, all the assistant's."""

    start: int
    stop: int
    blocks: list[Json]
    #: The key of its first call, if that has a random id.
    call: bytes | None = None
    #: The most specific key first.
    keys: tuple[bytes, ...] = ()


class History:
    """The replies in a request, each with its keys. A thread's goes on from `start`."""

    __slots__ = ("_request", "_root", "_who", "anchors", "chain", "echoes", "owner")

    def __init__(
        self, request: Request, owner: bytes, label: str | None = None, start: Chain | None = None
    ) -> None:
        self._request = request
        self._who = dumps([request.table("metadata").get("user_id"), label])
        self._root = start._replace(who=self._who) if start else None
        self.owner = owner
        self.echoes = _echoes(request, owner)
        self.link(() if start else None)

    def link(self, seen: Container[bytes] | None) -> None:
        """Work out the keys, trusting the calls whose `seen_key` is in `seen`, or with None all."""
        messages = self._request.messages
        #: The `seen_key` of each call that a chain rests on.
        self.anchors: list[bytes] = []
        anchor: bytes | None = None
        chain: Chain | None = None
        since = 0
        for echo in (*self.echoes, None):
            if echo and echo.call and (seen is None or seen_key(echo.call) in seen):
                echo.keys, anchor, since = (echo.call,), echo.call, echo.stop
                continue
            if anchor:
                self.anchors.append(seen_key(anchor))
                chain, anchor = Chain(anchor, True, self._who), None
            chain = (chain or self.root()).after(messages[since : echo.start if echo else None])
            if echo:
                echo.keys, after = _chained_keys(self.owner, chain, echo.blocks)
                echo.keys += (echo.call,) if echo.call else ()
                since = echo.stop
                if since < len(messages):  # or else the coming reply continues this one
                    chain = after
        assert chain is not None
        #: What the coming reply's key rests on.
        self.chain: Chain = chain

    def keys(self) -> list[bytes]:
        return [key for echo in self.echoes for key in echo.keys]

    def root(self) -> Chain:
        if self._root is None:
            request = self._request
            system = [
                block
                for block in as_blocks(request.get("system") or None)
                if not str(block.get("text")).startswith(_ATTRIBUTION)
            ]
            link = digest(self.owner, b"root", self._who, *_substance(system, False))
            self._root = Chain(link, False, self._who)
        return self._root

    def opening(self) -> str:
        """A name for the conversation, from everything that came before its first reply."""
        if not self.echoes:
            return self.chain.link[:6].hex()
        return self.root().after(self._request.messages[: self.echoes[0].start]).link[:6].hex()


def reply_keys(owner: bytes, before: Chain, blocks: list[Json]) -> tuple[tuple[bytes, ...], Chain]:
    """A new reply's keys, and the chain with the reply on it."""
    if key := call_key(owner, blocks):
        return (key,), Chain(key, True, before.who)
    return _chained_keys(owner, before, blocks)


def seen_key(call: bytes) -> bytes:
    """Where the store says that the model made this call here, and no app wrote it in."""
    return call + b"m"


def _chained_keys(
    owner: bytes, before: Chain, blocks: list[Json]
) -> tuple[tuple[bytes, ...], Chain]:
    text = b"".join([squash(block["text"]) for block in blocks if block["type"] == "text"])
    for block in blocks:
        if block["type"] == "compaction" and block.get("content"):
            # The caller may drop all that came before a summary, and the model sees none of it.
            before = Chain(digest(owner, b"compaction", dumps(block["content"])), False, before.who)
    key = digest(
        before.link, before.who, b"reply", text, *map(_canonical_call, live_calls(blocks)[:1])
    )
    chain = before._replace(link=key)
    # Replies with the same words still differ in their signatures and server calls, if any. A
    # signature is as good as a random id, so a reply that has one needs no chain.
    if unique := unique_ids(blocks):
        signed = any(len(str(block.get("signature"))) >= _SIGNATURE for block in blocks)
        return (digest(owner if signed else key, dumps(unique), text), key), chain
    return (key,), chain


def unique_ids(blocks: list[Json]) -> list[str]:
    """The identities of the thinking blocks and server calls, which no two replies share."""
    return [
        identity(block)
        for block in blocks
        if block["type"] in THINKING or ("id" in block and block["type"].endswith("_tool_use"))
    ]


def _echoes(request: Request, owner: bytes) -> list[Echo]:
    """Assistant messages in a row are one reply: a prefill or a paused turn, and its rest."""
    echoes: list[Echo] = []
    messages, stop = request.messages, -1
    for position, speaker in enumerate(request.roles):
        if speaker == "assistant":
            start, blocks = position, as_blocks(messages[position].get("content"))
            if stop == position:
                earlier = echoes.pop()
                start, blocks = earlier.start, earlier.blocks + blocks
            stop = position + 1
            echoes.append(Echo(start, stop, blocks, call_key(owner, blocks)))
    if stop == len(messages):
        echoes[-1].call = None
    return echoes


def call_key(owner: bytes, blocks: list[Json]) -> bytes | None:
    if not (calls := live_calls(blocks)):
        return None
    call = calls[0]
    call_id, name = str(call.get("id")), str(call.get("name"))
    tail = call_id.rpartition("_")[2]
    # Some servers make an id from a counter, with or without the tool's name.
    if len(set(tail)) <= 8 or (len(name) > 7 and name in tail):
        return None
    if _UNGUESSABLE.fullmatch(tail):
        return sha256(owner + dumps((call_id, name))).digest()[:16]
    return sha256(owner + _canonical_call(call)).digest()[:16] if _RANDOM.fullmatch(tail) else None


def _canonical_call(call: Json) -> bytes:
    data = dumps([call.get("id"), call.get("name"), call.get("input") or {}], sort=True)
    return _WHOLE_FLOAT.sub(b"", data) if b".0" in data else data  # JavaScript echoes 2.0 as 2


def _substance(blocks: list[Json], results_by_id: bool) -> list[bytes]:
    parts, text = [], []
    for block in blocks:
        if (kind := block["type"]) == "text":
            text.append(squash(block["text"]))
            continue
        parts.append(dumps([kind, block.get("tool_use_id")]))
        if kind == "tool_result" and results_by_id:
            continue
        for name in _SUBSTANCE:
            if (value := block.get(name)) is not None:
                parts.append(dumps(_without_nulls(value), sort=True))
        if isinstance(inner := block.get("content"), list | str) and kind == "tool_result":
            parts += _substance(as_blocks(inner), False)
        elif inner is not None:
            parts.append(dumps(inner, sort=True))
    return [*parts, b"".join(text)]


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    return value

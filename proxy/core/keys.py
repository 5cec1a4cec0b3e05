"""The keys under which a reply's hidden rounds are stored, and found again in a later history.

A reply whose first call has a random id is keyed by that call alone. Any other reply is keyed by
a chain: the last such call (or else the system prompt and the user's id), every message since,
and the reply's own text. The credential is in every key.

Clients rewrite a call's input before they echo it: Claude Code trims commands and edits, and the
Vercel AI SDK fills in a schema's defaults. So an id too long to guess or repeat stands for its call
without the input. A shorter one, or one that could be a clock's reading, needs the input as well.

Keys are part of the stored format: a change here must keep finding what earlier releases stored.
"""

import re
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from proxy.core.blocks import THINKING, as_blocks, identity, live_calls, role, squash
from proxy.core.codec import Json, dumps
from proxy.core.request import Request

_RANDOM = re.compile(r"[A-Za-z0-9-]{16,}")
#: A UUID, or 22 or more letters and digits that are not a word and a number.
_UNGUESSABLE = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?![A-Za-z]{0,12}[0-9]+$)[A-Za-z0-9]{22,}"
)
_WHOLE_FLOAT = re.compile(rb"(?<=\d)\.0(?=[,}\]])")
_ATTRIBUTION = "x-anthropic-billing-header:"
#: The fields that say what a block holds. Clients add and drop others as they echo it.
_SUBSTANCE = ("source", "title", "context", "tool", "tool_name", "file_id")


def digest(*parts: bytes) -> bytes:
    hasher = sha256()
    for part in parts:
        hasher.update(b"%d:" % len(part))
        hasher.update(part)
    return hasher.digest()[:16]


class Chain(NamedTuple):
    """A digest of the conversation so far. It is `anchored` once it rests on a random call id."""

    link: bytes
    anchored: bool = False

    def after(self, messages: list[Json]) -> "Chain":
        link = self.link
        for message in messages:
            blocks = as_blocks(message.get("content"))
            link = digest(link, dumps(role(message)), *_substance(blocks, self.anchored))
        return Chain(link, self.anchored)


@dataclass(slots=True)
class Echo:
    """An earlier reply as the caller sent it back: `messages[start:stop]`, all the assistant's."""

    start: int
    stop: int
    blocks: list[Json]
    #: The most specific key first.
    keys: tuple[bytes, ...]


class History:
    """The replies in a request, each with its keys, found in one pass."""

    __slots__ = ("_request", "_root", "chain", "echoes", "scope")

    def __init__(self, request: Request, scope: bytes, chain: Chain | None = None) -> None:
        self._request = request
        self._root: Chain | None = None
        self.scope = scope
        self.echoes: list[Echo] = []
        messages = request.messages
        since = 0
        for start, stop, blocks in _runs(messages):
            key = None if stop == len(messages) else _call_key(scope, blocks)
            if key:
                keys: tuple[bytes, ...] = (key,)
                chain, since = Chain(key, True), stop
            else:
                before = (chain or self.root()).after(messages[since:start])
                keys, chain = reply_keys(scope, before, blocks)
                since = stop
                if stop == len(messages):  # the coming reply continues this one
                    chain = before
            self.echoes.append(Echo(start, stop, blocks, keys))
        #: What the coming reply's key rests on.
        self.chain: Chain = (chain or self.root()).after(messages[since:])

    def root(self) -> Chain:
        if self._root is None:
            request = self._request
            system = [
                block
                for block in as_blocks(request.get("system") or [])
                if not str(block.get("text")).startswith(_ATTRIBUTION)
            ]
            user = dumps(request.table("metadata").get("user_id"))
            self._root = Chain(digest(self.scope, b"root", user, *_substance(system, False)))
        return self._root

    def opening(self) -> str:
        """A name for the conversation, from everything that came before its first reply."""
        if not self.echoes:
            return self.chain.link[:6].hex()
        return self.root().after(self._request.messages[: self.echoes[0].start]).link[:6].hex()


def reply_keys(scope: bytes, before: Chain, blocks: list[Json]) -> tuple[tuple[bytes, ...], Chain]:
    """A reply's keys, and the chain with the reply on it."""
    if key := _call_key(scope, blocks):
        return (key,), Chain(key, True)
    text = b"".join([squash(block["text"]) for block in blocks if block["type"] == "text"])
    link = before.link
    for block in blocks:
        if block["type"] == "compaction" and block.get("content"):
            # The caller may drop all that came before a summary, and the model sees none of it.
            link = digest(scope, b"compaction", dumps(block["content"]))
            before = Chain(link)
    key = digest(link, b"reply", text, *map(_canonical_call, live_calls(blocks)[:1]))
    chain = Chain(key, before.anchored)
    # Replies with the same words still differ in their signatures and server calls, if any.
    if unique := marks(blocks):
        return (digest(key, dumps(unique)), key), chain
    return (key,), chain


def marks(blocks: list[Json]) -> list[str]:
    """The identities of the thinking blocks and server calls, which no two replies share."""
    return [
        identity(block)
        for block in blocks
        if block["type"] in THINKING or ("id" in block and block["type"].endswith("_tool_use"))
    ]


def _runs(messages: list[Json]) -> list[tuple[int, int, list[Json]]]:
    """Assistant messages in a row are one reply: a prefill or a paused turn, and its rest."""
    runs: list[tuple[int, int, list[Json]]] = []
    for position, message in enumerate(messages):
        if role(message) == "assistant":
            blocks = as_blocks(message.get("content"))
            if runs and runs[-1][1] == position:
                start, _, earlier = runs.pop()
                runs.append((start, position + 1, earlier + blocks))
            else:
                runs.append((position, position + 1, blocks))
    return runs


def _call_key(scope: bytes, blocks: list[Json]) -> bytes | None:
    if calls := live_calls(blocks):
        call = calls[0]
        tail = str(call.get("id")).rpartition("_")[2]
        if _RANDOM.fullmatch(tail) and len(set(tail)) > 8 and not _is_named(tail, call):
            if _UNGUESSABLE.fullmatch(tail):
                return sha256(scope + dumps([call["id"], call.get("name")])).digest()[:16]
            return sha256(scope + _canonical_call(call)).digest()[:16]
    return None


def _is_named(tail: str, call: Json) -> bool:
    """Some servers make an id from the tool's name and a counter."""
    name = str(call.get("name"))
    return len(name) > 7 and name in tail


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

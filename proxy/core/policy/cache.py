"""Prompt-cache markers for a request that has none, so that a hidden round rereads at a tenth.

One goes at the end of the system prompt, and one at the end of each round's messages. After a
long turn, a third goes where the last request ended. They are block markers, which every platform
takes. Only the bytes that go upstream get them: keys and records are made without, and signatures
do not cover them.

Markers cost money if what they store is not read: when the prompt has the time in it, or the user
takes ten minutes to answer. So an `Account` keeps what they really saved, and they stop in debt.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

from msgspec import Raw

from proxy.core.wire.blocks import as_blocks, comes_from_code, role
from proxy.core.wire.codec import Json, dumps, plain, skim, split_piece
from proxy.core.wire.request import Request

_MARKER = {"cache_control": {"type": "ephemeral"}}
#: A marker finds what was cached up to 20 blocks before it. How the API counts nested blocks is
#: not known, and one more marker costs nothing, so this is half of that.
_NEAR = 10
_MENTION = re.compile(rb'"cache_control"')
#: What these hold is the caller's own data, where any key may stand.
_DATA = ("input", "input_schema", "input_examples")
#: User messages in a row, the newest first, and the blocks of the reply that they follow.
_Exchange = tuple[list[Json], list[Json]]
_LIFE_SECONDS = 300
#: As shares of the input price.
_READ_SAVES, _WRITE_COSTS = 0.9, 0.25
#: The share of a caller's input that may be lost in finding out whether markers pay again.
_ALLOWANCE = 0.02
#: In turns' worth of input. With more credit, an app that has changed would lose for too long.
_MOST_CREDIT = 25
_BYTES_A_TOKEN = 4


@dataclass(slots=True)
class Account:
    """What markers have saved on one kind of request, in input tokens."""

    credit: float = 0
    #: The upstream does not take them.
    is_rejected: bool = False

    @contextmanager
    def stake(self, size: int) -> Iterator[None]:
        """Count a running request of so many bytes as lost, or a batch could all bet at once."""
        self.credit -= _WRITE_COSTS * size / _BYTES_A_TOKEN
        try:
            yield
        finally:
            self.credit += _WRITE_COSTS * size / _BYTES_A_TOKEN

    def settle(self, usage: Mapping[str, int]) -> None:
        """Take in a turn's billed tokens, whether or not it had markers."""
        cached = usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
        size = usage["input_tokens"] + cached
        gain = saving(usage) + _ALLOWANCE * size
        self.credit = min(self.credit + gain, max(self.credit, _MOST_CREDIT * size))


def saving(usage: Mapping[str, int]) -> float:
    """In input tokens. It is below zero if the writes cost more than the reads saved."""
    read, written = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
    return _READ_SAVES * read - _WRITE_COSTS * written


def is_alive(written: float, now: float) -> bool:
    return now - written < _LIFE_SECONDS


def decide(request: Request, has_tools: bool) -> str:
    """`added` if the request is to get markers. Or else why not: `own` or `one_shot`."""
    if request.mentions_cache and _has_own_markers(request):
        return "own"
    # A cache write costs a quarter more, which pays only if the conversation goes on.
    is_opening = "assistant" not in request.roles[:-1] and not request.table("thread")
    may_call = has_tools and request.table("tool_choice").get("type") not in ("tool", "none")
    return "one_shot" if is_opening and not may_call else "added"


def mark_system(request: Request) -> Json:
    """Mark the system prompt, or without one the tools. Returns that field as it was."""
    for key in ("system", "tools"):
        if value := request.get(key):
            blocks = as_blocks(value) if key == "system" else value
            if marked := _marked(blocks):
                request.fields[key] = marked
                return {key: value}
    return {}


def mark_messages(pieces: list[bytes], has_container: bool) -> list[bytes]:
    """Mark the last user message. What may follow it changes from round to round, or takes none.

    The last request was marked in the same way. If that place is far back, it is marked too.
    """
    opened: dict[int, list[Json]] = {}
    exchanges = _exchanges(_newest_first(pieces, opened))
    from_user, reply = _mark_next(exchanges, has_container)
    blocks = len(reply) + sum(len(_skimmed(message)) for message in from_user)
    # A script's calls took no marker, and there may have been any number of them.
    if blocks > _NEAR or has_container:
        _mark_next(exchanges, has_container)
    return [dumps(opened[at])[1:-1] if at in opened else piece for at, piece in enumerate(pieces)]


def _newest_first(pieces: list[bytes], opened: dict[int, list[Json]]) -> Iterator[Json]:
    """A piece is split only when it is reached. Its messages are then kept in `opened`."""
    for at in reversed(range(len(pieces))):
        opened[at] = split_piece(pieces[at])
        yield from reversed(opened[at])


def _exchanges(newest_first: Iterator[Json]) -> Iterator[_Exchange]:
    from_user: list[Json] = []
    reply: list[Json] = []
    for message in newest_first:
        if role(message) == "user":
            if reply:
                yield from_user, reply
                from_user, reply = [], []
            from_user.append(message)
        elif from_user and role(message) == "assistant":
            reply += _skimmed(message)
    yield from_user, reply


def _skimmed(message: Json) -> list[Json]:
    return as_blocks(skim(message.get("content")))


def _mark_next(exchanges: Iterator[_Exchange], has_container: bool) -> _Exchange:
    """Mark the first exchange that can take a marker, and return it."""
    for from_user, reply in exchanges:
        refused = partial(_answers_script, reply, has_container)
        for message in from_user:
            if marked := _marked(as_blocks(message.get("content")), refused):
                message["content"] = marked
                return from_user, reply
    return [], []


def _answers_script(reply: list[Json], has_container: bool, block: Json) -> bool:
    """The API takes no marker on the result of a call that code execution made."""
    if block["type"] != "tool_result":
        return False
    for call in reply:
        if call.get("id") == block.get("tool_use_id"):
            return comes_from_code(call)
    # In a thread the upstream holds the call. But a script can't go on without its container.
    return has_container


def _marked(
    blocks: list[Json], refused: Callable[[Json], bool] = lambda _: False
) -> list[Json] | None:
    """The blocks, with a marker on the last that the API lets have one."""
    for at in reversed(range(len(blocks))):
        block = blocks[at]
        is_blank = not str(block.get("text", "no text")).strip()
        if not (is_blank or block.get("defer_loading") or refused(block)):
            return [*blocks[:at], block | _MARKER, *blocks[at + 1 :]]
    return None


def _has_own_markers(request: Request) -> bool:
    parts = chain(request.fields.values(), (each.get("content") for each in request.messages[::-1]))
    return bool(request.get("cache_control")) or any(map(_has_marker, parts))


def _has_marker(part: object) -> bool:
    if type(part) is Raw and not _MENTION.search(part):
        return False
    pending = [plain(part)]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            if item.get("cache_control"):
                return True
            pending += [value for key, value in item.items() if key not in _DATA]
    return False

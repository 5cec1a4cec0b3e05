"""What is new in a turn: what the caller sent since the last reply, and what it got back.

A part's text is whole and raw here. It is redacted first and cut afterwards, so that a cut never
leaves half of something that a pattern would find.
"""

from collections.abc import Iterable, Sequence
from hashlib import sha256

from msgspec.structs import replace

from proxy.core.plan import ToolResult
from proxy.core.policy.prompt import tool_definitions
from proxy.core.policy.tools import listed_arguments
from proxy.core.turn.entry import Content, Part
from proxy.core.wire.blocks import THINKING, as_blocks, is_failure, unwrapped
from proxy.core.wire.codec import Json, WrongShape, dumps
from proxy.core.wire.request import Request
from proxy.core.wire.rounds import Round
from proxy.core.wire.sse import BrokenStream

MOST_PARTS = 100
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_RESULTS = ("tool_result", "mcp_tool_result")


def of_request(request: Request, owner: bytes = b"") -> Content:
    """Call this before the request is planned, which adds the proxy's own think results to it."""
    content = Content()
    try:
        user_id = request.table("metadata").get("user_id")
        content.user_id_is_number = type(user_id) in (int, float)
        if content.user_id_is_number or isinstance(user_id, str):
            content.user_id = str(user_id)
        new = _new_messages(request)
        parts: list[Part] = []
        for at in new:
            for number, block in enumerate(as_blocks(request.messages[at].get("content"))):
                opens = number == 0 and bool(parts)
                parts.append(replace(_part(block), role=str(request.roles[at]), opens=opens))
        content.input = _capped(parts)
        content.tools = _tools(request)
        content.size_before = _size(request, range(new.start), owner)
        content.size_after = content.size_before + _size(request, new, owner)
    except (WrongShape, ValueError, RecursionError):
        pass  # planning, or the upstream, will say what is wrong with it
    return content


def name_results(content: Content, results: Iterable[ToolResult]) -> None:
    """A result has only its call's id. The plan knows the name, in a thread too."""
    names = {result.call_id: result.name for result in results}
    content.input = tuple(
        replace(part, name=names.get(part.id or "")) if part.type == "tool_result" else part
        for part in content.input
    )


def of_reply(rounds: Sequence[Round], closing: Round | None, finished: bool) -> tuple[Part, ...]:
    """The blocks that the caller got, but for thinking. Of an unfinished reply, only its text.

    `closing` is what the proxy itself said, if the turn gave up.
    """
    parts = []
    calls = (closing or rounds[-1]).shown_calls() if finished else []
    numbered: list[tuple[int | None, Round]] = list(enumerate(rounds, 1))
    if closing:
        numbered.append((None, closing))
    for number, round_ in numbered:
        for block in round_.blocks:
            if block.hidden or block.think or block.incomplete or block.kind in THINKING:
                continue
            if block.kind == "tool_use" and block not in calls:
                continue
            try:
                part = _part(block.value())
            except BrokenStream:
                continue
            if (part.text or "").strip() if block.kind == "text" else finished:
                parts.append(replace(part, round=number))
    return _capped(parts)


def call_part(call: Json, arguments: bool = True) -> Part:
    text = dumps(call.get("input", {})).decode() if arguments else None
    name, toolset = str(call.get("name")), _word(call.get("toolset_name"))
    return Part("tool_call", name=name, id=str(call.get("id")), text=text, toolset=toolset)


def _new_messages(request: Request) -> range:
    """Those after the last reply. A prefill is new too, but a paused reply sent back is not."""
    roles = request.roles
    start = len(roles)
    if roles and roles[-1] == "assistant":
        blocks = as_blocks(request.messages[-1].get("content"))
        if any(block["type"] != "text" for block in blocks):
            return range(start, start)
        start -= 1
    while start and roles[start - 1] != "assistant":
        start -= 1
    return range(start, len(roles))


def _part(block: Json) -> Part:
    kind = block["type"]
    if kind == "text":
        return Part("text", text=block["text"])
    if kind in _CALLS:
        return call_part(block)
    if kind in _RESULTS:
        return _result_part(block)
    return Part(kind, name=_name(block))


def _result_part(result: Json) -> Part:
    try:
        blocks = unwrapped(result.get("content"))
    except WrongShape:
        blocks = [{"type": "unknown", "title": "a result of another shape"}]
    kinds = [block["type"] for block in blocks]
    texts = [block["text"] if block["type"] == "text" else _tag(block) for block in blocks]
    sizes = [text.count("\n") + 1 for text in texts]
    return Part(
        "tool_result",
        id=str(result.get("tool_use_id")),
        text="\n".join(texts),
        is_error=is_failure(result),
        toolset=_word(result.get("toolset_name")),
        status=_word(result.get("status")),
        blocks=() if kinds == ["text"] else tuple(zip(kinds, sizes, strict=True)),
    )


def _tools(request: Request) -> dict[str, tuple[str, ...] | None]:
    return {
        str(tool.get("name") or tool.get("type")): listed_arguments(tool.get("input_schema"))
        for tool in tool_definitions(request)
    }


def _size(request: Request, positions: range, owner: bytes) -> int:
    """A sum over the user's blocks there, which any edit but one in 65,536 changes.

    It covers what the log redacts, so it is short, and mixed with the owner, who is not logged.
    """
    size = 0
    for at in positions:
        if request.roles[at] == "user":
            for block in as_blocks(request.messages[at].get("content")):
                part = _part(block)
                said = dumps([part.text, part.is_error, part.status])
                size += 1 + int.from_bytes(sha256(owner + said).digest()[:2])
    return size


def _word(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _tag(block: Json) -> str:
    name = _name(block)
    return f"[{block['type']}: {name}]" if name else f"[{block['type']}]"


def _name(block: Json) -> str | None:
    """What to call a block that is not stored. A URL may hold a token, so it is not used."""
    source = block.get("source")
    source = source if isinstance(source, dict) else {}
    names = (block.get("title"), source.get("media_type"), source.get("file_id"))
    return next((name for name in names if name and isinstance(name, str)), None)


def _capped(parts: list[Part]) -> tuple[Part, ...]:
    """The last parts, after one that says how many came before them."""
    extra = len(parts) - MOST_PARTS
    if extra <= 0:
        return tuple(parts)
    return (Part("omitted", name=f"{extra:,} earlier parts"), *parts[extra:])

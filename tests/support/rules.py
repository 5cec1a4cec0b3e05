"""What the real API refuses. A signature is bound to its text, its response and its prefix."""

import hashlib
import json

THINKING = ("thinking", "redacted_thinking")


class Refused(Exception):
    pass


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def merged(messages):
    """Messages as the API reads them: those of one role in a row are one."""
    turns = []
    for message in messages:
        if turns and turns[-1]["role"] == message["role"]:
            turns[-1]["content"] += blocks_of(message.get("content", []))
        else:
            turns.append(
                {"role": message["role"], "content": blocks_of(message.get("content", []))}
            )
    return turns


def _bare(block):
    """Less what does not count: cache markers, nulls and defaults."""
    block = {k: v for k, v in block.items() if k != "cache_control" and v not in (None, False, [])}
    if block.get("type") == "tool_result":
        block["content"] = [_bare(inner) for inner in blocks_of(block.get("content", []))]
    return block


def _digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _prefix(body, turns):
    system = [
        _bare(block)
        for block in blocks_of(body.get("system") or [])
        if not block["text"].startswith("x-anthropic-billing-header:")
    ]
    said = [
        [turn["role"], [_bare(b) for b in turn["content"] if b["type"] not in THINKING]]
        for turn in turns
    ]
    tools = [_bare(tool) for tool in body.get("tools") or [] if not tool.get("defer_loading")]
    return _digest([system, tools, said])


def sign(body, content, response_id):
    """Sign the thinking blocks of a reply to `body`."""
    turns = merged(body["messages"])
    earlier = [b for turn in turns for b in turn["content"] if b["type"] == "thinking"]
    previous = _digest(earlier[-1]["signature"]) if earlier else "none"
    continued = turns[-1]["role"] == "assistant"
    prefix = _prefix(body, turns[:-1] if continued else turns)
    source = "continued" if continued else _digest(response_id)
    for block in content:
        if block["type"] == "thinking" and "signature" not in block:
            block["signature"] = ".".join([prefix, source, previous, _digest(block["thinking"])])
            previous = _digest(block["signature"])


def check(body, bind=True):
    names = [tool["name"] for tool in body.get("tools") or [] if "name" in tool]
    if len(names) != len(set(names)):
        raise Refused("tools: Tool names must be unique.")
    if not body.get("messages"):
        raise Refused("messages: at least one message is required")
    for number, message in enumerate(body["messages"]):
        _check_content(message, number, number == len(body["messages"]) - 1)
    if any(not block["text"].strip() for block in blocks_of(body.get("system") or [])):
        raise Refused("system: text content blocks must contain non-whitespace text")
    if _markers(body) > 4:
        raise Refused("A maximum of 4 blocks with cache_control may be provided.")
    turns = merged(body["messages"])
    _check_compaction(turns)
    _check_script_markers(turns)
    _check_pairs(turns)
    _check_toolsets(turns)
    _check_thinking(body, turns, bind)
    _check_thinking_settings(body)


def _check_content(message, number, last):
    if message.get("clear_at") == "next_user_message" and _markers(message):
        raise Refused(f"messages.{number}: a message with clear_at takes no cache_control")
    if message["role"] == "system" and message.keys() - {"role", "content"}:
        return  # it may carry settings alone
    blocks = blocks_of(message.get("content", []))
    if not any(block["type"] != "text" or block["text"].strip() for block in blocks):
        raise Refused(f"messages.{number}: all messages must have non-empty content")
    if any(block["type"] == "text" and not block["text"] for block in blocks):
        raise Refused(f"messages.{number}: text content blocks must be non-empty")
    if last and message["role"] == "assistant" and blocks[-1].get("text", "x")[-1].isspace():
        raise Refused("messages: final assistant content cannot end with trailing whitespace")


def _markers(value):
    if isinstance(value, dict):
        inner = (item for key, item in value.items() if key not in ("input", "input_schema"))
        return bool(value.get("cache_control")) + sum(map(_markers, inner))
    return sum(map(_markers, value)) if isinstance(value, list) else 0


def _check_compaction(turns):
    """A block that was asked for is signed. One that a threshold brought about stands anywhere."""
    blocks = [block for turn in turns for block in turn["content"]]
    if any(block["type"] == "compaction" and block.get("signature") for block in blocks[1:]):
        raise Refused("the compaction block must come first", "compaction_block_misplaced")


def _check_script_markers(turns):
    blocks = [block for turn in turns for block in turn["content"]]
    from_scripts = [
        block["id"]
        for block in blocks
        if str((block.get("caller") or {}).get("type")).startswith("code_execution")
    ]
    for block in blocks:
        if block.get("cache_control") and block.get("id", block.get("tool_use_id")) in from_scripts:
            raise Refused("a call from code execution, and its result, take no cache_control")


def _check_pairs(turns):
    owed, seen = [], set()
    for number, turn in enumerate([*turns, {"role": "user", "content": []}]):
        results = [b["tool_use_id"] for b in turn["content"] if b["type"] == "tool_result"]
        if sorted(results) != sorted(owed):
            raise Refused(f"messages.{number}: tool_use ids {owed} do not pair with {results}")
        if any(block["type"] != "tool_result" for block in turn["content"][: len(results)]):
            raise Refused(f"messages.{number}: tool_result blocks must come first")
        owed = []
        for block in turn["content"]:
            if block["type"] == "fallback":
                owed = []
            elif block["type"] == "tool_use":
                if block["id"] in seen:
                    raise Refused(f"messages.{number}: tool_use ids must be unique")
                if not isinstance(block.get("input"), dict):
                    raise Refused(f"messages.{number}: tool_use.input must be an object")
                seen.add(block["id"])
                owed.append(block["id"])


def _check_toolsets(turns):
    blocks = [block for turn in turns for block in turn["content"]]
    toolsets = {b["id"]: b.get("toolset_name") for b in blocks if b["type"] == "tool_use"}
    for result in (block for block in blocks if block["type"] == "tool_result"):
        if result.get("toolset_name") != toolsets[result["tool_use_id"]]:
            raise Refused("a tool_result must repeat its call's toolset_name")


def _check_thinking(body, turns, bind):
    last = None
    for number, turn in enumerate(turns):
        sources = set()
        for block in turn["content"]:
            if block["type"] != "thinking":
                continue
            where = f"messages.{number}: "
            invalid = where + "Invalid `signature` in `thinking` block"
            if len(parts := str(block.get("signature")).split(".")) != 4:
                raise Refused(invalid)
            prefix, source, previous, words = parts
            sources |= {source} - {"continued"}
            gap = last is not None and previous != _digest(last)
            if len(sources) > 1 or words != _digest(block["thinking"]) or gap:
                raise Refused(
                    where + "`thinking` blocks in the assistant message cannot be modified"
                )
            if bind and prefix != _prefix(body, turns[:number]):
                raise Refused(invalid + ". The block is bound to a different conversation.")
            last = block["signature"]


def _check_thinking_settings(body):
    settings = body.get("thinking") or {}
    if settings.get("type") in ("disabled", "between_tools") and "display" in settings:
        raise Refused("thinking.display: Extra inputs are not permitted")
    if settings.get("type") == "enabled":
        limit = body.get("max_tokens", 1 << 30)
        if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
            raise Refused("a thinking budget does not go with a forced tool_choice")
        if not 1024 <= settings["budget_tokens"] < limit:
            raise Refused("`max_tokens` must be greater than `thinking.budget_tokens`")
    sampled = body.get("temperature", 1) != 1 or "top_k" in body
    if sampled and settings.get("type") in ("enabled", "adaptive"):
        raise Refused("thinking does not go with this temperature or top_k")


def in_force(body):
    """The texts of the system messages that the model is shown."""
    texts = []
    for message in body["messages"]:
        if message["role"] == "user":
            texts = [(text, lasts) for text, lasts in texts if lasts]
        elif message["role"] == "system":
            lasts = message.get("clear_at") != "next_user_message"
            texts += [(block["text"], lasts) for block in blocks_of(message["content"])]
    return [text for text, _ in texts]


INTERLEAVED = "interleaved-thinking-2025-05-14"


def may_think(body, betas):
    """With a budget, a model thinks after a tool's result only under a beta."""
    last = blocks_of(body["messages"][-1].get("content", []))
    has_budget = (body.get("thinking") or {}).get("type") == "enabled"
    return INTERLEAVED in betas or not (has_budget and last and last[0]["type"] == "tool_result")


def uncleared(body):
    """The calls whose results context editing leaves for the model to read."""
    blocks = [block for turn in merged(body["messages"]) for block in turn["content"]]
    calls = [block for block in blocks if block["type"] == "tool_use"]
    (edit,) = body["context_management"]["edits"]
    trigger = edit.get("trigger", {})
    if trigger.get("type") == "tool_uses" and len(calls) <= trigger["value"]:
        return calls
    return calls[max(0, len(calls) - edit.get("keep", {"value": 3})["value"]) :]

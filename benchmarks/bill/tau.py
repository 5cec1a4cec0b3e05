"""Read a τ-bench result file, whose conversations are in OpenAI's chat format."""

import json
from pathlib import Path

from benchmarks.bill.conversation import Conversation, Json
from proxy import text
from proxy.errors import UserError

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


def read_tau(path: Path) -> list[Conversation]:
    """Calls to τ-bench's own `think` tool leave the messages, and go to `thoughts`.

    The file has no tool definitions, so bare ones are made from the calls in it.
    """
    try:
        trials = json.loads(text.decode(path.read_bytes()))
        conversations = [_conversation(trial) for trial in trials if trial["traj"]]
    except OSError as error:
        raise UserError(f"{path}: cannot read it: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: not a τ-bench result file ({error!r}).") from None
    if not any(any(each.turns()) for each in conversations):
        raise UserError(f"{path}: no trial has a conversation in its `traj`.")
    tools = _tools(conversations)
    for conversation in conversations:
        conversation.tools = tools
    return conversations


def read_tools(path: Path) -> list[Json]:
    """A JSON list of tools in the Messages API's format. An app's own `think` is left out."""
    try:
        tools = json.loads(text.decode(path.read_bytes()))
        return [tool for tool in tools if tool["name"] != "think"]
    except OSError as error:
        raise UserError(f"{path}: cannot read it: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{path}: not a JSON list of tools, each with a name.") from None


def _conversation(trial: Json) -> Conversation:
    result = Conversation(f"task-{trial['task_id']}-trial-{trial.get('trial', 0)}", "", [], [])
    messages = result.messages
    for message in trial["traj"]:
        role = "assistant" if message["role"] == "assistant" else "user"
        if message["role"] == "system":
            result.system = message["content"]
            continue
        blocks = []
        for block in _blocks(message):
            if block.get("name") == "think":
                # Text that came with the call is the start of the reply that follows the thought.
                index = len(messages) - (messages[-1]["role"] == "assistant")
                result.thoughts.setdefault(index, []).append(block["input"].get("thought", ""))
            else:
                blocks.append(block)
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})
    return result


def _blocks(message: Json) -> list[Json]:
    content = message.get("content") or ""
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
        return [] if message.get("name") == "think" else [result]
    blocks: list[Json] = [{"type": "text", "text": content}] if content.strip() else []
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return blocks


def _tools(conversations: list[Conversation]) -> list[Json]:
    properties: dict[str, Json] = {}
    messages = (message for each in conversations for message in each.messages)
    for block in (block for message in messages for block in message["content"]):
        if block["type"] == "tool_use":
            known = properties.setdefault(block["name"], {})
            for key, value in block["input"].items():
                known.setdefault(key, {"type": _TYPES.get(type(value), "string")})
    return [
        {"name": name, "input_schema": {"type": "object", "properties": properties[name]}}
        for name in sorted(properties)
    ]

"""Turn a saved message into the form in which its app would send it to the Messages API.

It reads that form itself, OpenAI's, LangChain's and the Vercel AI SDK's. Whatever may hold a call
in any other form raises `WrongShape`, since a call that went unseen would look like a pass.
"""

import re
from typing import Any

from proxy.core.wire.blocks import as_blocks
from proxy.core.wire.codec import Json, WrongShape, dumps, loads_or_none
from proxy.lab.rows import plain_name

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "aimessagechunk"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
#: The fields in which other forms keep their calls.
_UNREAD_FIELDS = ("parts", "toolInvocations", "function_calls", "tool_uses", "blocks", "contents")
_ABOUT_A_TOOL = re.compile(r"tool|function|call", re.IGNORECASE)
#: Blocks about a tool that no guard reads: it ran upstream, or a person was asked about it.
_NOT_THE_APPS = re.compile(r"_tool_(use|result)$|^server_tool_|^tool-approval-|^tool_reference$")
_IN_A_RESULT = ("text", "image", "image_url", "document", "search_result", "tool_reference")


def fields_of(value: Any) -> Json:
    """Under plain names, so that `task_id` and `Task ID` are both `taskid`."""
    pairs = value.items() if type(value) is dict else ()
    return {plain_name(key): each for key, each in pairs}


def is_message(value: Any) -> bool:
    return bool(unwrapped(value).get("role"))


def unwrapped(message: Any) -> Json:
    """A message's fields. LangChain's role is its `type`, and the rest may be one level down."""
    fields = fields_of(message)
    if "role" in fields:
        return fields
    fields |= fields_of(fields.get("data") or fields.get("kwargs"))
    if "content" in fields and str(fields.get("type")).lower() in _ROLES:
        fields["role"] = fields["type"]
    return fields


def converted(message: Json) -> tuple[str, list[Json]]:
    """The role and the blocks of an `unwrapped` message."""
    if not message.get("role"):
        raise WrongShape("it has no role")
    role = _ROLES.get(str(message["role"]).strip().lower())
    if role is None:
        raise WrongShape(f"the role {message['role']!r:.40} is not known")
    for name in _UNREAD_FIELDS:
        if message.get(plain_name(name)):
            raise WrongShape(f"it has {name}, which may hold calls")
    if role == "tool" and not _has_result_parts(message):
        # τ²-bench can wrap several results in one message.
        results = [fields_of(each) for each in _objects(message, "toolmessages")] or [message]
        return "user", [_result(each) for each in results]
    blocks = [_block(block) for block in _listed(message.get("content"))]
    if role != "assistant":
        return "user" if role == "tool" else role, blocks
    # LangChain has a call in both places. After a stream, only this one has the arguments.
    calls = [_call(each) for each in _calls_beside_the_content(message)]
    ids = [call["id"] for call in calls]
    blocks = [each for each in blocks if each["type"] != "tool_use" or each.get("id") not in ids]
    return role, blocks + calls


def _listed(content: Any) -> list[Json]:
    if type(content) is list:  # LangChain allows bare texts among the blocks
        content = [_text(each) if type(each) is str else each for each in content]
    return as_blocks(content)


def _block(block: Json) -> Json:
    kind = block["type"]
    if block.get("providerExecuted"):
        return {"type": "server_tool_use", "name": block.get("toolName")}
    if kind in ("tool-call", "tool_call"):
        return _call(block)
    if kind == "tool-result":
        return _vercel_result(block)
    if kind in ("input_text", "output_text"):
        return _text(str(block.get("text", "")))
    if kind == "tool_result":
        as_blocks(block.get("content"))  # a bad shape is the file's fault, and no stop
    elif kind == "tool_use":
        if type(block.get("name")) is not str:
            raise WrongShape("a call has no name")
    elif _ABOUT_A_TOOL.search(kind) and not _NOT_THE_APPS.search(kind):
        raise WrongShape(f"a block of the type {kind!r:.40} is not known")
    return block


def _calls_beside_the_content(message: Json) -> list[Json]:
    for holder in (message, fields_of(message.get("additionalkwargs"))):
        keys = ("toolcalls", "invalidtoolcalls", "functioncall")
        if calls := [call for key in keys for call in _objects(holder, key)]:
            return calls
    return []


def _call(saved: Json) -> Json:
    call = fields_of(saved)
    if "custom" in call:  # its input is free text
        custom = fields_of(call["custom"])
        call |= {"name": custom.get("name"), "input": {"input": custom.get("input")}}
    call |= fields_of(call.get("function"))
    name = call.get("name") or call.get("toolname")
    if type(name) is not str:
        raise WrongShape("a call has no name")
    arguments = call.get("arguments", call.get("args", call.get("input")))
    if arguments in (None, ""):
        arguments = {}
    elif type(arguments) is str:
        arguments = loads_or_none(arguments)
    # OpenAI's older `function_call` has no id. Its result goes by the name.
    call_id = call.get("toolcallid") or call.get("id") or name
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _has_result_parts(message: Json) -> bool:
    """Whether a tool's message holds whole results, each with the id of its call."""
    kinds = ("tool-result", "tool-approval-response", "tool_result")
    content = message.get("content")
    return type(content) is list and any(fields_of(each).get("type") in kinds for each in content)


def _result(message: Json) -> Json:
    call_id = message.get("toolcallid") or message.get("id") or message.get("name")
    # τ²-bench's own `error` never goes to the model's API, so the proxy would not see it either.
    failed = message.get("iserror") is True or message.get("status") == "error"
    return _result_block(call_id, message.get("content"), failed)


def _vercel_result(part: Json) -> Json:
    if "output" not in part:  # before version 5
        return _result_block(part.get("toolCallId"), part.get("result"), bool(part.get("isError")))
    output = fields_of(part["output"])
    kind, value = output.get("type"), output.get("value")
    if kind == "execution-denied":
        value = output.get("reason") or "Tool call execution denied."  # the SDK's own words
    elif kind in ("json", "error-json"):
        value = dumps(value).decode()
    elif kind == "content":
        value = [each if each["type"] == "text" else {"type": "image"} for each in _listed(value)]
    elif kind not in ("text", "error-text"):
        raise WrongShape(f"a result of the type {kind!r:.40} is not known")
    return _result_block(part.get("toolCallId"), value, kind in ("error-text", "error-json"))


def _result_block(call_id: object, content: Any, failed: bool) -> Json:
    parts = content if type(content) is list else []
    if parts and all(fields_of(part).get("type") in _IN_A_RESULT for part in parts):
        content = as_blocks(content)
    elif type(content) is not str and content is not None:
        content = dumps(content).decode()  # it was saved before the app made text of it
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": failed}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _objects(message: Json, key: str) -> list[Json]:
    value = message.get(key) or []
    values: list[Any] = value if type(value) is list else [value]
    if not all(type(each) is dict for each in values):
        raise WrongShape("its calls or results have something that is not an object")
    return values

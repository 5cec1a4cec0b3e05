"""Read one saved conversation: its name, its label, what it expects, and its messages.

Fields go by the plain names of `messages.fields_of`.
"""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from proxy.core.wire.blocks import as_blocks
from proxy.core.wire.codec import Json, WrongShape, dumps
from proxy.errors import UserError
from proxy.guards.facts import LOST
from proxy.lab.backtest import Message, Recording, Setting, Stop
from proxy.lab.backtest.messages import converted, fields_of, unwrapped
from proxy.lab.rows import SUCCESS, as_success
from proxy.log import case

SHAPE = 'Write a conversation as {"id": "a", "success": true, "messages": [...]}.'
_FORMS = "Use the form of the Messages API, OpenAI, LangChain or the Vercel AI SDK."
_EXPECT = (
    'Write each item as {"call": "toolu_1", "stopped_by": "cap"}, '
    'or with "reply" and the number of a message in place of "call".'
)
_IDS = ("id", "conversationid", "conversation", "name")


def recording_of(fields: Json, where: str) -> Recording:
    if "v" in fields:
        if type(fields["v"]) is int and fields["v"] > case.VERSION:
            raise UserError(f"{where} is a case of version {fields['v']}. Upgrade the proxy.")
        fields = _with_holes(fields)
    name = _id(fields) or where
    recording = Recording(name, where, str(fields.get("sessionid", name)), _success(fields, where))
    messages = _messages(fields, where)
    recording.replies = [message for message, is_judged in messages if is_judged]
    if fields.get("expect") is not None:
        items = fields["expect"] if type(fields["expect"]) is list else [fields["expect"]]
        recording.expect = [_expected(item, recording, where) for item in items]
    return recording


def moment(text: str) -> datetime:
    """With no zone it is UTC, as for an expression's `time()`. Raises `ValueError`."""
    try:
        time = datetime.fromisoformat(text.strip())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r:.60} is not a time. Write it as 2024-05-15T15:00:00") from None


def _messages(fields: Json, where: str) -> list[tuple[Message, bool]]:
    """Each message, and whether it is to be judged."""
    try:
        setting = _updated(Setting(system=as_blocks(fields.get("system"))), fields)
    except (WrongShape, ValueError) as error:
        raise UserError(f"{where}: {error}.") from None
    given = [unwrapped(each) for each in fields["messages"]]
    last: Message | None = None
    if not any(str(each.get("role")).strip().lower() in ("user", "human") for each in given):
        # Only the model's side was saved, which does not mean that the user said nothing.
        last = Message("user", as_blocks(LOST), None, False, 0, "", setting)
    messages: list[tuple[Message, bool]] = []
    for number, saved in enumerate(given, 1):
        place = str(saved.get("where") or f"message {number}")
        try:
            role, blocks = converted(saved)
            setting = _updated(setting, saved)
            if "after" in saved:
                last = _numbered(saved["after"], messages)
        except WrongShape as error:
            raise UserError(f"{where}, {place}: {error}. {_FORMS}") from None
        except ValueError as error:
            raise UserError(f"{where}, {place}: {error}.") from None
        message = Message(
            role, blocks, last, saved.get("gapbefore") is True, number, place, setting
        )
        message.stop_reason = saved.get("stopreason")
        messages.append((message, role == "assistant" and saved.get("judge") is not False))
        if role == "system" and all(each.role == "system" for each, _ in messages):
            setting = replace(setting, system=setting.system + blocks)
        elif not saved.get("held"):
            last = message
    return messages


def _numbered(number: Any, messages: list[tuple[Message, bool]]) -> Message | None:
    if type(number) is not int or not 0 <= number <= len(messages):
        raise ValueError(f"after is {number!r:.20}. Give the number of an earlier message, or 0")
    return messages[number - 1][0] if number else None


def _updated(setting: Setting, fields: Json) -> Setting:
    """What a conversation or a message says of its request holds from there on."""
    changes = {name: fields[name] for name in ("model", "route") if type(fields.get(name)) is str}
    for holder in (fields, fields_of(fields.get("metadata"))):
        if "userid" in holder:
            changes["user_id"] = holder["userid"]
    if type(fields.get("tools")) in (list, dict):
        changes["tools"] = _tools(fields["tools"])
    if type(fields.get("time")) is str:
        changes["time"] = moment(fields["time"])
    return replace(setting, **changes) if changes else setting


def _tools(saved: list[Any] | Json) -> list[Json] | None:
    """As the Messages API has them. None if they are in a form that does not give their names."""
    if isinstance(saved, dict):  # a case has only each tool's arguments
        if not all(type(names) in (list, tuple) or names is None for names in saved.values()):
            return None
        return [_tool(name, names) for name, names in saved.items()]
    tools = []
    for tool in saved:
        if type(tool) is not dict:
            return None
        inner = tool.get("function") or tool.get("custom")
        tool = inner if type(inner) is dict else tool
        tools.append(tool | {"input_schema": tool["parameters"]} if "parameters" in tool else tool)
    return tools or None


def _tool(name: str, arguments: Sequence[str] | None) -> Json:
    if arguments is not None:
        return {"name": name, "input_schema": {"properties": {str(key): {} for key in arguments}}}
    # A toolset has no name, and is listed under its type.
    return {"type": name} if "_toolset_" in name else {"name": name}


def _with_holes(fields: Json) -> Json:
    """The same, with the log's marks in the form that facts know as missing."""
    text, marks = case.MARKS.subn(LOST, dumps(fields).decode())
    return json.loads(text) | {"id": fields.get("id")} if marks else fields


def _expected(item: Any, recording: Recording, where: str) -> Stop:
    fields = fields_of(item)
    guard, undecided = fields.pop("stoppedby", None), fields.pop("undecided", False)
    kinds = {name: type(value) for name, value in fields.items()}
    is_valid = kinds in ({"call": str}, {"reply": int}) and type(undecided) is bool
    if not is_valid or type(guard) is not str:
        raise UserError(f"{where}: expect has {item!r:.100}. {_EXPECT}")
    [(kind, target)] = fields.items()
    for reply in recording.replies:
        if target == reply.number or any(target == block.get("id") for block in reply.blocks):
            return Stop(target, guard, undecided)
    raise UserError(f"{where}: expect names the {kind} {target!r:.80}, which the model never made.")


def _id(fields: Json) -> str:
    if names := [fields[key] for key in _IDS if type(fields.get(key)) in (str, int)]:
        return str(names[0])
    parts = {"task": fields.get("taskid"), "trial": fields.get("trial")}
    return ", ".join(f"{name} {part}" for name, part in parts.items() if part is not None)


def _success(fields: Json, where: str) -> bool | None:
    key = next((key for key in SUCCESS if key in fields), "")
    value = fields_of(fields[key]).get("reward") if key == "rewardinfo" else fields.get(key)
    # τ²-bench does not score a trial that its own machinery broke.
    if value in (None, "") or fields.get("terminationreason") == "infrastructure_error":
        return None
    if (success := as_success(str(value), is_reward=key.startswith("reward"))) is None:
        raise UserError(f"{where}: {key} is {value!r:.60}. Write true or false, or leave it out.")
    return success

"""A guard's `hook`: ask the operator's own service, in the format of Claude Code's HTTP hooks."""

import os
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from yarl import URL

from proxy.core.policy.guards import Guard
from proxy.core.wire.codec import Json, dumps, loads
from proxy.egress import proxy_for
from proxy.engine.redact import CREDENTIAL, SHORTEST_SECRET
from proxy.guards.judge import LONGEST_REASON, NoVerdict

_LARGEST_ANSWER = 1 << 20


class _Specific(msgspec.Struct, rename="camel"):
    hook_event_name: str | None = None
    permission_decision: str | None = None
    permission_decision_reason: str | None = None
    updated_input: Any = None
    additional_context: str | None = None


class _Answer(msgspec.Struct, rename="camel"):
    hook_specific_output: _Specific | None = None
    decision: str | None = None
    reason: str | None = None
    goes_on: bool = msgspec.field(default=True, name="continue")
    stop_reason: str | None = None
    suppress_output: bool | None = None
    system_message: str | None = None


def before_call(call: Json, before: list[Json]) -> Json:
    """The event for a call. `before` are calls of the same reply, which no ledger has yet."""
    return {
        "hook_event_name": "PreToolUse",
        **_tool_use(call),
        "calls_before": [_tool_use(each) for each in before],
    }


def before_reply(text: str, ends_turn: bool, has_stopped: bool) -> Json:
    """The event for a text. `has_stopped` says that the hook has stopped one in this turn."""
    return {
        "hook_event_name": "Stop",
        "last_assistant_message": text,
        "stop_hook_active": has_stopped,
        "ends_turn": ends_turn,
    }


async def ask(guard: Guard, event: Json, about: Json) -> bytes:
    """Post the event, with the fields in `about`, and return the answer. Raises `NoVerdict`.

    It waits for as long as it is let. Each question has a connection of its own, so none is stale.
    """
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    key = os.environ.get(guard.hook_key_env, "").strip()
    if guard.hook_key_env:
        if not key:
            raise NoVerdict("the variable that hook_key_env names is not set")
        headers["Authorization"] = f"Bearer {key}"
    try:
        async with aiohttp.request(
            "POST",
            guard.hook,
            data=dumps(event | about),
            headers=headers,
            proxy=proxy_for(URL(guard.hook)),
            allow_redirects=False,
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(),
        ) as response:
            answer = await _read(response)
    except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
        # aiohttp's messages quote the URL, which may hold a secret.
        raise NoVerdict(f"the hook could not be reached ({type(error).__name__})") from None
    # A reason goes to the model and the log, and may repeat the key.
    if len(key) >= SHORTEST_SECRET:
        answer = answer.replace(key.encode(), CREDENTIAL.encode())
    return answer


def verdict(data: bytes, event: Json) -> tuple[bool, str]:
    """Whether the answer has no objection to the event, and its reason. Raises `NoVerdict`."""
    try:
        fields = loads(data.strip() or b"{}")
        answer = msgspec.convert(fields, _Answer)
    except msgspec.ValidationError as error:
        raise NoVerdict(f"the hook's answer is not understood: {_brief(str(error))}") from None
    except (ValueError, RecursionError):
        raise NoVerdict("the hook's answer is not JSON") from None
    specific = answer.hook_specific_output or _Specific()
    reason = _brief(specific.permission_decision_reason or answer.reason or answer.stop_reason)
    decisions = {specific.permission_decision, answer.decision} - {None}
    if decisions & {"deny", "block"} or not answer.goes_on:
        return False, reason
    for decision in decisions - {"allow", "approve"}:
        problem = f'the hook answered "{_brief(decision)}", and did not allow it'
        raise NoVerdict(f"{problem}: {reason}" if reason else problem)
    # Claude Code skips a field that it does not know. With no decision, it may be a misspelt no.
    unknown = _unknown(fields, _Answer) | _unknown(fields.get("hookSpecificOutput"), _Specific)
    if unknown and not decisions:
        raise NoVerdict(f'the hook\'s answer has "{_brief(min(unknown))}", and no decision')
    if specific.updated_input not in (None, event.get("tool_input")):
        raise NoVerdict("the hook changed the call's input, which the proxy can't do")
    return True, reason


async def _read(response: aiohttp.ClientResponse) -> bytes:
    if not 200 <= response.status < 300:
        raise NoVerdict(f"the hook answered with status {response.status}")
    answer = b""
    async for chunk in response.content.iter_any():
        answer += chunk
        if len(answer) > _LARGEST_ANSWER:
            raise NoVerdict("the hook's answer is far too long")
    return answer


def _unknown(fields: Json | None, kind: type[msgspec.Struct]) -> set[str]:
    return set(fields or ()) - {field.encode_name for field in msgspec.structs.fields(kind)}


def _tool_use(call: Json) -> Json:
    fields = {"tool_name": call["name"], "tool_input": call["input"], "tool_use_id": call.get("id")}
    if call.get("toolset_name"):
        fields["toolset_name"] = call["toolset_name"]
    return fields


def _brief(words: str | None) -> str:
    return " ".join((words or "").split())[:LONGEST_REASON]

"""A turn as spans, named by OpenTelemetry's GenAI conventions. This file needs no SDK.

Tokens stand only on model calls, because trace viewers add up the spans of a trace. Words also
go in `input.value` and `output.value`, which is where Phoenix looks for what to display.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from proxy.core.turn.entry import GuardCheck, Part, RoundDetail, ThoughtEntry, TurnEntry
from proxy.core.wire import usage
from proxy.core.wire.codec import Json, dumps, loads_or_none

TURN = "invoke_agent think-proxy"


@dataclass(slots=True)
class Span:
    name: str
    attributes: Json
    error: str | None = None

    def __post_init__(self) -> None:
        self.name = _encodable(self.name)
        self.error = _encodable(self.error)
        given = self.attributes.items()
        self.attributes = {key: _encodable(each) for key, each in given if each not in (None, [])}


def turn_span(entry: TurnEntry, with_words: bool) -> Span:
    error = entry.error
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "think-proxy",
        "gen_ai.provider.name": entry.provider,
        "gen_ai.request.model": entry.model,
        # The conventions want the app's own name here, and never a digest.
        "gen_ai.conversation.id": entry.conversation if entry.named else None,
        "gen_ai.response.finish_reasons": entry.stop_reason and [entry.stop_reason],
        "error.type": error and error.type,
        "think_proxy.turn.id": entry.id,
        "think_proxy.conversation": entry.conversation,
        "think_proxy.route": entry.route,
        "think_proxy.policy": entry.policy,
        "think_proxy.policy_version": entry.policy_version,
        "think_proxy.mode": entry.mode,
        "think_proxy.hidden_rounds": entry.hidden_rounds,
        "think_proxy.tool_calls": list(entry.tool_calls),
        "think_proxy.tool_errors": list(entry.tool_errors),
        "think_proxy.handed_over": entry.handed_over or None,
        "think_proxy.notes": list(entry.notes),
        # Lists of one length, since an attribute can't hold an object.
        "think_proxy.stops.guard": [stop.name for stop in entry.stops],
        "think_proxy.stops.tool": [stop.tool for stop in entry.stops],
        "think_proxy.stops.outcome": [stop.outcome for stop in entry.stops],
        "think_proxy.stops.next": [stop.next or "" for stop in entry.stops],
    }
    if with_words:
        attributes["think_proxy.stops.why"] = [stop.why or "" for stop in entry.stops]
    if with_words and (content := entry.content):
        reply = {"role": "assistant", "parts": [*map(_part, content.output)]}
        reply["finish_reason"] = entry.stop_reason or "error"
        attributes["user.id"] = content.user_id
        attributes["gen_ai.input.messages"] = _json(_messages(content.input))
        attributes["gen_ai.output.messages"] = _json([reply])
        attributes["input.value"] = _plain(content.input)
        attributes["output.value"] = _plain(content.output)
    problem = None
    if error:  # an upstream's message may repeat what was said
        problem = error.message if with_words else f"{error.status} {error.type}"
    return Span(TURN, attributes, problem)


def round_span(entry: TurnEntry, number: int, round_: RoundDetail) -> Span:
    failure = None
    if round_.stop_reason is None and number < entry.rounds:
        failure = "retried"
    elif round_.stop_reason is None and entry.error:
        failure = entry.error.type
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": entry.provider,
        "gen_ai.request.model": entry.model,
        "gen_ai.response.id": round_.response_id,
        "gen_ai.response.model": round_.response_model,
        "gen_ai.response.finish_reasons": round_.stop_reason and [round_.stop_reason],
        "error.type": failure,
        "think_proxy.round": number,
        "think_proxy.hidden": round_.hidden,
        "think_proxy.request_id": round_.request_id,
        **(_tokens(round_.usage) if round_.usage else {}),
    }
    name = f"chat {entry.model}" if entry.model else "chat"
    return Span(name, attributes, failure)


def judge_span(entry: TurnEntry, check: GuardCheck, with_words: bool) -> Span:
    judge = check.judge
    assert judge
    failure = "undecided" if check.undecided else None
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": entry.provider,
        "gen_ai.request.model": judge.model,
        "error.type": failure,
        "output.value": check.why if with_words else None,
        "think_proxy.round": check.round,
        "think_proxy.guard": check.name,
        "think_proxy.guard.outcome": check.outcome,
        "think_proxy.request_id": judge.request_id,
        **(_tokens(judge.usage) if judge.usage else {}),
    }
    return Span(f"chat {judge.model}".strip(), attributes, failure)


def _tokens(given: Json) -> Json:
    billed = usage.billed([given])
    written, read = billed["cache_creation_input_tokens"], billed["cache_read_input_tokens"]
    return {
        # Unlike the API's field of this name, it counts cached input too.
        "gen_ai.usage.input_tokens": billed["input_tokens"] + written + read,
        "gen_ai.usage.output_tokens": billed["output_tokens"],
        "gen_ai.usage.cache_read.input_tokens": read,
        "gen_ai.usage.cache_write.input_tokens": written,
        # Its earlier name, which Phoenix still reads.
        "gen_ai.usage.cache_creation.input_tokens": written,
        "gen_ai.usage.reasoning.output_tokens": usage.thinking_tokens(given),
    }


def thought_span(thought: ThoughtEntry, with_words: bool) -> Span:
    """A thinking summary is no tool call, but the conventions have no span of its own for it."""
    tool = "think" if thought.source == "tool" else "thinking"
    text = thought.thought if with_words else None
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.arguments": None if text is None else _json({"thought": text}),
        "input.value": text,
        "think_proxy.round": thought.round,
        "think_proxy.thought.source": thought.source,
        "think_proxy.thought.truncated": thought.truncated,
    }
    return Span(f"execute_tool {tool}", attributes)


def _messages(parts: Sequence[Part]) -> list[Json]:
    messages: list[Json] = []
    for part in parts:
        role = "tool" if part.type == "tool_result" else part.role or "user"
        if role == "tool" or not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "parts": []})
        messages[-1]["parts"].append(_part(part))
    return messages


def _part(part: Part) -> Json:
    kind, text = part.type, part.text or ""
    if kind == "tool_call":
        arguments = loads_or_none(text)  # None if they were cut
        arguments = text if arguments is None else arguments
        return {"type": kind, "id": part.id, "name": part.name, "arguments": arguments}
    if kind == "tool_result":
        return {"type": "tool_call_response", "id": part.id, "response": text}
    if kind != "text":
        text = f"[{kind}: {part.name}]" if part.name else f"[{kind}]"
    return {"type": "text", "content": text}


def _plain(parts: Sequence[Part]) -> str:
    return "\n\n".join(": ".join(filter(None, (part.name, part.text))) for part in parts)


def _json(value: object) -> str:
    return dumps(value).decode()


def _encodable(value: Any) -> Any:
    """One lone surrogate or huge number would stop a whole batch of spans from being sent."""
    if isinstance(value, str):
        return value if value.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", value)
    if isinstance(value, list):
        return [_encodable(each) for each in value]
    return max(0, min(value, 2**63 - 1)) if type(value) is int else value

"""The message with which the proxy ends a turn in which guards kept stopping the model."""

import secrets
import string

from proxy.core.plan import Plan
from proxy.core.wire import notes
from proxy.core.wire.codec import Json


def closing_message(plan: Plan, last: Json) -> tuple[Json, list[str]]:
    """The `give_up` text and any `hand_over` call, in place of the last round. Also the notes."""
    assert plan.guards
    gap = "\n\n" if plan.has_prefill else ""  # text after a prefill is joined with none
    content: list[Json] = [{"type": "text", "text": gap + plan.guards.give_up}]
    message = last | {"content": content, "stop_reason": "end_turn", "stop_sequence": None}
    message.pop("incomplete_content", None)
    noted = [notes.GAVE_UP]
    if call := plan.guards.hand_over:
        if reason := _why_no_call(plan, call.tool):
            noted.append(notes.NO_HAND_OVER.format(reason))
        else:
            content.append(
                {"type": "tool_use", "id": _new_id(), "name": call.tool, "input": call.input}
            )
            message["stop_reason"] = "tool_use"
    return message, noted


def _why_no_call(plan: Plan, tool: str) -> str:
    if tool not in plan.tools:
        return f"the request has no tool named {tool}"
    # An app's loop runs each call that it gets, so a second one could make it endless.
    if any(result.name == tool for result in plan.tool_results):
        return f"{tool} has only just been called"
    return ""


def _new_id() -> str:
    """A call's id. It is random as the API's are, since the reply's record is found by it."""
    return "toolu_01" + "".join(secrets.choice(string.ascii_letters) for _ in range(22))

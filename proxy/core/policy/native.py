"""Native mode: ask a model for summaries of its own thinking, within what the request allows."""

from proxy.core.policy.models import Model
from proxy.core.wire.blocks import as_blocks, role
from proxy.core.wire.codec import Json
from proxy.core.wire.request import Request

_MIN_BUDGET = 1024  # the least that the API takes
_MAX_BUDGET = 8192


def ask_for_summaries(request: Request, model: Model) -> bool:
    """Set `thinking`. Returns whether the summaries are more than the caller asked for."""
    if asked := request.table("thinking"):
        if model.thinking == "none" or (asked.get("display") or model.display) != "omitted":
            return False
        request.fields["thinking"] = {**asked, "display": "summarized"}
        return True
    if model.thinking == "budget":
        budget = min(max((request.get("max_tokens", int) or 0) // 2, _MIN_BUDGET), _MAX_BUDGET)
        request.fields["thinking"] = {"type": "enabled", "budget_tokens": budget}
    else:
        request.fields["thinking"] = {"type": "adaptive", "display": "summarized"}
    return not (model.thinking == "default" and model.display == "summarized")


def obstacle(request: Request, model: Model) -> str:
    """Why this request can't have thinking, if it can't. Most reasons are the API's own rules."""
    if asked := request.table("thinking"):
        is_on = asked.get("type") in ("adaptive", "enabled")
        return "" if is_on else "the caller turned thinking off"
    if model.thinking == "none":
        return "the model table knows of no thinking for this model"
    top_p = request.get("top_p")
    narrowed = isinstance(top_p, int | float) and top_p < 0.95
    if narrowed or request.get("temperature") not in (None, 1) or request.get("top_k") is not None:
        return "thinking does not go with the request's temperature, top_p or top_k"
    if model.thinking == "budget":
        if request.table("tool_choice").get("type") in ("any", "tool"):
            return "a thinking budget does not go with a forced tool choice"
        limit = request.get("max_tokens", int)
        # The budget comes out of `max_tokens`, and at least half must be left for the answer.
        if limit is not None and limit < 2 * _MIN_BUDGET:
            return "max_tokens leaves no room for a thinking budget"
        if request.messages and role(last := request.messages[-1]) == "assistant":
            return "thinking does not go with a prefill" if _is_text(last) else ""
    return ""


def _is_text(message: Json) -> bool:
    return all(block["type"] == "text" for block in as_blocks(message.get("content")))

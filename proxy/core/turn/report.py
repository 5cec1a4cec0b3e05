"""What the log says about a turn."""

from proxy.core.turn.machine import Done, Turn
from proxy.core.wire import notes, usage
from proxy.core.wire.codec import Json

#: A turn that the proxy did not read: relayed, or refused before any round.
UNREAD: Json = {
    "policy_version": None,
    "mode": "off",
    "rounds": 0,
    "hidden_rounds": 0,
    "thoughts": 0,
    "usage": None,
    "hidden_usage": None,
    "usage_incomplete": False,
    "round_details": [],
    "tool_results": [],
    "tool_calls": [],
    "stop_reason": None,
    "refusal": None,
    "restored": 0,
}


def describe(turn: Turn, noted: list[str]) -> Json:
    plan, rounds = turn.plan, turn.rounds
    last = rounds[-1] if isinstance(turn.outcome, Done) else None
    refusal = None
    if last and last.stop_reason == "refusal":
        given = last.message.get("stop_details")
        details = given if isinstance(given, dict) else {}
        refusal = {key: _text(details.get(key)) for key in ("category", "explanation")}
        reasoning = refusal["category"] == "reasoning_extraction"
        noted.append(notes.REASONING_REFUSAL if reasoning else notes.REFUSAL)
    return {
        "policy_version": plan.injection.policy_version,
        "mode": plan.injection.mode,
        "rounds": len(rounds),
        "hidden_rounds": turn.hidden_rounds,
        "thoughts": len(turn.thoughts),
        "usage": usage.billed([round_.usage for round_ in rounds]),
        "hidden_usage": usage.billed([round_.usage for round_ in rounds if round_.hidden]),
        "usage_incomplete": turn.usage_incomplete,
        "round_details": [
            {
                "request_id": round_.request_id,
                "usage": round_.usage,
                "hidden": round_.hidden,
                "stop_reason": round_.stop_reason,
                "ms": round_.ms,
            }
            for round_ in rounds
        ],
        "tool_results": plan.tool_results,
        "tool_calls": [str(call.start("name")) for call in last.callers_calls()] if last else [],
        "stop_reason": last.stop_reason if last else None,
        "refusal": refusal,
        "restored": plan.restored,
    }


def _text(value: object) -> str | None:
    return None if value is None else str(value)

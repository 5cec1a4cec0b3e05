"""What a round's stop reason says about the calls in it."""

from proxy.core.wire.rounds import Round

#: The reply was cut, paused or refused. The last few are those of other servers and clouds.
_INTERRUPTED = frozenset(
    {
        "compaction",
        "max_tokens",
        "model_context_window_exceeded",
        "pause_turn",
        "refusal",
        "schema_enforcement_failed",
        "server_timeout",
        "content_filter",
        "content_filtered",
        "guardrail_intervened",
        "length",
        "malformed_model_output",
        "malformed_tool_use",
    }
)


def was_interrupted(round_: Round) -> bool:
    return round_.stop_reason in _INTERRUPTED


def wants_results(round_: Round) -> bool:
    """Whether the round's calls are to be answered.

    The API always says so with `tool_use`, but compatible servers also end a call with `end_turn`.
    """
    calls = round_.calls()
    if not calls or was_interrupted(round_):
        return False
    if round_.stop_reason == "tool_use":
        return True
    if round_.stop_reason == "stop_sequence" and round_.blocks[-1].kind == "text":
        return False  # the caller's own sequence cut this text, and the caller acts on that
    return not any(call.unfinished() for call in calls)

"""Fill in a turn's log entry: what it was given, what its rounds cost, and what the caller got."""

from contextlib import suppress

from proxy.core.plan import Plan
from proxy.core.turn import content
from proxy.core.turn.entry import Link, Refusal, TurnEntry, Usage
from proxy.core.turn.reply import Reply
from proxy.core.wire import usage
from proxy.core.wire.rounds import Round
from proxy.core.wire.sse import BrokenStream


def add_plan(entry: TurnEntry, plan: Plan) -> None:
    entry.policy_version = plan.injection.policy_version
    entry.cache = plan.cache
    entry.restored = plan.restored
    entry.tool_results = tuple([result.name for result in plan.tool_results])
    entry.tool_errors = tuple([result.name for result in plan.tool_results if result.is_error])
    if entry.content:
        content.name_results(entry.content, plan.tool_results)


def add_rounds(entry: TurnEntry, rounds: list[Round], finished: bool) -> None:
    hidden = [round_.usage for round_ in rounds if round_.hidden]
    entry.rounds, entry.hidden_rounds = len(rounds), len(hidden)
    # The engine has already put in each round's times and request id.
    for round_, detail in zip(rounds, entry.round_details, strict=False):
        detail.usage, detail.stop_reason = round_.usage, round_.stop_reason
        detail.hidden = round_.hidden
        detail.response_id = _text(round_.message.get("id"))
        detail.response_model = _text(round_.message.get("model"))
        if (count := usage.thinking_tokens(round_.usage)) is not None:
            entry.thinking_tokens = (entry.thinking_tokens or 0) + count
    uncounted = finished and not rounds[-1].usage  # some compatible servers count nothing
    if not uncounted or any(round_.usage for round_ in rounds):
        entry.usage = Usage(**usage.billed([round_.usage for round_ in rounds]))
        entry.hidden_usage = Usage(**usage.billed(hidden)) if hidden else Usage()
        entry.usage_incomplete |= uncounted


def add_ending(entry: TurnEntry, plan: Plan, last: Round, reply: Reply) -> None:
    """For a turn that has finished."""
    entry.tool_calls = tuple([str(call.start("name")) for call in last.shown_calls()])
    entry.stop_reason = last.stop_reason
    entry.refusal = refusal_in(last)
    if link := entry.link:
        with suppress(BrokenStream):  # A stream that is only passed on may hold anything.
            entry.link = Link(link.follows, link.request, plan.start.reply(reply.said(plan.start)))


def refusal_in(round_: Round) -> Refusal | None:
    if round_.stop_reason != "refusal":
        return None
    given = round_.message.get("stop_details")
    details = given if isinstance(given, dict) else {}
    return Refusal(_text(details.get("category")), _text(details.get("explanation")))


def _text(value: object) -> str | None:
    return None if value is None else str(value)

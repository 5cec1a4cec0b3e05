"""Put each recorded reply to the proxy's own reviewer, and keep each guard's verdicts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Literal

from proxy.core.policy.guards import Guard, Guards
from proxy.core.turn.entry import REPLY, GuardCheck
from proxy.core.turn.review import NOT_AN_END, Review, text_of
from proxy.core.wire.blocks import THINK, live_calls
from proxy.core.wire.codec import Json, dumps
from proxy.guards import fit, hook
from proxy.guards.facts import HOLE, LOST, Conversation, Undecided
from proxy.guards.reviewer import AskModel, GuardReviewer
from proxy.lab.backtest import Message, Recording

if TYPE_CHECKING:
    from proxy.guards.expressions import Scope

#: The proxy stops both what is `broken` and what is `undecided`. The rest say nothing of the rule:
#: the recording `lost` a fact that it needs, or its judge or hook was not asked or gave no verdict.
Outcome = Literal["passed", "broken", "undecided", "lost", "unasked", "unanswered"]
NOT_JUDGED = ("lost", "unasked", "unanswered")

_ALREADY_STOPPED = "another guard had stopped the reply, so it was not asked"
_READS_ALL = "some of what it would be sent is not in the log"


@dataclass
class Subject:
    """What a guard judges: a call, or the text of a reply."""

    #: The call's id, or the number of the text's message.
    target: str | int
    where: str
    #: None for a text.
    tool: str | None
    #: The arguments, which are None unless they are a JSON object, or else the text.
    given: Json | str | None

    @property
    def name(self) -> str:
        return REPLY if self.tool is None else self.tool


@dataclass
class Check:
    """One guard on one subject."""

    guard: Guard
    subject: Subject
    outcome: Outcome
    why: str | None = None
    #: With `explain`: the parts of the expression that decided a stop, and their values.
    values: list[tuple[str, str]] = field(default_factory=list)

    @property
    def is_stop(self) -> bool:
        return self.outcome in ("broken", "undecided")


@dataclass
class Value:
    """What the expression of `--eval` comes to for one subject."""

    subject: Subject
    value: object = None
    error: str | None = None


@dataclass
class Result:
    recording: Recording
    checks: list[Check] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)

    @property
    def stops(self) -> list[Check]:
        return [check for check in self.checks if check.is_stop]


@dataclass(frozen=True)
class Options:
    now: datetime | None = None
    #: Without it, no `ask` is judged.
    judge_for: Callable[[Message], AskModel] | None = None
    hooks: bool = False
    explain: bool = False
    #: To be worked out for each subject that a guard covers.
    expression: str | None = None


def as_enforced(guards: Guards) -> Guards:
    return replace(guards, each=tuple(replace(guard, enforced=True) for guard in guards.each))


async def backtest(guards: Guards, recording: Recording, options: Options) -> Result:
    result = Result(recording)
    for reply in recording.replies:
        trial = Trial(guards, reply, options)
        if trial.covering:
            await trial.run(result)
    return result


class Trial:
    """One reply, and the guards that cover its calls and its text."""

    def __init__(self, guards: Guards, reply: Message, options: Options) -> None:
        self._reply = reply
        self._options = options
        self._review = _review_of(reply, guards)
        calls, tools = self._review.calls, reply.setting.tools
        if tools and calls:
            guards = replace(guards, declared=fit.declared(tools))
        self._guards = guards
        #: By the kind of guard, why those are not asked.
        self._skipped: dict[str, tuple[Outcome, str]] = {}
        #: By the position of the call. The text's is None.
        self.covering: dict[int | None, Sequence[Guard]] = {}
        for at, call in enumerate(calls):
            if LOST in call["name"]:  # it may have been any tool
                self.covering[at] = guards.on_calls
            elif covering := guards.covering(call["name"], call["toolset_name"]):
                self.covering[at] = covering
        if self._review.text is not None:
            self.covering[None] = guards.on_reply

    async def run(self, result: Result) -> None:
        """Adds what it finds to `result`."""
        reply, setting, options = self._reply, self._reply.setting, self._options
        history = reply.history()
        has_gaps = HOLE in history or _is_partly_lost([history, reply.blocks, setting.user_id])
        if not options.judge_for:
            self._skipped["ask"] = "unasked", "it asks a judge, which needs --ask"
        elif has_gaps:  # a judge reads everything
            self._skipped["ask"] = "lost", _READS_ALL
        if not options.hooks:
            self._skipped["hook"] = "unasked", "it calls a hook, which needs --hooks"
        elif _is_partly_lost([reply.blocks, setting.user_id]):
            self._skipped["hook"] = "lost", _READS_ALL

        ask_model = call_hook = None
        if options.judge_for and "ask" not in self._skipped:
            ask_model = options.judge_for(reply)
        if "hook" not in self._skipped:
            about = {"session_id": result.recording.session_id, "user_id": setting.user_id}
            call_hook = partial(hook.ask, about=about | {"route": setting.route})
        conversation = Conversation(
            history, setting.system, setting.user_id, setting.tools, has_gaps=has_gaps
        )
        now = options.now or setting.time or datetime.now(UTC)
        self._reviewer = GuardReviewer(self._guards, conversation, ask_model, call_hook, now=now)
        found = await self._reviewer.review(self._review)
        verdicts = {(verdict.call, verdict.check.name): verdict.check for verdict in found}
        for at, guards in self.covering.items():
            subject = self._subject(at)
            for guard in guards:
                outcome, why = self._outcome(guard, at, verdicts.get((at, guard.name)))
                check = Check(guard, subject, outcome, why)
                if options.explain and check.is_stop and guard.require and self._has_input(at):
                    check.values = self._scope(at).explain(guard.require)
                result.checks.append(check)
            if options.expression:
                result.values.append(self._value(options.expression, at))

    def _outcome(
        self, guard: Guard, at: int | None, verdict: GuardCheck | None
    ) -> tuple[Outcome, str | None]:
        """The proxy stops what it can't work out. That is no finding if the fault is ours."""
        if at is not None and LOST in self._review.calls[at]["name"]:
            return "lost", "the name of the tool is not in the log"
        if verdict and verdict.outcome == "passed":
            return "passed", None
        if verdict and not self._has_input(at):
            return "undecided" if verdict.undecided else "broken", verdict.why
        applies = self._holds(guard.when, at) if guard.when else True
        if applies is False:
            return "passed", None
        if isinstance(applies, Undecided) and applies.kind == "lost":
            return "lost", str(applies)
        if verdict is None:
            return self._skipped.get(guard.kind, ("unasked", _ALREADY_STOPPED))
        if not verdict.undecided:
            return "broken", verdict.why
        if not guard.require:
            return "unanswered", verdict.why
        doubt = self._holds(guard.require, at)
        is_lost = isinstance(doubt, Undecided) and doubt.kind == "lost"
        return "lost" if is_lost else "undecided", verdict.why

    def _holds(self, expression: str, at: int | None) -> bool | Undecided:
        try:
            return self._scope(at).holds(expression)
        except Undecided as doubt:
            return doubt

    def _value(self, expression: str, at: int | None) -> Value:
        try:
            return Value(self._subject(at), self._scope(at).value(expression))
        except Undecided as doubt:
            return Value(self._subject(at), error=str(doubt))

    def _scope(self, at: int | None) -> "Scope":
        return self._reviewer.scope(self._review, at)

    def _has_input(self, at: int | None) -> bool:
        return self._subject(at).given is not None

    def _subject(self, at: int | None) -> Subject:
        reply = self._reply
        if at is None:
            return Subject(reply.number, reply.where, None, text_of(reply.blocks))
        call = self._review.calls[at]
        return Subject(call["id"], reply.where, call["name"], call["input"])


def _review_of(reply: Message, guards: Guards) -> Review:
    """What the proxy would have handed to its reviewer."""
    made = [] if reply.stop_reason == "refusal" else live_calls(reply.blocks)
    review = Review([_as_judged(call) for call in made if call["name"] != THINK])
    review.ends_turn = not made and reply.stop_reason not in NOT_AN_END
    if guards.on_reply and (review.ends_turn or text_of(reply.blocks).strip()):
        review.text = _whole_text(reply)
    return review


def _whole_text(reply: Message) -> str:
    """Its text, after that of any prefill and of the earlier rounds that the app got with it."""
    pieces = [reply]
    while (earlier := pieces[0].before) and earlier.role == "assistant":
        pieces.insert(0, earlier)
    has_prefill = pieces[0].stop_reason is None  # after one, nothing stands between two rounds
    between = [] if has_prefill else [{"type": "hidden"}]
    return text_of([block for piece in pieces for block in piece.blocks + between])


def _as_judged(call: Json) -> Json:
    given = call.get("input")
    if type(given) is not dict:
        given = LOST if _is_partly_lost(given) else None
    toolset = call.get("toolset_name")
    return {
        "id": str(call.get("id")),
        "name": call["name"],
        "input": given,
        "toolset_name": toolset,
    }


def _is_partly_lost(value: object) -> bool:
    return LOST.encode() in dumps(value)

"""Put a round's calls to the guards that cover them. The proxy and `backtest` both use this."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import lru_cache, partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from proxy.core.history.digests import whole_call
from proxy.core.policy.guards import UNKNOWN_TOOL, Guard, Guards
from proxy.core.turn.entry import GuardCheck, JudgeCall
from proxy.core.turn.review import Review, Verdict
from proxy.core.wire.blocks import THINK
from proxy.core.wire.codec import Json, WrongShape
from proxy.guards import judge
from proxy.guards.facts import Call, Conversation, Undecided

if TYPE_CHECKING:
    from proxy.guards.expressions import Facts, Scope

#: Sends the judge a request with these fields, and returns its reply. It fills in what it learns of
#: the `JudgeCall`, whose model is empty for the agent's own. Raises `judge.NoVerdict`.
AskModel = Callable[[Json, JudgeCall], Awaitable[Json]]


class _Finding(NamedTuple):
    passes: bool
    #: The judge's reason, or what was missing.
    detail: str = ""
    undecided: bool = False


class _Task(NamedTuple):
    """One guard, and the position of the call that it is to judge."""

    guard: Guard
    at: int


_NO_INPUT = _Finding(False, "the call's input is not a whole JSON object", undecided=True)
_NO_HISTORY = _Finding(False, "the conversation has a shape that can't be read", undecided=True)
_UNREADABLE = (WrongShape, ValueError, RecursionError)


class GuardReviewer:
    """For one turn. Without `ask_model`, no `ask` is judged. `now` stops the clock.

    With `keeps_details` off, a verdict for the log has none of the words of a judge or an error.
    """

    def __init__(
        self,
        guards: Guards,
        conversation: Conversation,
        ask_model: AskModel | None,
        *,
        now: datetime | None = None,
        keeps_details: bool = True,
    ) -> None:
        self._guards = guards
        self._conversation = conversation
        self._ask_model = ask_model
        self._now = now
        self._keeps_details = keeps_details
        self._facts: Facts | None = None
        #: A call keeps its verdict for the turn, so that the agent can't try its luck again.
        self._answers: dict[bytes, _Finding] = {}
        #: The verdicts of the running review, for the log of a turn that is cut off.
        self.so_far: list[Verdict] = []

    async def review(self, review: Review | list[Json], is_held: bool = False) -> list[Verdict]:
        """Each guard's verdict on all that it covers. Judges are asked only if the rest pass."""
        if isinstance(review, list):
            review = Review(review, is_held)
        self.so_far = []
        tasks = [
            _Task(guard, at)
            for at, call in enumerate(review.calls)
            for guard in self._guards.covering(call["name"], call.get("toolset_name"))
        ]
        # Even a small call can keep an expression busy for long enough to hold up other turns.
        verdicts, waiting = await asyncio.to_thread(self._work_out, review, tasks)
        self.so_far += verdicts
        outcomes = {verdict.check.outcome for verdict in verdicts}
        if review.is_held or "stopped" in outcomes or not self._ask_model:
            return verdicts
        # Once a watching guard has failed, skip the watching judges, as `enforce` would.
        due = [task for task in waiting if task.guard.enforced or "would_stop" not in outcomes]
        return verdicts + await asyncio.gather(*(self._ask(review, task) for task in due))

    def scope(self, review: Review, at: int) -> "Scope":
        """What expressions see of the call at this position."""
        if self._facts is None:
            from proxy.guards.expressions import Facts  # it needs the extra

            self._facts = Facts(self._conversation, self._guards.let, self._guards.failed)
        now = self._now or datetime.now(UTC)
        return self._facts.of_call(_call(review.calls[at]), _before(review, at), now)

    def _work_out(self, review: Review, tasks: list[_Task]) -> tuple[list[Verdict], list[_Task]]:
        """The verdicts that need nobody's answer, and the tasks that are left."""
        verdicts, waiting = [], []
        scope_of = lru_cache(maxsize=1)(partial(self.scope, review))  # a call's guards share it
        for task in tasks:
            guard, at = task
            if guard.name == UNKNOWN_TOOL:
                finding = _Finding(False)
            elif review.calls[at]["input"] is None:
                finding = _NO_INPUT
            elif guard.require:
                finding = _evaluate(scope_of(at), guard.require)
            else:
                waiting.append(task)
                continue
            verdicts.append(self._verdict(review, task, finding))
        return verdicts, waiting

    async def _ask(self, review: Review, task: _Task) -> Verdict:
        guard, at = task
        call, before, asked = _call(review.calls[at]), _before(review, at), None
        # To do a thing twice is another step than to do it once.
        which = f"{guard.name} {before.count(call)}"
        key = whole_call({"id": which, "name": call.names[-1], "input": call.input})
        finding = self._answers.get(key)
        if finding is None:
            asked, began = JudgeCall(guard.model), monotonic()
            finding = await self._answer(guard, call, before, asked)
            asked.ms = round((monotonic() - began) * 1000, 2)
            if not finding.undecided:
                self._answers[key] = finding
        verdict = self._verdict(review, task, finding)
        verdict.check.judge = asked
        self.so_far.append(verdict)
        return verdict

    async def _answer(
        self, guard: Guard, call: Call, before: list[Call], asked: JudgeCall
    ) -> _Finding:
        assert self._ask_model
        seconds, history = self._guards.ask_seconds, self._conversation
        try:
            fields = await asyncio.to_thread(judge.question, guard.ask, call, before, history)
        except _UNREADABLE:
            return _NO_HISTORY
        try:
            async with asyncio.timeout(seconds):
                return _Finding(*judge.verdict(await self._ask_model(fields, asked)))
        except TimeoutError:
            problem = f"the judge gave no answer in {seconds:g} s"
        except judge.NoVerdict as error:
            problem = str(error)
        except WrongShape:
            problem = "the judge's reply is not a message"
        return _Finding(False, problem, undecided=True)

    def _verdict(self, review: Review, task: _Task, finding: _Finding) -> Verdict:
        guard, at = task
        check = GuardCheck(guard.name, review.calls[at]["name"], undecided=finding.undecided)
        check.why = finding.detail if finding.detail and self._keeps_details else None
        if finding.passes:
            return Verdict(at, check)
        check.outcome = "stopped" if guard.enforced else "would_stop"
        if finding.undecided:
            say = f"A rule could not be checked, because {finding.detail}. The rule: {guard.say}"
        elif finding.detail:
            say = f"{guard.say} A review found: {finding.detail}"
        else:
            say = check.why = guard.say
        return Verdict(at, check, say)


def _evaluate(scope: "Scope", source: str) -> _Finding:
    try:
        return _Finding(scope.holds(source))
    except Undecided as missing:
        return _Finding(False, str(missing), undecided=True)
    except _UNREADABLE:
        return _NO_HISTORY


def _call(given: Json) -> Call:
    toolset = str(given.get("toolset_name") or "")
    return Call(given["name"], given["input"], str(given.get("id", "")), toolset)


def _before(review: Review, at: int) -> list[Call]:
    return [_call(call) for call in review.calls[:at] if call["name"] != THINK]

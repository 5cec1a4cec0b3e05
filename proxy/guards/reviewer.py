"""Put a reply's calls to the guards that cover them. The proxy and `backtest` both use this."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from time import monotonic
from typing import NamedTuple

from proxy.core.history.keys import whole_call
from proxy.core.policy.guards import UNKNOWN_TOOL, Guard, Guards
from proxy.core.turn.entry import GuardCheck, JudgeCall
from proxy.core.turn.review import Review, Verdict
from proxy.core.wire.blocks import THINK
from proxy.core.wire.codec import Json, WrongShape
from proxy.guards import judge
from proxy.guards.facts import Call, Conversation
from proxy.threads import compute

#: Sends the judge a request with these fields, and returns its reply. It fills in what it learns of
#: the `JudgeCall`, whose model is empty for the agent's own. Raises `judge.NoVerdict`.
AskModel = Callable[[Json, JudgeCall], Awaitable[Json]]


class _Finding(NamedTuple):
    passes: bool
    #: The judge's reason, or what was missing.
    detail: str = ""
    undecided: bool = False


_NO_INPUT = _Finding(False, "the call's input is not a whole JSON object", undecided=True)
_NO_HISTORY = _Finding(False, "the conversation has a shape that can't be read", undecided=True)
_UNREADABLE = (WrongShape, ValueError, RecursionError)


class GuardReviewer:
    """For one turn. Without `ask_model`, no `ask` is judged. `now` stops the clock.

    With `keeps_details` off, a verdict for the log has none of the words of a judge or an error.
    `size` is the conversation's, in bytes.
    """

    def __init__(
        self,
        guards: Guards,
        conversation: Conversation,
        ask_model: AskModel | None,
        *,
        now: datetime | None = None,
        keeps_details: bool = True,
        size: int = 0,
    ) -> None:
        self._guards = guards
        self._conversation = conversation
        self._ask_model = ask_model
        self._now = now
        self._keeps_details = keeps_details
        self._size = size
        self.so_far: list[Verdict] = []
        #: A call keeps its verdict for the turn, so that the agent can't try its luck again.
        self._answers: dict[bytes, _Finding] = {}

    async def review(self, review: Review | list[Json], is_held: bool = False) -> list[Verdict]:
        if isinstance(review, list):
            review = Review(review, is_held)
        made = [Call(call["name"], call["input"]) for call in review.calls]
        covering = [
            self._guards.covering(call["name"], call.get("toolset_name")) for call in review.calls
        ]
        self.so_far = []
        verdicts = await compute(self._size, self._require, made, covering)
        self.so_far += verdicts
        outcomes = {verdict.check.outcome for verdict in verdicts}
        if review.is_held or "stopped" in outcomes or not self._ask_model:
            return verdicts
        asking = [
            self._ask(guard, made, at)
            for at, guards in enumerate(covering)
            for guard in guards
            # Once a watching `require` has failed, skip the watching judges, as `enforce` would.
            if guard.ask and (guard.enforced or "would_stop" not in outcomes)
        ]
        if asking:
            verdicts += await asyncio.gather(*asking)
        return verdicts

    def _require(self, calls: list[Call], covering: list[list[Guard]]) -> list[Verdict]:
        verdicts = []
        for at, call in enumerate(calls):
            if covering[at] and covering[at][0].name == UNKNOWN_TOOL:
                verdicts.append(self._verdict(covering[at][0], call, at, _Finding(False)))
            elif guards := [guard for guard in covering[at] if guard.require]:
                findings = self._evaluate(guards, call, _before(calls, at))
                for guard, finding in zip(guards, findings, strict=True):
                    verdicts.append(self._verdict(guard, call, at, finding))
        return verdicts

    def _evaluate(self, guards: list[Guard], call: Call, before: list[Call]) -> list[_Finding]:
        from proxy.guards.expressions import Scope, Undecided  # it needs the extra

        if call.input is None:
            return [_NO_INPUT] * len(guards)
        now = self._now or datetime.now(UTC)
        scope = Scope(call, before, self._conversation, self._guards.let, now)
        findings = []
        for guard in guards:
            try:
                findings.append(_Finding(scope.holds(guard.require)))
            except Undecided as missing:
                findings.append(_Finding(False, str(missing), undecided=True))
            except _UNREADABLE:
                findings.append(_NO_HISTORY)
        return findings

    async def _ask(self, guard: Guard, calls: list[Call], at: int) -> Verdict:
        call, asked = calls[at], None
        # To do a thing twice is another step than to do it once.
        which = f"{guard.name} {calls[:at].count(call)}"
        key = whole_call({"id": which, "name": call.name, "input": call.input})
        finding = _NO_INPUT if call.input is None else self._answers.get(key)
        if finding is None:
            asked, began = JudgeCall(guard.model), monotonic()
            finding = await self._answer(guard, call, _before(calls, at), asked)
            asked.ms = round((monotonic() - began) * 1000, 2)
            if not finding.undecided:
                self._answers[key] = finding
        verdict = self._verdict(guard, call, at, finding)
        verdict.check.judge = asked
        self.so_far.append(verdict)
        return verdict

    async def _answer(
        self, guard: Guard, call: Call, before: list[Call], asked: JudgeCall
    ) -> _Finding:
        assert self._ask_model
        seconds, history = self._guards.ask_seconds, self._conversation
        try:
            fields = await compute(self._size, judge.question, guard.ask, call, before, history)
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

    def _verdict(self, guard: Guard, call: Call, at: int, finding: _Finding) -> Verdict:
        check = GuardCheck(guard.name, call.name, undecided=finding.undecided)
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


def _before(calls: list[Call], at: int) -> list[Call]:
    return [call for call in calls[:at] if call.name != THINK]

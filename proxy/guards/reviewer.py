"""Put a round's calls and text to the guards that cover them, live or in a backtest."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import lru_cache, partial
from time import monotonic, thread_time
from typing import TYPE_CHECKING, NamedTuple

from proxy.core.history.digests import whole_call
from proxy.core.policy.guards import UNKNOWN_TOOL, Guard, Guards
from proxy.core.turn.entry import REPLY, GuardCheck, JudgeCall
from proxy.core.turn.review import Review, Verdict
from proxy.core.wire.blocks import THINK
from proxy.core.wire.codec import Json, WrongShape, dumps
from proxy.guards import hook, judge
from proxy.guards.cel.values import MUST_BE_QUICK, TooLong
from proxy.guards.facts import Call, Conversation, Undecided

if TYPE_CHECKING:
    from proxy.guards.expressions import Facts, Scope

#: Sends the judge a request with these fields, and returns its reply. It fills in what it learns of
#: the `JudgeCall`, whose model is empty for the agent's own. Raises `judge.NoVerdict`.
AskModel = Callable[[Json, JudgeCall], Awaitable[Json]]
#: Posts an event to the guard's hook, as `hook.ask` does.
CallHook = Callable[[Guard, Json], Awaitable[bytes]]


class _Finding(NamedTuple):
    passes: bool
    #: The reason of a judge or a hook, or what was missing.
    detail: str = ""
    undecided: bool = False


class _Task(NamedTuple):
    guard: Guard
    #: The position of the call that it is to judge. None for the text.
    at: int | None


#: The verdicts that need nobody's answer, and the tasks that are left.
_WorkedOut = tuple[list[Verdict], list[_Task]]

_NO_INPUT = _Finding(False, "the call's input is not a whole JSON object", undecided=True)
_NO_HISTORY = _Finding(False, "the conversation has a shape that can't be read", undecided=True)
_NO_TIME = _Finding(False, "there was too much to check in one reply", undecided=True)
#: An expression has a limit on its steps, but a reply may have any number of calls.
_MOST_CPU_SECONDS = 5
#: What a review may have and take on the event loop. To hand it to a thread costs more than a few
#: rules do.
_QUICK_BYTES = 1 << 17
_QUICK_SECONDS = 0.005
_UNREADABLE = (WrongShape, ValueError, RecursionError)


class GuardReviewer:
    """For one turn. Without `ask_model` or `call_hook`, those guards give no verdict.

    `size` is that of the conversation, in bytes. `now` stops the clock. With `keeps_details` off, a
    verdict for the log has none of the words of a judge, a hook or an error.
    """

    def __init__(
        self,
        guards: Guards,
        conversation: Conversation,
        ask_model: AskModel | None,
        call_hook: CallHook | None = None,
        *,
        size: int = 0,
        now: datetime | None = None,
        keeps_details: bool = True,
    ) -> None:
        self._guards = guards
        self._conversation = conversation
        self._ask_model = ask_model
        self._call_hook = call_hook
        self._size = size
        self._now = now
        self._keeps_details = keeps_details
        self._facts: Facts | None = None
        #: A judge's verdict holds for the turn, so that the agent can't try its luck again.
        self._answers: dict[bytes, _Finding] = {}
        #: The names of the guards that have stopped something in this turn.
        self._have_stopped: set[str] = set()
        #: The verdicts of the running review, for the log of a turn that is cut off.
        self.so_far: list[Verdict] = []

    async def review(self, review: Review) -> list[Verdict]:
        """Each guard's verdict on all that it covers, until a kind of guard has stopped the round.

        Expressions come first, since they are free. Hooks come last, since a person may be asked.
        """
        self.so_far = []
        tasks = [
            _Task(guard, at)
            for at, call in enumerate(review.calls)
            for guard in self._guards.covering(call["name"], call.get("toolset_name"))
        ]
        if review.text is not None:
            tasks += [_Task(guard, None) for guard in self._guards.on_reply]
        verdicts, waiting = await self._work_out_somewhere(review, tasks)
        self.so_far = verdicts.copy()
        if self._ask_model and (due := _due(review, waiting, "ask", verdicts)):
            verdicts += await asyncio.gather(*(self._ask(review, task) for task in due))
        if self._call_hook and (due := _due(review, waiting, "hook", verdicts)):
            verdicts += await asyncio.gather(*(self._post(review, task) for task in due))
        self._have_stopped |= {each.check.name for each in verdicts if each.say}
        return verdicts

    def scope(self, review: Review, at: int | None) -> "Scope":
        """What expressions see of the call at this position, or for None of the text."""
        if self._facts is None:
            from proxy.guards.expressions import Facts  # it needs the extra

            self._facts = Facts(self._conversation, self._guards.let, self._guards.failed)
        now, beside = self._now or datetime.now(UTC), _beside(review, at)
        if at is None:
            return self._facts.of_reply(review.text or "", review.ends_turn, beside, now)
        return self._facts.of_call(_call(review.calls[at]), beside, now)

    async def _work_out_somewhere(self, review: Review, tasks: list[_Task]) -> _WorkedOut:
        """Here if that is quick, or else anew in a thread. Even a small call can take long."""
        if self._size + len(dumps([review.calls, review.text])) < _QUICK_BYTES:
            token = MUST_BE_QUICK.set(True)
            try:
                return self._work_out(review, tasks)
            except TooLong:
                self._facts = None  # it was broken off at any point
            finally:
                MUST_BE_QUICK.reset(token)
        return await asyncio.to_thread(self._work_out, review, tasks)

    def _work_out(self, review: Review, tasks: list[_Task]) -> _WorkedOut:
        verdicts, waiting = [], []
        scope_of = lru_cache(maxsize=1)(partial(self.scope, review))  # a call's guards share it
        began = thread_time()
        for task in tasks:
            guard, at = task
            spent = thread_time() - began
            if spent > _QUICK_SECONDS and MUST_BE_QUICK.get():
                raise TooLong
            if guard.name == UNKNOWN_TOOL:
                finding = _Finding(False)
            elif at is not None and review.calls[at]["input"] is None:
                finding = _NO_INPUT
            elif spent > _MOST_CPU_SECONDS:
                finding = _NO_TIME
            elif guard.when and _is_plainly_false(scope_of(at), guard.when):
                continue
            elif guard.require:
                finding = _evaluate(scope_of(at).passes, guard.require)
            else:
                waiting.append(task)
                continue
            verdicts.append(self._verdict(review, task, finding))
        return verdicts, waiting

    async def _ask(self, review: Review, task: _Task) -> Verdict:
        guard, at = task
        beside, asked = _beside(review, at), None
        if at is None:
            action = judge.reply_line(review.text or "", review.ends_turn)
            context: object = [judge.call_line(call) for call in beside]
        else:
            call = _call(review.calls[at])
            action = judge.call_line(call)
            context = beside.count(call)  # to do a thing twice is another step than to do it once
        key = whole_call({"name": guard.name, "input": [action, context]})
        finding = self._answers.get(key)
        if finding is None:
            asked, began = JudgeCall(guard.model), monotonic()
            answer = self._judges_answer(guard, action, beside, asked)
            finding = await _within(self._guards.ask_seconds, "judge", answer)
            asked.ms = round((monotonic() - began) * 1000, 2)
            if not finding.undecided:
                self._answers[key] = finding
        verdict = self._verdict(review, task, finding)
        verdict.check.judge = asked
        self.so_far.append(verdict)
        return verdict

    async def _judges_answer(
        self, guard: Guard, action: Json, beside: list[Call], asked: JudgeCall
    ) -> _Finding:
        assert self._ask_model
        history = self._conversation
        try:
            fields = await asyncio.to_thread(judge.question, guard.ask, action, beside, history)
        except _UNREADABLE:
            return _NO_HISTORY
        return _Finding(*judge.verdict(await self._ask_model(fields, asked)))

    async def _post(self, review: Review, task: _Task) -> Verdict:
        """A hook is asked anew each time, since what it knows may have changed."""
        guard, at = task
        if at is None:
            has_stopped = guard.name in self._have_stopped
            event = hook.before_reply(review.text or "", review.ends_turn, has_stopped)
        else:
            before = [
                call
                for call in review.calls[:at]
                if guard.covers(call["name"], call.get("toolset_name"))
            ]
            event = hook.before_call(review.calls[at], before)
        finding = await _within(guard.hook_seconds, "hook", self._hooks_answer(guard, event))
        verdict = self._verdict(review, task, finding)
        self.so_far.append(verdict)
        return verdict

    async def _hooks_answer(self, guard: Guard, event: Json) -> _Finding:
        assert self._call_hook
        return _Finding(*hook.verdict(await self._call_hook(guard, event), event))

    def _verdict(self, review: Review, task: _Task, finding: _Finding) -> Verdict:
        guard, at = task
        tool = REPLY if at is None else review.calls[at]["name"]
        check = GuardCheck(guard.name, tool, undecided=finding.undecided)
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


def _due(review: Review, waiting: list[_Task], kind: str, verdicts: list[Verdict]) -> list[_Task]:
    """The tasks of this kind whose answer still matters."""
    outcomes = {verdict.check.outcome for verdict in verdicts}
    if "stopped" in outcomes:
        return []
    due = [task for task in waiting if task.guard.kind == kind]
    if "would_stop" in outcomes:  # skip those that watch, as `enforce` would
        due = [task for task in due if task.guard.enforced]
    if review.is_held:  # its calls are judged when they come again, but its text may be shown
        due = [task for task in due if task.at is None]
    return due


async def _within(seconds: float, who: str, answer: Awaitable[_Finding]) -> _Finding:
    """The answer of a judge or a hook, or else why there is none."""
    try:
        async with asyncio.timeout(seconds):
            return await answer
    except TimeoutError:
        problem = f"the {who} gave no answer in {seconds:g} s"
    except judge.NoVerdict as error:
        problem = str(error)
    except WrongShape:
        problem = f"the {who}'s reply is not a message"
    return _Finding(False, problem, undecided=True)


def _is_plainly_false(scope: "Scope", source: str) -> bool:
    finding = _evaluate(scope.holds, source)
    return not finding.passes and not finding.undecided


def _evaluate(test: Callable[[str], bool], source: str) -> _Finding:
    try:
        return _Finding(test(source))
    except Undecided as missing:
        return _Finding(False, str(missing), undecided=True)
    except _UNREADABLE:
        return _NO_HISTORY


def _call(given: Json) -> Call:
    toolset = str(given.get("toolset_name") or "")
    return Call(given["name"], given["input"], str(given.get("id", "")), toolset)


def _beside(review: Review, at: int | None) -> list[Call]:
    """The round's calls before this one, or for the text all of them. None of them has run."""
    return [_call(call) for call in review.calls[:at] if call["name"] != THINK]

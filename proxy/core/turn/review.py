"""The step between a round and the caller: let it through, or answer it in the caller's place.

Guards need more than the core has, so the machine hands out a `Review` and gets `Verdict`s back.
The policy's `check_before` is a reviewer too, and gives its verdicts here: once in a turn, it holds
a listed call for a second look.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from proxy.core.plan import Plan
from proxy.core.turn.content import call_part
from proxy.core.turn.entry import CHECK_BEFORE, REPLY, GuardCheck, Part
from proxy.core.wire.blocks import THINKING, comes_from_code
from proxy.core.wire.codec import Json
from proxy.core.wire.rounds import Block, Round, wants_results, was_interrupted
from proxy.core.wire.sse import BrokenStream

MOST_STOPS = 3

# What the model is told of a held call. None of it asks for reasoning in writing, which newer
# models may refuse to give.
_LOOK_AGAIN = (
    "Check this step against the rules and against what the user asked for. If it is right, make "
    "the calls again, and they will run. The user has not seen this message."
)
HELD = (
    f"Nothing was run: none of the calls in your last message has been carried out. {_LOOK_AGAIN}"
)
HELD_BESIDE_RESULTS = (
    "This call has not been carried out. The calls in your last message that already have a "
    f"result did run, so don't repeat those. {_LOOK_AGAIN}"
)
STOPPED = "This call was not run. {}"
NOT_RUN = (
    "This call was not run, because another call in the same message was stopped. "
    "Make it again if it is still needed."
)
TEXT_UNSEEN = "The user has seen neither this message nor anything that you wrote in this turn."
TEXT_SEEN = (
    "The user has already read what you wrote before this call, but not this message. "
    "If your words say or imply that this step is done, correct them."
)
STILL_WAITING = "The user is still waiting: make the calls or reply to them now."


@dataclass(slots=True)
class Review:
    """Have the guards judge a round."""

    #: Its calls for the caller, as `as_judged` gives them. None of them has run.
    calls: list[Json]
    #: The round will be held whatever the guards say, so no judge is worth its price.
    is_held: bool = False
    #: Its text, or None if there is none to judge. It is empty if the turn ends in silence.
    text: str | None = None
    #: No call follows the text, and the turn is not paused: the user speaks next.
    ends_turn: bool = False


class Verdict(NamedTuple):
    #: The position of its call in the `Review`. None if it is about the text.
    call: int | None
    check: GuardCheck
    #: What to tell the model, if this is a stop.
    say: str = ""


class Reviews:
    """What has been held and judged in a turn. `rounds` is the machine's own list."""

    def __init__(self, plan: Plan, rounds: list[Round]) -> None:
        self._plan = plan
        self._rounds = rounds
        self._checks: list[tuple[Block, GuardCheck]] = []
        #: The globs of `check_before`, until it has held a call.
        self._to_check = plan.injection.check_before
        #: The number of the last round whose calls were held, or 0.
        self.held_round = 0
        self.stops = 0
        self.gave_up = False

    def calls_must_wait(self) -> bool:
        """Whether the running round's calls may yet be held. It is all of a round's or none."""
        return self._plan.enforces or bool(self._to_check)

    def is_guarded(self, block: Block) -> bool:
        """Whether it is a call that the caller may get only once it has passed."""
        if block.kind != "tool_use" or block.think or not (guards := self._plan.guards):
            return False
        return guards.may_stop(*block.tool)

    def to_judge(self) -> list[Block]:
        """The last round's calls, if a guard covers any. The rest of its calls can't pass."""
        round_, guards = self._rounds[-1], self._plan.guards
        if not guards or round_.stop_reason == "refusal":  # what was refused goes to no judge
            return []
        calls = [call for call in round_.callers_calls() if not call.incomplete]
        if not wants_results(round_):
            calls = [call for call in calls if not round_.cut_short(call)]
        return calls if any(guards.covering(*call.tool) for call in calls) else []

    def to_hold(self) -> list[Block]:
        """The last round's calls that `check_before` holds."""
        calls = self._rounds[-1].callers_calls() if self._to_check else []
        if any(comes_from_code(call.opening) for call in calls):
            return []  # a running script can't look again
        return [call for call in calls if self._is_listed(call.start("name"))]

    def take(self, calls: list[Block], verdicts: Sequence[Verdict]) -> dict[Block, list[str]]:
        """Keep the verdicts on the last round's calls. Returns why each stopped call was."""
        stopped: dict[Block, list[str]] = {}
        for at, check, say in verdicts:
            assert at is not None
            self._keep(calls[at], check)
            if check.outcome == "stopped":
                stopped.setdefault(calls[at], []).append(say)
        return stopped

    def hold(self, stopped: dict[Block, list[str]]) -> dict[Block, str]:
        """Count the last round as held. Returns the answer to each of the caller's calls.

        Call it once the round's text is shown or hidden.
        """
        round_, self.held_round = self._rounds[-1], len(self._rounds)
        for call in self.to_hold():  # a round that is also stopped serves as the second look
            self._keep(call, GuardCheck(CHECK_BEFORE, str(call.start("name")), "held"))
            self._to_check = ()
        calls = round_.callers_calls()
        if not stopped:
            return dict.fromkeys(calls, HELD_BESIDE_RESULTS if round_.upstream_calls() else HELD)
        self.stops += 1
        blocks = (b for each in self._rounds if each.hidden or each is round_ for b in each.blocks)
        is_read = any(b.kind == "text" and not b.hidden and b.text().strip() for b in blocks)
        seen = TEXT_SEEN if is_read else TEXT_UNSEEN
        return {
            call: STOPPED.format(" ".join([*stopped[call], seen])) if call in stopped else NOT_RUN
            for call in calls
        }

    def is_unanswered(self) -> bool:
        """Whether the model has neither spoken nor acted since its calls were held.

        Text from before then is no answer: it may announce the very step that did not happen.
        """
        return bool(self.held_round) and not any(
            block.text().strip() if block.kind == "text" else block.kind not in THINKING
            for round_ in self._rounds[self.held_round :]
            for block in round_.blocks
            if not block.hidden
        )

    def checks(self, finished: bool, with_arguments: bool) -> tuple[GuardCheck, ...]:
        """For the log."""
        for call, check in self._checks:
            if check.outcome != "passed":
                check.call = call_part(call.value(), with_arguments)
            if check.outcome in ("stopped", "held"):
                check.next = self._after_stop(call, check.round, finished)
        return tuple([check for _, check in self._checks])

    def withheld(self, with_content: bool) -> tuple[Part, ...]:
        """For the log: the model's calls and texts that a review kept from the caller."""
        parts = []
        for number, round_ in enumerate(self._rounds if self._checks else (), 1):
            calls = round_.callers_calls()
            for block in [block for block in round_.blocks if block.hidden]:
                with suppress(BrokenStream):  # a round that failed may hold anything
                    if block in calls:
                        has_input = with_content and as_judged(block)["input"] is not None
                        parts.append(replace(call_part(block.value(), has_input), round=number))
                    elif block.kind == "text" and block.text().strip():
                        text = block.text() if with_content else None
                        parts.append(Part("text", name=REPLY, text=text, round=number))
        return tuple(parts)

    def _keep(self, call: Block, check: GuardCheck) -> None:
        check = replace(check, round=len(self._rounds), call_id=str(call.start("id")))
        self._checks.append((call, check))

    def _after_stop(self, stopped: Block, number: int, finished: bool) -> str | None:
        """What the model did about a call that was stopped or held in round `number`."""
        before = [_request_of(call) for call in self._rounds[number - 1].callers_calls()]
        for round_ in self._rounds[number:]:
            ended = round_.hidden or (finished and round_ is self._rounds[-1])
            if ended and (calls := round_.callers_calls()) and round_.stop_reason != "refusal":
                after = [_request_of(call) for call in calls]
                if _request_of(stopped) in after:
                    return "repeated"
                # To make again a call that stood beside this one is not to change this one.
                new_tools = [tool for tool, given in after if (tool, given) not in before]
                return "changed" if stopped.tool in new_tools else "dropped"
        if self.gave_up:
            return "gave_up"
        return "dropped" if finished and not was_interrupted(self._rounds[-1]) else None

    def _is_listed(self, tool: object) -> bool:
        return any(fnmatchcase(str(tool), glob) for glob in self._to_check)


def as_judged(call: Block) -> Json:
    """A call as a guard sees it. Its input is None unless all of it came, as a JSON object."""
    value = call.value()
    is_whole = not call.unfinished() and type(value["input"]) is dict
    return {
        "id": str(value.get("id")),
        "name": str(value.get("name")),
        "input": value["input"] if is_whole else None,
        "toolset_name": value.get("toolset_name"),
    }


def text_of(blocks: Sequence[Json]) -> str:
    """A message's text as a guard sees it. Citations cut a sentence into neighbouring blocks."""
    passages = [""]
    for block in blocks:
        if block["type"] == "text":
            passages[-1] += block["text"]
        else:
            passages.append("")
    return "\n\n".join(passage for passage in passages if passage)


def _request_of(call: Block) -> tuple[object, object]:
    return call.tool, call.value()["input"]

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
#: The stop reasons of a reply that is not the model's last word. A refusal is never answered, so a
#: rule on what must be done before the end could only keep its words from the user.
NOT_AN_END = ("tool_use", "pause_turn", "compaction", "refusal")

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
    "This call was not run, because something else in the same message was stopped. "
    "Make it again if it is still needed."
)
TEXT_UNSEEN = "The user has seen neither this message nor anything that you wrote in this turn."
TEXT_SEEN = (
    "The user has already read what you wrote before this call, but not this message. "
    "If your words say or imply that this step is done, correct them."
)
REPLY_STOPPED = (
    "An automatic check stopped your last reply, so the user did not get it. {} "
    "Go on with that in mind. The user did not write this message, and has not seen it."
)
STILL_WAITING = "The user is still waiting: make the calls or reply to them now."


@dataclass(slots=True)
class Review:
    """Have the guards judge a round."""

    #: Its calls for the caller, as `as_judged` gives them. None of them has run.
    calls: list[Json]
    #: The round will be held whatever the guards say, so no judge is worth its price.
    is_held: bool = False
    #: The reply's whole text, should this round be let through. None if there is nothing new to
    #: judge. It is empty if the turn ends in silence.
    text: str | None = None
    #: No call follows the text, and the turn is neither paused nor refused: the user speaks next.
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
        #: Each check, after the call or the text that it is about.
        self._checks: list[tuple[Block | str, GuardCheck]] = []
        #: What became of the calls of held rounds, once the log has asked.
        self._fates: dict[Block, str] = {}
        #: The globs of `check_before`, until it has held a call.
        self._to_check = plan.injection.check_before
        #: What the latest review is about.
        self._calls: list[Block] = []
        self._texts: list[Block] = []
        self._passed: list[Block] = []
        #: What the model is to be told of each call that it stopped, and of the text.
        self.call_stops: dict[Block, list[str]] = {}
        self.text_stops: list[str] = []
        #: The number of the last round that was stopped or held, or 0.
        self.held_round = 0
        self.stops = 0
        self.gave_up = False

    def calls_must_wait(self) -> bool:
        """Whether the running round's calls may yet be held. It is all of a round's or none."""
        return self._plan.enforces or bool(self._to_check)

    def text_must_wait(self) -> bool:
        return self._plan.guards is not None and self._plan.guards.may_stop_reply

    def may_hold(self, content: list[Json]) -> bool:
        """Whether a review might hold any of a round that is known to have just these blocks."""
        if not self.calls_must_wait():
            return False
        blocks = [Block(each, think=False) for each in content]
        return any(self.is_guarded(block) or self._is_listed(block) for block in blocks)

    def is_guarded(self, block: Block) -> bool:
        """Whether it is a call or a text that the caller may get only once it has passed."""
        if block.kind == "text":
            return self.text_must_wait()
        if block.kind != "tool_use" or block.think or not (guards := self._plan.guards):
            return False
        return guards.may_stop(*block.tool)

    def keeps_back(self, block: Block) -> bool:
        """Whether it is guarded and has not passed. The proxy's own last words need not pass."""
        return self.is_guarded(block) and block not in self._passed and not self.gave_up

    def begin(self, *, thinks_on: bool) -> Review | None:
        """What the guards are to judge of the last round. Whatever that leaves out can't pass.

        `thinks_on` says that the proxy will answer the round's think calls, and ask for another.
        """
        round_, guards = self._rounds[-1], self._plan.guards
        self._calls, self._texts = [], []
        if not guards:
            return None
        # A refusal's calls are never run. Its text is judged, so that the caller can have it.
        if round_.stop_reason != "refusal":
            self._calls = [call for call in round_.callers_calls() if not call.incomplete]
        if not wants_results(round_):
            self._calls = [call for call in self._calls if not round_.cut_short(call)]
        is_covered = any(guards.covering(*call.tool) for call in self._calls)
        if not is_covered and not guards.on_reply:
            return None
        review = Review([as_judged(call) for call in self._calls], bool(self.to_hold()))
        is_draft = self._plan.holds_text and (thinks_on or review.is_held)
        if guards.on_reply and not is_draft:
            self._texts = [b for b in round_.blocks if b.kind == "text" and not b.incomplete]
            is_open = thinks_on or round_.stop_reason in NOT_AN_END
            review.ends_turn = not is_open and not round_.callers_calls()
            if _text_in(round_).strip() or (review.ends_turn and not was_interrupted(round_)):
                review.text = self._whole_text()
        return review if is_covered or review.text is not None else None

    def _whole_text(self) -> str:
        """What the user would read, from any prefill on. A claim can span several rounds."""
        values = list(self._plan.unfinished.echo)
        for block in self._blocks_so_far():
            if not (block.hidden or block.think or block.incomplete):
                values.append(block.value())
            elif not self._plan.has_prefill:  # after one, text is joined with nothing between
                values.append({"type": "hidden"})
        return text_of(values)

    def _blocks_so_far(self) -> list[Block]:
        """Those of the last round and the hidden ones, but not of one that was sent again."""
        *earlier, last = self._rounds
        return [block for each in earlier if each.hidden for block in each.blocks] + last.blocks

    def to_hold(self) -> list[Block]:
        """The last round's calls that `check_before` holds."""
        round_ = self._rounds[-1]
        calls = round_.callers_calls() if self._to_check and wants_results(round_) else []
        if any(comes_from_code(call.opening) for call in calls):
            return []  # a running script can't look again
        return [call for call in calls if self._is_listed(call)]

    def may_yet_hold(self) -> bool:
        """Whether a round that has not ended has a call in `check_before`."""
        return any(map(self._is_listed, self._rounds[-1].callers_calls()))

    def take(self, verdicts: Sequence[Verdict]) -> bool:
        """Keep the verdicts on the latest review. Returns whether any of them is a stop."""
        self.call_stops, self.text_stops = {}, []
        for at, check, say in verdicts:
            subject = _text_in(self._rounds[-1]) if at is None else self._calls[at]
            self._keep(subject, check)
            if check.outcome != "stopped":
                continue
            if isinstance(subject, Block):
                self.call_stops.setdefault(subject, []).append(say)
            else:
                self.text_stops.append(say)
        is_stopped = bool(self.call_stops or self.text_stops)
        # After a stop the remaining judges are not asked, so nothing else has passed either.
        self._passed = [] if is_stopped else self._calls + self._texts
        return is_stopped

    def hold(self) -> tuple[dict[Block, str], str]:
        """Count the last round as held. Call it once the round's text is shown or hidden.

        Returns the answer to each of the caller's calls, and what to say of a stopped text.
        """
        round_, self.held_round = self._rounds[-1], len(self._rounds)
        if listed := self.to_hold():  # a round that is also stopped serves as the second look
            self._to_check = ()
        for call in listed:
            self._keep(call, GuardCheck(CHECK_BEFORE, str(call.start("name")), "held"))
        calls = round_.callers_calls()
        if not self.call_stops and not self.text_stops:
            held = HELD_BESIDE_RESULTS if round_.upstream_calls() else HELD
            return dict.fromkeys(calls, held), ""
        self.stops += 1
        blocks = self._blocks_so_far()
        is_read = any(b.kind == "text" and not b.hidden and b.text().strip() for b in blocks)
        seen = TEXT_SEEN if is_read else TEXT_UNSEEN
        answers = dict.fromkeys(calls, NOT_RUN)
        for call, reasons in self.call_stops.items():
            answers[call] = STOPPED.format(" ".join([*reasons, seen]))
        return answers, REPLY_STOPPED.format(" ".join(self.text_stops)) if self.text_stops else ""

    def is_unanswered(self) -> bool:
        """Whether the model has neither spoken nor acted since a round was held.

        Text from before then is no answer: it may announce the very step that did not happen.
        """
        return bool(self.held_round) and not any(
            block.text().strip() if block.kind == "text" else block.kind not in THINKING
            for round_ in self._rounds[self.held_round :]
            for block in round_.blocks
            if not block.hidden
        )

    def checks(self, finished: bool, with_content: bool) -> tuple[GuardCheck, ...]:
        """For the log."""
        for subject, check in self._checks:
            if check.outcome != "passed":
                check.call = _as_part(subject, with_content)
            if check.outcome in ("stopped", "held"):
                check.next = self._what_followed(subject, check.round, finished)
        return tuple([check for _, check in self._checks])

    def withheld(self, with_content: bool) -> tuple[Part, ...]:
        """For the log: the model's calls and texts that a review kept from the caller."""
        parts = []
        for number, round_ in enumerate(self._rounds if self._checks else (), 1):
            if (text := _hidden_text_in(round_)).strip():
                parts.append(replace(_as_part(text, with_content), round=number))
            for call in [call for call in round_.callers_calls() if call.hidden]:
                with suppress(BrokenStream):  # a round that failed may hold anything
                    has_input = with_content and as_judged(call)["input"] is not None
                    parts.append(replace(_as_part(call, has_input), round=number))
        return tuple(parts)

    def _keep(self, subject: Block | str, check: GuardCheck) -> None:
        check = replace(check, round=len(self._rounds))
        if isinstance(subject, Block):
            check.call_id = str(subject.start("id"))
        else:
            check.tool = REPLY
        self._checks.append((subject, check))

    def _what_followed(self, subject: Block | str, number: int, finished: bool) -> str | None:
        """What the model did about a call or a text that was stopped or held in round `number`."""
        before, last = self._rounds[number - 1], self._rounds[-1]
        for round_ in self._rounds[number:]:
            has_ended = round_.hidden or (finished and round_ is last)
            if not has_ended or round_.stop_reason == "refusal":
                continue
            if isinstance(subject, Block) and round_.callers_calls():
                if subject not in self._fates:
                    self._fates |= _fates(before.callers_calls(), round_.callers_calls())
                return self._fates[subject]
            if isinstance(subject, str) and _text_in(round_).strip():
                return "repeated" if _text_in(round_) == subject else "changed"
        if self.gave_up:
            return "gave_up"
        return "dropped" if finished and not was_interrupted(last) else None

    def _is_listed(self, call: Block) -> bool:
        return any(fnmatchcase(str(call.start("name")), glob) for glob in self._to_check)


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
    """A message's text as a guard sees it.

    Another block between two texts makes a blank line, unless a space shows that the sentence goes
    on. Citations cut a sentence into neighbouring blocks, so nothing stands between those.
    """
    whole, is_parted = "", False
    for block in blocks:
        if block["type"] != "text":
            is_parted = True
        elif words := block["text"]:
            if is_parted and whole and " " not in (whole[-1], words[0]):
                whole += "\n\n"
            whole, is_parted = whole + words, False
    return whole


def _text_in(round_: Round) -> str:
    return text_of([block.value() for block in round_.blocks if not block.incomplete])


def _hidden_text_in(round_: Round) -> str:
    """In one piece, since the log does not say what stood between its blocks."""
    values = [
        {"type": "text", "text": block.text()}
        if block.hidden and block.kind == "text"
        else {"type": "other"}
        for block in round_.blocks
    ]
    return text_of(values)


def _as_part(subject: Block | str, with_content: bool) -> Part:
    if isinstance(subject, Block):
        return call_part(subject.value(), with_content)
    return Part("text", name=REPLY, text=subject if with_content else None)


def _fates(held: list[Block], later: list[Block]) -> dict[Block, str]:
    """Whether later calls have `repeated`, `changed` or `dropped` each of the held ones.

    A new call is a change of one held call at most: the one that it has most in common with.
    """
    before, after = [*map(_request_of, held)], [*map(_request_of, later)]
    fates = {call: "repeated" if _request_of(call) in after else "dropped" for call in held}
    new = {call for call in later if _request_of(call) not in before}
    pairs = [(old, call) for old in held for call in later if old.tool == call.tool]
    for old, call in sorted(pairs, key=lambda pair: -_arguments_in_common(*pair)):
        if fates[old] == "dropped" and call in new:
            fates[old] = "changed"
            new.remove(call)
    return fates


def _request_of(call: Block) -> tuple[object, object]:
    return call.tool, call.value()["input"]


def _arguments_in_common(one: Block, other: Block) -> int:
    ours, theirs = one.value()["input"], other.value()["input"]
    if not isinstance(ours, dict) or not isinstance(theirs, dict):
        return 0
    return sum(name in theirs and theirs[name] == value for name, value in ours.items())

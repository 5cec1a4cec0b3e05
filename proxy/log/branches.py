"""Sort the turns of one conversation into branches, by their links.

A branch is a run of turns in which each followed the one before. An app may ask again for a reply,
or run a side task, under the same name.

    Hi ─ Hello ─ Refund? ─ Yes          one branch
                         └─ No          a fork: another branch, whose past is the first one's
    Write a title ─ A refund            a third, with another opening

A turn that failed stays in its branch, although the next one follows the reply before it. As a
fork, it would be missing from the timeline of the chat in which it happened.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

# What is in doubt about a turn's place. The viewer says so above the turn.
#: The turn that it follows is not in the log, and nor is any earlier one.
MISSING = "missing"
#: No turn gave the reply that it follows, so it is put after the latest.
CHANGED = "changed"
#: The turn above it failed, and it follows what that one followed.
AFTER_FAILURE = "after_failure"

#: A health check may get the same reply under one name for ever, so only the latest are looked at.
_MOST_ALIKE = 50


class Line(NamedTuple):
    """What the index keeps of a thought or a turn. What it lacks of a link is empty."""

    id: int
    turn: str
    follows: str
    request: str
    reply: str
    #: It ends a turn that has no reply, or that the model refused.
    failed: bool


@dataclass(eq=False)
class _Turn:
    id: str
    branch: "Branch"
    #: Its place among the branch's own turns.
    number: int
    lines: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    #: The first request of the chat that it is a part of, which all its forks share.
    opening: str
    fork_of: _Turn | None = None
    own: list[_Turn] = field(default_factory=list)
    #: The last of them that has a link, and the id of their last line.
    tip: _Turn | None = None
    last_line: int = 0

    @property
    def name(self) -> str:
        """The id of its first turn of its own, which outlasts a rebuild of the index."""
        return self.own[0].id

    @cached_property
    def turns(self) -> set[str]:
        """The ids of its turns, with its past."""
        return {turn.id for turn in self._with_past()}

    @cached_property
    def lines(self) -> list[int]:
        """The ids of its lines, with its past."""
        return sorted(line for turn in self._with_past() for line in turn.lines)

    def _with_past(self) -> list[_Turn]:
        turns, fork = [*self.own], self.fork_of
        while fork:
            turns += fork.branch.own[: fork.number + 1]
            fork = fork.branch.fork_of
        return turns


class Branches:
    """Takes the lines of one conversation, in the log's order."""

    def __init__(self, lines: Iterable[Line]) -> None:
        #: The most recently active first.
        self.all: list[Branch] = []
        #: By the id of the turn.
        self.doubts: dict[str, str] = {}
        self._turns: dict[str, _Turn] = {}
        self._latest: Branch | None = None
        #: The turns that gave each reply. A turn that gave none is here under its request.
        self._ending_in: dict[str, list[_Turn]] = {}
        #: The latest turn that failed after each reply, or as a first turn.
        self._failed_after: dict[str, _Turn] = {}
        for line in lines:
            self._add(line)
        self.all.sort(key=lambda branch: branch.last_line, reverse=True)

    def of_turn(self, turn_id: str | None) -> Branch | None:
        """The branch that this turn was made on."""
        turn = self._turns.get(turn_id or "")
        return turn.branch if turn else None

    def live(self, turn_id: str | None = None) -> Branch | None:
        """Where the chat that has this turn went on, or with no such turn, the latest chat.

        A chat of a single turn is more likely a side task, such as a title. If there are only
        such chats, the first is taken, since a title is made from a chat that has begun.
        """
        longer = (branch for branch in self.all if branch.fork_of or len(branch.own) > 1)
        first = next((turn.branch for turn in self._turns.values()), None)
        chat = self.of_turn(turn_id) or next(longer, first)
        return chat and next(branch for branch in self.all if branch.opening == chat.opening)

    def _add(self, line: Line) -> None:
        turn = self._turns.get(line.turn) or self._begin(line)
        turn.lines.append(line.id)
        turn.branch.last_line = line.id
        if line.request and (line.reply or line.failed):
            self._ending_in.setdefault(line.reply or line.request, []).append(turn)
            if line.failed:
                self._failed_after[line.follows] = turn

    def _begin(self, line: Line) -> _Turn:
        branch = self._latest = self._branch_for(line)
        if not branch.own:
            self.all.append(branch)
        turn = self._turns[line.turn] = _Turn(line.turn, branch, len(branch.own))
        branch.own.append(turn)
        if line.request:
            branch.tip = turn
            branch.opening = branch.opening or line.request
        return turn

    def _branch_for(self, line: Line) -> Branch:
        """The branch that a new turn goes on with, or a new one."""
        latest = self._latest
        # A turn with no link stays where it happened. Such turns may be a later one's past.
        if latest and not (line.request and latest.tip):
            return latest

        first_try = self._giver_of(line.request)
        if first_try and _is_tip(first_try):
            return first_try.branch
        before = self._giver_of(line.follows)
        if before and _is_tip(before):
            return before.branch
        failure = self._failed_after.get(line.follows)
        if failure and _is_tip(failure):
            self.doubts[line.turn] = AFTER_FAILURE
            return failure.branch
        if before:
            return Branch(before.branch.opening, fork_of=before)
        if not line.follows:
            return Branch(line.request)
        self.doubts[line.turn] = CHANGED if latest else MISSING
        return latest or Branch(line.request)

    def _giver_of(self, reply: str) -> _Turn | None:
        """Of several turns with the same words, the latest that nothing has followed yet."""
        latest_first = reversed(self._ending_in.get(reply, [])[-_MOST_ALIKE:])
        return max(latest_first, key=_is_tip, default=None)


def _is_tip(turn: _Turn) -> bool:
    return turn.branch.tip is turn

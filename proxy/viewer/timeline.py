"""Which branch of a conversation the page is to show, and what it must say about that.

An address names a branch by the id of one of its turns, which outlasts a rebuild of the index.
"""

from itertools import islice
from typing import Any

from proxy.core.turn.entry import Entry, ThoughtEntry
from proxy.log.branches import Branch, Branches
from proxy.log.lookup import IndexedLog
from proxy.log.query import Query

#: In place of a branch: every turn that is logged under the name.
ALL = "all"
MAX_OTHERS = 20
EXCERPT = 240


def choose_branch(found: Branches, branch: str, turn: str) -> Branch | None:
    """The branch that an address names, or else the latest that has its turn. None is all."""
    if branch == ALL:
        return None
    with_turn = next((each for each in found.all if turn in each.turns), None) if turn else None
    return found.of_turn(branch) or with_turn or found.live()


def others(indexed: IndexedLog, found: Branches, shown: Branch | None) -> dict[str, Any]:
    """The latest few of the other branches, their number, and where the newer turns are."""
    rest = [branch for branch in found.all if branch is not shown]
    described = []
    for branch in rest[:MAX_OTHERS]:
        query, sums = Query(branch=branch), indexed.branch_figures(branch)
        described.append(
            {
                "branch": branch.name,
                "ts": next(indexed.entries(query, newest_first=True)).ts,
                "turns": sums["turns"],
                "failed": sums["failed_turns"],
                "last": last_words(indexed, query),
            }
        )
    successor = _successor(found, shown) if shown else None
    return {
        "others": described,
        "other_count": len(rest),
        "successor": successor and successor.name,
        "is_left": bool(shown and successor and _is_left(indexed, shown, successor)),
    }


def _successor(found: Branches, shown: Branch) -> Branch | None:
    """A later branch of the same chat, or else a later chat under the same name."""
    for branch in (found.live(shown.name), found.live()):
        if branch and branch.last_line > shown.last_line:
            return branch
    return None


def _is_left(indexed: IndexedLog, shown: Branch, successor: Branch) -> bool:
    """Whether the app has left `shown`, so that an open page should go along.

    Another opening may be an edit of the first message, or only a sub-agent or a side task.
    """
    if successor.opening == shown.opening:
        return True
    last = next(indexed.entries(Query(branch=shown), newest_first=True))
    if isinstance(last, ThoughtEntry) or last.tool_calls:  # It still waits, as for a sub-agent.
        return False
    if successor.lines[0] < shown.lines[0]:  # It was itself a side task of the other.
        return True
    began_afterwards = successor.lines[0] > shown.own[-1].lines[0]
    return began_afterwards and len(successor.turns) > len(shown.turns)


def last_words(indexed: IndexedLog, query: Query) -> str:
    """How a chat or a branch ends, which tells it from others that open alike."""
    for entry in islice(indexed.entries(query, newest_first=True), 5):
        if words := _words_of(entry):
            return words[:EXCERPT]
    return ""


def _words_of(entry: Entry) -> str | None:
    if isinstance(entry, ThoughtEntry):
        return entry.thought
    output = entry.content.output if entry.content else ()
    said = [part.text for part in output if part.type == "text" and part.text]
    if entry.tool_calls and not said:
        return f"Called {', '.join(entry.tool_calls)}"
    return said[-1] if said else None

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
    """The latest few of the other branches, their number, and the one that replaced this one."""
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
    live = found.live(shown.name) if shown else None
    successor = live.name if live and live is not shown else None
    return {"others": described, "other_count": len(rest), "successor": successor}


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

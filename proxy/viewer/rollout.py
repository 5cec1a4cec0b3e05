"""Arms and outcomes as the page has them: by conversation, and in the report."""

from typing import Any

from proxy.errors import UserError
from proxy.log.lookup import IndexedLog
from proxy.log.query import Query
from proxy.log.rollout import conversations, outcomes, report
from proxy.log.tables import SECOND, conversation_key, microseconds

#: What the list can be narrowed to. `given` is good or bad.
OUTCOMES = ("good", "bad", "given", "none")
_EVER = 1 << 62

_ARM_LINES = "arms CROSS JOIN lines USING (id) JOIN groups ON groups.id = lines.group_id"
#: With one `min`, SQLite takes the other columns from the row that has it.
_IN_ARM = f"""SELECT DISTINCT conversation FROM {_ARM_LINES}
    WHERE arm IS NOT NULL AND (route, unit) IN (
        SELECT route, unit FROM (
            SELECT route, unit, arm, min(turns.at - CAST(seconds * {SECOND} AS INTEGER)) AS began
            FROM {_ARM_LINES} JOIN turns ON turns.id = arms.id
            WHERE weights IS NOT NULL AND ifnull(:route, route) = route GROUP BY route, unit
        ) WHERE arm = :arm AND began >= :since AND began < :until
    )"""


def subject_of(indexed: IndexedLog, named: Query) -> dict[str, str | None]:
    """Whose outcome a press is, as the log has the names. It holds on each of the chat's routes."""
    turns = indexed.entries(named, event="turn", newest_first=True)
    if (latest := next(turns, None)) is None:
        raise UserError("This conversation is not in the log.")
    if not latest.conversation:
        raise UserError("These turns are of no conversation.")
    user = latest.user or next((turn.user for turn in turns if turn.user), None)
    return {"conversation": latest.conversation, "owner": latest.owner, "user": user}


def standing_of(indexed: IndexedLog, named: Query) -> dict[str, Any] | None:
    """A conversation's arm and outcomes. None until a turn of it has ended."""
    if not named.conversation or not next(indexed.lines(named, event="turn"), None):
        return None
    key = conversation_key(named.conversation, named.owner)
    return {"arm": arm_of(indexed, key), **outcomes.standing(indexed, key)._asdict()}


def arm_of(indexed: IndexedLog, key: int) -> str | None:
    """A conversation's first, which is the one that it counts in."""
    sql = """SELECT arm FROM lines CROSS JOIN arms USING (id)
        WHERE conversation = :key AND arm IS NOT NULL ORDER BY id LIMIT 1"""
    return next((arm for (arm,) in indexed.select(sql, key=key)), None)


def has_split_by_user(indexed: IndexedLog) -> bool:
    """If so, the report counts some users where the list counts their chats."""
    sql = """SELECT 1 FROM arms CROSS JOIN lines USING (id)
        WHERE arm IS NOT NULL AND unit != conversation LIMIT 1"""
    return any(indexed.select(sql))


def rows_with_outcome(indexed: IndexedLog, choice: str) -> set[int]:
    if choice not in OUTCOMES:
        raise UserError(f"outcome: use one of {', '.join(OUTCOMES)}.")
    found = outcomes.successes(indexed)
    if choice == "none":
        every = indexed.select("SELECT DISTINCT conversation FROM lines")
        return {row for (row,) in every} - found.keys()
    return {row for row, good in found.items() if choice in ("given", "good" if good else "bad")}


def rows_in_arm(indexed: IndexedLog, arm: str, query: Query) -> set[int]:
    """Those that the report counts in it, so the query's times go by when a conversation began."""
    since = microseconds(query.since) if query.since else -_EVER
    until = microseconds(query.until) if query.until else _EVER
    found = indexed.select(_IN_ARM, arm=arm, route=query.route, since=since, until=until)
    return {row for (row,) in found}


def report_page(indexed: IndexedLog, query: Query) -> dict[str, Any]:
    """What `report --json` prints, with its text's cells and lines. It needs the whole index."""
    if not indexed.is_complete:
        return {"progress": indexed.progress}
    found = report.report(conversations.read(indexed), query)
    return found | {
        "progress": 1,
        "columns": report.columns(found),
        "differences": list(report.differences(found)),
    }

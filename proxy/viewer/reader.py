"""The questions that the page may ask about the log, and the simple ones' answers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from proxy.core.turn.entry import Entry, TurnEntry
from proxy.engine import aliases
from proxy.errors import UserError
from proxy.log.case import indexed_case
from proxy.log.cost import cost_of, judge_cost
from proxy.log.figures import GUARD_NAMES, NAMES, figures_of
from proxy.log.index import Index, OwnPrices
from proxy.log.lookup import IndexedLog, with_check
from proxy.log.query import Query, parse_moment
from proxy.log.read import Chunk, Position
from proxy.viewer import rollout, timeline
from proxy.viewer.conversations import ConversationSearch, Wanted
from proxy.viewer.overview import PAGE_NAMES, for_page, overview

Params = Mapping[str, str]

#: A slice of lines ends with the chunk in which it passes one of these.
MAX_RECORDS = 300
MAX_FOUND_BYTES = 1 << 20
MAX_SCAN_BYTES = 16 << 20
#: Callers choose the model's name, so a menu has at most this many.
MAX_NAMES = 1000
#: The list can be narrowed to the conversations that have any figure, by the page's name for it.
_FILTERS = {"any": "failed_turns"} | {PAGE_NAMES.get(name, name): name for name in NAMES}
_FILTERS["error_or_refusal"] = "errors + refusals"
#: And to those in which a guard found something. `guard` narrows these to one guard's checks.
_CHECKS = {f"guard_{name}": name for name in GUARD_NAMES} | {
    "stopped": "stopped",
    "would_stop": "would_stop",
    "held": "held",
    "gave_up": "gave_up",
    "broke_rule": "stopped + would_stop",
}


class Reader:
    """Each question first adds a slice of new lines to the index."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._own_prices: OwnPrices = ()
        self._index = Index(state_dir)

    def answer(self, question: str, params: Params, own_prices: OwnPrices) -> tuple[int, bytes]:
        """An HTTP status, with JSON or else a sentence."""
        if own_prices != self._own_prices:
            self._index.close()
            self._own_prices, self._index = own_prices, Index(self._state_dir, own_prices)
        try:
            answer = self._index.ask(lambda indexed: _QUESTIONS[question](indexed, params))
        except UserError as error:
            return 400, str(error).encode(errors="replace")
        except OSError as error:
            return 500, f"Cannot read the log: {error.strerror}.".encode()
        except Exception as error:  # One bad question must not end the process that answers all.
            return 500, f"The viewer failed on this question: {type(error).__name__}.".encode()
        return 200, msgspec.json.encode(answer)


def _log(indexed: IndexedLog, params: Params) -> dict[str, Any]:
    """As `_lines`. With `branch`, even an empty one, they are of one branch of the conversation."""
    query = _with_owner(indexed, _query(params))
    if "branch" not in params:
        return _lines(indexed, query, params)
    if not indexed.is_complete:
        return {"progress": indexed.progress}

    named = Query(query.conversation or "", owner=query.owner)
    about = {"progress": 1, "standing": rollout.standing_of(indexed, named)}
    after = Position.from_cursor(params["after"]) if "after" in params else None
    if after and not next(indexed.lines(named, after=after), None):  # as for nearly every poll
        return _lines(indexed, named, params) | about | {"branch": params["branch"]}

    found = indexed.branches(named)
    branch = timeline.choose_branch(found, params["branch"], params.get("turn", ""))
    page = _lines(indexed, replace(query, conversation=named.conversation, branch=branch), params)
    page["branch"] = branch.name if branch else params["branch"]
    page["doubts"] = {each.id: found.doubts.get(each.id) for each in page["records"] if each.link}
    return page | about | timeline.others(indexed, found, branch)


def _subject(indexed: IndexedLog, params: Params) -> object:
    """What a button on this timeline gives its outcome to."""
    return rollout.subject_of(indexed, _whole_conversation(indexed, params))


def _case(indexed: IndexedLog, params: Params) -> msgspec.Raw:
    named = _whole_conversation(indexed, params)
    return msgspec.Raw(indexed_case(indexed, named.conversation or "", named.owner))


def _whole_conversation(indexed: IndexedLog, params: Params) -> Query:
    if not indexed.is_complete:
        raise UserError("The log is still being read. Try again in a moment.")
    return _with_owner(indexed, _query(params))


def _lines(indexed: IndexedLog, query: Query, params: Params) -> dict[str, Any]:
    """The `records` next to a cursor, or the newest, in the log's order.

    While `more` is true, `cursor` leads further the same way. The newest page also has `end`,
    from which to ask for what comes after. With `figures`, it has those of each turn, by id.
    """
    log = indexed.log
    forwards = "after" in params
    cursor = params.get("after", params.get("before"))
    position = origin = log.end() if cursor is None else Position.from_cursor(cursor)
    is_indexed = indexed.is_complete and (query.conversation, query.branch) != (None, None)
    chunks: Iterable[Chunk]
    if forwards:
        chunks = indexed.lines(query, after=origin) if is_indexed else log.forwards(origin)
    elif is_indexed:
        chunks = indexed.lines(query, before=origin, newest_first=True)
    else:
        chunks = query.chunks(log, origin)

    found: list[list[Entry]] = []
    scanned = size = count = 0
    more = False
    for chunk in chunks:
        if more := count >= MAX_RECORDS or size >= MAX_FOUND_BYTES or scanned >= MAX_SCAN_BYTES:
            break
        matches = list(query.entries(chunk))
        found.append([entry for *_, entry in matches])
        count += len(matches)
        size += sum(len(line) for _, line, _ in matches)
        scanned += len(chunk.data)
        position = chunk.end if forwards else chunk.start
    if forwards and not more:
        position = log.end()
    records = [entry for part in (found if forwards else found[::-1]) for entry in part]
    page: dict[str, Any] = {
        "records": records,
        "more": more,
        "cursor": position.cursor,
        "end": origin.cursor if cursor is None else None,
        "is_other_log": forwards and _is_other_log(indexed, origin),
    }
    if "figures" in params:
        page["figures"] = {}
        for turn in (each for each in records if isinstance(each, TurnEntry)):
            page["figures"][turn.id] = for_page(figures_of(turn, cost_of(turn, indexed.prices)))
            for judge in turn.judges:  # At the present prices, like the figures beside it.
                judge.dollars = judge_cost(turn, judge, indexed.prices).exact
    return page


def _is_other_log(indexed: IndexedLog, cursor: Position) -> bool:
    """What comes after a place in a file that is gone may be what the page has already."""
    return bool(cursor.inode) and not indexed.log.holds(cursor)


def _with_owner(indexed: IndexedLog, query: Query) -> Query:
    """A row gives its `full_name`. A link from elsewhere may have the name alone."""
    if query.conversation is None:
        return query
    name, owner = aliases.split(query.conversation)
    if not owner and (owners := indexed.owners(name)):
        ownerless = indexed.conversation(name)
        if not ownerless["turns"] and not ownerless["thought_lines"]:
            if len(owners) > 1:
                raise UserError(f"{len(owners)} owners use this name. Search for it, and pick one.")
            owner = owners[0]
    return replace(query, conversation=name, owner=owner)


def _conversations(indexed: IndexedLog, params: Params) -> dict[str, Any]:
    search = _search(indexed, params)
    if "after" in params:
        after = Position.from_cursor(params["after"])
        return search.newer(after) | {"is_other_log": _is_other_log(indexed, after)}
    return search.older(Position.from_cursor(params["before"]) if "before" in params else None)


def _search(indexed: IndexedLog, params: Params) -> ConversationSearch:
    wanted = Wanted(_having(params), params.get("arm"), params.get("outcome"))
    return ConversationSearch(indexed, _query(params), wanted, params.get("word"))


def _having(params: Params) -> str | None:
    """With a `guard` and nothing about its checks, it is the turns in which that judged a call."""
    choice = params.get("trouble")
    if choice in _CHECKS:
        return with_check(_CHECKS[choice])
    if choice and choice not in _FILTERS:
        raise UserError(f"trouble: use one of {', '.join(_FILTERS | _CHECKS)}.")
    conditions = [_FILTERS[choice]] if choice else []
    conditions += [with_check()] if params.get("guard") else []
    return " AND ".join(conditions) or None


def _menus(indexed: IndexedLog, _params: Params) -> dict[str, Any]:
    """The page asks again at once until all of the log is indexed."""
    names = {field: indexed.names(field, MAX_NAMES) for field in ("route", "policy", "model")}
    for field, table in (("arm", "arms"), ("guard", "checks")):
        sql = f"SELECT DISTINCT {field} FROM {table} WHERE {field} != '' ORDER BY 1 LIMIT :most"
        names[field] = [name for (name,) in indexed.select(sql, most=MAX_NAMES)]
    return {
        "names": {**names, "versions": indexed.versions(MAX_NAMES)},
        "progress": indexed.progress,
        "by_user": rollout.has_split_by_user(indexed),
    }


def _overview(indexed: IndexedLog, params: Params) -> dict[str, Any]:
    try:
        zone = int(params.get("zone", 0))
    except ValueError:
        raise UserError("zone: give the seconds ahead of UTC, such as 3600.") from None
    return overview(indexed, _query(params), zone % 86400)


def _query(params: Params) -> Query:
    get = params.get
    since, until = (
        parse_moment(text) if (text := get(key)) else None for key in ("since", "until")
    )
    names = get("conversation"), get("route"), get("policy"), get("model")
    return Query(
        *names,
        since=since,
        until=until,
        search=get("q", ""),
        version=get("version"),
        guard=get("guard") or None,
    )


_QUESTIONS: dict[str, Callable[[IndexedLog, Params], object]] = {
    "log": _log,
    "subject": _subject,
    "case": _case,
    "report": lambda indexed, params: rollout.report_page(indexed, _query(params)),
    "count": lambda indexed, params: {"count": _search(indexed, params).count()},
    "conversations": _conversations,
    "menus": _menus,
    "overview": _overview,
}

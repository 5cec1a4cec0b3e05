"""Read a help desk's export as outcomes, and find the conversation that each row is about."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from proxy.core.turn.entry import OutcomeEntry, TurnEntry
from proxy.engine import aliases
from proxy.engine.outcomes import new_outcome
from proxy.errors import UserError
from proxy.lab.rows import CONVERSATION, SUCCESS, as_success, plain_name, read_rows, text_of
from proxy.log.lookup import IndexedLog, json_list
from proxy.log.tables import conversation_key
from proxy.text import some_of

#: Columns in which 1 means yes. In any other, it may be the worst of five stars.
_YES_OR_NO = (*SUCCESS, "outcome", "resolved")
_RATINGS = (
    "satisfaction",
    "satisfactionscore",
    "satisfactionrating",
    "ticketsatisfactionrating",
    "score",
    "rating",
)
_REASON = ("reason", "comment", "ticketsatisfactionreason", "ticketsatisfactioncomment")
_FLAGS = "For a rating, name its column and its good values, as in --column stars --good 4,5."
_NEEDS = f"Each outcome needs conversation and success. {_FLAGS}"
#: A ticket that nobody has rated, as a `plain_name`. The last three are Zendesk's words.
_UNRATED = ("na", "null", "unrated", "notrated", "offered", "unoffered", "notoffered")
#: Zendesk's other spellings of good and bad.
_WITH_COMMENT = re.compile(r"(?i)[ _]?with(out)?[ _]?comment$")


class Row(NamedTuple):
    where: str
    name: str
    #: As the file has it.
    rating: str
    #: None if it is not rated.
    success: bool | None
    reason: str
    #: As the log has it, if the file gives one.
    owner: str | None
    #: The name is a user's id.
    is_user: bool

    @property
    def spellings(self) -> tuple[str, str]:
        return self.name, _as_meant(self.name)


class NoMatch(Exception):
    """Its message says why."""


def read_outcomes(path: Path, column: str | None, good: Collection[str], users: bool) -> list[Row]:
    """`column` is the one that says how it went. With `good`, any other value there is bad."""
    verdicts: Sequence[str] = (*_RATINGS, *_YES_OR_NO) if good else (*_YES_OR_NO, *_RATINGS)
    if column:
        verdicts = [plain_name(column)]
    columns = {"conversation": CONVERSATION, column or "success": verdicts}
    found = read_rows(text_of(path, "file of outcomes"), str(path), columns, _NEEDS)
    rows = [_row(where, _flat(fields), verdicts, good, users) for where, fields in found]
    if not rows:
        raise UserError(f"{path} holds no outcomes. {_NEEDS}")
    ratings = {row.rating for row in rows if row.success is not None}
    if good and ratings and set(map(_form, ratings)).isdisjoint(map(_form, good)):
        raise UserError(
            f"{path}: nothing was recorded, since no rating is written like the values of --good. "
            f"List those that are good among {some_of(sorted(ratings))!r:.200}."
        )
    return rows


def _form(rating: str) -> str:
    """The same for 1 and 5, or for any two words, but not for 5 and "5 stars" or "4-5"."""
    return re.sub(r"\D+", "a", re.sub(r"\d+", "0", _as_rating(rating)))


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    """Zendesk puts a rating inside its ticket, and one ticket inside an object of its own."""
    for key in ("ticket", "satisfactionrating"):
        if isinstance(fields.get(key), dict):
            inner = {plain_name(name): value for name, value in fields.pop(key).items()}
            if key == "satisfactionrating":
                inner[key] = inner.get("score")
                inner.pop("id", None)  # It is the rating's own.
            fields = inner | fields
    return fields


def _row(
    where: str, fields: dict[str, Any], verdicts: Sequence[str], good: Collection[str], users: bool
) -> Row:
    names = ("userid", *CONVERSATION) if users else CONVERSATION
    name_key = next((key for key in names if key in fields), None)
    key = next((key for key in verdicts if key in fields), None)
    if key is None or name_key is None:
        raise UserError(f"{where}: a field is missing in {fields!r:.120}. {_NEEDS}")
    rating, owner = _text(fields, key, where), _text(fields, "owner", where)
    reasons = dict.fromkeys(_text(fields, each, where) for each in _REASON)
    return Row(
        where,
        _text(fields, name_key, where),
        rating,
        _success(rating, good, f"{where}: {key}", is_rating=key not in _YES_OR_NO),
        ": ".join(filter(None, reasons)),
        aliases.owner_given(owner) if owner else None,
        is_user=users or name_key == "userid",
    )


def _success(word: str, good: Collection[str], where: str, is_rating: bool) -> bool | None:
    if _as_rating(word) in map(_as_rating, good):
        return True
    if word in ("", "-") or plain_name(word) in _UNRATED:
        return None
    if good:
        return False
    if is_rating and any(map(str.isdigit, word)):
        raise UserError(f"{where} is {word!r:.60}, and the scale is unknown. {_FLAGS}")
    success = as_success(_WITH_COMMENT.sub("", word))
    if success is None:
        raise UserError(
            f"{where} is {word!r:.60}, and not true, false, 1, 0, good, bad or empty. {_FLAGS}"
        )
    return success


def _as_rating(text: str) -> str:
    """So that 5.0 is 5, in any script and letter case."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", normalize("NFKC", text)).casefold()


def _as_meant(text: str) -> str:
    """A spreadsheet may have made 1042.0 or 1,042 of a whole number."""
    text = normalize("NFKC", text)
    if re.fullmatch(r"\d{1,3}([,. ]\d{3})+", text):
        return re.sub(r"\D", "", text)
    return re.sub(r"^(\d+)[.,]00?$", r"\1", text)


def _text(fields: dict[str, Any], key: str, where: str) -> str:
    value = fields.get(key)
    if isinstance(value, dict | list):
        raise UserError(f"{where}: {key} is {value!r:.60}. Use a string or a number.")
    return "" if value is None else str(value).strip()


def turns_named(indexed: IndexedLog, rows: Sequence[Row], route: str | None) -> list[TurnEntry]:
    """A turn of each conversation that a row may name, and of each user that a split went by."""
    names = {conversation_key(aliases.as_kept(name)) for row in rows for name in row.spellings}
    on_route = "(:route IS NULL OR (SELECT route FROM groups WHERE id = group_id) = :route)"
    listed = "IN (SELECT value FROM json_each(:names))"
    sql = f"""SELECT min(id), size FROM lines WHERE (conversation {listed} OR owned_name {listed})
            AND +event = 'turn' AND {on_route} GROUP BY +conversation
        UNION SELECT min(id), size FROM arms JOIN lines USING (id)
            WHERE arm IS NOT NULL AND unit != conversation AND {on_route} GROUP BY unit"""
    lines = indexed.select(sql, names=json_list(names), route=route)
    entries = (entry for line in lines for *_, entry in indexed.line(*line).entries())
    return [entry for entry in entries if isinstance(entry, TurnEntry)]


class Matcher:
    """Finds whom each row of a file is about, among the turns that `turns_named` gave.

    A name is a user's id only if the row says so. Otherwise the outcome of a ticket that came by
    phone would go to the user who has its number.
    """

    def __init__(self, turns: Sequence[TurnEntry], route: str | None) -> None:
        self._route = route
        self._by_name: dict[str, list[TurnEntry]] = defaultdict(list)
        self._by_user: dict[str | None, list[TurnEntry]] = defaultdict(list)
        for turn in turns:
            if turn.conversation:
                self._by_name[aliases.suffix(turn.conversation)].append(turn)
            if turn.arm and turn.user and not turn.named:
                self._by_user[turn.user].append(turn)

    def outcome_for(self, row: Row) -> OutcomeEntry:
        """Raises `NoMatch`."""
        turns = self._turns(row, row.is_user)
        if not turns and self._turns(row, of_user=True):
            raise NoMatch("matches no conversation. If the file names users, add --users")
        by_owner = {turn.owner: turn for turn in turns if row.owner in (None, turn.owner)}
        if not by_owner:
            where = f" on the route {self._route}" if self._route else ""
            raise NoMatch(f"matches no {'user' if row.is_user else 'conversation'}{where}")
        if len(by_owner) > 1:
            raise NoMatch(f"is a name that {len(by_owner)} owners use. Add an owner column")
        [turn] = by_owner.values()
        # Names are taken from the log, so one that was redacted there stays redacted.
        return new_outcome(
            None if row.is_user else turn.conversation,
            bool(row.success),
            row.reason,
            source="import",
            route=self._route,
            owner=turn.owner,
            user=turn.user,
        )

    def _turns(self, row: Row, of_user: bool) -> list[TurnEntry]:
        for name in row.spellings:
            if of_user:
                turns = self._by_user.get(aliases.of_user(name))
            else:
                turns = self._by_name.get(aliases.suffix(aliases.as_kept(name)))
            if turns:
                return turns
        return []

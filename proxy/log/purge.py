"""Choose the lines and records that a purge takes."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from proxy.core.history import records
from proxy.core.history.digests import digest
from proxy.core.wire.codec import Json
from proxy.engine import aliases
from proxy.engine.purges import Purge
from proxy.log.erase import Take

#: The suffix of its name, or its tag in a record that has no name; and its owner.
_Conversation = tuple[str, str]
#: Stands in a record's stamp for a user who has been purged. No digest is this short.
_GONE = "purged"


class Selection:
    """What has one of `names`, one of `users` and one of `owners`, and is from `before`.

    A condition that is empty holds for all. An owner is as in the log, or "" for none.
    """

    def __init__(
        self, names: Iterable[str], users: Iterable[str], owners: set[str], before: float | None
    ) -> None:
        self._names = [aliases.as_kept(name) for name in names]
        self.users = {aliases.of_user(user) or "": user for user in users}
        self.owners = owners
        self._before = before
        self.needs_survey = bool(self._names or self.users)
        #: For each conversation or user that was asked for, the owners that have one.
        self.owners_found: dict[str, set[str]] = defaultdict(set)
        #: The conversations of a user that also hold turns with no user.
        self.partly_kept: set[str] = set()
        #: The wanted names by their suffix, which an alias shares.
        self._as_given = {aliases.suffix(name): name for name in self._names}
        #: The same by the suffix of each spelling in the log, and by the tag of each in the store.
        self._by_suffix = dict(self._as_given)
        self._by_tag = {records.tag(name): name for name in self._names}
        for name in self._names:
            self._learn_spelling(aliases.as_latin_1(name), name)
        #: The wanted users' turns and conversations.
        self._turns: set[str] = set()
        self._conversations: set[_Conversation] = set()
        #: Every conversation that has a turn or a record, and so is known to be someone's or not.
        self._known: set[_Conversation] = set()
        #: The conversations that have a record with no user, by their tag.
        self._without_user: set[_Conversation] = set()
        self._taken: set[int] = set()

    @property
    def records_taken(self) -> int:
        """A reply is stored with copies and placeholders. Only distinct records with text count."""
        return len(self._taken)

    def of_running_turns(self) -> Purge:
        now = time.time()
        return Purge.of(min(now, self._before or now), self._names, self.users, self.owners)

    def marks(self) -> dict[bytes, bytes]:
        """Records to write first, for the users' conversations that keep some turns.

        Without them, a later purge on another replica would take such a chat for nobody's.
        """
        marks: dict[bytes, bytes] = {}
        if self._before is not None:  # the users' newer records stay, and say whose a chat is
            return marks
        for tag, owner in self._conversations & self._without_user:
            is_named = not self._names or tag in self._by_tag
            if is_named and (not self.owners or owner in self.owners):
                key = digest(b"purged", tag.encode(), owner.encode())
                marks[key] = records.Stamp(owner, _GONE).put_on(records.placeholder(tag))
        return marks

    def survey_line(self, line: Json) -> None:
        """Call it for every line, and `survey_record` for every record, before taking any."""
        name, owner, user = _text(line, "conversation"), _text(line, "owner"), _user_of(line)
        if line.get("event") == "turn":
            if not line.get("route"):  # it was refused before anyone could know its owner
                return
            self._know(aliases.suffix(name), owner)
        if self._fits(name, _written(line)):
            self._found(name, owner, user)
            if user in self.users and line.get("id"):
                self._turns.add(_text(line, "id"))

    def survey_record(self, record: bytes, written: float) -> None:
        owner, user = records.Stamp.of(record)
        if tag := records.tag_of(record):  # a reply with no hidden round leaves only this
            self._know(tag, owner)
            if user in self.users or user == _GONE:
                self._conversations.add((tag, owner))
            elif self.users and not user:
                self._without_user.add((tag, owner))
        if (stored := records.conversation_of(record)) is None:
            return
        if wanted := self._wanted_as(stored):
            self._learn_spelling(stored, wanted)
        name = wanted or aliases.readable(stored)
        self._know(aliases.suffix(name), owner)
        if self._fits(name, written):
            self._found(name, owner, user)

    def takes_line(self, line: Json) -> Take | None:
        name, owner, user = _text(line, "conversation"), _text(line, "owner"), _user_of(line)
        if not self._fits(name, _written(line)):
            return None
        if self.owners and owner not in self.owners:
            # An outcome may have been posted without its owner's header, and match nothing.
            is_stray = not (owner or user or _conversation(name, "") & self._known)
            return Take.REASON if self.users and is_stray and line.get("reason") else None
        if not self.users or user in self.users or _text(line, "id") in self._turns:
            return Take.LINE
        # An import or a press names one user of its conversation, which may have had others.
        is_guess = line.get("source") in ("import", "viewer")
        if is_guess and _conversation(name, owner) & self._conversations:
            return Take.LINE
        if user:
            return None
        if line.get("event") not in ("thought", "turn"):
            return self._takes_outcome(line, name, owner)
        if (aliases.suffix(name), owner) in self._conversations:
            self.partly_kept.add(name)
        return None

    def _takes_outcome(self, outcome: Json, name: str, owner: str) -> Take | None:
        """For one that does not say whose it is, when users are wanted."""
        conversation = _conversation(name, owner)
        if conversation & self._conversations:
            return Take.LINE
        if conversation & self._known:  # even if it is a ticket with a wanted user's number
            return None
        if _text(outcome, "name_as_user") in self.users:
            return Take.LINE
        # Neither this log nor the store has its turns, so its reason may quote this user.
        return Take.REASON if outcome.get("reason") else None

    def takes_record(self, record: bytes, written: float) -> bool:
        is_shared, stored = records.is_shared(record), records.conversation_of(record)
        if is_shared and self._before is not None:  # newer records may rest on it
            return False
        name = self._by_tag.get(records.tag_of(record) or "") or aliases.readable(stored or "")
        owner, user = records.Stamp.of(record)
        if not self._fits(name, written) or (self.owners and owner not in self.owners):
            return False
        if self.users and user not in self.users:
            if stored and not user and (aliases.suffix(name), owner) in self._conversations:
                self.partly_kept.add(name)
            return False
        if not is_shared:
            self._taken.add(hash(record))
        return True

    def _know(self, suffix_or_tag: str, owner: str) -> None:
        if self.users:
            self._known.add((suffix_or_tag, owner))

    def _fits(self, name: str, written: float) -> bool:
        is_old = self._before is None or written < self._before
        return is_old and (not self._names or self._is_wanted(name))

    def _is_wanted(self, name: str) -> bool:
        return aliases.suffix(name) in self._by_suffix

    def _wanted_as(self, stored: str) -> str | None:
        """The wanted name that this name in the store is a spelling of."""
        spellings = _spellings(stored)
        return next(filter(None, (self._as_given.get(aliases.suffix(s)) for s in spellings)), None)

    def _learn_spelling(self, stored: str, wanted: str) -> None:
        self._by_tag[records.tag(stored)] = wanted
        for spelling in _spellings(stored):
            self._by_suffix.setdefault(aliases.suffix(spelling), wanted)

    def _found(self, name: str, owner: str, user: str) -> None:
        if not self.users:
            wanted = self._by_suffix[aliases.suffix(name)]
            self.owners_found[f"the conversation {wanted}"].add(owner)
        elif user in self.users:
            self.owners_found[f"the user {self.users[user]}"].add(owner)
            if name:
                self._conversations.add((aliases.suffix(name), owner))


def _conversation(name: str, owner: str) -> set[_Conversation]:
    """As the log knows it, and as a record without a name does."""
    return {(aliases.suffix(name), owner), (records.tag(name), owner)}


def _spellings(stored: str) -> tuple[str, ...]:
    """How the log may have a name that was not UTF-8. Version 0.1 may have U+FFFD in it."""
    return stored, aliases.readable(stored), re.sub("[\ud800-\udfff]", "\ufffd", stored)


def _text(line: Json, field: str) -> str:
    return str(line.get(field) or "")


def _user_of(line: Json) -> str:
    """An older line has no digest, but it may have content."""
    content = line.get("content")
    said = content.get("user_id") if isinstance(content, dict) else None
    return _text(line, "user") or aliases.of_user(said) or ""


def _written(line: Json) -> float:
    try:
        return datetime.fromisoformat(str(line.get("ts"))).timestamp()
    except ValueError:
        return 0

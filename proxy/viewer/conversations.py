"""The list of conversations that match a search, a bounded slice of the log at a time.

The index holds no text, and the words may be in different turns. So a slice is scanned for one of
them, the rarest, and each conversation that has it is then read whole to look for the others.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from proxy.core.turn.entry import Entry, ThoughtEntry, TurnEntry
from proxy.engine import aliases
from proxy.log.figures import Group, names_of
from proxy.log.lookup import IndexedLog
from proxy.log.query import Query, comparable, searchable, word_needle
from proxy.log.read import Chunk, Log, Position
from proxy.log.rollout import outcomes
from proxy.log.tables import conversation_key, microseconds
from proxy.viewer import rollout
from proxy.viewer.overview import for_page
from proxy.viewer.timeline import EXCERPT, last_words

#: The figures that a row shows as badges, by the page's names for them. `kinds.js` words them.
BADGES = (
    "error",
    "refusal",
    "tool_error",
    "rounds_lost",
    "stopped",
    "would_stop",
    "held",
    "gave_up",
    "handed_over",
)

#: A slice ends with the chunk in which it passes one of these.
MAX_CONVERSATIONS = 30
MAX_SCAN_BYTES = 16 << 20
MAX_LIVE_BYTES = 1 << 20
#: A conversation with more turns is searched again only for a new line that has one of the words.
LONG_TURNS = 1000
_SAMPLE_CHUNKS = 32


class _Match(NamedTuple):
    """The earliest line with the most words: its turn, and the text around one of them."""

    turn: str | None = None
    excerpt: str = ""


#: Some lines of each conversation, oldest first, under its key.
Found = dict[int, list[Entry]]


class Wanted(NamedTuple):
    """What a conversation must have, beside what a `Query` can say."""

    #: A figure that some turn has, as `IndexedLog.lines` takes it.
    having: str | None = None
    arm: str | None = None
    #: One of `rollout.OUTCOMES`.
    outcome: str | None = None


class ConversationSearch:
    def __init__(self, indexed: IndexedLog, query: Query, wanted: Wanted, word: str | None) -> None:
        """`word` is the one to scan for. Every slice of a search must use that of the first."""
        self._indexed = indexed
        self._query, self._wanted = query, wanted
        if wanted.arm:  # The times then say when a conversation began, as in the report.
            query = replace(query, since=None, until=None)
        self._word = word if word in query.words else _rarest(indexed.log, query.words)
        self._words = sorted(dict.fromkeys(query.words), key=lambda each: each != self._word)
        # A thought does not say which version of its policy it had, so a turn must.
        self._turns = replace(query, search="")
        self._scope = replace(self._turns, version=None)
        self._having = wanted.having or ("turns" if query.version is not None else None)
        # One line can't settle such a search. It stays in place until the log is indexed.
        needs_index = len(self._words) > 1 or bool(self._having) or any(wanted)
        self._must_wait = needs_index and not indexed.is_complete

    @cached_property
    def _allowed(self) -> set[int] | None:
        """The keys of the rows that have the wanted arm and outcome. None if any will do."""
        _, arm, outcome = self._wanted
        sets = [rollout.rows_in_arm(self._indexed, arm, self._query)] if arm else []
        sets += [rollout.rows_with_outcome(self._indexed, outcome)] if outcome else []
        return set.intersection(*sets) if sets else None

    def count(self) -> int | None:
        """How many rows there are, were there no words. None until the log is indexed."""
        if not self._indexed.is_complete:
            return None
        return self._indexed.count(self._turns, self._having, self._allowed)

    def older(self, before: Position | None) -> dict[str, Any]:
        """Rows from before a position, or the newest.

        While `more` is true, `cursor` leads further back. `end` is where to ask for newer ones.
        """
        end = self._indexed.log.end()
        position = before or end
        query = replace(self._scope, search=self._word or "")
        chunks: Iterable[Chunk]
        if self._must_wait:
            chunks = ()
        elif self._word or not self._indexed.is_complete:
            chunks = query.chunks(self._indexed.log, position)
        else:
            chunks = self._indexed.lines(
                self._turns,
                having=self._having,
                rows=self._allowed,
                before=position,
                newest_first=True,
            )
        found: Found = {}
        scanned, more = 0, self._must_wait
        for chunk in chunks:
            if more := len(found) >= MAX_CONVERSATIONS or scanned >= MAX_SCAN_BYTES:
                break
            for *_, entry in reversed(list(query.entries(chunk))):
                found.setdefault(_key(entry), [entry])
            scanned += len(chunk.data)
            position = chunk.start
        places = {"cursor": position.cursor, "end": end.cursor, "word": self._word}
        return {**self._rows(found), "more": more, **places}

    def newer(self, position: Position) -> dict[str, Any]:
        """Rows that have changed since the position. Any new line may complete a match.

        `outcomes` has those that were given since, by key, whether or not the row matches.
        """
        found: Found = {}
        outcome_times = []
        scanned, more = 0, self._must_wait
        for chunk in () if self._must_wait else self._indexed.log.forwards(position):
            if more := scanned >= MAX_LIVE_BYTES:
                break
            for *_, entry in self._scope.entries(chunk):
                found.setdefault(_key(entry), []).append(entry)
            outcome_times += [microseconds(outcome.ts) for *_, outcome in chunk.outcomes()]
            scanned += len(chunk.data)
            position = chunk.end
        given = outcomes.successes(self._indexed, min(outcome_times)) if outcome_times else {}
        by_key = {str(key): success for key, success in given.items()}
        return {**self._rows(found), "outcomes": by_key, "more": more, "cursor": position.cursor}

    def _rows(self, found: Found) -> dict[str, Any]:
        """The newest first.

        Until the log is indexed, rows are `rough`: made of those lines alone, and worth asking
        for again. That keeps the first page of a long log quick.
        """
        rows = []
        for key, entries in found.items():
            row = self._row(key, entries) if self._indexed.is_complete else self._rough_row(entries)
            if row:
                rows.append({"key": str(key), **row})
        return {
            "rows": sorted(rows, key=lambda row: row["ts"], reverse=True),
            "rough": bool(found) and not self._indexed.is_complete,
        }

    def _rough_row(self, entries: list[Entry]) -> dict[str, Any] | None:
        match = _search(entries, self._words)
        return None if match is None else _bare_row(entries[-1], match)

    def _row(self, key: int, entries: list[Entry]) -> dict[str, Any] | None:
        """The counts cover the whole conversation. Only lines in scope can make it match."""
        if self._allowed is not None and key not in self._allowed:
            return None
        whole = Query(conversation=entries[-1].conversation or "", owner=entries[-1].owner)
        sums = self._indexed.conversation(whole.conversation or "", whole.owner)
        turns = replace(self._turns, conversation=whole.conversation, owner=whole.owner)
        in_scope = replace(turns, version=None)
        if self._having and not sums.get(self._having, True):  # A condition has no sum.
            return None
        if self._words and sums["turns"] > LONG_TURNS:
            texts = [comparable(searchable(entry)) for entry in entries]
            if not any(word in text for text in texts for word in self._words):
                return None
        # A row opens on the branch that the chat went on in, if that has what is sought.
        branch = self._indexed.branches(whole).live()
        main = replace(whole, branch=branch)
        flagged = None
        if self._having:
            flagged = self._first_having(replace(turns, branch=branch)) or self._first_having(turns)
            if flagged is None:
                return None
        match = _search(self._candidates(replace(in_scope, branch=branch)), self._words)
        match = match or _search(self._candidates(in_scope), self._words)
        latest = next(self._indexed.entries(in_scope, newest_first=True), None)
        if match is None or latest is None:
            return None
        figures, outcome = for_page(sums), outcomes.standing(self._indexed, key).outcome
        # A side task may have come last, on a route and a model of its own.
        own = next(self._indexed.entries(replace(in_scope, branch=branch), newest_first=True), None)
        return _bare_row(latest, match) | {
            **_about(own or latest),
            "turns": sums["turns"],
            "thoughts": sums["thought_lines"],
            "whole": True,
            "arm": rollout.arm_of(self._indexed, key),
            "success": outcome and outcome.success,
            "badges": {name: figures[name] for name in BADGES if figures[name]},
            "last": last_words(self._indexed, main),
            "opening": self._opening(main) if sums["turns_with_content"] else "",
            "thought": self._last_thought(whole) if sums["thought_lines"] else "",
            "turn": match.turn or (flagged and flagged.id),
        }

    def _first_having(self, turns: Query) -> Entry | None:
        return next(self._indexed.entries(turns, having=self._having), None)

    def _candidates(self, query: Query) -> Iterator[Entry]:
        """The lines that may have one of the words. No other is parsed."""
        needles = [word_needle(word) for word in self._words]
        for chunk in self._indexed.lines(query):
            lowered = chunk.data.lower()
            if any(each in lowered for each in needles):
                yield from (entry for *_, entry in chunk.entries())

    def _opening(self, conversation: Query) -> str:
        """The user's first words, which are in one of the first few turns with content."""
        for turn in islice(self._indexed.entries(conversation, having="turns_with_content"), 3):
            content = turn.content if isinstance(turn, TurnEntry) else None
            for part in content.input if content else ():
                if part.type == "text" and part.role in (None, "user") and part.text:
                    return part.text[:EXCERPT]
        return ""

    def _last_thought(self, conversation: Query) -> str:
        """With `log_thoughts` off none has any text, so it looks at only a few."""
        thoughts = self._indexed.entries(conversation, event="thought", newest_first=True)
        for entry in islice(thoughts, 10):
            if isinstance(entry, ThoughtEntry) and entry.thought:
                return entry.thought[:EXCERPT]
        return ""


def _key(entry: Entry) -> int:
    return conversation_key(entry.conversation, entry.owner)


def _about(entry: Entry) -> dict[str, Any]:
    group = Group(*names_of(entry))
    return {"about": [group.route, group.policy, group.model], "is_off": group.mode == "off"}


def _bare_row(latest: Entry, match: _Match) -> dict[str, Any]:
    """`turn` is where the conversation should open."""
    return {
        "name": aliases.full_name(latest.conversation, latest.owner),
        "ts": latest.ts,
        "order": latest.ts.timestamp(),
        **_about(latest),
        "last": "",
        "turns": 0,
        "thoughts": 0,
        "whole": False,
        "arm": None,
        "success": None,
        "badges": {},
        "opening": "",
        "thought": "",
        "excerpt": match.excerpt,
        "turn": match.turn,
    }


def _search(oldest_first: Iterable[Entry], words: Sequence[str]) -> _Match | None:
    """None if a word is in no line. The excerpt is of the first word, where a line has several."""
    missing, best, most = set(words), _Match(), 0
    for entry in oldest_first if words else ():
        text = searchable(entry)
        lower = comparable(text)
        missing -= {word for word in words if word in lower}
        # Every line has the conversation's name, so a word in that says nothing about the line.
        name = (entry.conversation or "").lower()
        own = [word for word in words if lower.count(word) > name.count(word)]
        if len(own) > most:
            best, most = _Match(entry.id, _around(text, own[0])), len(own)
        if most == len(words):
            break
    return None if missing else best


def _around(text: str, word: str) -> str:
    """From a little before the word. The first line is the name, so it is tried last."""
    line = next((each for each in text.split("\n")[1:] if word in comparable(each)), text)
    line = " ".join(line.split())
    at = line.lower().find(word)
    start = 0 if at < 40 else line.find(" ", at - 40, at) + 1 or at - 40
    return ("…" if start else "") + line[start : start + EXCERPT]


def _rarest(log: Log, words: Sequence[str]) -> str | None:
    """Judged by the newest part of the log. Of two that are as rare, the longer."""
    if len(words) < 2:
        return next(iter(words), None)
    sample = [chunk.data.lower() for chunk in islice(log.backwards(), _SAMPLE_CHUNKS)]

    def rank(word: str) -> tuple[int, int]:
        return sum(data.count(word_needle(word)) for data in sample), -len(word)

    return min(words, key=rank)

"""Which keys to ask the store for, to find the record of each reply in a history.

`keys.py` explains keys and anchors. Nearly every turn needs only the first of these look-ups:

1. Ask for every reply's keys, assuming that each tool call is an anchor.
2. If one is not, because it was not made through the proxy by this owner, ask which calls were.
   Then work the keys out again, and ask for those.
3. In a named conversation, look for each reply that is still unknown by its words.
4. If another arm wrote a reply's record, ask for this arm's own.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from proxy.core.history import by_text, lost, names, records
from proxy.core.history.arms import Arm
from proxy.core.history.keys import Echo, seen_key
from proxy.core.history.records import Pointer, ReplyRecord
from proxy.core.history.substance import unique_ids, words
from proxy.core.history.survey import Survey
from proxy.core.wire import notes
from proxy.core.wire.blocks import live_calls

#: Each list of keys that is yielded must be looked up, and the answer given to `Search.take`.
LookUps = Iterator[list[bytes]]
#: How many of the latest unknown replies are sought by their words. Each takes up to 29 keys.
_MOST_BY_TEXT = 200
#: How many more keys may be tried for replies that begin alike.
_MOST_ENDINGS = 4000


class Search:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._options = survey.options
        self._history = survey.history
        self._arm = Arm(survey.mode, survey.options.policy.name)
        self._asked: set[bytes] = set()
        #: What the store has answered so far.
        self.stored: dict[bytes, bytes] = {}
        #: The bytes of those answers, with a record counted once for each of its echoes.
        self.size = 0
        #: The records found, by where their echo starts.
        self.records: dict[int, ReplyRecord] = {}
        self.notes: list[str] = []

    def look_ups(self) -> LookUps:
        yield from self._by_keys()
        for echo in self._history.echoes:
            self._match(echo)
        if self._options.label:
            yield from self._by_text(self._options.label)
        yield from self._by_arm()

    def take(self, keys: list[bytes], stored: Mapping[bytes, bytes]) -> None:
        self.stored.update(stored)
        self.size += sum([len(stored[key]) for key in keys if key in stored])

    def _ask(self, keys: list[bytes]) -> LookUps:
        """A key is listed once for each echo that has it, so that each use counts as memory."""
        if new := [key for key in keys if key not in self._asked]:
            self._asked.update(new)
            yield new

    def _keys(self) -> list[bytes]:
        echoes = self._history.echoes
        keys = [key for echo in echoes for key in echo.keys]
        if self._options.label:
            keys += [self._arm.plain_key(echo.keys[-1]) for echo in echoes if not echo.call]
        else:
            self._survey.forks = names.forks(self._history)
            keys += [fork.key for fork in self._survey.forks]
        return keys

    def _by_keys(self) -> LookUps:
        history, stored = self._history, self.stored
        calls = [echo.call for echo in history.echoes if echo.call]
        # The first call shows whether the conversation began under this owner.
        taken_as_seen = history.anchors + [seen_key(call) for call in calls[:1]]
        yield from self._ask(self._keys() + taken_as_seen)
        if all(key in stored for key in taken_as_seen):
            return

        seen = [seen_key(call) for call in calls]
        traces = lost.keys_of_calls(history.echoes, stored)
        guess = []
        if not any(key in stored for key in taken_as_seen):
            # Most likely no call was made here. Asking for those keys now saves a third look-up.
            history.link(())
            guess = self._keys()
        yield from self._ask(seen + traces + guess)
        if any(key in stored for key in seen):
            history.link(stored)
            yield from self._ask(self._keys())
        self.notes += lost.under_another_owner(traces, stored, self._options)

    def _match(self, echo: Echo) -> None:
        for key in echo.keys:
            if key in self.stored and (record := self._record(echo, key)):
                self.records[echo.start] = record
                return

    def _record(self, echo: Echo, key: bytes) -> ReplyRecord | None:
        if (data := self.stored.get(key)) is None:
            return None
        record = records.decode_reply(data)
        if record is None:
            self.notes.append(notes.BAD_RECORD)
        elif key == echo.call or _may_be_same(unique_ids(echo.blocks), record.unique_ids):
            return record
        return None

    def _by_text(self, label: str) -> LookUps:
        history, stored = self._history, self.stored
        unknown = [echo for echo in history.echoes if self._is_unknown(echo)][-_MOST_BY_TEXT:]
        if not unknown:
            return
        text_keys = by_text.TextKeys(history.owner, history.who)
        texts = [words(echo.blocks) for echo in unknown]
        places = [text_keys.places(text) for text in texts]
        trace = lost.label_key(label)
        yield from self._ask([trace, *(key for keys in places for key in keys)])

        sought = list(zip(unknown, texts, places, strict=True))
        endings: list[bytes] = []
        for _, text, keys in reversed(sought):
            if not text_keys.pointer(text, keys, stored):
                more = [*islice(text_keys.more_places(text, stored), _MOST_ENDINGS - len(endings))]
                keys += more
                endings += more
        yield from self._ask(endings)

        pointed = [
            (echo, pointer)
            for echo, text, keys in sought
            if (pointer := text_keys.pointer(text, keys, stored))
        ]
        if len(pointed) < len(unknown):
            self.notes += lost.under_another_owner([trace], stored, self._options)
        yield from self._follow(pointed)

    def _is_unknown(self, echo: Echo) -> bool:
        """Whether it is a finished text reply that its chain says nothing about."""
        return (
            echo.start not in self.records
            and not echo.call
            and not live_calls(echo.blocks)
            and echo.stop < len(self._survey.request.messages)
            and self._arm.plain_key(echo.keys[-1]) not in self.stored
        )

    def _follow(self, pointed: list[tuple[Echo, Pointer]]) -> LookUps:
        """Take the record that each pointer leads to, unless it could be another reply's."""
        # A reply that its chain has found is not also another echo's.
        taken = {echo.keys[-1].hex() for echo in self._history.echoes}
        uses = Counter(pointer.key for _, pointer in pointed if pointer.key not in taken)
        keys = [bytes.fromhex(key) for key, count in uses.items() if count == 1]
        yield from self._ask(keys + [by_text.repeated_key(pointer) for _, pointer in pointed])
        for echo, pointer in pointed:
            said_twice = by_text.repeated_key(pointer) in self.stored
            if said_twice or (uses[pointer.key] > 1 and pointer.has_rounds):
                self.notes.append(lost.REPEATED_WORDS)
            elif uses[pointer.key] == 1:
                echo.keys = (bytes.fromhex(pointer.key),)
                self._match(echo)

    def _by_arm(self) -> LookUps:
        arm = self._arm
        doubtful = [
            echo
            for echo in self._history.echoes
            if not echo.call
            and (record := self.records.get(echo.start))
            and Arm.of(record.injection) != arm
            and not unique_ids(echo.blocks)
        ]
        own = [(arm.copy_key(echo.keys[-1]), arm.plain_key(echo.keys[-1])) for echo in doubtful]
        yield from self._ask([key for pair in own for key in pair])
        for echo, (copy_key, plain_key) in zip(doubtful, own, strict=True):
            if record := self._record(echo, copy_key):
                self.records[echo.start] = record
            elif plain_key in self.stored:
                del self.records[echo.start]
            elif not self._has_switched(echo):
                del self.records[echo.start]
                self.notes.append(notes.OTHER_ARM)

    def _has_switched(self, echo: Echo) -> bool:
        """Whether a reply that this arm knows nothing of is this conversation's own.

        It is if this arm would have left a mark, or if it follows a call with a random id.
        """
        return self._options.marks_plain_replies or bool(echo.chain and echo.chain.anchored)


def _may_be_same(echoed: list[str], shown: list[str]) -> bool:
    """Two replies with the same words are still two if their signatures or server calls differ.

    Clients may drop those blocks, so an echo with none may be either.
    """
    return not echoed or not set(echoed).isdisjoint(shown)

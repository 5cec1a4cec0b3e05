"""Find the record of each reply in a history: by its id, its context or its place."""

from collections import Counter
from dataclasses import replace
from itertools import chain

from proxy.core.history import old_keys, records
from proxy.core.history.keys import (
    BEEN_HERE,
    CALL_VISIT,
    CLAIM,
    EARLY,
    SHARED,
    Echo,
    History,
    policy_keys,
)
from proxy.core.history.records import Asking, PolicyRecord, ReplyRecord, Visit
from proxy.core.history.visits import Landmark
from proxy.core.policy.prompt import Policy
from proxy.core.wire import notes
from proxy.core.wire.blocks import has_thinking

#: Each earlier reply that has a record, oldest first.
Found = list[tuple[Echo, ReplyRecord]]
#: How many of the latest replies may give a chat its name. An app may have written some itself.
_LOOK_BACK = 4


class Lookup:
    def __init__(self, history: History) -> None:
        self._history = history
        #: The records found, by where their echo starts.
        self._records: dict[int, ReplyRecord] = {}
        self._stored: dict[bytes, bytes] = {}
        self.notes: list[str] = []

    def find(self, credential: bytes) -> Asking[Found]:
        """Nearly every turn needs only the first look-up. `credential` is as in `Options`."""
        echoes = self._history.echoes
        exact_keys = [_exact_keys(echo) for echo in echoes]
        texts = [echo for echo in echoes if not echo.said.call]
        # A key is listed once for each echo that has it, so that each use counts as memory.
        keys = list(chain.from_iterable(exact_keys))
        keys += echoes[0].keys.visits
        for echo in texts:
            if echo.call_before:
                keys.append(echo.call_before + CALL_VISIT)
            for key in echo.keys.visits:
                # A mark is read whenever its visit is, so that it lasts as long.
                keys += [key, key + SHARED]
        for echo in echoes[-_LOOK_BACK:]:
            for key in echo.keys.visits:
                keys += [key, key + CLAIM]
        self._stored.update((yield keys))
        for echo, own in zip(echoes, exact_keys, strict=True):
            self._match(echo, own)
        yield from self._by_place([echo for echo in texts if echo.start not in self._records])

        # The key of a call is as it always was, unless its owner is now another.
        has_moved = credential != self._history.scope.owner and self._is_unknown(echoes[0])
        if unknown := [echo for echo in (echoes if has_moved else texts) if self._is_unknown(echo)]:
            self._records |= yield from old_keys.find(self._history, unknown, credential)
        return [(echo, self._records[echo.start]) for echo in echoes if echo.start in self._records]

    def last_visit(self) -> Visit | None:
        """The visit of the latest reply, if nothing before that reply has changed since."""
        for echo in reversed(self._history.echoes[-2:]):
            if echo.is_finished:
                _, visit = self._first_visit(echo)
                return visit if visit and visit.context == echo.keys.context else None
        return None

    def last_named(self) -> Landmark | None:
        """The latest reply whose visit has a name that the proxy gave."""
        for echo in reversed(self._history.echoes[-_LOOK_BACK:]):
            key, visit = self._first_visit(echo)
            if visit and visit.name:
                record = self._records.get(echo.start)
                own_name = record.conversation if record and echo.said.unique else ""
                claim = self._stored.get(key + CLAIM)
                return Landmark(echo, key, visit, self._follows_own_call(echo), own_name, claim)
        return None

    def signed_policy(self, found: Found, mode: str, policy: Policy) -> Asking[Policy]:
        """The policy to add: an earlier version of it, if the history's signatures need that."""
        if not (version := signed_version(found, mode, policy)):
            return policy
        stored = yield [*policy_keys(policy.name, version)]
        for data in stored.values():
            kept = records.decode(data, PolicyRecord)
            # All owners share this record, so it is used only if it is what its key says.
            if kept and (kept.policy.name, kept.policy.version) == (policy.name, version):
                # A signature covers what the model was sent, and `check_before` is no part of that.
                pinned = replace(kept.policy, check_before=policy.check_before)
                if pinned.version != policy.version:
                    self.notes.append(notes.POLICY_PINNED)
                return pinned
        self.notes.append(notes.POLICY_LOST)
        return policy

    def _match(self, echo: Echo, keys: tuple[bytes, ...]) -> None:
        for key in keys:
            if key not in self._stored:
                continue
            record = records.decode_reply(self._stored[key])
            if record is None:
                self.notes.append(notes.BAD_RECORD)
            elif echo.said.call or record.fits(echo.blocks):
                self._records[echo.start] = record
                return

    def _by_place(self, echoes: list[Echo]) -> Asking[None]:
        """Take the record of the one context that has been at a reply's place."""
        moved, in_doubt = [], []
        for echo in echoes:
            key, visit = self._first_visit(echo)
            if visit is None or visit.context == echo.keys.context:
                continue
            if key + SHARED in self._stored:
                in_doubt.append(echo.keys.context + BEEN_HERE)
            else:
                moved.append((echo, visit.context))
        if not moved and not in_doubt:
            return
        self._stored.update((yield [context for _, context in moved] + in_doubt))
        if any(key not in self._stored for key in in_doubt):
            self.notes.append(notes.PLACE_SHARED)
        # An app may repeat a reply in its own words, and a record belongs in a history only once.
        uses = Counter(context for _, context in moved)
        uses.update(echo.keys.context for echo in self._history.echoes if not echo.said.call)
        for echo, context in moved:
            if uses[context] == 1:
                self._match(echo, (context,))

    def _first_visit(self, echo: Echo) -> tuple[bytes, Visit | None]:
        """The first visit at the place that decides, and its key."""
        key = self._deciding_place(echo)
        return key, records.decode(self._stored.get(key), Visit)

    def _deciding_place(self, echo: Echo) -> bytes:
        """The key of the first of its places that has a visit, or nothing."""
        keys = echo.keys.visits
        if echo.call_before and not self._follows_own_call(echo):
            keys = keys[1:]
        for key in keys:
            if key in self._stored:
                return key
        return b""

    def _follows_own_call(self, echo: Echo) -> bool:
        """An example that an app pastes into every chat looks as random, but was not made here."""
        return echo.call_before + CALL_VISIT in self._stored

    def _is_unknown(self, echo: Echo) -> bool:
        return echo.start not in self._records and not self._deciding_place(echo)


def _exact_keys(echo: Echo) -> tuple[bytes, ...]:
    call = echo.said.call
    return (call, call + EARLY) if call else echo.keys.exact


def signed_version(found: Found, mode: str, policy: Policy) -> str | None:
    """The earlier version of this policy that the history's thinking is signed under, if any.

    Newer models bind a signature to the system prompt, so an edited policy would break it.
    """
    if all(record.injection.policy_version == policy.version for _, record in found):
        return None
    for echo, record in reversed(found):
        all_hidden = not record.showed_thinking and record.has_hidden_thinking()
        if has_thinking(echo.blocks) or all_hidden:
            was = record.injection
            # A caller that asks for another mode or policy means the change, and gets it.
            same = (was.mode, was.policy) == (mode, policy.name)
            return was.policy_version if same and was.policy_version != policy.version else None
        if record.drops_earlier_thinking:
            break
    return None

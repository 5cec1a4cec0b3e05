"""The three keys by which a reply is known. Each also covers its owner.

| key     | covers                                          | survives                           |
|---------|-------------------------------------------------|------------------------------------|
| id      | a call's random id, or a signature              | any change to the history          |
| context | its words, and all that the model saw           | only a change of formatting        |
| place   | its words, and what is least likely to change   | a new prompt, a trimmed history    |

A context is safe by construction: whoever holds it could have had the same thought. A place is
looser, so it counts only while one context has been there. See `visits.py`.

A reply has up to three places, and the first that anyone has been to decides:

1. the latest call with a random id, and the messages since;
2. the context without the arm, and without the prompt's dates and times;
3. the conversation's name with the user's id.

Keys are a stored format: a change here must keep finding what earlier releases stored.
"""

from functools import lru_cache
from hashlib import sha256

from msgspec import Struct

from proxy.core.history import digests
from proxy.core.history.digests import Given, Said, digest
from proxy.core.wire.codec import Json, dumps
from proxy.core.wire.request import Request

#: Each of these follows another key, and makes the key of a record about that one.
CALL_VISIT = b"m"  # after a call's key: its `Visit`
EARLY = b"e"  # after a call's key: the reply as far as that call, in case the app hangs up there
PLACE_VISIT = b"v"  # after a place: its first `Visit`
SHARED = b"s"  # after that: a second context has been there
BEEN_HERE = b"h"  # after a context: it came second to its place
CLAIM = b"c"  # after a visit: the turn that went on from it


class Scope(Struct, frozen=True):
    """Who is asking."""

    owner: bytes
    #: The caller's name for the conversation, if it gave one.
    label: str | None
    #: That and the user's id, as JSON and as a digest.
    who: bytes
    who_digest: bytes
    #: Empty unless there are both. These two are easy to guess, so it covers the very credential.
    pair: bytes

    @classmethod
    def of(cls, owner: bytes, credential: bytes, user: object, label: str | None) -> "Scope":
        who = dumps([user, label])
        has_both = label and user not in (None, "")
        pair = digest(credential, b"pair", who) if has_both else b""
        return cls(owner, label, who, digest(who), pair)


class Keys(Struct, frozen=True):
    """Where a reply's records are."""

    #: The keys of its hidden rounds, the most specific first.
    exact: tuple[bytes, ...]
    context: bytes
    #: The key of its visit at each of its places.
    visits: tuple[bytes, ...]


class Chain(Struct, frozen=True, cache_hash=True, array_like=True):
    """A conversation so far, as digests. A thread's record stores it as a list, in this order."""

    #: Who is asking, the tools and the system prompt. The exact one has the arm too.
    root: Given
    context: bytes
    undated: bytes
    #: The key of the latest call with a random id, and a digest of all since. Or both are empty.
    call: bytes = b""
    since_call: bytes = b""

    @property
    def place(self) -> bytes:
        return self.since_call or self.undated

    def after_given(self, given: Given) -> "Chain":
        context, undated = _then(self.context, given.exact), _then(self.undated, given.exact)
        since_call = self.call and _then(self.since_call, given.loose)
        return Chain(self.root, context, undated, self.call, since_call)

    def after_reply(self, said: Said) -> "Chain":
        start = self._start_of(said)
        context, undated = _then(start.context, said.whole), _then(start.undated, said.whole)
        if said.call:
            return Chain(self.root, context, undated, said.call, said.call)
        since_call = start.call and _then(start.since_call, said.words)
        return Chain(self.root, context, undated, start.call, since_call)

    def keys(self, said: Said, who: bytes, pair: bytes) -> Keys:
        """The keys of the reply that comes next. `who` and `pair` are a `Scope`'s digests."""
        start = self._start_of(said)
        context = digest(start.context, who, said.words)
        if said.call:
            return Keys((said.call,), context, (said.call + CALL_VISIT,))
        places = [place for place in (start.since_call, start.undated, pair) if place]
        visits = tuple([digest(place, who, said.words) + PLACE_VISIT for place in places])
        if not said.unique:
            return Keys((context,), context, visits)
        # A client may drop the blocks that make it unique, so it has its context as well.
        own = said.unique if said.is_signed else _then(context, said.unique)
        return Keys((own, context), context, visits)

    def _start_of(self, said: Said) -> "Chain":
        """The caller may drop all that came before a summary, and the model sees none of it."""
        if not said.summary:
            return self
        root = self.root
        return Chain(root, _then(root.exact, said.summary), _then(root.loose, said.summary))


class Echo(Struct):
    """An earlier reply as the caller sent it back: `messages[start:stop]`, all the assistant's."""

    start: int
    stop: int
    messages: list[Json]
    #: If not, it is a prefill or a paused reply, and the coming reply continues it.
    is_finished: bool
    #: The messages that it answers, and the conversation up to their end.
    given: Given
    before: Chain
    said: Said
    keys: Keys
    _blocks: list[Json] | None = None

    @property
    def blocks(self) -> list[Json]:
        """Its content, decoded. Most echoes have no record, so nobody asks for it."""
        if self._blocks is None:
            self._blocks = digests.blocks_in(self.messages)
        return self._blocks

    @property
    def call_before(self) -> bytes:
        """The key of the call that its first place rests on, if there is one."""
        return b"" if self.said.call or self.said.summary else self.before.call


class History:
    """The replies in a request. `arm` is its mode and policy. A thread's goes on from `start`."""

    def __init__(
        self, request: Request, scope: Scope, arm: tuple[str, str], start: Chain | None = None
    ) -> None:
        self.request = request
        self.scope = scope
        self.arm = arm
        self.echoes: list[Echo] = []
        messages = request.messages
        chain, since = start or self._root(), 0
        for first, stop in _replies(request.roles):
            asked, reply = messages[since:first], messages[first:stop]
            given, said = digests.of_exchange(scope.owner, asked, reply)
            before, keys, chain = _step(chain, given, said, scope.who_digest, scope.pair)
            is_finished = stop < len(messages)
            self.echoes.append(Echo(first, stop, reply, is_finished, given, before, said, keys))
            since = stop
        #: The messages after the last reply, and what the coming reply's keys rest on.
        self.given = digests.of_messages(messages[since:])
        self.chain = chain.after_given(self.given)
        if self.echoes and not self.echoes[-1].is_finished:
            self.chain = self.echoes[-1].before

    def _root(self) -> Chain:
        fields, scope = self.request.fields, self.scope
        prompt = digests.of_prompt(fields.get("system"), fields.get("tools"))
        exact = digest(scope.owner, scope.who, prompt.exact, dumps(self.arm))
        root = Given(exact, digest(scope.owner, scope.who, prompt.loose))
        return Chain(root, root.exact, root.loose)


def is_place_visit(key: bytes) -> bool:
    return key[16:] == PLACE_VISIT


def thread_key(owner: bytes, message_id: str) -> bytes:
    return digest(owner, b"thread", dumps(message_id))


def policy_keys(name: str, version: str | None) -> tuple[bytes, bytes]:
    """The key to write, and an older one, where a damaged record may block the place."""
    named = dumps([name, version])
    return digest(b"unsealed policy", named), digest(b"policy", named)


@lru_cache(maxsize=10_000)
def _step(
    chain: Chain, given: Given, said: Said, who: bytes, pair: bytes
) -> tuple[Chain, Keys, Chain]:
    """The chain before a reply, its keys, and the chain after it. Every later turn asks again."""
    before = chain.after_given(given)
    return before, before.keys(said, who, pair), before.after_reply(said)


def _replies(roles: list[object]) -> list[tuple[int, int]]:
    """Assistant messages in a row are one reply: a prefill or a paused turn, and its rest."""
    spans: list[tuple[int, int]] = []
    for position, speaker in enumerate(roles):
        if speaker == "assistant":
            start = spans.pop()[0] if spans and spans[-1][1] == position else position
            spans.append((start, position + 1))
    return spans


def _then(link: bytes, part: bytes) -> bytes:
    return sha256(link + part).digest()[:16]

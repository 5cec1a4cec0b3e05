"""Link each turn to the one before, so that a reader of the log can tell which followed which.

A turn's line has a digest of its reply, and the next turn's has the same digest of that reply as
the caller sent it back. They need no store, so every worker and replica arrives at the same ones.
"""

from hashlib import sha256

from msgspec import Struct

from proxy.core.history.digests import Said
from proxy.core.history.keys import Chain, History, Scope
from proxy.core.wire.codec import Json


class Start(Struct, frozen=True):
    """Where in its conversation a turn starts."""

    scope: Scope
    chain: Chain
    #: Where the reply that it follows ended. Empty for a first turn.
    last_reply: bytes
    #: The unfinished reply that it goes on with, if any.
    begun: list[Json]

    def follows(self) -> str | None:
        return self._for_the_log(self.last_reply) if self.last_reply else None

    def request(self) -> str:
        """The same for a request that is sent again."""
        return self._for_the_log(self.last_reply + self.chain.place + b"request")

    def reply(self, said: Said) -> str:
        return self._for_the_log(self.chain.after_reply(said).place)

    def _for_the_log(self, key: bytes) -> str:
        """The log gives away no key of the store, and no link joins two names or two users."""
        return sha256(key + self.scope.who).hexdigest()[:16]


def start_of(history: History) -> Start:
    replies, begun = history.echoes[-2:], []
    if replies and not replies[-1].is_finished:
        begun = replies[-1].blocks
        # Plain text is the caller's own prefill. Anything else is a paused reply, sent back.
        if all(block["type"] == "text" for block in begun):
            replies.pop()
    last = replies[-1].before.after_reply(replies[-1].said).place if replies else b""
    return Start(history.scope, history.chain, last, begun)

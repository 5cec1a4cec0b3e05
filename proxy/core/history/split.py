"""Which arm of a route's `split` a conversation gets, and where the store keeps it."""

from hashlib import sha256
from math import log

from proxy.core.history.digests import digest
from proxy.core.policy.routes import Split
from proxy.core.wire.codec import dumps


def arm_key(route: str, identity: list[str | None]) -> bytes:
    """No credential is part of it, so an arm outlasts a token that is refreshed."""
    return digest(b"split", dumps([route, identity]))


def draw(split: Split, identity: list[str | None]) -> str:
    """Each arm runs a race, at the speed of its weight, and the first one in gets the conversation.

    This is rendezvous hashing. The order of the arms is no matter, and raising one arm's weight
    moves conversations only to that arm. So few of them move, even while the store is down.
    """

    def finish(arm: str, weight: float) -> float:
        bits = int.from_bytes(sha256(dumps([identity, arm])).digest()[:6])
        return -log((bits + 0.5) / (1 << 48)) / weight

    return min((finish(arm, weight), arm) for arm, weight in split if weight)[1]

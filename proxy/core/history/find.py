"""Pair the replies in a history with what the store has for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from proxy.core.history import records
from proxy.core.history.keys import Echo, unique_ids
from proxy.core.history.records import ReplyRecord
from proxy.core.policy.prompt import Policy
from proxy.core.wire import notes
from proxy.core.wire.blocks import has_thinking


@dataclass(slots=True)
class Found:
    #: Each earlier reply that has a record, oldest first.
    replies: list[tuple[Echo, ReplyRecord]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find(echoes: list[Echo], stored: Mapping[bytes, bytes]) -> Found:
    found = Found()
    for echo in echoes:
        for key in echo.keys:
            if (data := stored.get(key)) is None:
                continue
            record = records.decode(data, ReplyRecord)
            if record is None:
                found.notes.append(notes.BAD_RECORD)
            elif key == echo.call or _may_be_same(unique_ids(echo.blocks), record.unique_ids):
                found.replies.append((echo, record))
                break
    return found


def _may_be_same(echoed: list[str], shown: list[str]) -> bool:
    """Two replies with the same words are still two if their signatures or server calls differ.

    Clients may drop those blocks, so an echo with none may be either.
    """
    return not echoed or not set(echoed).isdisjoint(shown)


def signed_version(found: Found, mode: str, policy: Policy) -> str | None:
    """The earlier version of this policy that the history's thinking is signed under, if any.

    Newer models bind a signature to the system prompt, so an edited policy would break it.
    """
    if all(record.injection.policy_version == policy.version for _, record in found.replies):
        return None
    for echo, record in reversed(found.replies):
        all_hidden = not record.showed_thinking and record.has_hidden_thinking()
        if has_thinking(echo.blocks) or all_hidden:
            was = record.injection
            # A caller that asks for another mode or policy means the change, and gets it.
            same = (was.mode, was.policy) == (mode, policy.name)
            return was.policy_version if same and was.policy_version != policy.version else None
        if record.drops_earlier_thinking:
            break
    return None

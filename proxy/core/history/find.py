"""The result of `search`: a history's replies, each paired with its record."""

from dataclasses import dataclass, field

from proxy.core.history.keys import Echo
from proxy.core.history.records import ReplyRecord
from proxy.core.policy.prompt import Policy
from proxy.core.wire.blocks import has_thinking


@dataclass(slots=True)
class Found:
    #: Each earlier reply that has a record, oldest first.
    replies: list[tuple[Echo, ReplyRecord]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find(echoes: list[Echo], records: dict[int, ReplyRecord], notes: list[str]) -> Found:
    """Pair the echoes with the `records` of a search, which are listed by where each starts."""
    replies = [(echo, records[echo.start]) for echo in echoes if echo.start in records]
    return Found(replies, list(dict.fromkeys(notes)))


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

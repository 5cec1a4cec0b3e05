"""System messages that last only until the next user message.

The proxy's own think results are a user message, and would end such a reminder before the round
that answers. So a copy of it follows each of them. The API wants cleared copies to stay in the
history, so later turns put them back too.
"""

from proxy.core.wire.blocks import role
from proxy.core.wire.codec import Json, plain


def reminders_before(messages: list[Json], position: int) -> list[Json]:
    """Those that are in force for a reply at this position."""
    start = position
    while start and role(messages[start - 1]) == "system":
        start -= 1
    trailing = messages[start:position]
    return [each for each in trailing if plain(each.get("clear_at")) == "next_user_message"]

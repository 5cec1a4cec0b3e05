"""An outcome's entry, whoever gives it: an app, an import or the viewer."""

import secrets
from datetime import UTC, datetime

from proxy.core.turn.entry import VERSION, OutcomeEntry
from proxy.engine import aliases


def new_outcome(
    conversation: str | None,
    success: bool | None,
    reason: str | None = None,
    *,
    source: str,
    route: str | None = None,
    owner: str | None = None,
    user: str | None = None,
) -> OutcomeEntry:
    """`conversation` is real or as logged. `owner` and `user` are as logged.

    Give the `user` wherever it is known, so that a purge of that user finds the reason.
    """
    return OutcomeEntry(
        VERSION,
        datetime.now(UTC),
        f"outcome_{secrets.token_hex(10)}",
        conversation and aliases.as_kept(conversation),
        route,
        owner=owner,
        user=user,
        success=success,
        reason=reason or None,
        source=source,
    )

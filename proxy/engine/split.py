"""Give a conversation its arm, once. The store's first write wins, on any worker or replica."""

import time

from proxy.config.arms import parts_of
from proxy.config.policies import Policies
from proxy.core.history import records, split
from proxy.core.history.records import ArmRecord, Stamp
from proxy.core.policy.prompt import BARE
from proxy.core.policy.routes import Route
from proxy.core.wire import notes
from proxy.core.wire.codec import dumps
from proxy.core.wire.request import Request
from proxy.engine.journal import Journal
from proxy.store import Store, StoreError

#: A first request that comes again within this time is taken for a retry.
_RETRY_SECONDS = 3600


async def assign(
    route: Route,
    store: Store,
    policies: Policies,
    journal: Journal,
    request: Request,
    *,
    is_turn: bool,
) -> str | None:
    """The arm of the journal's conversation, or None with a note if it stays out.

    Whenever the store has no arm for it, the hash decides. Earlier replies in the request don't
    make it an old conversation: they may be examples, or the store may have lost its arm.
    A token count, which is not a turn, gets the arm too but starts no conversation.
    """
    entry = journal.entry
    name = entry.conversation if entry.named else entry.user
    if not name:
        journal.note(notes.SPLIT_UNNAMED)
        return None
    identity = [entry.owner, name]
    arm, messages = split.draw(route.split, identity), len(request.messages)
    by_hash = ArmRecord(name, arm, dict(route.split), time.time(), messages)
    # A thread keeps the mode and policy that it began with, so it can't join an arm midway.
    may_join = request.continued_id() is None
    offered = by_hash if may_join else ArmRecord(name, None)

    key = split.arm_key(route.name, identity)
    try:
        stamp = Stamp(entry.owner or "", entry.user or "")
        record, is_new = await _first_write(store, key, offered, stamp, is_turn and may_join)
    except StoreError as error:
        journal.fault("store_read", notes.ARM_NOT_KEPT.format(error))
        record, is_new = by_hash, True
    if record is None:
        journal.note(notes.BAD_RECORD)
        record, is_new = by_hash, False
    if record.arm is None:
        journal.note(notes.SPLIT_OLD_THREAD)
        return None
    # An arm may have left the split, and its policy the folder.
    if parts_of(record.arm)[1] not in (BARE.name, *policies.paths()):
        journal.note(notes.SPLIT_POLICY_GONE.format(record.arm))
        return None
    # A crash may have lost the line of the first try, and the report needs one that starts the arm.
    added = request.roles[record.messages :]
    is_unanswered = messages >= record.messages and "assistant" not in added
    is_retry = may_join and is_unanswered and by_hash.at - record.at < _RETRY_SECONDS
    entry.arm, entry.weights = record.arm, record.weights if is_new or is_retry else None
    return record.arm


async def _first_write(
    store: Store, key: bytes, offered: ArmRecord, stamp: Stamp, may_write: bool
) -> tuple[ArmRecord | None, bool]:
    """The record that holds, and whether it is the one that was offered just now."""
    if stored := (await store.get([key])).get(key):
        return records.decode(stored, ArmRecord), False
    if not may_write:
        return offered, False
    if taken := await store.put({key: stamp.put_on(dumps(offered))}):  # another replica came first
        return records.decode(taken[key], ArmRecord), False
    return offered, True

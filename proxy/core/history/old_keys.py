"""Find the replies that version 0.1 stored, whose keys are digests and can't be rewritten in bulk.

Its key of a text reply covered neither the tools nor the arm, and each token was its own owner. So
two customers may lead to one record. The first to find it moves it under its own new keys.
"""

from proxy.core.history import digests, records, visits
from proxy.core.history.digests import Memo, digest, substance
from proxy.core.history.keys import CALL_VISIT, CLAIM, Echo, History
from proxy.core.history.records import Asking, Claim, ReplyRecord, Stored, Visit
from proxy.core.wire.blocks import as_blocks, live_calls, role
from proxy.core.wire.codec import dumps, skim

#: A history that began elsewhere has unknown replies on every turn.
_OLD_KEYS: Memo[list[list[bytes]]] = Memo(200)


def find(history: History, unknown: list[Echo], owner: bytes) -> Asking[dict[int, ReplyRecord]]:
    """The records of these echoes, by where each starts. `owner` is the caller's, as it was."""
    echoes = [echo for echo in history.echoes if echo.start <= unknown[-1].start]
    calls = [echo.said.call for echo in echoes]
    if owner != history.scope.owner:
        calls = [digests.call_key(owner, echo.blocks) for echo in echoes]
    seen = yield [call + CALL_VISIT for call in calls if call]
    source = b"".join([owner, *[echo.keys.exact[0] + echo.keys.context for echo in echoes], *seen])
    each = _OLD_KEYS.get(source, _keys, history, echoes, owner, seen)
    old_keys = {echo.start: keys for echo, keys in zip(echoes, each, strict=True)}

    wanted = []
    for echo in unknown:
        *unique, shared = old_keys[echo.start]
        own_arms = digest(shared, b"arm", dumps(history.arm))
        wanted.append((echo, [*unique, own_arms, shared], own_arms))
    # The claims are read each time, so that they last as long as their records.
    stored = yield [key for _, keys, own in wanted for key in (*keys, own + b"p", own + CLAIM)]

    found = {}
    for echo, keys, own_arms in wanted:
        if own_arms + b"p" in stored:  # this arm's reply hid nothing, so `shared` is another's
            keys.pop()
        data = next((stored[key] for key in keys if key in stored), None)
        record = records.decode(data, ReplyRecord)
        if record is None or not record.fits(echo.blocks):
            continue
        made = records.tag(record.conversation)
        if (yield {own_arms + CLAIM: dumps(Claim(made, echo.keys.context))}):
            continue
        name = "" if history.scope.label else record.conversation
        visit = dumps(Visit(made, echo.keys.context, 0, name))
        moved = dict.fromkeys(echo.keys.exact, dumps(record))
        if echo.said.call or echo.call_before or history.scope.pair:  # or it needed its context
            moved |= dict.fromkeys(echo.keys.visits, visit)
        yield from visits.keep(moved)
        found[echo.start] = record
    return found


def _keys(history: History, echoes: list[Echo], owner: bytes, seen: Stored) -> list[list[bytes]]:
    """A chain began at the system prompt, and anew at each call that was made through the proxy."""
    request, who = history.request, history.scope.who
    system = digests.system_blocks(request.fields.get("system"))
    link, on_call, since = digest(owner, b"root", who, *substance(system)), False, 0
    keys = []
    for echo in echoes:
        call = digests.call_key(owner, echo.blocks)
        asked, since = request.messages[since : echo.start], echo.stop
        if call + CALL_VISIT in seen:
            link, on_call = call, True
            keys.append([call])
            continue
        for message in asked:
            blocks = as_blocks(skim(message.get("content")))
            link = digest(link, dumps(role(message)), *substance(blocks, on_call))
        for block in echo.blocks:
            if block["type"] == "compaction" and block.get("content"):
                link, on_call = digest(owner, b"compaction", dumps(block["content"])), False
        text, first_call = digests.words(echo.blocks), live_calls(echo.blocks)[:1]
        link = digest(link, who, b"reply", text, *map(digests.whole_call, first_call))
        keys.append([call or link])
        if not call and (unique := digests.unique_ids(echo.blocks)):
            own = digest(owner if echo.said.is_signed else link, dumps(unique), text)
            keys[-1].insert(0, own)
    return keys

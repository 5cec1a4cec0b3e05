"""Tell when a conversation's hidden rounds are stored under another owner, and so stay out.

A turn with hidden rounds leaves a `Trace` under keys that have no owner in them: one from a
call's id, and one from the conversation's label. Neither the keys nor the traces hold any words,
so all that another owner can learn is that an id or a label, which it has, was in use.
"""

from collections.abc import Mapping

from proxy.core.history import records
from proxy.core.history.keys import Echo, digest
from proxy.core.history.records import Trace
from proxy.core.history.survey import Options
from proxy.core.wire import notes
from proxy.core.wire.codec import dumps

_OTHER_CREDENTIAL = notes.ROUNDS_LOST.format(
    "They were stored under another credential. If tokens are refreshed, set the route's owner "
    "to route or header:NAME"
)
_OTHER_OWNER = notes.ROUNDS_LOST.format(
    "They were stored under another owner. Keep a conversation on one route, with one value of "
    "any owner header"
)
REPEATED_WORDS = notes.ROUNDS_LOST.format(
    "The caller rewrote the history, and two of its replies have the same words. Send earlier "
    "messages back unchanged"
)
#: How many calls to ask about at each end of a long history. More would rarely change the answer.
_CALLS_AT_EACH_END = 8


def in_call_key(call_id: str) -> bytes:
    """The reply with this call had hidden rounds."""
    return digest(b"rounds in", dumps(call_id))


def after_call_key(call_id: str) -> bytes:
    """A text reply that rests on this call had hidden rounds."""
    return digest(b"rounds after", dumps(call_id))


def label_key(label: str) -> bytes:
    return digest(b"rounds under", dumps(label))


def traces(keys: list[bytes], owner: bytes, conversation: str) -> dict[bytes, bytes]:
    tag = records.tag(conversation)
    return {key: dumps(Trace(tag, digest(owner, key).hex())) for key in keys}


def keys_of_calls(echoes: list[Echo], stored: Mapping[bytes, bytes]) -> list[bytes]:
    """Where the traces would be, of the calls for which this owner has no record."""
    unknown = [n for n, echo in enumerate(echoes) if echo.call and echo.call not in stored]
    del unknown[_CALLS_AT_EACH_END:-_CALLS_AT_EACH_END]
    keys = []
    for n in unknown:
        call_id = echoes[n].call_id
        keys.append(in_call_key(call_id))
        if n + 1 < len(echoes) and not echoes[n + 1].call:
            keys.append(after_call_key(call_id))
    return keys


def under_another_owner(
    keys: list[bytes], stored: Mapping[bytes, bytes], options: Options
) -> list[str]:
    """The note to leave, if any of these keys has a trace that this owner did not write."""
    for key in keys:
        trace = records.decode(stored[key], Trace) if key in stored else None
        if trace and trace.writer != digest(options.owner, key).hex():
            return [_OTHER_CREDENTIAL if options.route.owner == "credential" else _OTHER_OWNER]
    return []

"""Threads: the upstream holds the history, and each response id can be continued once.

The caller sees the id of a turn's first round, which the proxy has itself continued if a hidden
round followed. So each threaded reply stores the id that the thread really stands at.
"""

from proxy.core.history import records
from proxy.core.history.keys import thread_key
from proxy.core.history.records import Asking, ReadFailed, ThreadRecord
from proxy.core.history.restore import with_results
from proxy.core.wire.blocks import role
from proxy.core.wire.codec import Json
from proxy.core.wire.errors import ApiError
from proxy.core.wire.request import Request

_RESEND = "Send the whole history instead."


def position(message_id: str, owners: list[bytes], is_off: bool) -> Asking[ThreadRecord | None]:
    """The thread's record, or an error from which the SDKs recover by sending the history.

    With thinking off, a thread that the proxy never saw has no record and needs none.
    """
    try:
        stored = yield [thread_key(owner, message_id) for owner in owners]
    except ReadFailed:
        stored, is_off = {}, False
    if is_off and not stored:
        return None
    record = records.decode(next(iter(stored.values()), None), ThreadRecord)
    if record is None:
        # With this code even an explicit thread starts anew, so a bad store fails no request.
        raise ApiError(404, f"this thread is not in the store. {_RESEND}", code="thread_not_found")
    if record.last_id is None:
        raise unsupported("this thread stopped in the middle of a hidden step")
    return record


def resume(request: Request, record: ThreadRecord) -> None:
    """Point a continuation at the last round, and add the think results that it is owed."""
    request.fields["thread"] = continuing(request.table("thread"), record.last_id)
    asked, sent = record.thinking
    # The API wants `thinking` to stay the same throughout a thread.
    if sent is not None and request.get("thinking") == asked:
        request.fields["thinking"] = sent
    if record.results:
        messages = request.messages
        if not messages or role(messages[0]) != "user":
            raise unsupported("this continuation does not begin with the last reply's results")
        messages[0] = with_results(messages[0], record.results, list(record.calls))


def continuing(thread: Json, message_id: object) -> Json:
    return {**thread, "type": "continue", "previous_message_id": message_id}


def unsupported(reason: str) -> ApiError:
    return ApiError(400, f"{reason}. {_RESEND}", code="thread_unsupported_request")

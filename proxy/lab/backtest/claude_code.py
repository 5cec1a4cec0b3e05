"""Read Claude Code's session file as the messages of a case.

It has one record a line, a line for each block of a reply, and bookkeeping between. Each record
names its parent, which is how a rewind or a compaction shows. The format is not a public one.
"""

from typing import Any

from proxy.core.wire.blocks import as_blocks
from proxy.core.wire.codec import Json, WrongShape


def is_session(records: list[Any]) -> bool:
    have_types = all(type(record) is dict and "type" in record for record in records)
    return have_types and any("sessionId" in record for record in records)


class Session:
    """Give it each record in turn. Messages are known by their number, from 1."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        #: The message in which a record's line of descent ends, by the record's `uuid`.
        self._ends_in: dict[str, int] = {}
        #: Each reply, by its own id and by those of its calls.
        self._replies: dict[str, int] = {}
        #: The message that holds a reply's results.
        self._results: dict[int, int] = {}

    def add(self, record: Json, where: str) -> None:
        """Raises `WrongShape`."""
        parent = self._ends_in.get(str(record.get("parentUuid")), 0)
        number = self._results.get(parent, parent)
        if record["type"] in ("user", "assistant") and not record.get("isApiErrorMessage"):
            number = self._take(record, number, where)
        elif record.get("subtype") == "compact_boundary":
            number = self._keep_after_compaction(record)
        self._ends_in[str(record.get("uuid"))] = number

    def _take(self, record: Json, parent: int, where: str) -> int:
        message = record.get("message")
        if type(message) is not dict:
            raise WrongShape("it has no message")
        blocks = as_blocks(message.get("content"))
        opening = message | {"time": record.get("timestamp"), "where": where}
        answered = [str(each.get("tool_use_id")) for each in blocks if "tool_use_id" in each]
        if record["type"] == "assistant":
            reply_id = str(message.get("id") or where)
            number = self._replies.get(reply_id) or self._open(opening, parent)
            ids = [reply_id, *(str(block["id"]) for block in blocks if "id" in block)]
            self._replies |= dict.fromkeys(ids, number)
            self.messages[number - 1]["stop_reason"] = message.get("stop_reason")
        elif answered and answered[0] in self._replies:
            reply = self._replies[answered[0]]
            number = self._results.get(reply) or self._open(opening, reply)
            self._results[reply] = number
        else:
            number = self._open(opening, parent)
        self.messages[number - 1]["content"] += blocks
        return number

    def _open(self, message: Json, after: int) -> int:
        self.messages.append(message | {"content": [], "after": after})
        return len(self.messages)

    def _keep_after_compaction(self, boundary: Json) -> int:
        """The history starts anew, with the messages that the summary does not replace."""
        kept: Any = boundary
        for key in ("compactMetadata", "preservedMessages", "uuids"):
            kept = kept.get(key) if type(kept) is dict else None
        last = 0
        for number in sorted({self._ends_in.get(str(uuid), 0) for uuid in kept or ()} - {0}):
            self.messages.append(self.messages[number - 1] | {"after": last, "judge": False})
            last = len(self.messages)
        return last

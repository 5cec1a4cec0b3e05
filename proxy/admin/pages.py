"""One bounded slice of the log for the viewer, with the cursors that lead on from it."""

import re
from pathlib import Path

import msgspec

from proxy.errors import UserError
from proxy.thoughts.entries import Entry
from proxy.thoughts.query import Query
from proxy.thoughts.read import Log, Position

#: A slice ends with the chunk in which it passes one of these.
MAX_RECORDS = 300
MAX_FOUND_BYTES = 1 << 20
MAX_SCAN_BYTES = 16 << 20


def page(state_dir: Path, query: Query, before: str | None, after: str | None) -> bytes:
    """JSON: the `records` next to a cursor, or the newest, in the log's order.

    While `more` is true, `cursor` leads further the same way. The newest page also has `end`,
    from which to ask for what comes after.
    """
    forwards = after is not None
    cursor = before if after is None else after
    found: list[list[Entry]] = []
    scanned = size = count = 0
    more = False
    with Log(state_dir) as log:
        position = origin = log.end() if cursor is None else _position(cursor)
        for chunk in log.forwards(origin) if forwards else log.backwards(origin):
            if more := count >= MAX_RECORDS or size >= MAX_FOUND_BYTES or scanned >= MAX_SCAN_BYTES:
                break
            matches = list(query.entries(chunk))
            found.append([entry for *_, entry in matches])
            count += len(matches)
            size += sum(len(line) for _, line, _ in matches)
            scanned += len(chunk.data)
            position = chunk.end if forwards else chunk.start
    return msgspec.json.encode(
        {
            "records": [entry for part in (found if forwards else found[::-1]) for entry in part],
            "more": more,
            "cursor": _cursor(position),
            "end": _cursor(origin) if cursor is None else None,
        }
    )


def _cursor(position: Position) -> str:
    return f"{position.inode}:{position.offset}:{position.after}"


def _position(cursor: str) -> Position:
    if not (parts := re.fullmatch(r"([0-9]{1,20}):([0-9]{1,18}):(.*)", cursor)):
        raise UserError("The cursor is not valid. Use one from an earlier answer, or none.")
    return Position(parts[3], int(parts[1]), int(parts[2]))

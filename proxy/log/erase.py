"""Erase lines, or an outcome's reason, from a log that is in use.

A line is overwritten where it lies, so no writer is held up and no reader loses its place.
"""

import fcntl
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO, NamedTuple

import orjson

from proxy.core.wire.codec import Json
from proxy.log import index
from proxy.log.files import LIVE, VERSION, log_files

_PURGED = orjson.dumps({"event": "purged", "v": VERSION})


class Take(Enum):
    """What goes of a line."""

    LINE = auto()
    REASON = auto()


#: Given a line's fields. None keeps it as it is.
Choice = Callable[[Json], Take | None]


class _Edit(NamedTuple):
    take: Take
    offset: int
    #: What goes in the place of the line, and how far spaces fill that out.
    text: bytes
    size: int


def visit(state_dir: Path, choose: Choice) -> Counter[Take]:
    """As `erase`, but it changes nothing."""
    taken: Counter[Take] = Counter()
    for path in _each_file(state_dir):
        with suppress(FileNotFoundError), path.open("rb") as file:
            edits, _ = _plan(file, choose)
            taken.update(edit.take for edit in edits)
    return taken


def erase(state_dir: Path, choose: Choice) -> Counter[Take]:
    """Returns how much went. A damaged line can't be told apart, so it goes too."""
    taken: Counter[Take] = Counter()
    for path in _each_file(state_dir):
        with suppress(FileNotFoundError), path.open("r+b") as file:
            edits, has_more = _plan(file, choose)
            if edits:
                _apply(state_dir, file.fileno(), edits)
            taken.update(edit.take for edit in edits)
            if not has_more and path.name != LIVE:
                path.unlink()
    index.forget_expired(state_dir)
    return taken


def _each_file(state_dir: Path) -> Iterator[Path]:
    """The live file may rotate while the others are read, so look again until nothing is new."""
    seen: set[Path] = set()
    while paths := [path for path in log_files(state_dir) if path not in seen]:
        seen.update(paths)
        yield from paths


def _plan(file: BinaryIO, choose: Choice) -> tuple[list[_Edit], bool]:
    """The edits to make, and whether any line is left after them."""
    # Writers append under this lock. So up to this size, a line with no end was torn by a crash.
    fcntl.flock(file, fcntl.LOCK_SH)
    end = os.fstat(file.fileno()).st_size
    fcntl.flock(file, fcntl.LOCK_UN)

    edits, offset, has_more = [], 0, False
    for line in file:
        if offset >= end:
            break
        if line.strip() and not line.startswith(_PURGED):
            edit = _edit_of(line.removesuffix(b"\n"), offset, choose)
            edits += [edit] if edit else []
            has_more |= edit is None or edit.take is Take.REASON
        offset += len(line)
    return edits, has_more


def _edit_of(line: bytes, offset: int, choose: Choice) -> _Edit | None:
    blank = _Edit(Take.LINE, offset, _PURGED if len(line) >= len(_PURGED) else b"", len(line))
    try:
        fields = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
    except ValueError:
        return blank
    take = choose(fields) if isinstance(fields, dict) else None
    if take is not Take.REASON:
        return blank if take else None
    text = orjson.dumps(fields | {"reason": None})
    if len(text) > len(line):  # `null` is longer than a reason of one letter
        text = orjson.dumps(fields | {"reason": ""})
    return _Edit(take, offset, text, len(line)) if len(text) <= len(line) else blank


def _apply(state_dir: Path, fd: int, edits: list[_Edit]) -> None:
    gone = [edit.offset for edit in edits if edit.take is Take.LINE]
    with index.purging(state_dir, os.fstat(fd).st_ino, gone):
        before = os.fstat(fd)
        for edit in edits:
            os.pwrite(fd, edit.text.ljust(edit.size), edit.offset)
        if os.fstat(fd).st_size == before.st_size:  # rotation and retention go by this time
            os.utime(fd, ns=(before.st_atime_ns, before.st_mtime_ns))
        os.fsync(fd)

"""Reading a user's file as rows, whether it is JSON, JSONL or a table."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from proxy.errors import UserError
from proxy.text import decode

# The names that a field may go by, the preferred one first.
TASK = ("taskid", "task", "taskname")
SUCCESS = ("success", "passed", "pass", "reward", "rewardinfo")
CONVERSATION = ("conversation", "conversationid", "sessionid", "ticketid", "ticket", "id", "userid")
NEEDS = "Each trial needs task and success, and may have arm."

_READ_ONCE = {*TASK, *SUCCESS, "arm", "conversation"}

# The columns that a table must have, each with the names that it may go by.
Columns = Mapping[str, Sequence[str]]
_TRIAL: Columns = {"task": TASK, "success": SUCCESS}

# Where a record is, for messages, and its fields under their plain names.
Row = tuple[str, dict[str, Any]]

# What may stand between values: space, commas, comments and Markdown fences.
_GAP = re.compile(r"(?:[\s,\ufeff]|(?:#|//|```).*)*")
_LISTS = ("simulations", "results", "outcomes", "tickets", "satisfactionratings")
_YES = {"true", "t", "yes", "y", "pass", "passed", "success", "succeeded", "ok", "good"}
_NO = {"false", "f", "no", "n", "fail", "failed", "failure", "bad"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_JSON = re.compile(r'\{|\[\s*(?:[\[\]{"]|\Z)')


def text_of(path: Path, kind: str) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Give the path of a {kind}.") from None
    text = decode(data)
    if "\0" in text:
        raise UserError(
            f"{path} is not plain text. Save a workbook as CSV in UTF-8, or unpack an archive."
        )
    return text


def read_rows(text: str, file: str, columns: Columns = _TRIAL, needs: str = NEEDS) -> Iterator[Row]:
    """The content decides the format, whatever the file is called."""
    start = _skip(text, 0)
    if start == len(text):
        return iter(())
    if _JSON.match(text, start):
        return json_rows(text, file, needs=needs)
    return _table(text, file, columns, needs)


def as_success(word: str, is_reward: bool = False) -> bool | None:
    """None if the word says neither."""
    word = word.strip().lower()
    if word in _YES or word in _NO:
        return word in _YES
    if _NUMBER.fullmatch(word):
        number = float(word.replace(",", "."))
        won = abs(number - 1) <= 1e-6
        # A partial reward is a failure. A partial success is more likely a rate or a count.
        if won or number == 0 or (is_reward and number < 1):
            return won
    return None


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _fields(pairs: Iterable[tuple[str, Any]], where: str) -> Row:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        key = plain_name(name)
        if key in _READ_ONCE and key in fields and fields[key] != value:
            raise UserError(f"{where}: {name!r} is there twice, with different values. Keep one.")
        fields[key] = value
    return where, fields


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def json_rows(text: str, file: str, bare: str = "", needs: str = NEEDS) -> Iterator[Row]:
    """Read one JSON value after another, which covers both JSON and JSONL.

    A value that is only a string or a number is taken for the field `bare`, if one is named.
    """
    for line, value in json_values(text, file):
        yield from _unwrap(value, file, line, bare, needs)


def json_values(text: str, file: str) -> Iterator[tuple[int, Any]]:
    """Each value as it is, with the line that it begins on."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    line, start, end = 1, 0, 0
    while (at := _skip(text, end)) < len(text):
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            near = text[max(at, error.pos - 30) : error.pos + 30]
            raise UserError(
                f"{file}, line {error.lineno}: not valid JSON near {near!r} ({error.msg}). "
                "Repair or remove the entry, which may have been cut short."
            ) from None
        except UserError as error:
            raise UserError(f"{file}, line {line}: {error}") from None
        except (RecursionError, ValueError):
            raise UserError(
                f"{file}, line {line}: the JSON has too deep a nesting or too long a number. "
                "Remove that field."
            ) from None
        yield line, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a field that was pasted in beside its old value, JSON would keep whichever came last."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if fields[name] != value:
                raise UserError(f"{name!r:.60} is there twice, with different values. Keep one.")
    return fields


def _unwrap(value: Any, file: str, line: int, bare: str, needs: str) -> Iterator[Row]:
    if isinstance(value, dict) and not any(plain_name(name) in TASK for name in value):
        wanted = (f"{bare}s",) if bare else _LISTS
        lists = [v for name, v in value.items() if plain_name(name) in wanted]
        if len(lists) == 1 and isinstance(lists[0], list):
            value = lists[0]
    listed, needs = isinstance(value, list), f"Give each {bare} as text." if bare else needs
    for index, item in enumerate(value if listed else [value], 1):
        where = f"{file}, entry {index}" if listed else f"{file}, line {line}"
        if bare and isinstance(item, str | int):
            item = {bare: item}
        if not isinstance(item, dict):
            raise UserError(f"{where}: {item!r:.60} is not a JSON object. {needs}")
        yield _fields(item.items(), where)


def _table(text: str, file: str, columns: Columns, needs: str) -> Iterator[Row]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))  # Cells may hold transcripts.
    lines = io.StringIO(text).readlines()
    above, delimiter, header = _header(lines, file, columns, needs)
    names = [plain_name(name) for name in header]
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True)
    line = above
    for row in reader:
        where, first, line = f"{file}, line {line + 1}", line, above + reader.line_num
        cells = [cell.strip() for cell in row]
        if not any(cells) or [plain_name(cell) for cell in cells] == names:
            continue
        if cells[0].startswith(("# ", "```")) and not any(cells[1:]):
            continue
        if line - first > 1:
            _check_quotes(lines[first:line], delimiter, where)
        if any(cells[len(header) :]):
            raise UserError(
                f"{where}: {lines[first].strip()!r:.80} has more cells than the header. "
                f"Put quotes round any value that holds {delimiter!r}."
            )
        yield _fields(zip(header, cells + [""] * len(header), strict=False), where)


def _check_quotes(lines: list[str], delimiter: str, where: str) -> None:
    """A quote left open would swallow the rows below it without a word."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise UserError(f"{where}: {lines[0].strip()!r:.80} opens a quote. Close it.") from None


def _header(
    lines: list[str], file: str, columns: Columns, needs: str
) -> tuple[int, str, list[str]]:
    """Find the row that names the columns, below any titles, and the delimiter that it uses."""
    for index, line in enumerate(lines[:100]):
        for delimiter in sorted(",;\t|", key=lambda each: each not in line):
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = {plain_name(name) for name in row}
            if all(names.intersection(column) for column in columns.values()):
                return index, delimiter, row
    first = next(line.strip() for line in lines if line.strip())
    raise UserError(
        f"{file}: found no header row with {' and '.join(columns)}; the file begins "
        f"{first!r:.80}. Name the columns in a row above, as in {','.join(columns)}. {needs}"
    )

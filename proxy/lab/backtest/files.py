"""Find the conversations in files and folders: the proxy's log, cases, and what apps save."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from proxy.core.turn.entry import parse, parse_outcome
from proxy.core.wire.codec import Json, WrongShape
from proxy.errors import UserError
from proxy.lab.backtest import Recording, claude_code, requests
from proxy.lab.backtest.cases import SHAPE, recording_of
from proxy.lab.backtest.messages import fields_of, is_message
from proxy.lab.rows import json_values, text_of
from proxy.log.case import case_of
from proxy.log.files import LIVE
from proxy.log.replay import Replay, lines_of
from proxy.text import count, some_of

_SUFFIXES = (".json", ".jsonl", ".ndjson")
#: Files that hold no conversation: the proxy's own, notes, and Claude Code's about a subagent.
_NO_RECORDS = re.compile(
    r"[^.]*|.*\.(db|db-\w+|lock|token|md|toml)|agent-\w+\.meta\.json", re.IGNORECASE
)
_LISTS = ("simulations", "conversations", "results", "data")


class Records:
    """The conversations under these paths. `notes` says what was left out, once all are read."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._skipped: list[str] = []
        files = {file.resolve(): file for path in paths for file in self._files_in(path)}
        self._logs = [file for file in files.values() if _is_log(file)]
        self._saved = [file for file in files.values() if file not in self._logs]
        #: A pipe can be read only once.
        self._piped = {file: _in_file(file) for file in self._saved if not file.is_file()}
        self.notes: list[str] = []

    def read(self, show: Callable[[float], object] = float) -> Iterator[Recording]:
        """`show` is told the share of the work that is done."""
        self.notes = []
        if self._skipped:
            self.notes.append(f"Left out, as not .json or .jsonl: {some_of(self._skipped)}.")
        files = len(self._saved) + len(self._logs)
        exchanges = []  # a conversation's requests may each have a file
        for done, file in enumerate(self._saved):
            records = self._piped.get(file) or _in_file(file)
            for number, (fields, where) in enumerate(records):
                show((done + number / len(records)) / files)
                if requests.is_request(fields):
                    exchanges.append((fields, where))
                else:
                    yield recording_of(fields, where)
        for fields, where in requests.joined(exchanges):
            yield recording_of(fields, where)
        if self._logs:
            yield from self._in_log(lambda share: show(1 - (1 - share) * len(self._logs) / files))

    def _files_in(self, path: Path) -> list[Path]:
        if not path.is_dir():
            return [path]
        files = []
        for file in sorted(path.rglob("*")):
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if is_hidden or not file.is_file() or _NO_RECORDS.fullmatch(file.name):
                continue
            if file.suffix.lower() in _SUFFIXES:
                files.append(file)
            else:
                self._skipped.append(str(file))
        if not files:
            raise UserError(f"{path} has no .json or .jsonl file. Name the folder of the records.")
        return files

    def _in_log(self, show: Callable[[float], object]) -> Iterator[Recording]:
        # A conversation may run from one of the log's files into the next, or into a replica's.
        replay = Replay(self._logs)
        has_content: Counter[bool] = Counter()
        for logged in replay.conversations(show):
            case = case_of(logged)
            has_content[case is not None] += 1
            if case:
                yield recording_of(_unedited(case, logged.steps[0].turn.owner), str(logged.file))
        if not has_content[True] and not self._saved:
            raise UserError(
                f"{some_of([*map(str, self._logs)])}: no turn in this log has content, which "
                "guards need. Record some conversations with `think-proxy serve --log-content`."
            )
        if has_content[False]:
            left_out = count(has_content[False], "conversation")
            self.notes.append(f"Left out: {left_out} logged without content.")
        for file, lines in replay.unread.items():
            left_out = count(lines, "line")
            self.notes.append(f"Left out: {left_out} of the log that could not be read, in {file}.")


def _unedited(case: Json, owner: str | None) -> Json:
    """The log's stops are what happened, not what must. And its places are turns, not messages."""
    for message in case["messages"]:
        if "turn" in message:
            held = f", held round {message['round']}" if message.get("held") else ""
            message["where"] = message["turn"] + held
    name = f"{case['id']} of {owner}" if owner else case["id"]
    return fields_of(case) | {"id": name, "sessionid": case["id"], "expect": None}


def _is_log(file: Path) -> bool:
    if not file.is_file():
        return False
    if file.name == LIVE:
        return True
    with file.open("rb") as opened:
        starts = [line for _, line in islice(lines_of(opened), 20)]
        if not starts:  # a purge may have taken every line
            opened.seek(0)
            return any(line.strip() for line in opened)
    return any(parse(line) or parse_outcome(line) for line in starts)


def _in_file(file: Path) -> list[tuple[Json, str]]:
    """The fields of each record, with its place."""
    values = list(json_values(text_of(file, "file of conversations"), str(file)))
    if claude_code.is_session([value for _, value in values]):
        return [(_session(values, file), str(file))]
    if values and all(is_message(value) for _, value in values):  # one message on each line
        values = [(1, [value for _, value in values])]
    records = []
    for line, value in values:
        records += _records(value, f"{file}, line {line}" if len(values) > 1 else str(file))
    if not records:
        raise UserError(f"{file} holds no conversations. {SHAPE}")
    return records


def _session(values: list[tuple[int, Json]], file: Path) -> Json:
    session = claude_code.Session()
    for line, record in values:
        try:
            session.add(record, f"line {line}")
        except WrongShape as error:
            raise UserError(f"{file}, line {line}: {error}.") from None
    return {"id": file.stem, "messages": session.messages}


def _records(value: Any, where: str) -> list[tuple[Json, str]]:
    fields = fields_of(value)
    if requests.messages_in(fields) is None:
        value = next((fields[key] for key in _LISTS if type(fields.get(key)) is list), value)
    if type(value) is not list or any(map(is_message, value)):
        return [(_record(value, where), where)]
    # τ²-bench has the rules and the model once for the whole file.
    info = fields_of(fields.get("info"))
    shared = {
        "system": fields_of(info.get("environmentinfo")).get("policy"),
        "model": fields_of(info.get("agentinfo")).get("llm"),
    }
    places = [f"{where}, entry {number}" for number in range(1, len(value) + 1)]
    return [(shared | _record(item, at), at) for item, at in zip(value, places, strict=True)]


def _record(value: Any, where: str) -> Json:
    fields = {"messages": value} if type(value) is list else fields_of(value)
    messages = requests.messages_in(fields)
    if messages is None:
        raise UserError(f"{where}: there is no list of messages in {value!r:.80}. {SHAPE}")
    fields = fields_of(fields.get("request")) | fields | {"messages": messages}
    if name := requests.unread_reply(fields):
        raise UserError(
            f'{where}: {name} holds a reply that would go unjudged. Name it "response".'
        )
    return fields

"""Write a logged conversation as a case: its messages in the Messages API's form, and its stops.

`think-proxy case` prints it, the viewer offers it, and `backtest` reads the log by way of it.
A case is a stored format, which `docs/backtest.md` describes.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from proxy.core.turn.entry import REPLY, GuardCheck, Part, TurnEntry
from proxy.core.wire.codec import Json, loads_or_none
from proxy.engine import aliases
from proxy.engine.redact import CREDENTIAL, REDACTED, WITHHELD
from proxy.errors import UserError
from proxy.log.index import Index, OwnPrices
from proxy.log.lookup import IndexedLog
from proxy.log.replay import Logged, Step, steps_of
from proxy.log.rollout.outcomes import standing
from proxy.log.tables import conversation_key
from proxy.text import UNSAFE, some_of

VERSION = 1
CUT = "[cut from the log]"
#: Finds each place where the log has a mark in place of what was said.
MARKS = re.compile("|".join(map(re.escape, (CUT, REDACTED, WITHHELD, CREDENTIAL))))
#: How a result's text names a block that is not stored, in lines that don't list its blocks.
_TAG = re.compile(r"^\[(image|document|search_result|tool_reference)(: .*)?\]$", re.MULTILINE)


def case_text(state_dir: Path, name: str, owner: str | None, prices: OwnPrices = ()) -> str:
    """The text of a case file. Without an `owner`, only one may have used the name."""

    def write(indexed: IndexedLog) -> str:
        if owner or indexed.conversation(name)["turns"]:
            return indexed_case(indexed, name, owner)
        if len(owners := indexed.owners(name)) > 1:
            listed = some_of(owners)
            raise UserError(f"several owners use this name: {listed}. Pick one with --owner.")
        return indexed_case(indexed, name, owners[0] if owners else None)

    with closing(Index(state_dir, prices)) as index:
        return index.ask_when_complete(write)


def indexed_case(indexed: IndexedLog, name: str, owner: str | None) -> str:
    """As `case_text`, for exactly this owner. It reads only the conversation's own lines."""
    if not (steps := steps_of(indexed, name, owner)):
        raise UserError(f"the log has no conversation {name!r}.")
    case = case_of(Logged(steps, standing(indexed, conversation_key(name, owner)).outcome))
    if case is None:
        raise UserError(
            f"{name!r} was logged without its content, which a case needs. "
            "Start the proxy with --log-content, or set log_content = true."
        )
    # A number too large for a float is still its bytes, and goes in as text.
    text = json.dumps(case, indent=2, ensure_ascii=False, default=lambda raw: bytes(raw).decode())
    return UNSAFE.sub(lambda unsafe: f"\\u{ord(unsafe[0]):04x}", text) + "\n"


def case_of(logged: Logged) -> Json | None:
    """None if none of its turns has content."""
    steps = [step for step in logged.steps if step.turn.content]
    if not steps:
        return None
    first = steps[0].turn
    case: Json = {"v": VERSION, "id": first.conversation, "time": _time(first, 1)}
    case["success"] = logged.outcome and logged.outcome.success
    if logged.outcome and logged.outcome.reason:
        case["reason"] = logged.outcome.reason
    setting = _setting(first)
    writer = _Writer(setting.copy())
    for step in steps:
        writer.add(step)
    return case | {"expect": writer.expect, **setting, "messages": writer.messages}


class _Writer:
    """Lists the messages of all of a conversation's branches. They are numbered from 1."""

    def __init__(self, setting: Json) -> None:
        self.messages: list[Json] = []
        self.expect: list[Json] = []
        self._setting = setting
        #: The last message of the history, now and as each turn left it.
        self._last = 0
        self._ends: dict[Step | None, int] = {None: 0}

    def add(self, step: Step) -> None:
        # Turns from before a fork may be logged under another name, and are judged there.
        past, earlier = [], step.follows
        while earlier and earlier not in self._ends:
            past.append(earlier)
            earlier = earlier.follows
        for each in reversed(past):
            self._write(each, judge=False)
        self._write(step, judge=True)

    def _write(self, step: Step, judge: bool) -> None:
        turn, after = step.turn, self._ends[step.follows]
        messages = [*_input(turn), *_rounds(turn)] or [{"role": "user", "content": []}]
        if after != self._last:
            messages[0]["after"] = after
        if step.lacks_past:
            messages[0]["gap_before"] = True
        for message in messages:
            self.messages.append(message)
            if not message.get("held"):
                after = len(self.messages)
            if "round" in message and not judge:
                message["judge"] = False
            elif "round" in message:
                self._note_changes(message, turn)
                stops = [stop for stop in turn.stops if stop.round == message["round"]]
                self.expect += [_expected(stop, len(self.messages)) for stop in stops]
        self._last = self._ends[step] = after

    def _note_changes(self, message: Json, turn: TurnEntry) -> None:
        for name, value in _setting(turn).items():
            if self._setting.get(name) != value:
                message[name] = self._setting[name] = value


def _setting(turn: TurnEntry) -> Json:
    """What guards see of a request, besides its messages."""
    assert turn.content
    logged = turn.content.user_id or ""
    user_id: object = turn.content.user_id
    if len(logged) >= aliases.LONGEST_NAME:
        user_id = logged + CUT
    elif turn.content.user_id_is_number and not MARKS.search(logged):
        user_id = loads_or_none(logged)
    setting: Json = {"route": turn.route, "model": turn.model, "user_id": user_id}
    if turn.content.tools is not None:
        setting["tools"] = turn.content.tools
    return setting


def _expected(stop: GuardCheck, message: int) -> Json:
    is_call = stop.call is not None and stop.call.type == "tool_call"
    item: Json = {"call": stop.call.id} if stop.call and is_call else {"reply": message}
    item["stopped_by"] = stop.name
    return item | {"undecided": True} if stop.undecided else item


def _input(turn: TurnEntry) -> list[Json]:
    assert turn.content
    groups: list[list[Part]] = []
    for part in turn.content.input:
        if not groups or part.opens or part.role != groups[-1][-1].role:
            groups.append([])
        groups[-1].append(part)
    has_blocks = turn.content.size_after is not None
    messages = [_message(parts[0].role or "user", parts, has_blocks) for parts in groups]
    # The app wrote this itself, for the model to go on from.
    return [each | {"judge": False} if each["role"] == "assistant" else each for each in messages]


def _rounds(turn: TurnEntry) -> Iterator[Json]:
    """A message for each round that the guards saw, and one for what the app got besides."""
    assert turn.content
    sent: dict[int | None, list[Part]] = defaultdict(list)
    for part in turn.content.output:
        if part.type in ("text", "omitted") or part.name in turn.tool_calls:
            sent[part.round].append(part)
        elif part.type == "tool_call":  # it ran upstream, so guards know only its name
            sent[part.round].append(Part("server_tool_use", name=part.name))
    for number in range(1, turn.rounds + 1):
        shown = sent.pop(number, [])
        held = _withheld(turn, number, shown)
        is_last = number == turn.rounds
        if held or (turn.failed and is_last and any(c.round == number for c in turn.guards)):
            own = [part for part in shown if part.type != "server_tool_use"]
            yield _round(turn, number, own + held) | {"held": True}
        elif (shown or is_last) and not (turn.failed and is_last):
            yield _round(turn, number, shown)
            continue
        if shown:
            yield _message("assistant", shown) | {"judge": False, "stop_reason": "tool_use"}
    for parts in sent.values():  # the proxy's own, when it gives up
        yield _message("assistant", parts) | {"judge": False}


def _withheld(turn: TurnEntry, number: int, shown: list[Part]) -> list[Part]:
    """What the app never got of a round. If the line does not list that, its verdicts tell."""
    if not any(check.round == number for check in turn.guards):
        return []  # it was a draft, which no guard reads
    parts = [part for part in turn.withheld if part.round == number]
    for check in turn.objections:
        known = [(part.type, part.id) for part in shown + parts]
        if check.round == number and check.call and (check.call.type, check.call.id) not in known:
            parts.append(check.call)
    return parts


def _round(turn: TurnEntry, number: int, parts: list[Part]) -> Json:
    message = _message("assistant", parts)
    details = turn.round_details[number - 1 : number]
    message["stop_reason"] = details[0].stop_reason if details else turn.stop_reason
    message |= {"time": _time(turn, number), "turn": turn.id, "round": number}
    # A call that passed beside a stopped one may not be in the line, and a guard may count it.
    judged = Counter(c.name for c in turn.guards if c.round == number and c.tool != REPLY)
    if max(judged.values(), default=0) > sum(part.type == "tool_call" for part in parts):
        message["gap_before"] = True
    return message


def _time(turn: TurnEntry, number: int) -> str:
    """When the round ended, which is when it was judged."""
    moment = turn.ts
    for detail in turn.round_details[number - 1 : number]:
        moment -= timedelta(milliseconds=turn.timings.total_ms - detail.start_ms - detail.ms)
    return moment.isoformat(timespec="milliseconds")


def _message(role: str, parts: Sequence[Part], has_blocks: bool = True) -> Json:
    blocks = [_block(part, has_blocks) for part in parts if part.type != "omitted"]
    is_plain = len(blocks) == 1 and blocks[0]["type"] == "text"
    message: Json = {"role": role, "content": blocks[0]["text"] if is_plain else blocks}
    # Without its id, a result can't be told from another call's. Nor a call, without its name.
    names = [f"{part.id} {part.name}" for part in parts if part.type.startswith("tool_")]
    if len(blocks) < len(parts) or any(map(MARKS.search, names)):
        message["gap_before"] = True
    return message


def _block(part: Part, has_blocks: bool) -> Json:
    text = (part.text or "") + (CUT if part.cut else "")
    if part.type == "text":
        return {"type": "text", "text": text}
    if part.type == "tool_call":
        # A cut or a redaction may have left no JSON.
        arguments = loads_or_none(text)
        call = {"type": "tool_use", "id": part.id, "name": part.name}
        call |= {"toolset_name": part.toolset} if part.toolset else {}
        return call | {"input": text if arguments is None else arguments}
    if part.type == "server_tool_use":
        return {"type": part.type, "name": part.name}
    if part.type != "tool_result":
        return {"type": part.type}
    content = _pieces(text, part) if has_blocks else _without_tags(text)
    marks = {"is_error": part.is_error, "status": part.status}
    block = {"type": "tool_result", "tool_use_id": part.id, "content": content}
    return block | {name: value for name, value in marks.items() if value}


def _pieces(text: str, result: Part) -> str | list[Json]:
    """A result's content, with its blocks apart again. An image or a file keeps only its type."""
    lines = text.split("\n")
    if not result.blocks:
        return text
    # A cut, or a redaction across lines, has moved the blocks' bounds.
    if result.cut or len(lines) != sum(size for _, size in result.blocks):
        return CUT + text
    blocks: list[Json] = []
    for kind, size in result.blocks:
        piece, lines = "\n".join(lines[:size]), lines[size:]
        blocks.append({"type": "text", "text": piece} if kind == "text" else {"type": kind})
    return blocks


def _without_tags(text: str) -> str:
    """An image is no fact, but the text of a document would have been."""
    return _TAG.sub(lambda tag: "" if tag[1] in ("image", "tool_reference") else CUT, text).strip()

"""The turn machine, against sound and damaged rounds: an outcome, no leak and no false ending."""

import json
import re
from collections import Counter

from proxy.core.turn.actions import Failed, Finished, NextRound
from proxy.core.wire.errors import Failure
from tests.fuzz import script
from tests.fuzz.script import SECRET, THOUGHT
from tests.support import replies
from tests.support.chat import Answer
from tests.support.core import Driver

_BLANK = "^"
_SIGNATURE = replies.error(400, message="Invalid `signature` in `thinking` block").body
_WHY = re.compile(rb'"stop_reason":\s*"')
_STOP = replies.frame({"type": "message_stop"})
_ENDED = re.compile(rb'(?m)^data: ?{"type":"message_stop"}\r?$')


def build(dice):
    body = script.opening(dice) | {"stream": not dice.one_in(4)}
    think = dice.pick(["tool", "tool", "tool", "native"])
    thinks, sound = think == "tool" and not dice.one_in(4), dice.one_in(3)
    return {
        "body": replies.encode(body),
        "think": think,
        "route": {"max_rounds": dice.pick([8, 1, 2]), "usage": dice.pick(["context", "billed"])},
        "thinks": thinks,
        "sound": sound,
        "rounds": [_round(dice, body["stream"], thinks, sound) for _ in range(1 + dice.below(5))],
        "more": dice.pick([{}, {}, {"checks": ["look*"]}, {"cache": True}, {"hold_text": True}]),
    }


def _round(dice, stream, thinks, sound):
    if dice.one_in(12):
        body = dice.pick([replies.error(529).body, _SIGNATURE, b"<html>", None])
        return {"status": dice.pick([529, 400, 429]), "body": body}
    if not sound and dice.one_in(16):
        stream = not stream
    message = script.message(dice, _BLANK * len(THOUGHT) if thinks else None)
    if stream:
        value = _events(dice, message)
    elif dice.one_in(8) and thinks:
        cut = {"type": "incomplete_tool_use", "tool_use_id": dice.id("toolu"), "name": "think"}
        cut["partial_json"] = '{"thought": "' + _BLANK * len(THOUGHT)
        value = message | {"stop_reason": "max_tokens", "incomplete_content": [cut]}
    else:
        value = message
    for _ in range(0 if sound else dice.below(3)):
        value = dice.damage(value)
    # Thoughts go in last, and only where a think call has survived the damage.
    garbled = not sound and dice.one_in(8)
    if not garbled:
        value = _plant_in_events(value) if stream else _plant_in_message(value)
    data = b"".join(map(script.frame, value)) if stream else replies.encode(value)
    if garbled:
        data = dice.damage_bytes(data)
    elif dice.one_in(10) and not sound:
        data = data[: len(data) - dice.pick([1, 2, 20, dice.below(len(data) + 1)])]
    if stream and dice.one_in(8):
        data = data.replace(b"\n", b"\r\n")
    return {"chunks": dice.split(data)} if stream else {"json": data}


def _events(dice, message):
    events, shape = list(replies.events(message)), dice.below(12)
    stops = [event for event in events if event["type"] == "content_block_stop"]
    if shape == 1:  # whole blocks in the opening event
        return [{"type": "message_start", "message": message}, events[-1]]
    if shape == 2:  # overlapping blocks, as llama.cpp sends them
        return [*(event for event in events[:-2] if event not in stops), *stops, *events[-2:]]
    if shape == 3 and stops and stops[-1]["index"] == len(message["content"]) - 1:
        stops[-1]["incomplete"] = True
    elif shape == 4:
        events.insert(dice.below(len(events)), replies.error_body("overloaded_error", "Busy"))
    return events


def _is_think(block):
    kinds = ("tool_use", "incomplete_tool_use")
    return isinstance(block, dict) and block.get("name") == "think" and block.get("type") in kinds


def _plant(value):
    return json.loads(json.dumps(value).replace(_BLANK, SECRET))


def _plant_in_message(message):
    for key in ("content", "incomplete_content"):
        if isinstance(message, dict) and isinstance(blocks := message.get(key), list):
            message[key] = [_plant(block) if _is_think(block) else block for block in blocks]
    return message


def _plant_in_events(events):
    thinking = {}
    for position, event in enumerate(events):
        if not isinstance(event, dict):
            continue
        kind, index = event.get("type"), repr(event.get("index"))
        if kind == "message_start":
            _plant_in_message(event.get("message"))
        elif kind == "content_block_start":
            thinking[index] = _is_think(event.get("content_block"))
        elif kind == "content_block_delta" and thinking.get(index):
            events[position] = _plant(event)
    return events


def check(case):
    plan = script.plan_for(case["body"], case["think"], **case["route"], **case.get("more", {}))
    turn, planted = Driver(plan), False
    for round_ in case["rounds"]:
        request = turn.start_round()
        json.loads(request)
        came = b"".join(_parts(round_))
        planted = planted or SECRET.encode() in came
        _play(turn, round_, request)
        assert turn.outcome, "a round has no outcome"
        assert not _ENDED.search(turn.sent), "the reply ends before it is stored"
        if not isinstance(turn.outcome, NextRound):
            break
    outcome, sent = turn.outcome, turn.sent
    turn.take(turn.machine.abandon())
    summary = turn.entry()
    if isinstance(outcome, Failed):
        sent += outcome.data
        assert not _ENDED.search(sent), "the reply ends before it is stored"
        told = outcome.failure.body + outcome.failure.as_event()
        # An error that repeats the request is masked if it holds 12 characters of a thought.
        assert SECRET.encode() * (12 if "status" in round_ else 1) not in told, "an error leaks"
    elif isinstance(outcome, Finished):
        sent += outcome.data
    assert SECRET.encode() not in sent, "a thought leaks"
    if summary.holds and case["sound"]:
        # The dice can give two calls the same id, so it is the number of calls that is checked.
        later = b"".join(
            part for each in case["rounds"][summary.holds[0].round :] for part in _parts(each)
        )
        assert sent.count(b'"lookup"') <= later.count(b'"lookup"'), "a held call leaks"
    if isinstance(outcome, Finished):
        assert "json" in round_ or _WHY.search(came), "done without a stop reason"
        if planted and case["sound"] and b"overloaded" not in repr(case).encode():
            assert any(SECRET in each for each in turn.thoughts), "a thought is not logged"
        # Calls that come whole in `message_start` are restreamed, in case they must be held.
        taken_apart = plan.injection.check_before and b'"content":[{' in came
        if (
            not case["thinks"]
            and not plan.injection.blanks
            and summary.rounds == 1
            and not taken_apart
        ):
            _check_unchanged(came, sent, case["sound"])
        if case["sound"] and outcome.streams:
            Answer(200, {"Content-Type": "text/event-stream"}, sent).message()


def _parts(round_):
    return round_.get("chunks", [round_.get("json", b"")])


def _check_unchanged(came, sent, sound):
    """A damaged stream may lose repeated frames, and gain the ending that it lacked.

    The ending is held until the turn is stored, so a block that follows it overtakes it.
    """
    added = Counter(sent.split()) - Counter(came.split()) - Counter(_STOP.split())
    same = sent == came if sound else not added
    assert same, "a reply without a think call is changed"


def _play(turn, round_, request):
    """One round, as the engine runs it."""
    if "status" in round_:
        turn.fail(Failure.from_status(round_["status"], round_["body"] or request, None, 0))
    elif "json" in round_:
        turn.receive(round_["json"])
    else:
        turn.stream(round_["chunks"])

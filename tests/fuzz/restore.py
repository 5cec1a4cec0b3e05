"""Restore, after a real conversation whose history is then edited and whose records are damaged."""

import json

from proxy.core.turn.actions import Failed, Finished, NextRound
from proxy.core.wire.codec import WrongShape
from proxy.core.wire.errors import ApiError, Failure
from tests.fuzz import script
from tests.support import replies
from tests.support.chat import results_for
from tests.support.core import Driver

_RECOVERABLE = ("thread_unsupported_request", "thread_not_found")
_REJECTED = Failure.from_status(400, b"`thinking` blocks cannot be modified", None, 0)
_USAGE = {"id": "msg_1", "usage": {"output_tokens": 1}}
_LAST_ROUNDS = [
    replies.encode(_USAGE | {"content": [block], "stop_reason": stop})
    for block, stop in [(replies.think("So.", "t"), "tool_use"), (replies.text("Yes."), "end_turn")]
]


def build(dice):
    body, think = script.opening(dice), dice.pick(["tool", "tool", "tool", "native"])
    stored, owed, earlier = {}, 0, []
    thought = script.THOUGHT if think == "tool" else None

    def model(rounds):
        while True:
            rounds.append(replies.encode(script.message(dice, thought)))
            yield rounds[-1]

    for _ in range(1 + dice.below(3)):
        earlier.append((data := replies.encode(body), think, rounds := []))
        turn = _play(data, think, model(rounds), stored)
        if isinstance(turn.outcome, Failed):
            break
        reply = json.loads(turn.outcome.data)
        if any(block["type"] != "text" or block["text"].strip() for block in reply["content"]):
            owed += turn.entry().hidden_rounds > 0 and "thread" not in body
            body["messages"].append({"role": "assistant", "content": reply["content"]})
        if "thread" in body:
            body = {key: body[key] for key in body if key not in ("system", "tools")}
            body["thread"] = {"type": "continue", "previous_message_id": reply["id"]}
            body["messages"] = []
        elif reply["stop_reason"] == "pause_turn" and not results_for(reply["content"]):
            break
        body["messages"].append({"role": "user", "content": results_for(reply["content"]) or "Go."})
        if "thread" in body:
            break
    before = data = replies.encode(body)
    for _ in range(dice.below(4)):
        body = _edit(dice, body)
        data = replies.encode(body)
    if dice.one_in(12):
        data = dice.damage_bytes(data)
    later = dice.pick(["tool", "native", "on", "off"]) if dice.one_in(6) else think
    return {
        "body": data,
        "think": later,
        "prompt": "An edited policy." if dice.one_in(6) else "Check first.",
        "earlier": earlier,
        # By position, so that a saved case does not depend on how keys are made.
        "damaged": {n: _damage(dice, v) for n, v in enumerate(stored.values()) if dice.one_in(2)},
        "owed": owed if (data, later) == (before, think) else 0,
    }


def _play(body, think, rounds, stored):
    """Run a turn, and add its records to `stored`."""
    turn = Driver(script.plan_for(body, think, stored))
    for reply in rounds:
        turn.start_round()
        turn.receive(reply)
        if not isinstance(turn.outcome, NextRound):
            break
    if isinstance(turn.outcome, Finished):
        stored |= turn.outcome.records | stored
    return turn


def _edit(dice, body):
    """What clients do to a history, and what no client should."""
    how, messages = dice.below(8), body.get("messages")
    if how < 3 or not messages or not isinstance(messages, list):
        return dice.damage(body)
    message = dice.pick(messages)
    if how == 3:
        return body | {"messages": dice.pick([messages[:-1], messages[2:], messages + messages])}
    if not isinstance(message, dict) or not isinstance(content := message.get("content"), list):
        return body
    blocks = [block for block in content if isinstance(block, dict)]
    if how == 4:
        dropped = dice.pick(["thinking", "text", "tool_use"])
        message["content"] = [block for block in blocks if block.get("type") != dropped]
    elif how == 5:
        message["content"] = "".join(str(block.get("text", "")) for block in blocks)
    elif how == 6:
        message["content"] = [block | {"cache_control": {"type": "ephemeral"}} for block in blocks]
    else:
        message["content"] = [*blocks, *script.message(dice, None)["content"]]
    return body


def _damage(dice, record):
    if dice.one_in(4):
        return dice.damage_bytes(record)
    return replies.encode(dice.damage(json.loads(record)))


def check(case):
    stored = {}
    for turn in case["earlier"]:
        _play(*turn, stored)
    sound = _attempt(case, stored, b"ours")
    if case["owed"]:
        assert isinstance(sound, bytes), "an untouched history is refused"
        assert sound.count(script.THOUGHT.encode()) >= case["owed"], "a thought is not restored"

    theirs = _attempt(case, stored, b"theirs")
    assert theirs == _attempt(case, {}, b"theirs"), "a record is used under another owner"

    if case["damaged"]:
        keys = list(stored)
        damaged = _attempt(
            case, stored | {keys[n]: data for n, data in case["damaged"].items()}, b"ours"
        )
        if isinstance(sound, bytes) and isinstance(_attempt(case, {}, b"ours"), bytes | str):
            assert isinstance(damaged, bytes | str), "a damaged record costs the request"


def _attempt(case, stored, owner):
    """The upstream's request, the code of an error that clients recover from, or None."""
    try:
        plan = script.plan_for(case["body"], case["think"], stored, owner, case["prompt"])
    except WrongShape:
        return None
    except ApiError as error:
        assert "not valid JSON" not in str(error) or not _is_json(case["body"]), "JSON is blamed"
        return error.code if error.code in _RECOVERABLE else None
    # A plan must be good for a whole turn, with a rejected signature and a hidden round.
    turn = Driver(plan)
    request = turn.start_round() or case["body"]
    if plan.injection.mode != "off":
        turn.fail(_REJECTED)
        if not isinstance(turn.outcome, NextRound):
            turn = Driver(plan)
        for reply in _LAST_ROUNDS[not plan.injection.hides :]:
            turn.start_round()
            turn.receive(reply)
        assert isinstance(turn.outcome, Finished), "a plan cannot finish its turn"
    return request


def _is_json(data):
    try:
        json.loads(data.decode())
    except (ValueError, RecursionError):
        return False
    return True

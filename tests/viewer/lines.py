"""Log lines with content, for the viewer's tests."""

import json
from hashlib import sha256

from proxy.log.erase import Take, erase
from proxy.log.files import LIVE
from tests.log.sample import ago, turn

NAMES = "#conversations strong"
#: At $3 in and $15 out, the sample turn costs $0.00615, and its hidden round $0.0051.
PRICED = "claude-sonnet-4-6"
LOST = "rounds_lost: earlier hidden rounds were not restored."


def user(text):
    return {"type": "text", "role": "user", "text": text}


def agent(text, round=2):
    return {"type": "text", "round": round, "text": text}


def call(name, round=2, **arguments):
    return {"type": "tool_call", "round": round, "name": name, "text": json.dumps(arguments)}


def result(name, text, is_error=False):
    return {"type": "tool_result", "role": "user", "name": name, "text": text, "is_error": is_error}


def said(id, *parts, **fields):
    """A turn with these parts as its content."""
    content = {
        "input": [part for part in parts if "role" in part],
        "output": [part for part in parts if "round" in part],
    }
    names = {
        "tool_results": [part["name"] for part in parts if part["type"] == "tool_result"],
        "tool_errors": [part["name"] for part in parts if part.get("is_error")],
        "tool_calls": [part["name"] for part in parts if part["type"] == "tool_call"],
    }
    return turn(id, content=content, **names | fields)


def linked(id, after=None, **fields):
    """The fields of a line of turn `id`, in a conversation with no name, that follows `after`."""

    def digest(text):
        return text and sha256(text.encode()).hexdigest()[:16]

    link = {"follows": digest(after), "request": digest(f"ask {id}"), "reply": digest(id)}
    return {"conversation": "90d9b521c688", "named": False, "link": link} | fields


def filler(count, size=2000, **fields):
    """Turns of other conversations, one each."""
    return [
        said(f"f{n}", user("x" * size), **{"conversation": f"other-{n}"} | fields)
        for n in range(count)
    ]


def purge_conversation(state_dir, name):
    assert erase(state_dir, lambda line: Take.LINE if line["conversation"] == name else None)


def check(name, outcome="stopped", round=1, next=None, card="amex", **fields):
    """A guard's verdict on a refund."""
    made = None if outcome == "passed" else call("refund", round, card=card)
    own = {"name": name, "tool": "refund", "outcome": outcome, "round": round, "next": next}
    return own | {"why": "Refund only to the card that paid.", "call": made} | fields


def began(name, arm, **fields):
    """The turn in which a conversation was given its arm."""
    split = {"named": True, "arm": arm, "weights": {"off": 50, "tool:shop": 50}}
    return said(f"{name}-1", user("Hi"), **{"conversation": name} | split | fields)


def outcome(name, success, **fields):
    line = {"event": "outcome", "v": 1, "ts": ago(), "id": "o", "conversation": name}
    return line | {"success": success} | fields


def held(next=None, **fields):
    """The fields of a turn whose call was held for a second look."""
    return {"guards": [check("check_before", "held", next=next, why=None)]} | fields


def written(state_dir):
    """The outcomes in the log."""
    lines = map(json.loads, (state_dir / LIVE).read_text().splitlines())
    return [line for line in lines if line["event"] == "outcome"]

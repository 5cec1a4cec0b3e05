"""Requests and replies made from dice, and the few lines that drive the core without a server."""

from proxy.core.policy.prompt import Policy
from tests.support import replies
from tests.support.chat import LOOKUP, MODEL, NEW_MODEL, request
from tests.support.core import make_plan

#: A thought is a run of one character that nothing else holds, so any piece of one is noticed.
SECRET = "~"
THOUGHT = SECRET * 24
WORDS = ["Hello.", "", " ", "\n\nMore.\n", "é\u2028😀", "\ud83d", 'a "b" \\', "long " * 30]
STOPS = ["end_turn", "tool_use", "max_tokens", "pause_turn", "refusal", "stop_sequence", "new"]
OPTIONS = [
    {"tools": [LOOKUP]},
    {"system": "Be brief."},
    {"model": NEW_MODEL},
    {"thinking": {"type": "adaptive"}},
    {"output_config": {"format": {"type": "json_schema"}}},
    {"thread": {"type": "create"}},
    {"metadata": {"user_id": "u"}, "container": {"skills": []}, "resumption": {"token": "t"}},
]


def opening(dice):
    body = request("Hi.", model=MODEL)
    for option in OPTIONS:
        if dice.one_in(4):
            body |= option
    if dice.one_in(8):
        body["messages"].append({"role": "assistant", "content": "Well,"})
    return body


def message(dice, thought=THOUGHT):
    """A reply such as the API gives. With no `thought`, it has no think call."""
    content = [_block(dice, thought) for _ in range(dice.pick([1, 2, 2, 3, 4, 0]))]
    calls = any(block["type"] == "tool_use" for block in content)
    usual = "tool_use" if calls else "end_turn"
    return {
        "id": dice.id("msg"),
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": dice.pick(STOPS) if dice.one_in(4) else usual,
        "usage": {"input_tokens": 9, "output_tokens": 7},
        **dice.pick([{}, {}, {"container": {"id": "c"}}, {"stop_details": {"category": "c"}}]),
    }


def _block(dice, thought):
    kind = dice.below(16)
    if kind in (1, 2, 3, 4, 5, 6) and thought:
        return replies.think(thought, dice.id("toolu"))
    if kind in (7, 8):
        return replies.call(id=dice.id("toolu" if kind == 7 else "call")[: 99 if kind == 7 else 11])
    if kind in (9, 10):
        return replies.thinking(dice.pick(WORDS)) | {"signature": dice.id("sig")}
    if kind == 11:
        return dice.pick(
            [
                replies.text("Cited.", citations=[{"type": "char_location"}]),
                replies.call("search", dice.id("srvtoolu"), q=1) | {"type": "server_tool_use"},
                {"type": "redacted_thinking", "data": dice.id("data")},
                {"type": "compaction", "content": "So far."},
                {"type": "fallback"},
                {"type": "unheard_of"},
            ]
        )
    return replies.text(dice.pick(WORDS))


def frame(event):
    kind = event.get("type") if isinstance(event, dict) else None
    name = kind.encode() if isinstance(kind, str) and kind.isascii() else b"unknown"
    return b"event: %s\ndata: %s\n\n" % (name, replies.encode(event))


def plan_for(
    body, think="tool", stored=None, owner=b"ours", prompt="Check first.", checks=(), **route
):
    return make_plan(
        body, think, stored, owner, Policy("fuzz", prompt, check_before=tuple(checks)), **route
    )

"""What is sent, what the upstream answers, and what must come of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from random import Random

import orjson

from benchmarks.gateways import history
from benchmarks.gateways.history import Json, Turn
from benchmarks.gateways.upstream import Script
from tests.support.replies import encode, events, frame, new_id, text

MODEL = "claude-sonnet-4-6"
#: Measured in rounds, for time and CPU.
TIMED = ("small", "stream", "paced", "agent", "foreign", "long", "think")
TICK = frame(
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " on"}}
)
_HUGE = 30_000_000


@dataclass(frozen=True, eq=False)
class Call:
    """A request, and the reply that it must get."""

    #: The body, on either side of its serial number.
    head: bytes
    tail: bytes
    stream: bool
    content: list[Json]
    #: The reply as the upstream writes it, in the last round.
    wire: bytes
    #: The messages that the upstream must be sent, in the last round.
    upstream_sees: list[Json]
    #: The earlier hidden rounds among them.
    restored: int = 0

    @property
    def size(self) -> int:
        return len(self.head) + len(history.NONCE) + len(self.tail)


@dataclass(frozen=True)
class Workload:
    scripts: dict[str, Script]
    #: One turn through a gateway that hides rounds, and the same turn through any other.
    hiding: list[Call]
    plain: list[Call]
    #: The earlier turns, which put their hidden rounds in the store.
    earlier: list[Call] = field(default_factory=list)


@cache
def workload(name: str) -> Workload:
    rng = Random(name)
    match name:
        case "small" | "huge-message":
            words = history.prose(rng, 420) if name == "small" else _huge_text(rng)
            return _single(name, words, Script([]), 300)
        case "stream" | "paced" | "held-small" | "ticking":
            script = Script(
                [],
                stream=True,
                gap=0.0005 if name == "paced" else 0,
                hold=name in ("held-small", "ticking"),
                tick=TICK if name == "ticking" else b"",
            )
            return _single(name, history.prose(rng, 420), script, 294 * _DELTA)
        case "think":
            return _think(rng)
        case "agent":
            return _agent(name, 100, Script([]))
        case "foreign":
            known = _agent(name, 100, Script([]))
            return Workload(known.scripts, known.plain, known.plain)
        case "held-agent":
            return _agent(name, 100, Script([], stream=True, hold=True))
        case "long":
            return _agent(name, 1000, Script([]))
        case "huge-history":
            return _agent(name, 7810, Script([]))
    raise KeyError(name)


#: Characters in a delta. A text of 294 deltas makes a stream of 300 events.
_DELTA = 12
_rng = Random("settings")
_CHAT = {"system": history.prose(_rng, 620), "tools": history.tools(_rng, 2, 130)}
_AGENT = {
    "system": [text(history.prose(_rng, 6000), **history.CACHED)],
    "tools": history.tools(_rng, 7, 600),
}


def _huge_text(rng: Random) -> str:
    piece = history.listing(rng, 100_000)
    return piece * round(_HUGE / len(orjson.dumps(piece)))


def _single(name: str, words: str, script: Script, answer_size: int) -> Workload:
    asked = [{"role": "user", "content": history.cued(words, name)}]
    content = [text(history.prose(Random(0), answer_size))]
    script = replace(script, rounds=[_wire(content, script.stream)])
    call = _call(_CHAT, asked, script, content)
    return Workload({name: script}, [call], [call])


def _think(rng: Random) -> Workload:
    """A gateway that hides nothing gets the three calls of an app that runs the tool itself."""
    asked = [{"role": "user", "content": history.cued(history.prose(rng, 420), "think")}]
    thoughts = [history.thought(rng), history.thought(rng)]
    contents = [thoughts[:1], thoughts[1:], [text(history.prose(rng, 100 * _DELTA))]]
    script = Script([_wire(content, True) for content in contents], stream=True)
    tool = history.tools(rng, 1, 200)[0] | {"name": "think"}
    settings = _CHAT | {"tools": [*_CHAT["tools"], tool]}
    plain = [
        _call(settings, asked + history.hidden_rounds(thoughts[:done]), script, content, done)
        for done, content in enumerate(contents)
    ]
    one = replace(_call(_CHAT, asked, script, contents[-1]), upstream_sees=plain[-1].upstream_sees)
    return Workload({"think": script}, [one], plain)


def _agent(name: str, length: int, script: Script) -> Workload:
    *past, last = history.conversation(name, length + 1)
    scripts, earlier = {}, []
    for number, turn in enumerate(past):
        # To play a longer history whole would take minutes. The turns that think, and the calls
        # that a key rests on, are played with the history trimmed to their task.
        anchors = number % history.TASK_TURNS == history.TASK_TURNS - 2 or number == length - 1
        if length <= 100 or turn.thoughts or anchors:
            first = 0 if length <= 100 else number - number % history.TASK_TURNS
            rounds = [_wire([one], False) for one in turn.thoughts] + [_wire(turn.reply, False)]
            scripts[turn.cue] = Script(rounds)
            earlier.append(_agent_call(past[first : number + 1], scripts[turn.cue])[0])
    if script.hold:
        last = replace(last, reply=[text(history.prose(Random(0), 300))])
    scripts[last.cue] = replace(script, rounds=[_wire(last.reply, script.stream)])
    hiding, plain = _agent_call([*past, replace(last, thoughts=[])], scripts[last.cue])
    return Workload(scripts, [hiding], [plain], earlier)


def _agent_call(turns: list[Turn], script: Script) -> tuple[Call, Call]:
    plain = _call(_AGENT, history.messages(turns, restored=False), script, turns[-1].reply)
    sees = history.messages(turns, restored=True) + history.hidden_rounds(turns[-1].thoughts)
    restored = sum(len(turn.thoughts) for turn in turns[:-1])
    return replace(plain, upstream_sees=sees, restored=restored), plain


def _call(
    settings: Json, messages: list[Json], script: Script, content: list[Json], round_: int = -1
) -> Call:
    request = {"max_tokens": 4096, "messages": messages, "model": MODEL} | settings
    body = orjson.dumps(request | ({"stream": True} if script.stream else {}))
    head, _, tail = body.rpartition(history.NONCE.encode())
    return Call(head, tail, script.stream, content, b"".join(script.rounds[round_]), messages)


def stop_reason(content: list[Json]) -> str:
    return "tool_use" if content[-1]["type"] == "tool_use" else "end_turn"


def _wire(content: list[Json], stream: bool) -> list[bytes]:
    usage = {"input_tokens": 520, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    message = {
        "id": new_id("msg", Random(repr(content))),
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": content,
        "stop_reason": stop_reason(content),
        "stop_sequence": None,
        "usage": usage | {"output_tokens": 90, "service_tier": "standard"},
    }
    if not stream:
        return [encode(message)]
    return [frame(piece) for event in events(message) for piece in _in_small_deltas(event)]


def _in_small_deltas(event: Json) -> Iterator[Json]:
    if event["type"] != "content_block_delta":
        yield event
        return
    delta = event["delta"]
    key = "text" if "text" in delta else "partial_json"
    for at in range(0, len(delta[key]) or 1, _DELTA):
        yield event | {"delta": delta | {key: delta[key][at : at + _DELTA]}}

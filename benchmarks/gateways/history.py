"""A coding agent's conversation, made up from a seed."""

from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks.gateways.upstream import CUE, THOUGHT
from tests.support.replies import call, new_id, text, think

Json = dict[str, Any]

#: A task is a user's message, six tool calls and a reply of text alone.
TASK_TURNS = 7
#: Stands in each cue. A measured request has a serial number in its last one.
NONCE = "0" * 10
CACHED = {"cache_control": {"type": "ephemeral"}}

_VOCABULARY = (
    "the a of to and in is for with that each when order refund booking customer account payment "
    "file test error value request record change check before after first returns should fails "
    "balance invoice address status update missing because other already policy amount café"
)
_RESULT_SIZES = (300, 5200, 1400, 9000, 700, 3100, 6400, 150, 2300, 7000)
_WORDS = _VOCABULARY.split()
_TOOLS = ("read_file", "search", "run_command", "edit_file", "list_files", "run_tests", "git_diff")


@dataclass(frozen=True)
class Turn:
    cue: str
    ask: Json
    #: The think calls of its hidden rounds, one a round.
    thoughts: list[Json]
    reply: list[Json]


def prose(rng: Random, size: int) -> str:
    return " ".join(rng.choices(_WORDS, k=size // 3 + 1))[: size - 1] + "."


def listing(rng: Random, size: int) -> str:
    """Numbered source lines, with the quotes, tabs and newlines that JSON must escape."""
    lines = (
        '{:>5}\t    {}_{} = {}("{}", {})  # {} {}\n'.format(n, *rng.choices(_WORDS, k=7))
        for n in range(size // 30 + 1)
    )
    return "".join(lines)[:size]


def cued(words: str, cue: str) -> str:
    return f"{words} {CUE.decode()}{cue} {NONCE}]"


def user(*blocks: Json) -> Json:
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks: Json) -> Json:
    return {"role": "assistant", "content": list(blocks)}


def result(called: Json, content: str) -> Json:
    return {"type": "tool_result", "tool_use_id": called["id"], "content": content}


def thought(rng: Random) -> Json:
    block: Json = think(THOUGHT.decode() + prose(rng, 480), new_id("toolu", rng))
    return block


def tools(rng: Random, count: int, size: int) -> list[Json]:
    def tool(name: str) -> Json:
        fields = {
            key: {"type": "string", "description": prose(rng, 50)} for key in ("path", "query")
        }
        schema = {"type": "object", "properties": fields, "required": ["path"]}
        return {"name": name, "description": prose(rng, size), "input_schema": schema}

    return [tool(name) for name in _TOOLS[:count]]


def conversation(name: str, length: int) -> list[Turn]:
    """About 4 KB a turn. Every third turn has a hidden round."""
    rng, turns = Random(name), list[Turn]()
    source = listing(rng, 100_000)
    for number in range(length):
        cue, step = f"{name}.{number}", number % TASK_TURNS
        if step == 0:
            ask = text(cued(prose(rng, 300), cue))
        else:
            start, size = rng.randrange(90_000), _RESULT_SIZES[number % 10]
            ask = result(turns[-1].reply[-1], cued(source[start : start + size], cue))
        if step == TASK_TURNS - 1:
            reply = [text(prose(rng, 800))]
        else:
            path = "src/{}/{}.py".format(*rng.sample(_WORDS, 2))
            own = call(rng.choice(_TOOLS), new_id("toolu", rng), path=path, query=prose(rng, 60))
            reply = [text(prose(rng, 160)), own] if rng.random() < 0.6 else [own]
        turns.append(Turn(cue, user(ask), [thought(rng)] if number % 3 == 2 else [], reply))
    return turns


def hidden_rounds(thoughts: list[Json]) -> list[Json]:
    return [each for one in thoughts for each in (assistant(one), user(result(one, "Noted.")))]


def messages(turns: list[Turn], *, restored: bool) -> list[Json]:
    """Up to the last turn's question, as the caller has them or as the model must see them."""
    found = []
    for turn in turns[:-1]:
        hidden = hidden_rounds(turn.thoughts) if restored else []
        found += [turn.ask, *hidden, assistant(*turn.reply)]
    return [*found, user(turns[-1].ask["content"][0] | CACHED)]

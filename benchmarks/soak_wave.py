"""One wave of the soak: its conversations, their scripted model, and what each must have seen."""

import asyncio
import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from tests.support.chat import LOOKUP, Answer, request, results_for
from tests.support.replies import Reply, call, reply, think

Json = dict[str, Any]
MARK = "private-"
#: Hidden rounds in a conversation's first turn and in its second.
HIDDEN = (2, 1)
#: Conversations of a kind are alike, word for word, but for this.
KINDS = ("credential", "user_id", "words", "call_id")


class Gate:
    """Holds each turn's upstream mid-stream, so that all of them are open at the same moment."""

    def __init__(self) -> None:
        self.waiting = 0
        self.opened = asyncio.Event()

    async def wait(self) -> None:
        self.waiting += 1
        try:
            await self.opened.wait()
        finally:
            self.waiting -= 1


@dataclass
class Conversation:
    name: str
    kind: str
    #: The round of the first turn, and the frame in it, at which the gate holds the stream.
    held_at: tuple[int, int]
    left: bool = False
    rounds: int = 0
    messages: list[Json] = field(default_factory=list)

    def thoughts(self) -> list[str]:
        return [f"{MARK}{self.name}-{n}. " + "Checking. " * 20 for n in range(sum(HIDDEN))]

    def own(self, kind: str) -> str:
        return self.name if self.kind == kind else "alike"


class Wave:
    def __init__(self, number: int, size: int, dice: random.Random, faults: Counter[str]) -> None:
        self.faults = faults
        self.gate = Gate()
        self.conversations = {
            (name := f"w{number}c{n}"): Conversation(
                name, KINDS[n % len(KINDS)], (dice.randint(0, HIDDEN[0]), dice.randint(1, 6))
            )
            for n in range(size)
        }

    def model(self, body: Json) -> Reply:
        """Check the history that a round brings, and script its reply."""
        each = self.conversations[body["soak_conversation"]]
        step, each.rounds = each.rounds, each.rounds + 1
        done = step if step <= HIDDEN[0] else step - 1
        history = [
            block["input"]["thought"]
            for message in body["messages"]
            for block in message["content"]
            if isinstance(block, dict) and block.get("name") == "think"
        ]
        if set(history) - set(each.thoughts()):
            self.faults["a history holds another conversation's thought"] += 1
        elif history != each.thoughts()[:done]:
            self.faults["a history lacks a thought of its own"] += 1
        held = step in (each.held_at[0], HIDDEN[0] + 1)
        options = {"gate": self.gate, "after": each.held_at[1]} if held else {}
        if step not in (HIDDEN[0], sum(HIDDEN) + 1):
            return reply(think(each.thoughts()[done]), **options)
        calls = [call()] if each.kind == "call_id" and step == HIDDEN[0] else []
        return reply(f"This is for {each.own('words')}.", *calls, **options)

    async def turn(self, http: aiohttp.ClientSession, each: Conversation) -> None:
        """Send the conversation's next turn. Cancelling this hangs up."""
        results = results_for(each.messages[-1]["content"]) if each.messages else []
        each.messages.append({"role": "user", "content": results or f"I am {each.own('words')}."})
        body = request(*each.messages, tools=[LOOKUP], stream=True, soak_conversation=each.name)
        body["metadata"] = {"user_id": each.own("user_id")}
        headers = {
            "x-api-key": f"sk-dummy-{each.own('credential')}",
            "x-think-conversation": each.name,
        }
        data = b""
        try:
            async with http.post("/v1/messages", json=body, headers=headers) as got:
                async for chunk in got.content.iter_any():
                    data += chunk
            content = Answer(got.status, got.headers, data).message()["content"]
            assert content[0]["text"] == f"This is for {each.own('words')}."
            each.messages.append({"role": "assistant", "content": content})
        except (aiohttp.ClientError, AssertionError, LookupError, ValueError):
            self.faults["a caller got an error or a wrong reply"] += 1
            each.left = True
        finally:
            if any(sign in data for sign in (MARK.encode(), b"Checking", b'"think"', b"Noted")):
                self.faults["a think call reached a caller"] += 1

    def check_log(self, lines: Iterable[bytes]) -> None:
        """`lines` are what the log gained in this wave."""
        thoughts, turns = defaultdict(list), defaultdict(list)
        for line in map(json.loads, lines):
            (thoughts if line["event"] == "thought" else turns)[line["conversation"]].append(line)
        if (thoughts.keys() | turns.keys()) - self.conversations.keys():
            self.faults["the log names a conversation that is not in this wave"] += 1
        for name, each in self.conversations.items():
            logged, own = [line["thought"] for line in thoughts[name]], each.thoughts()
            ids = {line["id"] for line in turns[name]}
            if not all(map(str.startswith, own, logged)) or any(
                line["id"] not in ids for line in thoughts[name]
            ):
                self.faults["the log has a thought in the wrong place"] += 1
            # A caller that left had, by then, thought in every round before the one that was held.
            owed = own[: each.held_at[0]] if each.left else own
            restored = [0] if each.left else [0, HIDDEN[0]]
            if logged[: len(owed)] != owed or len(logged) > len(own):
                self.faults["the log lacks or repeats a thought"] += 1
            if [line["restored"] for line in turns[name]] != restored:
                self.faults["the log lacks a turn or its restored rounds"] += 1

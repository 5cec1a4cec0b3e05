"""`make test-live`: a short, billed conversation through a private proxy, with its cache reads.

The proxy and its log live in a temporary folder. The upstream has no default, so that nothing
reaches the real API unless it is named.
"""

import asyncio
import os
import secrets
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

import anthropic

from proxy.errors import UserError
from tests.support.proxies import embedded

PROMPTS = (
    "Can I still return order 1017? Check it against the rules.",
    "And order 1042?",
    "Which of the two is the better case for a refund? One sentence.",
)
LOOKUP = {
    "name": "lookup_order",
    "description": "Find an order by its number.",
    "input_schema": {
        "type": "object",
        "properties": {"order": {"type": "string"}},
        "required": ["order"],
    },
}
MAX_TURNS = 10


def system_prompt():
    """Long enough to be cached, and new each time, so that no read comes from an earlier run."""
    rules = [
        f"Rule {n}: goods of class {n} may be returned within {10 + n % 30} days of delivery, "
        f"{'even if' if n % 3 else 'unless'} they were opened."
        for n in range(1, 241)
    ]
    return "\n".join([f"You handle returns for shop {secrets.token_hex(4)}. Be brief.", *rules])


async def converse(client, model):
    """Returns the blocks that the app was shown."""
    system, messages, shown = system_prompt(), [], []
    for content in PROMPTS:
        while content:
            if len(messages) >= 2 * MAX_TURNS:
                raise UserError(f"the model was still calling tools after {MAX_TURNS} turns.")
            messages.append({"role": "user", "content": content})
            async with client.messages.stream(
                model=model,
                max_tokens=4096,
                system=system,
                tools=[LOOKUP],
                messages=messages,
                cache_control={"type": "ephemeral"},
            ) as stream:
                message = await stream.get_final_message()
            if message.stop_reason not in ("end_turn", "tool_use") or not message.content:
                raise UserError(f"the model gave no whole answer: {message.stop_reason}.")
            messages.append({"role": "assistant", "content": message.content})
            shown += message.content
            order = f"Class {len(messages) + 7}, opened, delivered 20 days ago."
            content = [
                {"type": "tool_result", "tool_use_id": block.id, "content": order}
                for block in message.content
                if block.type == "tool_use"
            ]
    return shown


def table(turns):
    yield "turn  round  hidden  restored  uncached  cache write  cache read"
    for number, turn in enumerate(turns, 1):
        for position, each in enumerate(turn["round_details"], 1):
            fresh, written, read = _counts(each)
            yield (
                f"{number:4}  {position:5}  {'yes' if each['hidden'] else 'no':>6}  "
                f"{turn['restored']:8}  {fresh:8}  {written:11}  {read:10}"
            )


def faults(turns, shown):
    if any(block.type == "tool_use" and block.name == "think" for block in shown):
        yield "the app saw a think call"
    if not any(turn["thoughts"] for turn in turns[:-1]):
        yield "the model had no thought before the last turn, so nothing was restored: run it again"
    owed = cached = 0
    for number, turn in enumerate(turns, 1):
        yield from (f"turn {number} has the note {note}" for note in turn["notes"])
        if turn["restored"] < owed:
            yield f"turn {number} restored {turn['restored']} of {owed} hidden rounds"
        owed += turn["hidden_rounds"]
        for each in turn["round_details"]:
            _, written, read = _counts(each)
            if read < cached:
                yield f"turn {number} read {read} of the {cached} tokens that were cached before it"
            cached = written + read
    if not cached:
        yield "nothing was cached"


def _counts(details):
    names = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    return [(details["usage"] or {}).get(name) or 0 for name in names]


async def run(args, key):
    with tempfile.TemporaryDirectory() as folder:
        async with (
            embedded(args.upstream, Path(folder), think=args.think, policy="retail") as proxy,
            anthropic.AsyncAnthropic(base_url=proxy.url, api_key=key, max_retries=0) as client,
        ):
            shown = await converse(client, args.model)
        turns = proxy.log("turn")
    thoughts = sum(turn["thoughts"] for turn in turns)
    print(f"{args.model} at {args.upstream}, {turns[0]['mode']} mode, {thoughts} thoughts")
    found = [f"FAILED: {fault}" for fault in faults(turns, shown)]
    passed = "PASSED: every round read all that the one before it had cached"
    print(*table(turns), *found or [passed], sep="\n")
    return 1 if found else 0


def main():
    parser = ArgumentParser(prog="make test-live", description=__doc__.splitlines()[0])
    parser.add_argument("--upstream", required=True)
    parser.add_argument("--model", default="claude-sonnet-4-6")
    parser.add_argument("--think", default="on", choices=("on", "tool", "native"))
    args = parser.parse_args()
    if not (key := os.environ.get("ANTHROPIC_API_KEY", "").strip()):
        return "test-live: set ANTHROPIC_API_KEY. This holds a short conversation, which is billed."
    try:
        return asyncio.run(run(args, key))
    except (anthropic.APIError, UserError) as error:
        return f"test-live: {error}"


if __name__ == "__main__":
    sys.exit(main())

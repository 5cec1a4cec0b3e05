"""`think-proxy demo`: what an app saw, beside what the proxy logged."""

import asyncio
import os
import shutil
import tempfile
from argparse import ArgumentParser, Namespace
from contextlib import AsyncExitStack
from dataclasses import replace
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path

from proxy import config, extras
from proxy.cli import process
from proxy.config.arms import read_split
from proxy.core.policy.models import Model
from proxy.core.policy.routes import DEFAULT
from proxy.core.turn.entry import Entry, ThoughtEntry
from proxy.demo.script import (
    CANCELLATION,
    CONVERSATIONS,
    GUARDED,
    GUARDS,
    MISTAKE,
    MODEL,
    STOPPED,
    TRIAL_ROUTE,
    TRIAL_SPLIT,
    Conversation,
)
from proxy.demo.stand_ins import converse, scripted
from proxy.engine.outcomes import new_outcome
from proxy.log.read import Log, Position
from proxy.log.render import wrap
from proxy.log.rollout.outcomes import record
from proxy.server.serving import listen, running, url_of
from proxy.text import count
from proxy.viewer.access import address

_INTRODUCTION = """\
The SDK and the proxy below are real. The upstream is a script, not a model: its replies and
thoughts were written in advance, and no key or network is used.
"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--view", action="store_true", help="then serve the viewer, until Ctrl-C")
    parser.add_argument("--admin-port", metavar="P", help="the viewer's port (default: a free one)")


def main(args: Namespace) -> int:
    os.environ["no_proxy"] = "*"  # everything here is on loopback
    os.environ["OTEL_SDK_DISABLED"] = "true"  # a script has no place among real traces
    with tempfile.TemporaryDirectory(prefix="think-proxy-demo-") as folder:
        asyncio.run(_demo(args, Path(folder)))
    return 0


async def _demo(args: Namespace, state_dir: Path) -> None:
    upstream, bound = listen("127.0.0.1", 0), listen("127.0.0.1", 0)
    flags = {"upstream": url_of(upstream), "state_dir": state_dir, "admin_port": args.admin_port}
    settings = config.load(flags | {"log_content": True}, environ={})
    model, prices = Model(thinking="adaptive"), {"input": 3.0, "output": 15.0}
    settings = replace(settings, model_table=((MODEL, model),), prices=((MODEL, prices),))
    trial = replace(settings.routes[DEFAULT], name=TRIAL_ROUTE, split=read_split(TRIAL_SPLIT))
    settings = replace(settings, routes={**settings.routes, trial.name: trial})
    has_guards = find_spec("cel_expr_python") is not None
    for name, rules in GUARDS.items() if has_guards else ():
        file = state_dir / f"{name}.guards.toml"
        file.write_text(rules)
        route = replace(settings.routes[DEFAULT], name=name, guards=str(file))
        settings = replace(settings, routes={**settings.routes, route.name: route})
    async with AsyncExitStack() as stack:
        listeners = []
        if args.view:
            admin = listen("127.0.0.1", settings.admin_port or 0, "--admin-port")
            listeners = await process.start_admin(stack, settings, admin, url_of(bound))
        await stack.enter_async_context(scripted(upstream))
        await stack.enter_async_context(running(settings, bound, process.warn, listeners))
        for conversation in CONVERSATIONS[:-1] if args.view else ():
            async for _ in converse(url_of(bound), conversation):
                pass
        print(_INTRODUCTION)
        await _show(url_of(bound), state_dir, CANCELLATION)
        if has_guards:
            print("\nHere a guard stops a call that breaks a rule, and the app never gets it.\n")
            await _show(url_of(bound), state_dir, STOPPED)
            print("\nAnd here one stops a false claim, so the customer never reads it.\n")
            await _show(url_of(bound), state_dir, MISTAKE)
        else:
            print(f"\nTo see guards at work too, install their extra. {extras.hint('guards')}")
        print("\nTo put it in front of your own app: think-proxy serve")
        if args.view:
            stop = process.on_stop(lambda: None)
            played = CONVERSATIONS + GUARDED if has_guards else CONVERSATIONS
            for each in played:
                if each.outcome:
                    record(
                        settings,
                        [new_outcome(each.label, *each.outcome, source="import", route=each.route)],
                    )
            print(f"\nThe viewer has {len(played)} scripted conversations, at made-up prices.")
            print("Its report is of a scripted trial, and says nothing about any model.")
            viewer = address(url_of(admin), settings)
            print(f"The viewer is at {viewer} until you press Ctrl-C.", flush=True)
            await stop.wait()


async def _show(url: str, state_dir: Path, script: Conversation) -> None:
    width = max(20, (min(shutil.get_terminal_size((100, 24)).columns, 130) - 3) // 2)
    _row(["What the app saw"], ["What the proxy logged"], width)
    position = Position()
    async for seen in converse(url, script):
        logged: list[Entry] = []
        with Log(state_dir) as log:
            for chunk in log.forwards(position):
                logged += [entry for _, _, entry in chunk.entries()]
                position = chunk.end
        print("─" * width + "─┼─" + "─" * width)
        _row(seen, _in_words([each for each in logged if each.conversation == script.label]), width)


def _in_words(logged: list[Entry]) -> list[str]:
    """One turn's thoughts and stops in the order of their rounds, and then its counts."""
    lines: list[tuple[int, str]] = []
    for entry in logged:
        if isinstance(entry, ThoughtEntry):
            lines.append((entry.round, f"Thought: {entry.thought}"))
            continue
        for stop in entry.stops:
            made = f"Stopped: {stop.tool} {stop.call.text if stop.call else ''}"
            lines += [(stop.round, made), (stop.round, f"Guard {stop.name}: {stop.why}")]
        calls, restored = count(entry.rounds, "upstream call"), count(entry.restored, "round")
        lines.append((entry.rounds, f"({calls}, {restored} restored)"))
    return [line for _, line in sorted(lines, key=lambda each: each[0])]


def _row(left: list[str], right: list[str], width: int) -> None:
    columns = ([line for text in side for line in wrap(text, width)] for side in (left, right))
    for first, second in zip_longest(*columns, fillvalue=""):
        print(f"{first:{width}} │ {second}".rstrip())

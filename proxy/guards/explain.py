"""Show the values that decided an expression, for `backtest`."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from proxy.core.wire.codec import dumps
from proxy.guards.cel.syntax import Node, parse, walk
from proxy.guards.cel.values import TYPES, Maybe, Quotient
from proxy.guards.unknown import Unknown

_LONGEST = 300


def reasons(tree: Node, let: dict[str, str], seen: dict[Node, Any]) -> list[tuple[str, str]]:
    """The lets that were worked out, in the file's order, and then the parts that settled it."""
    names = {node.text: node for node in walk(tree, dict(let)) if node in seen}
    used = [names[name] for name in let if name in names]
    shown = {}
    for node in [*used, *_deciding(tree, let, seen)]:
        if node in seen and node.kind != "constant":
            text = dumps(as_json(seen[node])).decode()
            shown[node.text] = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
    return list(shown.items())


def _deciding(node: Node, let: dict[str, str], seen: dict[Node, Any]) -> Iterator[Node]:
    """Go down through the logic to the comparisons that gave a node its value."""
    value, parts = seen.get(node), node.parts
    if node.kind == "name" and node.value in let:
        parts = (parse(let[node.value]),)
    elif node.kind in ("&&", "||"):
        agreeing = tuple(part for part in parts if seen.get(part) is value)
        parts = agreeing[:1] if value is (node.kind == "||") else agreeing
    elif node.kind == "?:":
        parts = (parts[0], parts[1 if seen.get(parts[0]) else 2])
    elif node.kind == "method" and node.value in ("all", "exists"):
        if value is not (node.value == "exists"):
            yield parts[0]  # no one item settled it
            return
        parts = parts[-1:]  # the loop ended at the item that did
    elif node.kind != "not":
        is_one_value = node.kind in ("name", "field", "index") or node.text.startswith("has(")
        yield from [node] if is_one_value else parts
        return
    for part in parts:
        yield from _deciding(part, let, seen)


def as_json(value: Any) -> Any:
    match value:
        case dict():
            return {str(key): as_json(each) for key, each in value.items()}
        case list():
            return [as_json(each) for each in value]
        case Maybe(held):
            return as_json(held[0]) if held else None
        case Unknown(why):
            return f"(not known: {why})"
        case datetime():
            return value.isoformat()
        case timedelta():
            return f"{value.total_seconds():.15g}s"
        case type():
            return next((name for name in TYPES if TYPES[name] is value), value.__name__)
        case Quotient():
            return int(value)
    return value if value is None or isinstance(value, int | float) else str(value)

"""Find the mistakes in an expression before it meets any traffic."""

from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from proxy.guards.cel import library
from proxy.guards.cel.evaluator import Evaluator
from proxy.guards.cel.library import Type
from proxy.guards.cel.syntax import LOOPS, Node, parse, walk
from proxy.guards.cel.values import OutOfSteps, items
from proxy.guards.facts import Tools
from proxy.guards.history import is_named, unknown_tool
from proxy.guards.unknown import Undecided

#: Named expressions, in order.
Let = tuple[tuple[str, str], ...]

_OF_CALL = {"tool": Type.STRING, "input": Type.MAP}
_OF_REPLY = {"reply": Type.STRING, "ends_turn": Type.BOOL}
_OF_TURN = {
    "said": Type.List(Type.STRING),
    "user_id": Type.DYN,
    "now": Type.TIMESTAMP,
    "calls": Type.LIST,
}
VARIABLES = _OF_CALL | _OF_REPLY | _OF_TURN
_SEEN_ON = {
    "let": VARIABLES,
    "call": _OF_CALL | _OF_TURN,
    "reply": _OF_REPLY | _OF_TURN,
    "failed": _OF_CALL | {"result": Type.DYN, "looks_failed": Type.BOOL},
}
_PLAIN_TYPES = (Type.BOOL, Type.INT, Type.DOUBLE, Type.STRING, Type.TIMESTAMP, Type.DURATION)
_HINTS = {
    "matches": "Patterns are RE2, which has no look-around.",
    "duration": "Its units are h, m, s and ms, so a day is '24h'.",
    "timestamp": "time() takes a date alone, or a time without a zone.",
}


class BadExpression(Exception):
    """It can never be worked out. The message shows where."""


def check(source: str, let: Let, must_be_bool: bool, on: str = "call") -> None:
    """`on` is what the expression is about: call, reply, let or failed. Raises `BadExpression`."""
    seen = _SEEN_ON[on]
    let = () if on == "failed" else let
    try:
        kind = library.type_of(source, seen | _types_of(let))
        tree = parse(source)
    except ValueError as error:
        raise BadExpression(str(error)) from None
    is_arithmetic = tree.kind in ("+", "-", "*", "/", "%")
    if must_be_bool and (is_arithmetic or kind not in (Type.BOOL, Type.DYN)):
        found = "it is a calculation" if is_arithmetic else f"its type is {kind.name().lower()}"
        raise BadExpression(f"it must be true or false, but {found}")
    constants = _Constants(let)
    for node in walk(tree, dict(let)):
        if node.kind == "name" and node.value in VARIABLES and node.value not in seen:
            raise BadExpression(f"a let in it uses {node.value}, which a guard on a {on} lacks")
        if on == "failed" and _is_look_up(node):
            raise BadExpression(f"it is about one call, so it can't use {node.value}()")
        if node.kind in ("function", "method"):
            _try_constants(node, constants)


def mistakes(source: str, let: Let, tools: Tools, covered: list[str]) -> list[str]:
    """The tools and arguments that an expression names and the app does not have.

    `covered` are the tools whose calls it judges. A field in `earlier` or `latest` may be one of a
    result, which no schema shows. So it is a mistake only if it is nearly an argument's name.
    """
    constants = _Constants(let)
    found = []
    tool_names = {"tool"}
    for node in walk(parse(source), dict(let)):
        if key := _argument_in(node, constants):
            listed = _arguments(tools, covered)
            if listed is not None and key not in listed:
                found.append(_no_argument(node.text, key, listed))
        elif node.kind == "method" and node.value in LOOPS and node.parts[0].text == "calls":
            tool_names.add(f"{node.parts[1].text}.name")
        elif node.kind in ("==", "!=", "in") and node.parts[0].text in tool_names:
            # A rule may test for a tool that only some apps have, so only a near miss is a mistake.
            for name in constants.texts(node.parts[1]):
                if any(_is_slip(name, t) or t.endswith(f"__{name}") for t in tools.arguments):
                    found.append(unknown_tool(name, [*tools.arguments], tools.toolsets))
        elif _is_look_up(node):
            globs = constants.texts(node.parts[0])
            found += [unknown_tool(glob, [*tools.arguments], tools.toolsets) for glob in globs]
            named = [name for name in tools.arguments if any(is_named(name, g) for g in globs)]
            listed = _arguments(tools, named) or []
            keys = node.parts[-1].parts[::2] if node.parts[-1].kind == "map" else ()
            for key in (str(each.value) for each in keys if each.kind == "constant"):
                if key not in listed and any(_is_slip(key, each) for each in listed):
                    found.append(_no_argument(node.text, key, listed))
    return list(dict.fromkeys(filter(None, found)))


def _argument_in(node: Node, constants: "_Constants") -> str | None:
    """The name in `input.name`, `input['name']` or `'name' in input`."""
    key = None
    if node.kind in ("field", "index") and node.parts[0].text == "input":
        key = node.value if node.kind == "field" else constants.value(node.parts[1])
    elif node.kind == "in" and node.parts[1].text == "input":
        key = constants.value(node.parts[0])
    return key if isinstance(key, str) else None


def _arguments(tools: Tools, names: list[str]) -> list[str] | None:
    """Those of all these tools. None if they are not all listed."""
    each = [tools.arguments.get(name) for name in names]
    if not each or None in each:
        return None
    return sorted({argument for listed in each for argument in listed or ()})


def _is_slip(written: str, right: str) -> bool:
    """A letter doubled or left single, or two swapped. `order_ids` is a name of its own."""
    return set(written) == set(right) and abs(len(written) - len(right)) <= 1


def _no_argument(part: str, key: str, listed: list[str]) -> str:
    meant = get_close_matches(key, listed, 1)
    hint = f"Did you mean {meant[0]}?" if meant else f"It has {', '.join(listed) or 'none'}."
    return f"in `{part}`, the tool has no argument {key!r}. {hint}"


@lru_cache(maxsize=1024)
def _types_of(let: Let) -> dict[str, Type]:
    if not let:
        return {}
    name, source = let[-1]
    earlier = _types_of(let[:-1])
    kind = library.type_of(source, VARIABLES | earlier)
    return earlier | {name: kind if kind in _PLAIN_TYPES else Type.DYN}


def _is_look_up(node: Node) -> bool:
    return node.kind == "function" and node.value in ("earlier", "latest")


class _Constants(Evaluator):
    """Works out what depends on no call."""

    def __init__(self, let: Let) -> None:
        super().__init__()
        self._let = dict(let)

    def variable(self, name: str) -> Any:
        if name not in self._let:
            raise Undecided(f"{name} is no constant")
        return self.evaluate(parse(self._let[name]), {})

    def value(self, node: Node) -> Any:
        try:
            return self.evaluate(node, {})
        except (Undecided, OutOfSteps, RecursionError):
            return None

    def texts(self, node: Node) -> list[str]:
        """Those of a constant text or list."""
        return [each for each in items(self.value(node)) if isinstance(each, str)]


def _try_constants(node: Node, constants: _Constants) -> None:
    """The library finds a bad pattern, duration, time or zone only once it is used."""
    name = node.value
    receivers: list[Any]
    if name == "matches":
        receivers = [""]
    elif name in ("duration", "timestamp", "time"):
        receivers = []
    elif name.startswith("get") and len(node.parts) == 2:
        receivers = [constants.function("time", ["2000-01-01"], False)]
    else:
        return
    constant = constants.value(node.parts[-1])
    if not isinstance(constant, str):
        return
    try:
        constants.function(name, [*receivers, constant], node.kind == "method")
    except ValueError as error:
        hint = _HINTS.get(name, "Name a zone such as 'Europe/Paris'." if receivers else "")
        raise BadExpression(f"in `{node.text}`, {error}. {hint}".strip()) from None

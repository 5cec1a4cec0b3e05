"""Turn an expression that the library has accepted into a tree whose nodes know their own text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from proxy.guards.cel import library
from proxy.guards.cel.values import Words

_TOKEN = re.compile(
    r"""
    (?P<comment>//[^\n]*)
    | (?P<text>[bB]?(?:[rR][bB]?(?P<raw>'{3}|"{3}|'|").*?(?P=raw)
                      |(?P<quote>'{3}|"{3}|'|")(?:\\.|.)*?(?P=quote)))
    | (?P<fraction>\d*\.\d+(?:[eE][+-]?\d+)?|\d+[eE][+-]?\d+)
    | (?P<whole>0[xX][0-9a-fA-F]+|\d+)[uU]?
    | (?P<name>\w+|`[^`]*`)
    | [<>=!]= | && | \|\| | \S | \Z
    """,
    re.VERBOSE | re.DOTALL,
)
#: From the loosest to the tightest.
_LEVELS = (("||",), ("&&",), ("==", "!=", "<", "<=", ">", ">=", "in"), ("+", "-"), ("*", "/", "%"))
#: The methods whose first argument names a variable.
LOOPS = ("all", "exists", "exists_one", "filter", "map", "sortBy", "optMap", "optFlatMap")
_WORDS = {"true": True, "false": False, "null": None}
_QUALIFIED = re.compile(r"math\.\w+|lists\.range|optional\.(of\w*|none)|strings\.quote|cel\.bind")


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    #: constant, name, list, map, ?, field, index, function, method, not, negative, or an operator.
    #: `?` marks an optional item. A map's parts are its keys and values in turn.
    kind: str
    parts: tuple["Node", ...]
    #: A constant's value, or the name of a variable, field or function. For an index, None.
    value: Any
    text: str
    #: As in `a.?b` and `a[?0]`.
    is_optional: bool = False


@lru_cache(maxsize=1024)
def parse(source: str) -> Node:
    """Raises `ValueError` for the one part of CEL that is left out: protobuf messages."""
    parser = _Parser(source)
    tree = parser.expression()
    parser.expect("")
    return tree


def walk(node: Node, let: dict[str, str], bound: tuple[str, ...] = ()) -> Iterator[Node]:
    """All the nodes of an expression and of the lets that it uses, but for loops' variables.

    Each let is taken out of `let` as it is met, so that it is walked once.
    """
    if node.kind == "name" and node.value in bound:
        return
    if node.kind == "field" and node.parts[0].kind == "name" and node.parts[0].value in bound:
        return
    yield node
    if node.kind == "name" and node.value in let:
        yield from walk(parse(let.pop(node.value)), let)
    parts = node.parts
    if node.kind == "method" and node.value in LOOPS:
        yield from walk(parts[0], let, bound)
        parts, bound = parts[2:], (*bound, parts[1].value)
    elif node.kind == "function" and node.value == "cel.bind":
        yield from walk(parts[1], let, bound)
        parts, bound = parts[2:], (*bound, parts[0].value)
    for part in parts:
        yield from walk(part, let, bound)


class _Parser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._tokens = [token for token in _TOKEN.finditer(source) if not token["comment"]]
        self._at = 0

    def expression(self) -> Node:
        start = self._at
        condition = self._binary(0)
        if not self._take("?"):
            return condition
        then = self._binary(0)
        self.expect(":")
        return self._node(start, "?:", [condition, then, self.expression()])

    def _binary(self, level: int) -> Node:
        if level == len(_LEVELS):
            return self._unary()
        start = self._at
        node = self._binary(level + 1)
        while operator := self._take(*_LEVELS[level]):
            node = self._node(start, operator, [node, self._binary(level + 1)])
        return node

    def _unary(self) -> Node:
        start = self._at
        if sign := self._take("!", "-"):
            return self._node(start, "not" if sign == "!" else "negative", [self._unary()])
        node = self._primary()
        while opening := self._take(".", "["):
            is_optional = bool(self._take("?"))
            if opening == "[":
                index = self.expression()
                self.expect("]")
                node = self._node(start, "index", [node, index], None, is_optional)
                continue
            name = self._next()[0].strip("`")
            if not self._take("("):
                node = self._node(start, "field", [node], name, is_optional)
            elif node.kind == "name" and _QUALIFIED.fullmatch(f"{node.value}.{name}"):
                node = self._node(start, "function", self._until(")"), f"{node.value}.{name}")
            else:
                node = self._node(start, "method", [node, *self._until(")")], name)
        return node

    def _primary(self) -> Node:
        start = self._at
        if self._take("("):
            inner = self.expression()
            self.expect(")")
            return inner
        if self._take("["):
            return self._node(start, "list", self._until("]"))
        if self._take("{"):
            return self._node(start, "map", self._until("}"))
        self._take(".")  # a name may be written from the root
        token = self._next()
        if token["name"] and token[0] not in _WORDS:
            if self._take("("):
                return self._node(start, "function", self._until(")"), token[0])
            return self._node(start, "name", [], token[0])
        return self._node(start, "constant", [], _constant(token))

    def _until(self, closing: str) -> list[Node]:
        items = []
        while not self._take(closing):
            start = self._at
            if self._take("?"):
                items.append(self._node(start, "?", [self.expression()]))
            else:
                items.append(self.expression())
            self._take(",", ":")
        return items

    def _node(
        self, start: int, kind: str, parts: list[Node], value: Any = None, is_optional: bool = False
    ) -> Node:
        text = self._source[self._tokens[start].start() : self._tokens[self._at - 1].end()]
        return Node(kind, tuple(parts), value, " ".join(text.split()), is_optional)

    def _next(self) -> re.Match[str]:
        self._at += 1
        return self._tokens[self._at - 1]

    def _take(self, *wanted: str) -> str:
        return self._next()[0] if self._tokens[self._at][0] in wanted else ""

    def expect(self, wanted: str) -> None:
        found = self._next()[0]
        if found != wanted:
            raise ValueError(f"guards have no use for {found!r} in this place")


def _constant(token: re.Match[str]) -> Any:
    if token["whole"]:
        return int(token["whole"], 16 if "x" in token[0].lower() else 10)
    if token["fraction"]:
        return float(token[0])
    if not token["text"]:
        return _WORDS[token[0]]
    value = library.literal(token[0])
    return Words(value) if type(value) is str else value

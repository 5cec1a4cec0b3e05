"""Walk an expression's tree and work out its value."""

from collections.abc import Iterable
from typing import Any

from proxy.guards.cel import library, values
from proxy.guards.cel.syntax import LOOPS, Node
from proxy.guards.cel.values import Budget, Maybe, as_list, known, wrong
from proxy.guards.unknown import Undecided, Unknown

#: The variables of the loops and bindings around a node.
Bound = dict[str, Any]
#: The library has these for fractions only.
_ON_FRACTIONS = ("math.ceil", "math.floor", "math.round", "math.trunc")


class Evaluator:
    """A subclass says what names mean, and may add functions."""

    def __init__(self) -> None:
        self.budget = Budget()
        #: Each node's value, if it had one when it was last worked out.
        self.seen: dict[Node, Any] = {}

    def variable(self, name: str) -> Any:
        if name not in values.TYPES:
            raise ValueError("it has no value here")
        return values.TYPES[name]

    def settle(self, unknown: Unknown) -> Any:
        """The value to go on with, in place of one that is not known."""
        raise unknown.error()

    def evaluate(self, node: Node, bound: Bound) -> Any:
        """Raises `Undecided` and `OutOfSteps`."""
        value = self._unsettled(node, bound)
        return self.settle(value) if isinstance(value, Unknown) else value

    def _unsettled(self, node: Node, bound: Bound) -> Any:
        self.budget.spend(1)
        self.seen.pop(node, None)
        try:
            value = self.seen[node] = self._work_out(node, bound)
        except (ValueError, TypeError, ArithmeticError) as error:
            part = node.text if len(node.text) <= 120 else f"…{node.text[-120:]}"
            raise Undecided(f"in `{part}`, {str(error)[:200]}") from None
        return value

    def _work_out(self, node: Node, bound: Bound) -> Any:
        parts = node.parts
        match node.kind:
            case "constant":
                return node.value
            case "name":
                return bound[node.value] if node.value in bound else self.variable(node.value)
            case "field" | "index":
                return values.TYPES.get(node.text) or self._member(node, bound)
            case "==" | "!=":
                return self._equal(parts[0], parts[1], bound) == (node.kind == "==")
            case "&&" | "||":
                return self._any_is(node.kind == "||", [(part, bound) for part in parts])
            case "function" | "method":
                return self._call(node, bound)
            case "not":
                return not self.truth(parts[0], bound)
            case "?:":
                return self.evaluate(parts[1 if self.truth(parts[0], bound) else 2], bound)
            case "list":
                return [item for part in parts for item in self._items(part, part, bound)]
            case "map":
                return self._map(parts, bound)
            case "negative":
                return values.calculate("-", 0, self.evaluate(parts[0], bound), self.budget)
        left, right = self.evaluate(parts[0], bound), self.evaluate(parts[1], bound)
        if node.kind == "in":
            return self._contains(right, left)
        if node.kind in values.ORDER:
            return values.compare(node.kind, left, right)
        return values.calculate(node.kind, left, right, self.budget)

    def truth(self, node: Node, bound: Bound) -> bool:
        value = self.evaluate(node, bound)
        if type(value) is not bool:
            raise Undecided(f"`{node.text[:120]}` is not true or false")
        return value

    def _any_is(self, decisive: bool, cases: Iterable[tuple[Node, Bound]]) -> bool:
        """As CEL has it, one decisive case settles the whole, even if another has no value."""
        problem = None
        for node, bound in cases:
            try:
                if self.truth(node, bound) is decisive:
                    return decisive
            except Undecided as error:
                self.budget.spend(10)
                if not problem or error.kind == "lost":
                    problem = error
        if problem:
            raise problem
        return not decisive

    def _equal(self, left: Node, right: Node, bound: Bound) -> bool:
        sides = [self._unsettled(left, bound), self._unsettled(right, bound)]
        asks_for_null = "null" in (left.text, right.text)
        if asks_for_null and any(type(side) is Unknown and side.is_pending for side in sides):
            return True  # `call.result == null` is how a rule asks whether a call is unfinished
        a, b = (self.settle(side) if isinstance(side, Unknown) else side for side in sides)
        return values.equal(a, b, self.budget)

    def _contains(self, holder: Any, item: Any) -> bool:
        if type(holder) is dict:
            return bool([*map(known, values.look_up(holder, item, self.budget))])
        self.budget.spend(len(as_list(holder)))
        sure_first = sorted(holder, key=lambda each: isinstance(each, Unknown))
        return any(values.equal(item, each, self.budget) for each in sure_first)

    def _member(self, node: Node, bound: Bound) -> Any:
        holder, key, found = self._look_up(node, bound)
        if node.is_optional or type(holder) is Maybe:
            return Maybe([*map(known, found)])
        if not found:
            what = f"item {key}" if type(holder) is list else f'field "{key}"'
            raise ValueError(f"there is no {what}")
        return found[0]

    def _look_up(self, node: Node, bound: Bound) -> tuple[Any, Any, list[Any]]:
        holder = self.evaluate(node.parts[0], bound)
        key = node.value if node.kind == "field" else self.evaluate(node.parts[1], bound)
        held = holder.held if type(holder) is Maybe else [holder]
        return holder, key, values.look_up(known(held[0]), key, self.budget) if held else []

    def _items(self, marked: Node, node: Node, bound: Bound) -> list[Any]:
        """An item of a list or a map. With a `?`, it is an optional value, which may be empty."""
        value = self.evaluate(node.parts[0] if node.kind == "?" else node, bound)
        return _held(value) if marked.kind == "?" else [value]

    def _map(self, parts: tuple[Node, ...], bound: Bound) -> dict[Any, Any]:
        made = {}
        for key, value in zip(parts[::2], parts[1::2], strict=True):
            for item in self._items(key, value, bound):
                made[self.evaluate(key.parts[0] if key.kind == "?" else key, bound)] = item
        return made

    def _call(self, node: Node, bound: Bound) -> Any:
        """Some functions work out only some of their arguments, or one of them many times."""
        name, parts = node.value, node.parts
        if name == "has":
            return bool([*map(known, self._look_up(parts[0], bound)[2])])
        if name == "cel.bind":
            try:
                value = self.evaluate(parts[1], bound)
            except Undecided as error:
                value = Unknown(str(error), error.kind)
            return self.evaluate(parts[2], bound | {parts[0].value: value})
        if name in LOOPS:
            return self._loop(name, self.evaluate(parts[0], bound), parts[1:], bound)
        if name in ("or", "orValue"):
            held = _held(self.evaluate(parts[0], bound))
            if not held:
                return self.evaluate(parts[1], bound)
            return Maybe(held) if name == "or" else held[0]
        arguments = [self.evaluate(part, bound) for part in parts]
        return self.function(name, arguments, node.kind == "method")

    def _loop(self, name: str, over: Any, parts: tuple[Node, ...], bound: Bound) -> Any:
        variable, first, last = parts[0].value, parts[1], parts[-1]
        if name.startswith("opt"):
            made = [self.evaluate(last, bound | {variable: item}) for item in _held(over)]
            return made[0] if made and name == "optFlatMap" else Maybe(made)
        each = (
            bound | {variable: item} for item in (over if type(over) is dict else as_list(over))
        )
        if name in ("all", "exists"):
            return self._any_is(name == "exists", ((last, inner) for inner in each))
        if name == "sortBy":
            ordered = sorted(each, key=lambda inner: values.sort_key(self.evaluate(last, inner)))
            return [inner[variable] for inner in ordered]
        if name != "map" or first is not last:
            each = (inner for inner in each if self.truth(first, inner))
        if name == "map":
            return [self.evaluate(last, inner) for inner in each]
        kept = [inner[variable] for inner in each]
        return kept if name == "filter" else len(kept) == 1

    def function(self, name: str, arguments: list[Any], is_method: bool) -> Any:
        """Those on lists are here, so that an item that is not known stops only who reads it."""
        match name, arguments:
            case "size", [str() | bytes() | list() | dict() as sized]:
                return len(sized)
            case "type", [value]:
                return values.type_of(value)
            case "dyn", [value]:
                return value
            case "first" | "last", [value]:
                return Maybe(as_list(value)[:1] if name == "first" else as_list(value)[-1:])
            case "reverse" | "sort", [list(items)]:
                self.budget.spend(len(items))
                return items[::-1] if name == "reverse" else sorted(items, key=values.sort_key)
            case "slice", [list(items), int(start), int(end)] if 0 <= start <= end <= len(items):
                self.budget.spend(end - start)
                return items[start:end]
            case "flatten", [nested, *depth]:
                return values.flatten(nested, depth[0] if depth else 1, self.budget)
            case "distinct", [list(items)]:
                return [x for at, x in enumerate(items) if not self._contains(items[:at], x)]
            case "lists.range", [int(count)]:
                self.budget.spend(max(count, 0))
                return list(range(count))
            case "optional.of" | "optional.none", _:
                return Maybe(arguments)
            case "optional.ofNonZeroValue", [value]:
                return Maybe([value] if value else [])
            case "hasValue", [value]:
                return bool(_held(value))
            case "value", [value]:
                return _held(value)[0] if _held(value) else Unknown("nothing matches")
            case "items", [result]:
                return values.items(result)
            case "sum", [numbers]:
                return values.total(numbers, self.budget)
            case "time", [text]:
                return values.time(text)
            case "replace", [str(text), str(old), str(new), *_]:
                self.budget.spend(text.count(old) * len(new) // 64)
            case _, [int(whole)] if name in _ON_FRACTIONS:
                arguments = [float(whole)]
        self.budget.spend(10)
        copies = [values.for_library(each, self.budget) for each in arguments]
        made = library.call(name, copies, is_method)
        self.budget.spend(len(made) if type(made) is list else 0)
        return made


def _held(value: Any) -> list[Any]:
    if type(value) is not Maybe:
        raise wrong(value, "an optional value")
    return value.held

"""Walk an expression's tree and work out its value."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from proxy.guards.cel import library, partial, values
from proxy.guards.cel.partial import Partial, certain, entries_of, item_of, list_of
from proxy.guards.cel.syntax import LOOPS, Node
from proxy.guards.cel.values import Budget, Maybe, known, wrong
from proxy.guards.unknown import Perhaps, Undecided, Unknown, foremost

#: The variables of the loops and bindings around a node.
Bound = dict[str, Any]
#: The library has these for fractions only.
_ON_FRACTIONS = ("math.ceil", "math.floor", "math.round", "math.trunc")


class Evaluator:
    """A subclass says what names mean, and may add functions."""

    def __init__(self) -> None:
        self.budget = Budget()
        #: If it is set, it gets each node's value, if that had one when it was last worked out.
        self.seen: dict[Node, Any] | None = None

    def variable(self, name: str) -> Any:
        if name not in values.TYPES:
            raise ValueError("it has no value here")
        return values.TYPES[name]

    def evaluate(self, node: Node, bound: Bound) -> Any:
        """Raises `Undecided` and `OutOfSteps`."""
        return known(self.work_out(node, bound))

    def truth(self, node: Node, bound: Bound) -> bool:
        value = self.work_out(node, bound)
        if type(value) is not bool:
            known(value)
            raise Undecided(f"`{node.text[:120]}` is not true or false")
        return value

    def work_out(self, node: Node, bound: Bound) -> Any:
        """As `evaluate`, but the value may be an `Unknown`."""
        self.budget.spend(1)
        if node.kind == "constant":
            return node.value
        if self.seen:
            self.seen.pop(node, None)
        try:
            value = self._by_kind(node, bound)
        except (ValueError, TypeError, ArithmeticError) as error:
            part = node.text if len(node.text) <= 120 else f"…{node.text[-120:]}"
            raise Undecided(f"in `{part}`, {str(error)[:200]}") from None
        if self.seen is not None:
            self.seen[node] = value
        return value

    def _by_kind(self, node: Node, bound: Bound) -> Any:
        parts = node.parts
        match node.kind:
            case "name":
                return bound[node.value] if node.value in bound else self.variable(node.value)
            case "field" | "index":
                return values.TYPES.get(node.text) or self._member(node, bound)
            case "&&" | "||":
                return self._any_is(node.kind == "||", [(part, bound, None) for part in parts])
            case "function" | "method":
                return self._call(node, bound)
            case "not":
                return not self.truth(parts[0], bound)
            case "?:":
                return self.work_out(parts[1 if self.truth(parts[0], bound) else 2], bound)
            case "list":
                return [item for part in parts for item in self._items(part, part, bound)]
            case "map":
                return self._map(parts, bound)
            case "negative":
                return partial.operate("-", 0, self.work_out(parts[0], bound), self.budget)
        left, right = self.work_out(parts[0], bound), self.work_out(parts[1], bound)
        if node.kind == "in":
            return partial.contains(right, known(left), self.budget)
        if node.kind == "!=":
            return not partial.operate("==", left, right, self.budget)
        return partial.operate(node.kind, left, right, self.budget)

    def _any_is(self, decisive: bool, cases: Iterable[tuple[Node, Bound, Any]]) -> bool:
        """As CEL has it, one decisive case settles the whole, even if another has no value.

        In a loop, each case has its entry of the list. One that may not be there settles nothing.
        """
        causes = []
        for node, bound, entry in cases:
            try:
                if self.truth(node, bound) is decisive:
                    if type(entry) is not Perhaps:
                        return decisive
                    causes.append(entry.cause)
            except Undecided as error:
                self.budget.spend(10)
                causes.append(error.unknown())
        if causes:
            raise foremost(causes).error()
        return not decisive

    def _member(self, node: Node, bound: Bound) -> Any:
        holder = self.work_out(node.parts[0], bound)
        if type(holder) is dict and node.value in holder and not node.is_optional:
            return holder[node.value]
        if type(holder) is Partial and node.kind == "index":
            key, found = self._item_of_partial(holder.entries, node, bound)
        else:
            key, found = self._look_up(holder, node, bound)
        if node.is_optional or type(holder) is Maybe:
            return Maybe([*map(known, found)])
        if not found:
            what = f'field "{key}"' if type(holder) is dict else f"item {key}"
            raise ValueError(f"there is no {what}")
        return found[0]

    def _look_up(self, holder: Any, node: Node, bound: Bound) -> tuple[Any, list[Any]]:
        """The key, and the value under it if there is one."""
        key = node.value if node.kind == "field" else self.evaluate(node.parts[1], bound)
        held = holder.held if type(holder) is Maybe else [holder]
        return key, values.look_up(known(held[0]), key, self.budget) if held else []

    def _item_of_partial(
        self, entries: list[Any], node: Node, bound: Bound
    ) -> tuple[Any, list[Any]]:
        """All the entries on the way to it must be there. `a[size(a) - 1]` counts from the end."""
        name, index = node.parts[0].text, node.parts[1]
        if index.kind == "-" and index.parts[0].text in (f"size({name})", f"{name}.size()"):
            entries, at = entries[::-1], self.evaluate(index.parts[1], bound) - 1
        else:
            at = self.evaluate(index, bound)
        self.budget.spend(len(entries))
        return index.text, values.look_up(certain(entries[: at + 1]), at, self.budget)

    def _items(self, marked: Node, node: Node, bound: Bound) -> list[Any]:
        """An item of a list or a map. With a `?`, it is an optional value, which may be empty."""
        value = self.evaluate(node.parts[0] if node.kind == "?" else node, bound)
        return _held(value) if marked.kind == "?" else [value]

    def _map(self, parts: tuple[Node, ...], bound: Bound) -> dict[Any, Any]:
        made = {}
        for key, value in zip(parts[::2], parts[1::2], strict=True):
            for item in self._items(key, value, bound):
                name = self.evaluate(key.parts[0] if key.kind == "?" else key, bound)
                if name in made:
                    raise ValueError("a key is there twice")
                made[name] = item
        return made

    def _call(self, node: Node, bound: Bound) -> Any:
        """Some functions work out only some of their arguments, or one of them many times."""
        name, parts = node.value, node.parts
        if name == "has":
            holder = self.evaluate(parts[0].parts[0], bound)
            return bool([*map(known, self._look_up(holder, parts[0], bound)[1])])
        if name == "cel.bind":
            value = self._or_unknown(parts[1], bound)
            return self.work_out(parts[2], bound | {parts[0].value: value})
        if name in LOOPS:
            return self._loop(name, self.work_out(parts[0], bound), parts[1:], bound)
        if name in ("or", "orValue"):
            held = _held(self.evaluate(parts[0], bound))
            if not held:
                return self.evaluate(parts[1], bound)
            return Maybe(held) if name == "or" else held[0]
        arguments = [self.work_out(part, bound) for part in parts]
        return self.function(name, arguments, node.kind == "method")

    def _loop(self, name: str, over: Any, parts: tuple[Node, ...], bound: Bound) -> Any:
        variable, first, last = parts[0].value, parts[1], parts[-1]

        def scope(entry: Any) -> Bound:
            return {**bound, variable: item_of(entry)}

        if name.startswith("opt"):
            made = [self.evaluate(last, scope(item)) for item in _held(known(over))]
            return made[0] if made and name == "optFlatMap" else Maybe(made)
        entries = list(over) if type(over) is dict else entries_of(over)
        if name in ("all", "exists"):
            return self._any_is(name == "exists", ((last, scope(e), e) for e in entries))
        if name == "sortBy":
            return sorted(certain(entries), key=lambda item: self.evaluate(last, scope(item)))
        if name != "map" or first is not last:
            tested = [(entry, self._test(entry, first, scope(entry))) for entry in entries]
            entries = [_kept(entry, test) for entry, test in tested if test is not False]
        if name == "map":
            entries = [self._mapped(entry, last, scope(entry)) for entry in entries]
        if name == "exists_one":
            return partial.operate("==", partial.size(list_of(entries)), 1, self.budget)
        return list_of(entries)

    def _test(self, entry: Any, node: Node, bound: Bound) -> bool | Unknown:
        """A missing fact leaves only its own entry open. The rule's own error spoils the list."""
        try:
            return self.truth(node, bound)
        except Undecided as error:
            if error.kind == "error" and type(entry) is not Perhaps:
                raise
            self.budget.spend(10)
            return error.unknown()

    def _mapped(self, entry: Any, node: Node, bound: Bound) -> Any:
        if type(entry) is not Perhaps:
            return self.work_out(node, bound)
        return Perhaps(self._or_unknown(node, bound), entry.cause, entry.is_many)

    def _or_unknown(self, node: Node, bound: Bound) -> Any:
        """For a value that may never be needed."""
        try:
            return self.work_out(node, bound)
        except Undecided as error:
            self.budget.spend(10)
            return error.unknown()

    def function(self, name: str, arguments: list[Any], is_method: bool) -> Any:
        """These can do with a list that is known only in part."""
        match name, arguments:
            case "size", [Partial() as listed]:
                self.budget.spend(len(listed.entries))
                return partial.size(listed)
            case "first", [listed]:
                return Maybe(certain(entries_of(listed)[:1]))
            case "last", [listed]:
                return Maybe(certain(entries_of(listed)[-1:]))
            case "reverse", [list() | Partial() as listed]:
                self.budget.spend(len(entries_of(listed)))
                return list_of(entries_of(listed)[::-1])
            case "flatten", [nested]:
                return list_of(partial.flatten(nested, 1, self.budget))
            case "flatten", [nested, int(depth)] if depth >= 0:
                return list_of(partial.flatten(nested, depth, self.budget))
            case "sum", [numbers]:
                return partial.total(numbers, self.budget)
            case "sure", [listed]:
                self.budget.spend(len(entries_of(listed)))
                return partial.sure(listed)
        return self._on_known(name, [*map(known, arguments)], is_method)

    def _on_known(self, name: str, arguments: list[Any], is_method: bool) -> Any:
        """Those on lists are here, so that an item that is not known stops only who reads it."""
        match name, arguments:
            case "size", [str() | bytes() | list() | dict() as sized]:
                return len(sized)
            case "type", [value]:
                return values.type_of(value)
            case "dyn", [value]:
                return value
            case "sort", [list(items)]:
                self.budget.spend(len(items))
                return sorted(map(known, items))
            case "slice", [list(items), int(start), int(end)] if 0 <= start <= end <= len(items):
                self.budget.spend(end - start)
                return items[start:end]
            case "distinct", [list(items)]:
                kept: list[Any] = []
                for item in items:
                    if not partial.contains(kept, known(item), self.budget):
                        kept.append(item)
                return kept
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
                if not _held(value):
                    raise Undecided("nothing matches", "fact")
                return _held(value)[0]
            case "items", [result]:
                return values.items(result)
            case "time", [text]:
                return values.time(text)
            case "replace", [str(text), str(old), str(new), *_]:
                self.budget.spend(text.count(old) * len(new) // 64)
            case "format", [text, list(items)]:  # the library takes no time inside a list
                arguments = [text, [_printable(item) for item in items]]
            case _, [int(whole)] if name in _ON_FRACTIONS and type(whole) is not bool:
                arguments = [getattr(whole, "exact", float(whole))]
        self.budget.spend(10)
        copies = [values.for_library(each, self.budget) for each in arguments]
        made = library.call(name, copies, is_method)
        self.budget.spend(len(made) if type(made) is list else 0)
        return made


def _kept(entry: Any, test: bool | Unknown) -> Any:
    """An entry that `filter` has not ruled out."""
    if not isinstance(test, Unknown):
        return entry
    if type(entry) is Perhaps:
        return Perhaps(entry.item, foremost([entry.cause, test]), entry.is_many)
    return Perhaps(entry, test)


def _printable(item: Any) -> Any:
    return library.call("string", [item]) if isinstance(item, datetime | timedelta) else item


def _held(value: Any) -> list[Any]:
    if type(value) is not Maybe:
        raise wrong(value, "an optional value")
    return value.held

"""Lists of which some items may not be there, and what can still be said of them.

Such a list is an `Unknown`, and so is its size or its sum. So all that is not in this file stops
the rule.
"""

from dataclasses import dataclass, field
from math import inf
from typing import Any

from proxy.guards.cel import values
from proxy.guards.cel.values import Budget, as_list, as_number, known, wrong
from proxy.guards.unknown import Perhaps, Unknown, foremost


@dataclass(frozen=True)
class Partial(Unknown):
    """A list with a `Perhaps` among its entries."""

    entries: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Between(Unknown):
    """A number of which only the bounds are known."""

    least: float = -inf
    most: float = inf


def list_of(entries: list[Any]) -> list[Any] | Partial:
    causes = [each.cause for each in entries if type(each) is Perhaps]
    if not causes:
        return entries
    cause = foremost(causes)
    return Partial(cause.why, cause.kind, entries=entries)


def entries_of(value: Any) -> list[Any]:
    return value.entries if type(value) is Partial else as_list(known(value))


def sure(value: Any) -> list[Any]:
    return [each for each in entries_of(value) if type(each) is not Perhaps]


def certain(entries: list[Any]) -> list[Any]:
    """The same entries, if all of them are there."""
    return as_list(known(list_of(entries)))


def size(value: Any) -> int | Between:
    if type(value) is not Partial:
        return len(as_list(known(value)))
    is_endless = any(type(each) is Perhaps and each.is_many for each in value.entries)
    most = inf if is_endless else len(value.entries)
    return Between(value.why, value.kind, least=len(sure(value)), most=most)


def total(numbers: Any, budget: Budget) -> Any:
    result: Any = 0
    for entry in entries_of(numbers):
        budget.spend(4)
        is_unsure = type(entry) is Perhaps
        if is_unsure and (entry.is_many or as_number(entry.item) is None):
            raise numbers.error()
        number: Any = as_number(entry.item if is_unsure else known(entry))
        if number is None:
            raise wrong(entry, "a number")
        if is_unsure:
            number = Between(numbers.why, numbers.kind, least=min(0, number), most=max(0, number))
        result = operate("+", result, number, budget)
    return result


def flatten(nested: Any, depth: int, budget: Budget) -> list[Any]:
    """The entries of the flat list."""
    budget.spend(len(entries_of(nested)))
    flat = []
    for entry in entries_of(nested):
        if type(entry) is Perhaps:
            for inner in flatten([entry.item], depth, budget):
                is_many = entry.is_many or (type(inner) is Perhaps and inner.is_many)
                flat.append(Perhaps(item_of(inner), entry.cause, is_many))
        elif depth > 0 and type(entry) in (list, Partial):
            flat += flatten(entry, depth - 1, budget)
        elif depth > 0 and isinstance(entry, Unknown):
            flat.append(Perhaps(Unknown(entry.why, entry.kind), entry, is_many=True))
        else:
            flat.append(entry)
    return flat


def item_of(entry: Any) -> Any:
    return entry.item if type(entry) is Perhaps else entry


def contains(holder: Any, item: Any, budget: Budget) -> bool:
    """A match settles it, whatever else is not known."""
    if type(holder) is dict:
        return bool([*map(known, values.look_up(holder, item, budget))])
    budget.spend(len(entries_of(holder)))
    causes = []
    for entry in entries_of(holder):
        each = item_of(entry)
        if isinstance(each, Unknown):
            causes.append(each)
        elif values.equal(item, each, budget):
            if each is entry:
                return True
            causes.append(entry.cause)
    if causes:
        raise foremost(causes).error()
    return False


def operate(sign: str, a: Any, b: Any, budget: Budget) -> Any:
    """Equality, order or arithmetic, on values that may be unknown in whole or in part."""
    if isinstance(a, Unknown) or isinstance(b, Unknown):
        return _with_unknown(sign, a, b, budget)
    if sign == "==":
        return values.equal(a, b, budget)
    if sign in values.ORDER:
        return values.compare(sign, a, b)
    return values.calculate(sign, a, b, budget)


def _with_unknown(sign: str, a: Any, b: Any, budget: Budget) -> Any:
    cause = foremost(each for each in (a, b) if isinstance(each, Unknown))
    if sign == "==" and (a is None or b is None) and cause.is_null is not None:
        return cause.is_null
    if {type(a), type(b)} <= {list, Partial}:
        budget.spend(len(entries_of(a)) + len(entries_of(b)))
        if sign == "+":
            return list_of(entries_of(a) + entries_of(b))
        if sign == "==":
            a, b = size(a), size(b)
    first, second = _bounds(a), _bounds(b)
    if None in first or None in second or sign in ("/", "%"):
        raise cause.error()
    if sign == "==":
        if first[1] < second[0] or second[1] < first[0]:
            return False
        raise cause.error()
    corners = {operate(sign, x, y, budget) for x in first for y in second}
    if len(corners) == 1:
        return corners.pop()
    if sign in values.ORDER:
        raise cause.error()
    return Between(cause.why, cause.kind, least=min(corners), most=max(corners))


def _bounds(value: Any) -> tuple[Any, Any]:
    if type(value) is Between:
        return value.least, value.most
    return as_number(value), as_number(value)

"""What operators and functions do with values. A misuse raises `ValueError` or `TypeError`.

Two things differ from plain CEL, since tools and models don't keep to one type. Whole numbers and
fractions mix, and are worked out in decimals. And text that spells a number counts as one.
"""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from proxy.guards.unknown import Text, Unknown

_STEPS = 500_000
_NUMBER = re.compile(r"-?\d{1,100}(\.\d{1,100})?", re.ASCII)
#: The library ends a text at a NUL, and refuses a lone surrogate.
_UNSAFE = re.compile("[\0\ud800-\udfff]")
ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
}


@dataclass(frozen=True)
class Maybe:
    """CEL's optional value: a list of no value or one."""

    held: list[Any]


TYPES: dict[str, type] = {
    "bool": bool,
    "int": int,
    "uint": int,
    "double": float,
    "string": str,
    "bytes": bytes,
    "list": list,
    "map": dict,
    "null_type": type(None),
    "type": type,
    "optional_type": Maybe,
    "google.protobuf.Timestamp": datetime,
    "google.protobuf.Duration": timedelta,
}
_IN_WORDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
    type(None): "null",
    datetime: "a time",
    timedelta: "a duration",
}


class OutOfSteps(Exception):
    def __str__(self) -> str:
        return f"it took over {_STEPS:,} steps"


class Budget:
    """Bounds time and memory. Steps are counted, not seconds, so a verdict is always the same."""

    def __init__(self) -> None:
        self.steps = _STEPS

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise OutOfSteps


def known(value: Any) -> Any:
    if isinstance(value, Unknown):
        raise value.error()
    return value


def type_of(value: Any) -> type:
    return str if type(value) is Text else type(value)


def wrong(value: Any, wanted: str) -> Exception:
    """The error for a value of another type. A result in prose is not the rule's fault."""
    if type(value) is Text:
        return value.unreadable.error()
    return ValueError(f"{_IN_WORDS.get(type(value), 'a value')} stands where {wanted} is needed")


def as_number(value: Any) -> int | float | None:
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return float(value) if "." in value else int(value)
    return None


def equal(a: Any, b: Any, budget: Budget) -> bool:
    kind, other = type_of(known(a)), type_of(known(b))
    if kind is not other:
        if {kind, other} == {bool, str}:
            return str(a).lower() == str(b).lower()
        return as_number(a) is not None and as_number(a) == as_number(b)
    if kind is Maybe:
        return equal(a.held, b.held, budget)
    if kind not in (list, dict):
        return bool(a == b)
    budget.spend(len(a))
    if kind is list:
        return len(a) == len(b) and all(equal(x, y, budget) for x, y in zip(a, b, strict=True))
    return a.keys() == b.keys() and all(equal(a[key], b[key], budget) for key in a)


def sort_key(value: Any) -> Any:
    """As text, "100" would come before "19.90"."""
    number = as_number(known(value))
    return value if number is None else number


def compare(sign: str, a: Any, b: Any) -> bool:
    x, y = as_number(a), as_number(b)
    if x is not None and y is not None:
        return bool(ORDER[sign](x, y))
    if type_of(a) is not type_of(b) or type_of(a) not in (str, bytes, bool, datetime, timedelta):
        raise _mismatch(sign, a, b)
    return bool(ORDER[sign](a, b))


def calculate(sign: str, a: Any, b: Any, budget: Budget) -> Any:
    x, y = as_number(a), as_number(b)
    if x is not None and y is not None:
        if sign == "+" and isinstance(a, str) and isinstance(b, str):
            raise ValueError("both numbers are text. Use sum() to add them, or join() to join them")
        if sign in "/%" and not y:
            raise ValueError("it divides by zero")
        exact = ARITHMETIC[sign](Decimal(repr(x)), Decimal(repr(y)))
        is_whole = type(x) is type(y) is int and exact.adjusted() < 28 and exact == int(exact)
        return int(exact) if is_whole else float(exact)
    if sign == "+" and type_of(a) is type_of(b) and isinstance(a, str | bytes | list):
        budget.spend((len(a) + len(b)) // 16)
        return a + b
    if sign in "+-" and isinstance(a, datetime | timedelta) and isinstance(b, datetime | timedelta):
        return ARITHMETIC[sign](a, b)
    raise _mismatch(sign, a, b)


def _mismatch(sign: str, a: Any, b: Any) -> Exception:
    first, second = (_IN_WORDS.get(type_of(each), "a value") for each in (a, b))
    return ValueError(f"{sign} does not work on {first} and {second}")


def look_up(holder: Any, key: Any, budget: Budget) -> list[Any]:
    """What a list or an object has under a key: one value, or none."""
    if type(holder) is list:
        at = as_number(key)
        if at is None or at != int(at):
            raise wrong(holder, "an object")
        return holder[int(at) : int(at) + 1] if at >= 0 else []
    if type(holder) is not dict:
        raise wrong(holder, "an object")
    if isinstance(key, str) and (key in holder or as_number(key) is None):
        return [holder[key]] if key in holder else []
    budget.spend(len(holder))  # JSON's keys are text, also where they are numbers
    return [value for each, value in holder.items() if equal(each, key, budget)][:1]


def as_list(value: Any) -> list[Any]:
    if type(value) is not list:
        raise wrong(value, "a list")
    return value


def items(result: Any) -> list[Any]:
    """MCP sends a block for each item, so a list of one looks like its item alone."""
    if type(result) is Text:
        return [result] if len(result.parts) == 1 else list(result.parts)
    return result if type(result) is list else [] if result in (None, "") else [result]


def total(numbers: Any, budget: Budget) -> Any:
    result = 0
    for number in as_list(numbers):
        budget.spend(2)
        if as_number(known(number)) is None:
            raise wrong(number, "a number")
        result = calculate("+", result, number, budget)
    return result


def flatten(nested: Any, depth: int, budget: Budget) -> list[Any]:
    budget.spend(len(as_list(nested)))
    flat = []
    for item in nested:
        is_nested = depth > 0 and type(known(item)) is list
        flat += flatten(item, depth - 1, budget) if is_nested else [item]
    return flat


def time(text: Any) -> datetime:
    """CEL's own `timestamp` wants a zone, which many tools leave out."""
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        raise ValueError("it is not a date or a time") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def for_library(value: Any, budget: Budget) -> Any:
    """A copy that the library takes whole, so that no text can pass on its first half alone."""
    budget.spend(1)
    if isinstance(known(value), str):
        budget.spend(len(value) // 64)
        return _UNSAFE.sub("\ufffd", str(value))
    if type(value) is list:
        return [for_library(each, budget) for each in value]
    if type(value) is dict:
        return {for_library(k, budget): for_library(v, budget) for k, v in value.items()}
    return str(value) if type(value) is int and not -(2**63) <= value < 2**63 else value

"""What operators and functions do with values. A misuse raises `ValueError` or `TypeError`.

Two things differ from plain CEL, since tools and models don't keep to one type. Whole numbers and
fractions mix, and are worked out in decimals. And a fact that spells a number counts as one.
"""

import operator
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal, localcontext
from typing import Any

from proxy.guards.unknown import Text, Unknown

_STEPS = 500_000
_QUICK_STEPS = 2_000
#: Set while expressions run on the event loop, where each may take only `_QUICK_STEPS`.
MUST_BE_QUICK = ContextVar("must_be_quick", default=False)
_DIGITS = 100
_NUMBER = re.compile(r"-?\d{1,100}(\.\d{1,100})?", re.ASCII)
_DIGIT = re.compile(r"\d")
#: An id, a PIN or a zip code.
_LEADING_ZERO = re.compile(r"-?0\d")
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


class Words(str):
    """Text that the rule has written or joined, and so means as text."""


class Joined(Words):
    """Two numbers that came as text and were joined by `+`, which may have meant to add them."""


class Quotient(int):
    """CEL's `7 / 2` is 3. Beside a fraction it is 3.5, or `40 / 50 <= 0.5` would hold."""

    exact: float


_PLAIN_TYPES: dict[type, type] = {Text: str, Words: str, Joined: str, Quotient: int}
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


class TooLong(Exception):
    """The work must begin again where it holds up nobody. This is no verdict."""


class Budget:
    """Bounds time and memory. Steps are counted, not seconds, so a verdict is always the same."""

    def __init__(self) -> None:
        self.steps = _QUICK_STEPS if MUST_BE_QUICK.get() else _STEPS

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise TooLong if MUST_BE_QUICK.get() else OutOfSteps


def known(value: Any) -> Any:
    if isinstance(value, Unknown):
        raise value.error()
    return value


def type_of(value: Any) -> type:
    return _PLAIN_TYPES.get(type(value), type(value))


def wrong(value: Any, wanted: str) -> Exception:
    """The error for a value of another type. A result in prose is not the rule's fault."""
    if type(value) is Text:
        return value.unreadable.error()
    return ValueError(f"{_in_words(value)} stands where {wanted} is needed")


def _in_words(value: Any) -> str:
    return _IN_WORDS.get(type_of(value), "a value")


def as_number(value: Any) -> int | float | None:
    if type(value) in (int, float, Quotient):
        return value  # type: ignore[no-any-return]
    if type(value) in (str, Text) and _NUMBER.fullmatch(value):
        return float(value) if "." in value else int(value)
    return None


def _numbers(a: Any, b: Any) -> tuple[Any, Any]:
    """Each as a number, or None."""
    x, y = as_number(a), as_number(b)
    if type(x) is Quotient and type(y) is float:
        return x.exact, y
    if type(y) is Quotient and type(x) is float:
        return x, y.exact
    return x, y


def equal(a: Any, b: Any, budget: Budget) -> bool:
    if isinstance(a, str) and isinstance(b, str):
        return a == b
    kind = type_of(known(a))
    if kind is not type_of(known(b)):
        return _equal_across_types(*((b, a) if isinstance(b, str) else (a, b)))
    if kind is Maybe:
        return equal(a.held, b.held, budget)
    if kind not in (list, dict):
        return bool(a == b)
    budget.spend(len(a))
    if kind is list:
        return len(a) == len(b) and all(equal(x, y, budget) for x, y in zip(a, b, strict=True))
    return a.keys() == b.keys() and all(equal(a[key], b[key], budget) for key in a)


def _equal_across_types(a: Any, b: Any) -> bool:
    """If one is text, it is `a`."""
    if isinstance(a, str):
        if type(b) is bool and a.lower() == str(b).lower():  # to some tools, any text is true
            raise Unknown(f'the text "{a}" stands where true or false is needed').error()
        a = None if _LEADING_ZERO.match(a) else str(a)
    x, y = _numbers(a, b)
    return x is not None and bool(x == y)


def compare(sign: str, a: Any, b: Any) -> bool:
    """Decimal amounts often come as text, and as text "100" would be less than "19.90"."""
    x, y = _numbers(a, b)
    if x is not None and y is not None:
        return bool(ORDER[sign](x, y))
    if Joined in (type(a), type(b)):
        raise ValueError("+ has joined two numbers that came as text. Use sum() to add them")
    if type_of(a) is not type_of(b) or type_of(a) not in (str, bytes, bool, datetime, timedelta):
        raise _mismatch(sign, a, b)
    is_one_a_number = (x, y) != (None, None) and Words not in (type(a), type(b))
    if is_one_a_number and all(map(_DIGIT.search, (a, b))):  # such as "1e3" and "19.90"
        raise ValueError("only one of the two texts is a plain number")
    return bool(ORDER[sign](a, b))


def calculate(sign: str, a: Any, b: Any, budget: Budget) -> Any:
    if sign == "+" and type_of(a) is type_of(b) and isinstance(a, str | bytes | list):
        budget.spend((len(a) + len(b)) // 16)
        if not isinstance(a, str):
            return a + b
        are_numbers = all(type(each) is Joined or as_number(each) is not None for each in (a, b))
        return Joined(a + b) if are_numbers else Words(a + b)
    if sign in "+-" and isinstance(a, datetime | timedelta) and isinstance(b, datetime | timedelta):
        return ARITHMETIC[sign](a, b)
    x, y = _numbers(a, b)
    if x is None or y is None:
        raise _mismatch(sign, a, b)
    if sign in "/%" and not y:
        raise ValueError("it divides by zero")
    is_whole = isinstance(x, int) and isinstance(y, int)
    if not is_whole and sign != "%" and not (_is_amount(x) and _is_amount(y)):
        return ARITHMETIC[sign](x, y)
    with localcontext(prec=_DIGITS):
        exact = ARITHMETIC[sign](Decimal(repr(x)), Decimal(repr(y)))
    if not is_whole:
        return float(exact)
    if exact.adjusted() >= _DIGITS:
        raise ValueError("the number is too large")
    if exact == int(exact):
        return int(exact)
    quotient = Quotient(exact)
    quotient.exact = float(exact)
    return quotient


def _is_amount(number: float) -> bool:
    """A third has no last decimal, and only in binary do three of them add up to one."""
    return float(f"{number:.15g}") == number


def _mismatch(sign: str, a: Any, b: Any) -> Exception:
    return ValueError(f"{sign} does not work on {_in_words(a)} and {_in_words(b)}")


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
    if type_of(value) is int:
        return int(value) if -(2**63) <= value < 2**63 else str(value)
    return value

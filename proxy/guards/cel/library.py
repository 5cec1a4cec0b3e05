"""What the CEL library does for us. This is the one file that needs the `guards` extra."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache, lru_cache
from typing import Any, TypeAlias

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_math, ext_optional, ext_strings

Type: TypeAlias = cel.Type
#: By name, the result and each list of parameters.
_Functions = dict[str, tuple[Type, list[list[Type]]]]
_DYN, _BOOL, _TIME, _SPAN = Type.DYN, Type.BOOL, Type.TIMESTAMP, Type.DURATION
_NUMERIC = (Type.INT, Type.UINT, Type.DOUBLE)
_NUMBERS = [[a, b] for a in _NUMERIC for b in _NUMERIC]
_ORDERED = [*_NUMBERS, *([kind, kind] for kind in (Type.STRING, Type.BYTES, _TIME, _SPAN, _BOOL))]
_ADDED = [[kind, kind] for kind in (Type.STRING, Type.BYTES, Type.LIST, _SPAN)]
#: They replace CEL's own, in which numbers don't mix.
_OPERATORS: _Functions = {
    "_+_": (_DYN, [*_NUMBERS, *_ADDED, [_TIME, _SPAN], [_SPAN, _TIME]]),
    "_-_": (_DYN, [*_NUMBERS, [_TIME, _TIME], [_TIME, _SPAN], [_SPAN, _SPAN]]),
    **dict.fromkeys(["_*_", "_/_", "_%_"], (_DYN, _NUMBERS)),
    **dict.fromkeys(["_<_", "_<=_", "_>_", "_>=_"], (_BOOL, _ORDERED)),
    "@in": (_BOOL, [[_DYN, Type.LIST], [_DYN, Type.MAP]]),
    "_?_:_": (_DYN, [[_BOOL, _DYN, _DYN]]),
}
#: No list of overloads can say "any two of one type, or two numbers". So equality is CEL's own,
#: which refuses `tool == 1`, unless an expression needs it to mix numbers.
_EQUALITY = dict.fromkeys(["_==_", "_!=_"], (_BOOL, [[_DYN, _DYN]]))
_MIXED_EQUALITY = re.compile(r"'_[=!]=_' applied to '\((u?int|double), (u?int|double)\)'")
#: `earlier` and `latest` take a glob or a list of globs, and perhaps the fields to match.
_LOOK_UP = [[tools, *fields] for tools in (Type.STRING, Type.LIST) for fields in ([], [Type.MAP])]
_HELPERS: _Functions = {
    "earlier": (Type.LIST, _LOOK_UP),
    "latest": (_DYN, _LOOK_UP),
    "sure": (Type.LIST, [[Type.LIST]]),
    "items": (Type.LIST, [[_DYN]]),
    "time": (_TIME, [[Type.STRING]]),
    "sum": (_DYN, [[Type.LIST]]),
}
#: The library puts a status, such as `NOT_FOUND`, around its messages.
_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$|ERROR: <input>:\d+:\d+: | \(in container ''\)")


def type_of(source: str, variables: Mapping[str, Type]) -> Type:
    """Check an expression's syntax, names and types. Raises `ValueError`, which shows where."""
    try:
        return _checked(source, variables, _OPERATORS)
    except ValueError as error:
        if not _MIXED_EQUALITY.search(str(error)):
            raise
    return _checked(source, variables, _OPERATORS | _EQUALITY)


def _checked(source: str, variables: Mapping[str, Type], operators: _Functions) -> Type:
    replaced = "".join(f"\n  - name: '{name}'" for name in operators)
    config = cel.NewEnvConfigFromYaml(f"stdlib:\n  exclude_functions:{replaced}")
    checker = cel.NewEnv(
        config=config,
        variables=variables,
        functions=_declarations(operators | _HELPERS),
        extensions=_extensions(),
    )
    try:
        return checker.compile(source).return_type()
    except RuntimeError as error:
        raise ValueError(_STATUS.sub("", str(error))) from None


def call(function: str, arguments: Sequence[Any], is_method: bool = False) -> Any:
    """Call one of CEL's own functions. Raises `ValueError`."""
    kinds = tuple(
        type(each).__name__ if type(each) in (datetime, timedelta) else "" for each in arguments
    )
    data = {f"a{at}": each for at, each in enumerate(arguments)}
    try:
        return _plain(_compiled(function, kinds, is_method).eval(data=data))
    except RuntimeError as error:
        raise ValueError(_STATUS.sub("", str(error)).partition("\n")[0]) from None


def literal(source: str) -> Any:
    """The text or bytes that stand between quotes."""
    return _plain(_environment(()).compile(source).eval())


def _plain(value: cel.Value) -> Any:
    if value.type() == Type.ERROR:  # an error is returned like a value
        raise ValueError(_STATUS.sub("", str(value.value())))
    plain: Any = value.plain_value()
    return bytes(plain) if type(plain) is bytearray else plain


@lru_cache(maxsize=256)
def _compiled(function: str, kinds: tuple[str, ...], is_method: bool) -> cel.Expression:
    names = [f"a{at}" for at in range(len(kinds))]
    receiver = f"{names.pop(0)}." if is_method else ""
    return _environment(kinds).compile(f"{receiver}{function}({', '.join(names)})")


@cache
def _environment(kinds: tuple[str, ...]) -> cel.Env:
    """The library takes a time only for a variable that is declared as one."""
    types = {"datetime": _TIME, "timedelta": _SPAN, "": _DYN}
    variables = {f"a{at}": types[kind] for at, kind in enumerate(kinds)}
    return cel.NewEnv(variables=variables, extensions=_extensions())


def _declarations(functions: _Functions) -> list[cel.FunctionDecl]:
    declarations = []
    for name, (result, forms) in functions.items():
        overloads = [cel.Overload(f"{name}{n}", result, form) for n, form in enumerate(forms)]
        if name == "sum":
            overloads.append(cel.Overload("list_sum", result, [Type.LIST], is_member=True))
        declarations.append(cel.FunctionDecl(name, overloads))
    return declarations


def _extensions() -> list[cel.CelExtensionBase]:
    return [
        ext_bindings.ExtBindings(),
        ext_lists.ExtLists(),
        ext_math.ExtMath(),
        ext_optional.ExtOptional(),
        ext_strings.ExtStrings(),
    ]

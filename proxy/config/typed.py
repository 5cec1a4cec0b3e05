"""Check a TOML table against msgspec types, with errors that name the key and the fix.

A type's `Meta(description=...)` is the fix that its error gives. Texts, switches, choices and
ranges of numbers need none. Keys and choices ignore letter case, a number or a switch may stand in
quotes, as it must in a variable, and one text may stand for a list of one.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import msgspec
from msgspec import Meta, inspect

from proxy.core.wire.errors import choices

S = TypeVar("S", bound=msgspec.Struct)

#: No message repeats a wrong value of a type that is annotated with this.
SECRET = Meta(extra={"secret": True})
#: A text of such a type is put in lower case.
ANY_CASE = Meta(extra={"any_case": True})
#: The texts in such a list keep the spaces around them.
VERBATIM = Meta(extra={"verbatim": True})

_SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}


class Mistake(ValueError):
    """`key` is where it is, within the table that was being read."""

    def __init__(self, key: str, fix: str) -> None:
        super().__init__(f"{key}: {fix}")
        self.key, self.fix = key, fix


def convert(table: Mapping[str, Any], kind: type[S]) -> S:
    """The table as a struct. Raises `Mistake`."""
    types = types_of(kind)
    values = checked(table, types)
    for field in msgspec.structs.fields(kind):
        if field.required and field.name not in values:
            raise Mistake(field.name, f"it is missing. {_fix(types[field.name])}")
    return kind(**values)


def types_of(kind: type) -> dict[str, Any]:
    """The type of each field of a struct or a dataclass."""
    return get_type_hints(kind, include_extras=True)


def checked(table: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """The values that the table sets, each as its key's type. Raises `Mistake`."""
    values = {}
    for key, value in folded(table).items():
        if key not in types:
            raise Mistake(key, f"unknown key. {choices(key, types)}")
        values[key] = _value(key, value, types[key])
    return values


def folded(table: Mapping[str, Any]) -> dict[str, Any]:
    """The table with its keys in lower case, and with `_` for `-`."""
    found: dict[str, Any] = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key in found:
            raise Mistake(written, "it is set twice. Remove one.")
        found[key] = value
    return found


def _value(key: str, value: Any, kind: Any) -> Any:
    base, extra, _ = _parts(kind)
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, str) and "\b" in item for item in items):
        fix = "Put the text between single quotes, where a backslash stays as it is."
        raise Mistake(key, rf"in double quotes, TOML reads \b as a backspace. {fix}")
    tidy = _tidy(items if isinstance(base, inspect.VarTupleType) else value, base, extra)
    try:
        return msgspec.convert(tidy, kind, strict=False, dec_hook=_path)
    except msgspec.ValidationError:
        shown = "the value" if extra.get("secret") else repr(value)
        raise Mistake(key, f"{shown} is not valid. {_fix(kind)}") from None


def _tidy(value: Any, base: inspect.Type, extra: Mapping[str, Any]) -> Any:
    if isinstance(value, list) and not extra.get("verbatim"):
        return [item.strip() if isinstance(item, str) else item for item in value]
    if not isinstance(value, str | Path):
        return value
    text = str(value).strip()
    if isinstance(base, inspect.BoolType):
        return _SWITCH_WORDS.get(text.lower(), text)
    return text.lower() if extra.get("any_case") or isinstance(base, inspect.LiteralType) else text


def _path(kind: type, value: Any) -> Path:
    """msgspec asks for the types that it does not know, and reports the errors raised here."""
    if kind is not Path or value == "":
        raise ValueError
    return Path(value)


def _parts(kind: Any) -> tuple[inspect.Type, Mapping[str, Any], str]:
    """What a type is apart from `None`, the extras of its `Meta`, and its description."""
    base, description = inspect.type_info(kind), ""
    extra: dict[str, Any] = {}
    while isinstance(base, inspect.UnionType | inspect.Metadata):
        if isinstance(base, inspect.Metadata):
            extra |= base.extra or {}
            description = description or (base.extra_json_schema or {}).get("description", "")
            base = base.type
        else:
            base = base.types[0]
    return base, extra, description


def _fix(kind: Any) -> str:
    base, _, description = _parts(kind)
    if description:
        return description
    match base:
        case inspect.BoolType():
            return "Use true or false."
        case inspect.LiteralType(values=values):
            return f"Use one of: {', '.join(map(str, values))}."
        case inspect.IntType(ge=int(low), le=int(high)):
            return f"Use a whole number from {low} to {high}."
        case inspect.IntType() | inspect.FloatType():
            return "Use a number."
        case inspect.VarTupleType():
            return 'Use a list of texts, such as ["one", "two"].'
        case inspect.StrType() | inspect.CustomType():
            return "Use some text in quotes."
    return "Write it as a table."

"""Know a think call, and read its thought, even where the model or the server got it wrong."""

import re

from proxy.core.wire.blocks import THINK
from proxy.core.wire.codec import Json, loads

#: Other servers' models capitalise the name, or add a prefix or a token of their chat template.
_NAME = re.compile(r"(?i)\s*((functions?|tools?|default_api)[.:/_]+)?think(:\d+|<\|.*)?\s*")
_OPENING = re.compile(r'\s*\{\s*"thought"\s*:\s*"')
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
#: The closing quote, or an escape that was cut. Whole escapes are matched in order to skip them.
_ENDING = re.compile(r'(?P<end>"\s*+\}?\s*+\Z|\\(u[0-9a-fA-F]{0,3})?\Z)|\\.', re.DOTALL)


def is_think_name(name: object) -> bool:
    return name == THINK or (type(name) is str and len(name) < 40 and bool(_NAME.fullmatch(name)))


def is_think(block: Json) -> bool:
    return (
        block.get("type") in ("tool_use", "incomplete_tool_use")
        and is_think_name(block.get("name"))
        and not block.get("toolset_name")
    )


def salvage(text: str) -> str:
    """All the words of an input that is not JSON: it was cut, or its quotes are not escaped."""
    if not (opening := _OPENING.match(text)):
        return "" if '{"thought":"'.startswith("".join(text.split())) else text
    written = _ENDING.sub(lambda found: "" if found["end"] else found[0], text[opening.end() :])
    thought = _ESCAPES.sub(lambda found: loads(f'"{found[0]}"'), written)
    # The cut may fall between the two halves of a surrogate pair.
    return thought[:-1] if "\ud800" <= thought[-1:] <= "\udbff" else thought

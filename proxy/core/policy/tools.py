"""The tools that an app has declared, and their arguments."""

from collections.abc import Iterable
from typing import Any

from proxy.core.wire.codec import Json

#: With any of these, a schema allows arguments beside the `properties` that it lists.
_OPEN_SCHEMA = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


class Tools:
    def __init__(self, definitions: Iterable[Json]) -> None:
        #: By each tool's name, its arguments. None if it may take others.
        self.arguments: dict[str, tuple[str, ...] | None] = {}
        #: A toolset's entry names neither it nor its members. Its type begins with its name.
        self.toolsets: set[str] = set()
        for tool in definitions:
            if "name" in tool:
                self.arguments[str(tool["name"])] = listed_arguments(tool.get("input_schema"))
            elif "_toolset" in str(tool.get("type")):
                self.toolsets.add(str(tool["type"]).partition("_toolset")[0])


def listed_arguments(schema: Any) -> tuple[str, ...] | None:
    """All the arguments that a tool takes, or None if its schema leaves them open."""
    if type(schema) is not dict or type(schema.get("properties")) is not dict:
        return None
    if any(schema.get(key, False) is not False for key in _OPEN_SCHEMA):
        return None
    return tuple(schema["properties"])

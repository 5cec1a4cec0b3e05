"""Read an app's tools from a file, as `check` and `policies draft` take them."""

import json
from pathlib import Path
from typing import Any

from proxy import text
from proxy.core.wire.codec import Json
from proxy.errors import UserError

#: Where Anthropic, OpenAI and MCP keep a tool's schema.
_SCHEMA_KEYS = ("input_schema", "parameters", "inputSchema")


def read_tools(file: Path) -> list[Json]:
    """The tools in a JSON list, a saved request or an MCP server's answer to `tools/list`."""
    try:
        found = json.loads(text.decode(file.read_bytes()))
    except OSError as error:
        raise UserError(f"{file}: cannot read it: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file}: not valid JSON: {error}.") from None
    if isinstance(found, dict):
        found = _table(found.get("result") or found).get("tools")
    tools = definitions(file, found)
    if not tools:
        raise UserError(f"{file}: it lists no tools. Add them, or leave out --tools.")
    return tools


def definitions(file: Path, listed: Any) -> list[Json]:
    """Each tool in the Messages API's form. `file` is where the list came from."""
    if not isinstance(listed, list):
        raise UserError(f"{file}: give the tools as a JSON list, or as a request that has `tools`.")
    tools = []
    for number, entry in enumerate(listed, 1):
        tool = _definition(entry)
        if not tool.get("name") and "toolset" not in str(tool.get("type")):
            raise UserError(f'{file}: tool {number} has no name. Give it as {{"name": "…"}}.')
        tools.append(tool)
    return tools


def _definition(entry: Any) -> Json:
    if isinstance(entry, str):
        return {"name": entry.strip(), "input_schema": {}}
    fields = _table(_table(entry).get("function") or entry)
    if not fields.get("name"):
        return fields
    schema = next((fields[key] for key in _SCHEMA_KEYS if key in fields), None)
    return fields | {"name": str(fields["name"]).strip(), "input_schema": _table(schema)}


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}

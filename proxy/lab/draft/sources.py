"""What a draft is made from: the operator's rules and tools, in the files that people have."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxy import text
from proxy.core.wire.blocks import THINK
from proxy.core.wire.codec import Json
from proxy.errors import UserError
from proxy.lab.tools import definitions, read_tools


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Sources:
    rules: str
    tools: tuple[Tool, ...] = ()


def read_sources(rules_file: Path, tools_file: Path | None) -> Sources:
    """A saved request gives its system prompt and tools. Its messages are left alone."""
    rules = _read(rules_file)
    tools = read_tools(tools_file) if tools_file else []
    if _is_json(rules_file, rules):
        request = _json(rules_file, rules)
        rules = _system_prompt(rules_file, request)
        tools = tools or definitions(rules_file, request.get("tools") or [])
    # A toolset has no name, and the names of its members are not in the file.
    named = [tool for tool in tools if tool.get("name") and tool["name"] != THINK]
    return Sources(rules, tuple(map(_tool, named)))


def _read(file: Path) -> str:
    try:
        source = text.decode(file.read_bytes()).strip()
    except OSError as error:
        raise UserError(f"{file}: cannot read it: {error.strerror}.") from None
    if "\0" in source or source.startswith(("%PDF-", "{\\rtf")):
        raise UserError(f"{file}: this is not plain text. Save it as text or Markdown, in UTF-8.")
    if not source:
        raise UserError(f"{file}: the file is empty.")
    return source


def _is_json(file: Path, source: str) -> bool:
    # A rule book may well open with a [link] or a {{placeholder}}, but hardly with a quoted key.
    return file.suffix.lower() == ".json" or "".join(source[:200].split()).startswith('{"')


def _json(file: Path, source: str) -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file}: not valid JSON: {error}.") from None


def _system_prompt(file: Path, request: Any) -> str:
    system = request.get("system") if isinstance(request, dict) else None
    if isinstance(system, list):
        texts = [block.get("text") for block in system if isinstance(block, dict)]
        system = "\n\n".join(words for words in texts if isinstance(words, str))
    if not isinstance(system, str) or not system.strip():
        raise UserError(
            f"{file}: it has no system prompt to take the rules from. For --rules, give Markdown, "
            "text, or a Messages request that has `system`. Tools alone go in --tools."
        )
    return system.strip()


def _tool(definition: Json) -> Tool:
    properties = definition["input_schema"].get("properties")
    return Tool(
        definition["name"],
        " ".join(str(definition.get("description") or "").split()),
        tuple(properties) if isinstance(properties, dict) else (),
    )

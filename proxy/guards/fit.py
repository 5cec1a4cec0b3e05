"""Where a guards file does not fit an app's tools. `check --tools` and the proxy both ask this."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from proxy.core.policy.guards import TOOL_SEARCH, Guard, Guards, HandOver
from proxy.core.policy.tools import Tools, listed_arguments
from proxy.core.wire import notes
from proxy.core.wire.codec import Json

#: The API's own tools have fixed names, and a `type` that an app's tool of that name lacks.
_RUN_UPSTREAM = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor")


def declared(definitions: list[Json]) -> frozenset[str]:
    """The names of these tools and toolsets."""
    tools = Tools(definitions)
    return frozenset([*tools.arguments, *tools.toolsets])


def problems(guards: Guards, definitions: list[Json]) -> Iterator[str]:
    """A note for each tool or argument that the guards name in vain."""
    tools = Tools(definitions)
    upstream = [each for each in definitions if str(each.get("type")).startswith(_RUN_UPSTREAM)]
    for guard in guards.each:
        for glob in guard.tools:
            if not _matches_any(glob.lower(), tools):
                note = notes.GLOB_UNMATCHED.format(f"{glob!r} in guard {guard.name}")
                yield note + _advice(glob, tools)
        for name in filter(guard.covers, [each.get("name") for each in upstream]):
            reason = f"guard {guard.name} matches {name}, which runs upstream"
            yield notes.NOT_GUARDED.format(reason)
        for mistake in _mistakes(guard, guards, tools):
            yield notes.GUARD_MISTAKE.format(f"guard {guard.name}: {mistake}")
    if guards.hand_over:
        for mistake in _hand_over_mistakes(guards.hand_over, definitions):
            yield notes.GUARD_MISTAKE.format(f"hand_over: {mistake}")


def _hand_over_mistakes(hand_over: HandOver, definitions: list[Json]) -> Iterator[str]:
    name = hand_over.tool
    tool = next((each for each in definitions if each.get("name") == name), None)
    if tool is None:
        yield f"there is no tool named {name}"
        return
    schema = tool.get("input_schema")
    listed = listed_arguments(schema)
    for key in hand_over.input:
        if listed is not None and key not in listed:
            yield f"{name} has no argument {key}"
    required = schema.get("required") if type(schema) is dict else None
    for key in map(str, required if type(required) is list else ()):
        if key not in hand_over.input:
            yield f"{name} needs the argument {key}"


def _mistakes(guard: Guard, guards: Guards, tools: Tools) -> Iterator[str]:
    for source in filter(None, (guard.when, guard.require)):
        from proxy.guards import expressions  # it needs the extra

        # A toolset's members have arguments that the request does not list.
        covers_toolset = any(_names_toolset(glob.lower(), tools) for glob in guard.tools)
        covered = [] if covers_toolset else list(filter(guard.covers, tools.arguments))
        yield from expressions.mistakes(source, guards.let, tools, covered)


def _matches_any(glob: str, tools: Tools) -> bool:
    names_tool = any(fnmatchcase(name.lower(), glob) for name in tools.arguments)
    return names_tool or _names_toolset(glob, tools)


def _names_toolset(glob: str, tools: Tools) -> bool:
    return any(fnmatchcase(name, glob.partition(".")[0]) for name in tools.toolsets - {"mcp"})


def _advice(glob: str, tools: Tools) -> str:
    for name in tools.arguments:
        if fnmatchcase(name.lower(), f"*__{glob.lower()}"):  # as in mcp__shop__refund
            return f". Did you mean {name}?"
    if TOOL_SEARCH in tools.arguments:
        return ". Claude Code declares all its tools only with ENABLE_TOOL_SEARCH=false"
    if "mcp" in tools.toolsets:
        return ". The tools of a server in mcp_servers can't be guarded"
    if tools.toolsets:
        return f". Name a toolset's member as in {min(tools.toolsets)}.{glob}"
    return ""

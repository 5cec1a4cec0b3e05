"""Where a guards file does not fit an app's tools. `check --tools` and the proxy both ask this."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from proxy.core.policy.guards import Guards
from proxy.core.wire import notes
from proxy.core.wire.codec import Json

#: The API's own tools have fixed names, and a `type` that an app's tool of that name lacks.
RUN_UPSTREAM = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor")


def declared(tools: list[Json]) -> frozenset[str]:
    """The names of these tools and toolsets."""
    return frozenset(_names(tools) + _toolsets(tools))


def problems(guards: Guards, tools: list[Json]) -> Iterator[str]:
    """A note for each tool or argument that the guards name in vain."""
    for guard in guards.each:
        for glob in guard.tools:
            if not _matches_any(glob.lower(), tools):
                note = notes.GLOB_UNMATCHED.format(f"{glob!r} in guard {guard.name}")
                yield note + _advice(glob, tools)
        for tool in tools:
            kind = str(tool.get("type"))
            if kind.startswith(RUN_UPSTREAM) and guard.covers(tool.get("name")):
                reason = f"guard {guard.name} matches {tool.get('name')}, which runs upstream"
                yield notes.NOT_GUARDED.format(reason)


def _matches_any(glob: str, tools: list[Json]) -> bool:
    if any(glob.startswith(f"{toolset}.") for toolset in _toolsets(tools)):
        return True  # a request does not list a toolset's members
    return any(fnmatchcase(name.lower(), glob) for name in declared(tools))


def _advice(glob: str, tools: list[Json]) -> str:
    for name in _names(tools):
        if fnmatchcase(name.lower(), f"*__{glob.lower()}"):  # as in mcp__shop__refund
            return f". Did you mean {name}?"
    if toolsets := _toolsets(tools):
        return f". Name a toolset's member as in {toolsets[0]}.{glob}"
    if any(tool.get("type") == "mcp_toolset" for tool in tools):
        return ". The tools of a server in mcp_servers can't be guarded"
    return ""


def _names(tools: list[Json]) -> list[str]:
    return [tool["name"] for tool in tools if isinstance(tool.get("name"), str)]


def _toolsets(tools: list[Json]) -> list[str]:
    """Those that the app runs. One has no name, and a type such as `browser_toolset_20260801`."""
    types = [str(tool.get("type")) for tool in tools]
    return [kind.partition("_toolset_2")[0] for kind in types if "_toolset_2" in kind]

"""The guards of a route, and what they cover. `proxy.guards` reads and evaluates them."""

import re
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cached_property
from typing import Literal

from proxy.core.wire.codec import Json

GIVE_UP = "I'm sorry, I can't do that."
#: The name under which a call to a tool that the request does not have is stopped.
UNKNOWN_TOOL = "unknown-tool"
#: A request with this tool of Claude Code's lacks those that the model has not loaded with it.
TOOL_SEARCH = "ToolSearch"
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]+")


@dataclass(frozen=True)
class Guard:
    """A rule with one of `require`, `ask` and `hook`, on some tools' calls or on the reply."""

    name: str
    #: Empty for a guard on the reply.
    tools: tuple[str, ...]
    #: What the model is told when the guard stops it.
    say: str
    require: str = ""
    ask: str = ""
    #: The judge's model. Empty for the agent's own.
    model: str = ""
    #: If not, it only logs.
    enforced: bool = True
    hook: str = ""
    #: The variable that holds the hook's bearer token, if it takes one.
    hook_key_env: str = ""
    hook_seconds: float = 30
    #: An expression. Where it is false, the guard does not apply.
    when: str = ""
    on: Literal["call", "reply"] = "call"

    @property
    def kind(self) -> str:
        return "ask" if self.ask else "hook" if self.hook else "require"

    def covers(self, tool: object, toolset: object = None) -> bool:
        """A toolset's member goes by its own name, by the toolset's, and by `toolset.name`."""
        names = [tool, toolset, f"{toolset}.{tool}"] if toolset else [tool]
        return bool(self.tools) and any(self._pattern.match(str(name)) for name in names)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        # Some frameworks run a call whose name is in the wrong letter case.
        return re.compile("|".join(map(translate, self.tools)), re.IGNORECASE)


@dataclass(frozen=True)
class HandOver:
    """The call in which a turn that gives up ends."""

    tool: str
    input: Json = field(hash=False)


@dataclass(frozen=True)
class Guards:
    """A guards file, and perhaps the tools of the request that it is to guard."""

    each: tuple[Guard, ...]
    #: Named expressions, in order.
    let: tuple[tuple[str, str], ...] = ()
    give_up: str = GIVE_UP
    #: The judge's time for one question.
    ask_seconds: float = 30
    #: The callers' OAuth tokens are federated ones, which may pay for a judge.
    federated_tokens: bool = False
    #: An expression that says whether an earlier call failed. Empty for the usual signs.
    failed: str = ""
    hand_over: HandOver | None = None
    #: The names of the request's tools and toolsets. None if they are not known.
    declared: frozenset[str] | None = None

    @cached_property
    def enforced(self) -> bool:
        return any(guard.enforced for guard in self.each)

    @cached_property
    def on_calls(self) -> tuple[Guard, ...]:
        return tuple(guard for guard in self.each if guard.on == "call")

    @cached_property
    def on_reply(self) -> tuple[Guard, ...]:
        return tuple(guard for guard in self.each if guard.on == "reply")

    @cached_property
    def may_stop_reply(self) -> bool:
        return any(guard.enforced for guard in self.on_reply)

    def covering(self, tool: object, toolset: object = None) -> list[Guard]:
        """The guards that a call must pass.

        Frameworks mend a name such as `functions.refund`, and run whichever tool they take it for.
        Nobody can tell which guards that one has, so an undeclared name never passes.
        """
        if not self.on_calls or self._is_known(str(toolset or tool)):
            return [guard for guard in self.on_calls if guard.covers(tool, toolset)]
        enforced = any(guard.enforced for guard in self.on_calls)
        say = "There is no tool of this name. Use the exact name of one of your tools."
        return [Guard(UNKNOWN_TOOL, ("*",), say, enforced=enforced)]

    def may_stop(self, tool: object, toolset: object = None) -> bool:
        return any(guard.enforced for guard in self.covering(tool, toolset))

    def _is_known(self, name: str) -> bool:
        if self.declared is None or name in self.declared:
            return True
        # Claude Code runs a tool that was never loaded, by the name that the call has. And if a
        # request names no tools, a gateway has added them, so the app has no list to mend by.
        is_open = TOOL_SEARCH in self.declared or not self.declared
        return is_open and bool(_TOOL_NAME.fullmatch(name))

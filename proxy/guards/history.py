"""Find the earlier calls that a rule asks for, and say where it is unclear whether one counts."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from proxy.core.wire.codec import Json
from proxy.guards.cel.partial import list_of
from proxy.guards.cel.values import Budget, equal, items, known
from proxy.guards.facts import LOST, Call, Conversation
from proxy.guards.unknown import Perhaps, Undecided, Unknown, foremost

#: Gives a call's `name`, `input`, `failed` and `result`, as expressions see them.
Read = Callable[[Call], Json]
_SPELLINGS = {True: ("1", "yes", "y"), False: ("0", "no", "n")}
_LOOSE_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d{1,2})?")


class History:
    """What came before one call or reply. `unanswered` are calls of the same reply."""

    def __init__(self, conversation: Conversation, unanswered: list[Call], read: Read) -> None:
        self._conversation = conversation
        self._calls = conversation.calls + unanswered
        self._read = read
        self._named: dict[tuple[str, ...], list[Call | Unknown]] = {}

    def calls(self, budget: Budget) -> Any:
        budget.spend(len(self._calls))
        return list_of([self._read(c) if isinstance(c, Call) else _gone(c) for c in self._calls])

    def earlier(self, globs: tuple[str, ...], fields: Json, budget: Budget) -> Any:
        """The calls that match and did not fail."""
        found: list[Any] = []
        for call, doubts in self._matching(globs, fields, budget):
            if isinstance(call, Unknown):
                found.append(_finished(_gone(call)))
                continue
            step = self._read(call)
            if step["failed"] is True:
                continue
            if step["failed"] is not False:
                doubts.append(step["failed"])
            found.append(_finished(Perhaps(step, foremost(doubts))) if doubts else step)
        return list_of(found[::-1])

    def latest(self, globs: tuple[str, ...], fields: Json, budget: Budget) -> Any:
        """The result of the last call that matches. An older one never stands in for it."""
        call, doubts = next(self._matching(globs, fields, budget), (None, []))
        if not isinstance(call, Call):
            which = f" for this {' and '.join(fields)}" if fields else ""
            why = f"there is no result of {' or '.join(globs)}{which}"
            if call is None:
                raise Undecided(why, "fact")
            raise Undecided(f"{why} since {call.why}", call.kind)
        step = self._read(call)
        if step["failed"] is True:
            raise Undecided(f"the last call to {call.name} failed: {call.beginning}", "fact")
        if doubts:
            raise foremost(doubts).error()
        return known(step["result"])

    def _matching(
        self, globs: tuple[str, ...], fields: Json, budget: Budget
    ) -> Iterator[tuple[Call | Unknown, list[Unknown]]]:
        """Newest first, each with the reasons why it may not match after all."""
        calls = self._of_tools(globs)
        for call in reversed(calls):
            budget.spend(1 + 4 * len(fields))
            if isinstance(call, Unknown):
                yield call, []
                continue
            answers = [self._has(call, key, fields[key], calls, budget) for key in fields]
            if False not in answers:
                yield call, [each for each in answers if isinstance(each, Unknown)]

    def _has(
        self, call: Call, key: str, wanted: Any, calls: list[Call | Unknown], budget: Budget
    ) -> bool | Unknown:
        """Whether a call has this value, in its input or in its result."""
        if self._is_about_another(call, key, wanted):
            return False
        step = self._read(call)
        name, result, given = call.name, step["result"], _given(step, key)
        # The items of a search need not repeat what was asked.
        shown = [] if given and type(result) is list else _shown(step, key, budget)
        answers = [_same(each, wanted, name, key, budget) for each in given + shown]
        if type(wanted) is bool and not given and any(_spells(each, wanted) for each in shown):
            answers.append(Unknown(f"the result of {name} has this {key} written in another way"))
        if True in answers and False in answers:
            where = "the input and the result" if given else "the items in the result"
            return Unknown(f"{where} of {name} disagree on {key}")
        unsure = [each for each in answers if isinstance(each, Unknown)]
        if unsure and (True not in answers or unsure[0].kind == "lost"):
            return unsure[0]
        if answers:
            return True in answers
        # A call that makes something has the new thing's id only in its result.
        if isinstance(result, Unknown):
            return result
        if type(result) not in (dict, list) or step["failed"] is True:
            return Unknown(f"the result of {name} shows no {key}. It begins {call.beginning}")
        if result == [] or self._is_a_field(key, calls, budget):
            return False
        return Unknown(
            f'no call to {name} has a field "{key}", in its input or its result', "error"
        )

    def _is_about_another(self, call: Call, key: str, wanted: Any) -> bool:
        """Spares reading most results: the input has another id, and the result lacks this one."""
        given, text, sought = self._conversation.input_of(call), call.content, _loosely(wanted)
        if type(given) is not dict or {type(given.get(key)), type(text), type(sought)} != {str}:
            return False
        may_hide_it = "\\" in text or LOST in text
        return not may_hide_it and sought != _loosely(given[key]) and sought not in text.casefold()

    def _is_a_field(self, key: str, calls: list[Call | Unknown], budget: Budget) -> bool:
        """If no call has it, the rule may have misspelt it, and its absence shows nothing."""
        listed = self._conversation.tools.arguments if self._conversation.tools else {}
        for call in calls:
            budget.spend(1)
            if isinstance(call, Call):
                step = self._read(call)
                if key in (listed.get(call.name) or ()) or _given(step, key):
                    return True
                if _shown(step, key, budget):
                    return True
        return False

    def _of_tools(self, globs: tuple[str, ...]) -> list[Call | Unknown]:
        if globs not in self._named:
            for glob in globs:
                self._check(glob)
            wanted = {
                tool
                for tool, names in self._called.items()
                if any(is_named(name, glob) for name in names for glob in globs)
            }
            self._named[globs] = [
                c for c in self._calls if isinstance(c, Unknown) or (c.name, c.toolset) in wanted
            ]
        return self._named[globs]

    @cached_property
    def _called(self) -> dict[tuple[str, str], list[str]]:
        """The names of each tool that was called."""
        one_of_each = {(c.name, c.toolset): c for c in self._calls if isinstance(c, Call)}
        return {tool: call.names for tool, call in one_of_each.items()}

    def _check(self, glob: str) -> None:
        """A misspelt tool has no calls, which must not be taken to mean that none was made."""
        called = [name for names in self._called.values() for name in names]
        if any(is_named(name, glob) for name in called):
            return
        tools = self._conversation.tools
        if any(is_named(name, glob) for name in self._conversation.upstream_tools):
            raise Undecided(f"{glob} runs upstream, so its calls are not known")
        if tools:
            problem = unknown_tool(glob, [*tools.arguments, *called], tools.toolsets)
            if problem:
                raise Undecided(problem)
        elif any(_has_prefix(name, glob) for name in called):
            raise Undecided(unknown_tool(glob, sorted(called), ()))


def unknown_tool(glob: str, names: list[str], toolsets: Iterable[str]) -> str:
    """What is wrong with a glob that matches none of the tools. Empty if it matches."""
    if any(is_named(name, glob) for name in names):
        return ""
    if any(is_named(toolset, glob.partition(".")[0]) for toolset in toolsets):
        return ""
    meant = [name for name in names if _has_prefix(name, glob)] or get_close_matches(glob, names, 1)
    return f"the app has no tool {glob!r}" + (f". Did you mean {meant[0]}?" if meant else "")


def is_named(name: str, glob: str) -> bool:
    return fnmatchcase(name.lower(), glob.lower())


def _has_prefix(name: str, glob: str) -> bool:
    return is_named(name, f"mcp__*__{glob}")


def _gone(cause: Unknown) -> Perhaps:
    return Perhaps(dict.fromkeys(["name", "input", "failed", "result"], cause), cause, is_many=True)


def _finished(entry: Perhaps) -> Perhaps:
    """A call whose result is gone or damaged has still finished, as `result != null` asks."""
    result = entry.item["result"]
    if not isinstance(result, Unknown) or result.is_null:
        return entry
    return replace(entry, item=entry.item | {"result": replace(result, is_null=False)})


def _given(step: Json, key: str) -> list[Any]:
    """The argument, if the call has it. One that the tool does not list does not count."""
    given = step["input"]
    if isinstance(given, Unknown):
        return [given]
    if key not in given or (isinstance(given[key], Unknown) and given[key].kind != "lost"):
        return []
    return [given[key]]


def _shown(step: Json, key: str, budget: Budget) -> list[Any]:
    """The field's value in the result, or in each item of it."""
    listed = items(step["result"])
    budget.spend(len(listed))
    return [item[key] for item in listed if type(item) is dict and key in item]


def _same(found: Any, wanted: Any, tool: str, key: str, budget: Budget) -> bool | Unknown:
    try:
        if equal(found, known(wanted), budget):
            return True
    except Undecided as error:
        return error.unknown()
    if _loosely(found) == _loosely(wanted) is not None:
        return Unknown(f"a call to {tool} has this {key} written in another way")
    return False


def _spells(found: Any, truth: bool) -> bool:
    """A database may have no other way to write true and false."""
    return type(found) in (int, str) and str(found).lower() in _SPELLINGS[truth]


def _loosely(value: Any) -> object:
    """Many tools take "a7 " for "A7", and "07" or "7e0" for 7, so those may be the same."""
    if not isinstance(value, str):
        return value if type(value) in (int, float) else None
    text = value[:200].strip().lstrip("#").casefold()
    return Decimal(text) if _LOOSE_NUMBER.fullmatch(text) else text

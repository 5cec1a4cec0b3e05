"""Find the earlier calls that a rule asks for, and say where it is unclear whether one counts."""

from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from proxy.core.wire.codec import Json
from proxy.guards.cel.values import Budget, as_number, equal, items, known
from proxy.guards.facts import Call, Conversation, Outcome
from proxy.guards.unknown import Doubt, Undecided, Unknown

MISSING_MESSAGES = Unknown("a part of the conversation is not in the log", "lost")
#: Given a call, its input and its outcome, it says whether the call failed.
Overrule = Callable[[Call, Any, Outcome], bool | Unknown]


class Step:
    """An earlier call as expressions see it. Each of its facts is read once, when it is needed."""

    def __init__(self, call: Call, conversation: Conversation, overrule: Overrule | None) -> None:
        self.call = call
        self._conversation = conversation
        self._overrule = overrule

    @cached_property
    def input(self) -> Any:
        return self._conversation.input_of(self.call)

    @cached_property
    def outcome(self) -> Outcome:
        return self._conversation.outcome_of(self.call)

    @cached_property
    def failed(self) -> bool | Doubt:
        call, result = self.call, self.outcome.result
        failed: bool | Unknown | None = self.outcome.failed
        if self._overrule and call.content is not None and not call.is_error:
            failed = self._overrule(call, self.input, self.outcome)
        if isinstance(failed, bool):
            return failed
        unclear = (
            f"it is not clear whether {call.name} succeeded. Its result begins {call.beginning}"
        )
        cause = failed or (result if isinstance(result, Unknown) else Unknown(unclear))
        return Doubt(cause.why, cause.kind, cause.is_pending, about=self)

    @cached_property
    def value(self) -> Json:
        result = self.outcome.result
        return {
            "name": self.call.name,
            "input": self.input,
            "failed": self.failed,
            "result": result,
        }

    def given(self, key: str) -> list[Any]:
        """The argument, if the call has it. One that the tool does not list does not count."""
        if isinstance(self.input, Unknown):
            return [self.input]
        found = [self.input[key]] if key in self.input else []
        return [each for each in found if not isinstance(each, Unknown) or each.kind == "lost"]

    def shown(self, key: str) -> list[Any]:
        """The field's value in the result, or in each item of it."""
        return [
            item[key] for item in items(self.outcome.result) if type(item) is dict and key in item
        ]


class History:
    """The calls that came before one call or reply."""

    def __init__(self, steps: list[Step], conversation: Conversation) -> None:
        self.steps = steps
        self._conversation = conversation
        self._named: dict[tuple[str, ...], list[Step]] = {}

    def refuse_holes(self) -> None:
        """Raises `Undecided` unless all the calls and all the user's words are known."""
        if self._conversation.calls_before_hole is not None:
            raise MISSING_MESSAGES.error()
        if self._conversation.has_calls_in_prose:
            raise Undecided("the app sends its earlier calls and their results as prose", "fact")

    def earlier(
        self, globs: tuple[str, ...], fields: Json, budget: Budget, settle: Callable[[Doubt], bool]
    ) -> list[Json]:
        """The calls that match and did not fail. `settle` says how to take each doubt."""
        self.refuse_holes()
        found = []
        for step, matches in self._matching(globs, fields, budget):
            failed = step.failed
            if failed is True or (isinstance(failed, Doubt) and settle(failed)):
                continue
            if isinstance(matches, Doubt) and settle(matches):
                continue
            found.append(step.value)
        return found[::-1]

    def latest(self, globs: tuple[str, ...], fields: Json, budget: Budget) -> Any:
        """The result of the last call that matches. An older one never stands in for it."""
        step, matches = next(self._matching(globs, fields, budget), (None, True))
        hole = self._conversation.calls_before_hole
        if hole is not None and (not step or self.steps.index(step) < hole):
            return MISSING_MESSAGES
        if not step:
            which = f" for this {' and '.join(fields)}" if fields else ""
            return Unknown(f"there is no result of {' or '.join(globs)}{which}")
        if step.failed is True:
            return Unknown(f"the last call to {step.call.name} failed: {step.call.beginning}")
        if isinstance(matches, Doubt):
            return Unknown(matches.why, matches.kind)
        result = step.outcome.result
        return Unknown(result.why, result.kind) if isinstance(result, Unknown) else result

    def _matching(
        self, globs: tuple[str, ...], fields: Json, budget: Budget
    ) -> Iterator[tuple[Step, bool | Doubt]]:
        """Newest first. A doubt is true if the call does not match."""
        steps = self._of_tools(globs)
        for step in reversed(steps):
            budget.spend(1 + 4 * len(fields))
            answers = [self._has(step, key, fields[key], steps, budget) for key in fields]
            if False in answers:
                continue
            doubts = [each for each in answers if isinstance(each, Unknown)]
            if not doubts:
                yield step, True
                continue
            cause = doubts[0]
            yield step, Doubt(cause.why, cause.kind, about=(step, repr(fields)))

    def _has(
        self, step: Step, key: str, wanted: Any, steps: list[Step], budget: Budget
    ) -> bool | Unknown:
        """Whether a call has this value, in its input or in its result."""
        name, result = step.call.name, step.outcome.result
        given, shown = step.given(key), step.shown(key)
        budget.spend(len(items(result)))
        answers = [_same(each, wanted, name, key, budget) for each in given + shown]
        if given and type(result) is list:  # a search, whose items need not repeat what was asked
            answers = answers[:1]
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
        if type(result) not in (dict, list) or step.failed is True:
            return Unknown(f"the result of {name} shows no {key}. It begins {step.call.beginning}")
        if result == [] or self._is_a_field(key, steps, budget):
            return False
        return Unknown(
            f'no call to {name} has a field "{key}", in its input or its result', "error"
        )

    def _is_a_field(self, key: str, steps: list[Step], budget: Budget) -> bool:
        """If no call has it, the rule may have misspelt it, and its absence shows nothing."""
        listed = self._conversation.tools.arguments if self._conversation.tools else {}
        for step in steps:
            budget.spend(1)
            if key in (listed.get(step.call.name) or ()) or step.given(key) or step.shown(key):
                return True
        return False

    def _of_tools(self, globs: tuple[str, ...]) -> list[Step]:
        if globs not in self._named:
            for glob in globs:
                self._check(glob)
            wanted = {name for name in self._called if any(is_named(name, g) for g in globs)}
            self._named[globs] = [s for s in self.steps if not wanted.isdisjoint(s.call.names)]
        return self._named[globs]

    @cached_property
    def _called(self) -> set[str]:
        return {name for step in self.steps for name in step.call.names}

    def _check(self, glob: str) -> None:
        """A misspelt tool has no calls, which must not be taken to mean that none was made."""
        called = self._called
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


def _same(found: Any, wanted: Any, tool: str, key: str, budget: Budget) -> bool | Unknown:
    """Many tools take "a7 " for "A7", and "07" for "7", so those may be the same."""
    if isinstance(found, Unknown):
        return found
    if equal(found, known(wanted), budget):
        return True
    if isinstance(found, str | int) and isinstance(wanted, str | int):
        a, b = (str(each)[:200].strip().lstrip("#").casefold() for each in (found, wanted))
        if a == b or (as_number(a) is not None and as_number(a) == as_number(b)):
            return Unknown(f"a call to {tool} has this {key} written in another way")
    return False

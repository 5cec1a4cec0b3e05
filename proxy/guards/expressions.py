"""Work out a guard's expression for one call or reply. `docs/expressions.md` is the manual."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from proxy.core.wire.codec import Json, WrongShape
from proxy.guards import explain
from proxy.guards.cel.evaluator import Evaluator
from proxy.guards.cel.syntax import Node, parse
from proxy.guards.cel.values import Budget, OutOfSteps, as_list, wrong
from proxy.guards.checks import VARIABLES, BadExpression, Let, check, mistakes
from proxy.guards.facts import Call, Conversation, Outcome
from proxy.guards.history import History, Step
from proxy.guards.unknown import Doubt, Undecided, Unknown

__all__ = ["VARIABLES", "BadExpression", "Facts", "Scope", "Undecided", "check", "mistakes"]

#: Enough to take nine doubts both ways.
_MOST_TRIES = 1024


class Facts:
    """One turn's conversation as expressions see it. `failed` is the file's expression."""

    def __init__(self, conversation: Conversation, let: Let, failed: str = "") -> None:
        self.conversation = conversation
        self.let = dict(let)
        self._failed = failed

    def of_call(self, call: Call, before: list[Call], now: datetime) -> "Scope":
        """`before` has the earlier calls of the same reply."""
        own = {"tool": lambda: call.name, "input": lambda: self.conversation.input_of(call)}
        return Scope(self, own, before, now)

    def of_reply(self, text: str, ends_turn: bool, calls: list[Call], now: datetime) -> "Scope":
        """`calls` are those beside the text, which have not been run."""
        own = {
            "reply": lambda: self.conversation.known(text, "the reply"),
            "ends_turn": lambda: ends_turn,
        }
        return Scope(self, own, calls, now)

    def history(self, unanswered: list[Call]) -> History:
        return History(self._steps + self._as_steps(unanswered), self.conversation)

    @cached_property
    def _steps(self) -> list[Step]:
        return self._as_steps(self.conversation.calls)

    def _as_steps(self, calls: list[Call]) -> list[Step]:
        overrule = _Failed(self._failed).overrule if self._failed else None
        return [Step(call, self.conversation, overrule) for call in calls]


class _Failed(Evaluator):
    """The file's own idea of which calls failed."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self._tree = parse(source)

    def overrule(self, call: Call, given: Any, outcome: Outcome) -> bool | Unknown:
        unclear = Unknown(f"it is not clear whether {call.name} succeeded")
        looks_failed = unclear if outcome.failed is None else outcome.failed
        names = {"tool": call.name, "input": given, "result": outcome.result}
        self.budget = Budget()
        try:
            return self.truth(self._tree, names | {"looks_failed": looks_failed})
        except (Undecided, OutOfSteps) as error:
            kind = error.kind if isinstance(error, Undecided) else "error"
            return outcome.failed or Unknown(
                f"`failed` is not known for {call.name}: {error}", kind
            )


class _Fork(Exception):
    """The evaluation has met a doubt, and must begin again for each way to take it."""

    def __init__(self, doubt: Doubt) -> None:
        self.doubt = doubt


class Scope(Evaluator):
    """What expressions see of one call or reply. Each variable and let is worked out once."""

    def __init__(
        self, facts: Facts, own: dict[str, Callable[[], Any]], unanswered: list[Call], now: datetime
    ) -> None:
        super().__init__()
        self._facts = facts
        self._own = own
        self._unanswered = unanswered
        self._values: dict[str, Any] = {"now": now, "user_id": facts.conversation.user_id}
        #: How each doubt is being taken.
        self._assumed: dict[Doubt, bool] = {}
        #: The lets that have been worked out, for each way to take the doubts.
        self._lets: dict[frozenset[tuple[Doubt, bool]], dict[str, Any]] = {}

    def holds(self, source: str) -> bool:
        """Raises `Undecided`."""
        return bool(self._however_taken(parse(source), self.truth))

    def value(self, source: str) -> Any:
        """Any expression's value, as JSON would hold it. Raises `Undecided`."""
        return explain.as_json(self._however_taken(parse(source), self.evaluate))

    def explain(self, source: str) -> list[tuple[str, str]]:
        """The lets and the parts that decided a rule, each with its value as short JSON."""
        self.seen, self._lets = {}, {}
        with suppress(Undecided):
            self.holds(source)
        return explain.reasons(parse(source), self._facts.let, self.seen)

    def _however_taken(self, tree: Node, evaluate: Callable[[Node, Json], Any]) -> Any:
        """The value that the expression has whichever way its doubts are taken.

        The first way that is tried takes every call to match and to succeed. If that breaks the
        rule, and the calls are merely yet to run, then the reply as it was meant breaks it.
        """
        self.budget = Budget()
        ways: list[dict[Doubt, bool]] = [{}]
        doubts: list[Doubt] = []
        found: list[Any] = []
        for _ in range(_MOST_TRIES):
            if not ways:
                return found[0]
            self._assumed = ways.pop()
            try:
                value = self._guarded(tree, evaluate)
            except _Fork as fork:
                doubts.append(fork.doubt)
                ways += [self._assumed | {fork.doubt: taken} for taken in (True, False)]
                continue
            except Undecided:
                if not found and not any(doubt.kind == "lost" for doubt in doubts):
                    raise
                break
            if not found and value is False and all(doubt.is_pending for doubt in doubts):
                return False
            if found and value != found[0]:
                break
            found = [value]
        raise max(doubts, key=lambda doubt: doubt.kind == "lost").error()

    def _guarded(self, tree: Node, evaluate: Callable[[Node, Json], Any]) -> Any:
        try:
            return evaluate(tree, {})
        except OutOfSteps as error:
            raise Undecided(str(error)) from None
        except (WrongShape, RecursionError):
            raise Undecided("the conversation has a shape that can't be read", "fact") from None

    def settle(self, unknown: Unknown) -> Any:
        if not isinstance(unknown, Doubt):
            raise unknown.error()
        if unknown not in self._assumed:
            raise _Fork(unknown)
        return self._assumed[unknown]

    def variable(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        if name in self._facts.let:
            return self._let(name)
        if name in self._own:
            value = self._own[name]()
        elif name == "said":
            self._history.refuse_holes()
            value = self._facts.conversation.said
        elif name == "calls":
            self._history.refuse_holes()
            value = [step.value for step in self._history.steps]
        else:
            return super().variable(name)
        self._values[name] = value
        return value

    def _let(self, name: str) -> Any:
        """A let has steps of its own, so its value does not depend on which guard asks first."""
        kept = self._lets.setdefault(frozenset(self._assumed.items()), {})
        sure = self._lets.get(frozenset(), {})
        if name in sure:
            return sure[name]
        if name not in kept:
            outer = self.budget
            self.budget = outer if self._assumed else Budget()
            try:
                kept[name] = self.evaluate(parse(self._facts.let[name]), {})
            except OutOfSteps as error:
                if self._assumed:  # then all the ways share the expression's steps
                    raise
                kept[name] = Unknown(f"{name} is not known: {error}", "error")
            except Undecided as error:
                is_named = str(error).partition(" is not known: ")[0] in self._facts.let
                why = str(error) if is_named else f"{name} is not known: {error}"
                kept[name] = Unknown(why, error.kind)
            finally:
                self.budget = outer
        return kept[name]

    def function(self, name: str, arguments: list[Any], is_method: bool) -> Any:
        if name not in ("earlier", "latest"):
            return super().function(name, arguments, is_method)
        tools, fields = arguments[0], arguments[1] if len(arguments) > 1 else {}
        globs = tuple(map(str, [tools] if isinstance(tools, str) else as_list(tools)))
        if type(fields) is not dict:
            raise wrong(fields, "an object")
        if name == "latest":
            return self._history.latest(globs, fields, self.budget)
        return self._history.earlier(globs, fields, self.budget, self.settle)

    @cached_property
    def _history(self) -> History:
        return self._facts.history(self._unanswered)

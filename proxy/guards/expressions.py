"""Work out a guard's expression for one call or reply. `docs/expressions.md` is the manual."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from proxy.core.wire.codec import Json, WrongShape
from proxy.guards import explain
from proxy.guards.cel.evaluator import Evaluator
from proxy.guards.cel.partial import list_of
from proxy.guards.cel.syntax import Node, parse
from proxy.guards.cel.values import Budget, OutOfSteps, as_list, known, wrong
from proxy.guards.checks import VARIABLES, BadExpression, Let, check, mistakes
from proxy.guards.facts import Call, Conversation
from proxy.guards.history import History, Read
from proxy.guards.unknown import Undecided, Unknown

__all__ = ["VARIABLES", "BadExpression", "Facts", "Scope", "Undecided", "check", "mistakes"]


class Facts:
    """One turn's conversation as expressions see it. `failed` is the file's expression."""

    def __init__(self, conversation: Conversation, let: Let, failed: str = "") -> None:
        self.conversation = conversation
        self.let = dict(let)
        self._failed = failed
        #: By the `id` of each finished call. The conversation keeps those alive.
        self._steps: dict[int, Json] = {}

    def of_call(self, call: Call, before: list[Call], now: datetime) -> "Scope":
        """`before` has the earlier calls of the same reply."""
        own = {"tool": lambda: call.name, "input": lambda: self.conversation.input_of(call)}
        return Scope(self, own, before, now, self.read)

    def of_reply(self, text: str, ends_turn: bool, calls: list[Call], now: datetime) -> "Scope":
        """`calls` are those beside the text, which have not been run."""
        own = {
            "reply": lambda: self.conversation.known(text, "the reply"),
            "ends_turn": lambda: ends_turn,
        }
        return Scope(self, own, calls, now, self.read)

    def read(self, call: Call) -> Json:
        """An earlier call as expressions see it. A finished one is read only once."""
        if id(call) in self._steps:
            return self._steps[id(call)]
        result, looks_failed = self.conversation.outcome_of(call)
        failed = _unclear(call, result) if looks_failed is None else looks_failed
        given = self.conversation.input_of(call)
        step = {"name": call.name, "input": given, "failed": failed, "result": result}
        if call.content is not None:
            if self._failed and not call.is_error:
                step["failed"] = self._overruled(step)
            self._steps[id(call)] = step
        return step

    def _overruled(self, step: Json) -> bool | Unknown:
        """Whether a call failed, by the file's own idea of that."""
        names = step | {"tool": step["name"], "looks_failed": step["failed"]}
        try:
            return Evaluator().truth(parse(self._failed), names)
        except (Undecided, OutOfSteps) as error:
            kind = error.kind if isinstance(error, Undecided) else "error"
            why = f"`failed` is not known for {step['name']}: {error}"
            return step["failed"] is True or Unknown(why, kind)


def _unclear(call: Call, result: Any) -> Unknown:
    if isinstance(result, Unknown):
        return Unknown(result.why, result.kind)
    why = f"it is not clear whether {call.name} succeeded. Its result begins {call.beginning}"
    return Unknown(why)


class Scope(Evaluator):
    """What expressions see of one call or reply. Each variable and let is worked out once."""

    def __init__(
        self,
        facts: Facts,
        own: dict[str, Callable[[], Any]],
        unanswered: list[Call],
        now: datetime,
        read: Read,
    ) -> None:
        super().__init__()
        self._facts = facts
        self._own = own
        self._unanswered = unanswered
        self._now = now
        self._read = read
        self._values: dict[str, Any] = {}

    def holds(self, source: str) -> bool:
        """Raises `Undecided`."""
        return bool(self._run(source, self.truth))

    def passes(self, source: str) -> bool:
        """As `holds`, but false if the rule is broken once the reply's earlier calls succeed."""
        try:
            return self.holds(source)
        except Undecided:
            with suppress(Undecided):
                if self._unanswered and not self._as_meant.holds(source):
                    return False
            raise

    def value(self, source: str) -> Any:
        """Any expression's value, as JSON would hold it. Raises `Undecided`."""
        return explain.as_json(self._run(source, self.evaluate))

    def explain(self, source: str) -> list[tuple[str, str]]:
        """The lets and the parts that decided a rule, each with its value as short JSON."""
        seen: dict[Node, Any] = {}
        for scope in (self, self._as_meant):
            scope.seen, scope._values = seen, {}
        with suppress(Undecided):
            self.passes(source)
        return explain.reasons(parse(source), self._facts.let, seen)

    @cached_property
    def _as_meant(self) -> "Scope":
        def read(call: Call) -> Json:
            step = self._read(call)
            return step | {"failed": False} if call.content is None else step

        return Scope(self._facts, self._own, self._unanswered, self._now, read)

    def _run(self, source: str, evaluate: Callable[[Node, Json], Any]) -> Any:
        self.budget = Budget()
        try:
            return evaluate(parse(source), {})
        except OutOfSteps as error:
            raise Undecided(str(error)) from None
        except (WrongShape, RecursionError):
            raise Undecided("the conversation has a shape that can't be read", "fact") from None

    def variable(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._meaning(name)
        return self._values[name]

    def _meaning(self, name: str) -> Any:
        if name in self._facts.let:
            return self._let(name)
        if name in self._own:
            return self._own[name]()
        match name:
            case "now":
                return self._now
            case "user_id":
                return self._facts.conversation.user_id
            case "said":
                return list_of(self._facts.conversation.said)
            case "calls":
                return self._history.calls(self.budget)
        return super().variable(name)

    def _let(self, name: str) -> Any:
        """A let has steps of its own, so its value does not depend on which guard asks first."""
        outer, self.budget = self.budget, Budget()
        try:
            return self.work_out(parse(self._facts.let[name]), {})
        except OutOfSteps as error:
            return Unknown(f"{name} is not known: {error}", "error")
        except Undecided as error:
            is_named = str(error).partition(" is not known: ")[0] in self._facts.let
            return Unknown(str(error) if is_named else f"{name} is not known: {error}", error.kind)
        finally:
            self.budget = outer

    def function(self, name: str, arguments: list[Any], is_method: bool) -> Any:
        if name not in ("earlier", "latest"):
            return super().function(name, arguments, is_method)
        tools, fields = known(arguments[0]), known(arguments[1]) if len(arguments) > 1 else {}
        listed = [tools] if isinstance(tools, str) else as_list(tools)
        globs = tuple(str(known(each)) for each in listed)
        if type(fields) is not dict:
            raise wrong(fields, "an object")
        look_up = self._history.latest if name == "latest" else self._history.earlier
        return look_up(globs, fields, self.budget)

    @cached_property
    def _history(self) -> History:
        return History(self._facts.conversation, self._unanswered, self._read)

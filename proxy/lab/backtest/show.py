"""A backtest's results, as a table with examples or as JSON.

Results come one at a time and only their sums are kept, so a log of any size can be backtested.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from textwrap import indent

from proxy import prices
from proxy.core.policy.guards import Guard, Guards
from proxy.core.wire.codec import Json, dumps
from proxy.lab.backtest import Bill
from proxy.lab.backtest.run import NOT_JUDGED, Check, Result, Subject, Value
from proxy.text import count, one_line, table

_LABELS = {False: "failed", True: "good", None: "unlabelled"}
_COLUMNS = ("covered", "broken", "undecided", "not_judged", "in_failed", "in_good")
_HEADINGS = ["calls", "broken", "undecided", "not judged", "in failed", "in good"]
_EXAMPLES = 2
_LONGEST_INPUT = 160
#: A reason can quote a conversation, so there may be as many as calls.
_MOST_REASONS = 100


class Summary:
    def __init__(self, guards: Guards) -> None:
        self._guards = {guard.name: guard for guard in guards.each}
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._reasons: dict[str, Counter[str | None]] = defaultdict(Counter)
        #: By guard, and whether the conversation was good.
        self._examples: dict[tuple[str, bool], list[list[str]]] = defaultdict(list)
        #: By label: how many conversations there are, and how many have each kind of stop.
        self._totals: dict[bool | None, Counter[str]] = defaultdict(Counter)

    def add(self, result: Result) -> None:
        success = result.recording.success
        outcomes = {stop.outcome for stop in result.stops}
        totals = self._totals[success]
        totals["all"] += 1
        totals["stopped"] += bool(outcomes)
        totals["undecided"] += outcomes == {"undecided"}
        shown = set()
        for check in result.checks:
            name = check.guard.name
            self._guards.setdefault(name, check.guard)  # the proxy has a guard of its own
            self._counts[name].update(["covered", check.outcome])
            reasons, examples = self._reasons[name], self._examples[name, bool(success)]
            if check.outcome in NOT_JUDGED:
                self._counts[name]["not_judged"] += 1
                if check.why in reasons or len(reasons) < _MOST_REASONS:
                    reasons[check.why] += 1
            elif check.is_stop:
                self._counts[name].update(["stopped", f"in_{_LABELS[success]}"])
                if name not in shown and len(examples) < _EXAMPLES:
                    shown.add(name)
                    examples.append([_place(result, check.subject), *_stop_lines(check)])

    def as_json(self, notes: list[str], bill: Bill | None) -> Json:
        """All but `conversations`."""
        return {
            "guards": [
                {"name": name} | {key: self._counts[name][key] for key in (*_COLUMNS, "stopped")}
                for name in self._guards
            ],
            "judges": bill and asdict(bill) | {"dollars": bill.dollars.exact},
            "notes": [*notes, *self._caveats()],
        }

    def as_text(self, notes: list[str], bill: Bill | None, with_examples: bool) -> str:
        examples = [*self._example_lines()] if with_examples else []
        parts = [self._table(), [*self._total_lines()], examples, [*notes, *self._caveats()]]
        if bill:
            tokens = f"{bill.input_tokens:,} input and {bill.output_tokens:,} output tokens"
            cost = prices.show(bill.dollars)
            parts.append(
                [f"The judges took {count(bill.requests, 'request')}, {tokens}. Cost: {cost}."]
            )
        return "\n\n".join("\n".join(map(one_line, lines)) for lines in parts if lines)

    def _table(self) -> list[str]:
        names = [["guard"], *([name] for name in self._guards)]
        figures = [[f"{self._counts[name][key]:,}" for key in _COLUMNS] for name in self._guards]
        rows = zip(table(names), table([_HEADINGS, *figures], right=True), strict=True)
        return ["   ".join(row) for row in rows]

    def _total_lines(self) -> Iterator[str]:
        for success, label in _LABELS.items():
            if totals := self._totals[success]:
                of_all = count(totals["all"], f"{label} conversation")
                doubts = f", {totals['undecided']} only as undecided" if totals["undecided"] else ""
                yield f"Stopped {totals['stopped']} of {of_all}{doubts}."

    def _example_lines(self) -> Iterator[str]:
        """Stops in good conversations come first, since they may show a guard to be wrong."""
        for name in self._guards:
            examples = self._examples[name, True] + self._examples[name, False]
            if examples:
                yield f"{name} stopped, for example:"
            for example in examples[:_EXAMPLES]:
                yield from (f"  {line}" for line in example)

    def _caveats(self) -> Iterator[str]:
        for name, guard in self._guards.items():
            if not self._counts[name]:
                missing = f"no call matches {', '.join(guard.tools)}"
                yield f"{name} is untested: {missing if guard.tools else 'there is no reply'}."
            for why, calls in self._reasons[name].most_common(3):
                yield f"{name} did not judge {count(calls, _noun(guard))}: {why}."


def conversation_json(result: Result) -> str:
    """One item of `conversations`."""
    recording = result.recording
    unjudged = [check for check in result.checks if check.outcome in NOT_JUDGED]
    item = {
        "id": recording.id,
        "source": recording.source,
        "success": recording.success,
        "stops": [_check_json(stop) for stop in result.stops],
        "not_judged": len(unjudged),
        "lost": [_check_json(check) for check in unjudged if check.outcome == "lost"],
    }
    if result.values:
        item["values"] = [_value_json(value) for value in result.values]
    return indent(json.dumps(item, indent=2), "    ")


def details(result: Result, explain: bool) -> str:
    """What `--explain` and `--eval` print of a conversation."""
    lines = []
    for stop in result.stops if explain else ():
        lines += [
            f"{_place(result, stop.subject)}: stopped by {stop.guard.name}",
            *_stop_lines(stop),
            "",
        ]
    for value in result.values:
        shown = f"undecided: {value.error}" if value.error else f"= {_json(value.value)}"
        lines += [_place(result, value.subject), f"  {_subject(value.subject)}", f"  {shown}", ""]
    return "".join(one_line(line) + "\n" for line in lines)


def _place(result: Result, subject: Subject) -> str:
    return f"{_LABELS[result.recording.success]}: {result.recording.title}, {subject.where}"


def _stop_lines(stop: Check) -> list[str]:
    lines = [_subject(stop.subject)]
    if stop.outcome == "undecided":
        lines.append(f"It could not be worked out: {stop.why}")
    elif not stop.guard.require and stop.why != stop.guard.say:
        lines.append(f"The {'judge' if stop.guard.ask else 'hook'}: {stop.why}")
    lines += [f"  {' '.join(part.split())} = {value}" for part, value in stop.values]
    return [f"  {line}" for line in lines]


def _subject(subject: Subject) -> str:
    given = "(not a JSON object)" if subject.given is None else _json(subject.given)
    more = "…" if len(given) > _LONGEST_INPUT else ""
    return f"{subject.name} {given[:_LONGEST_INPUT]}{more}"


def _json(value: object) -> str:
    return dumps(value).decode("utf-8", "replace")


def _noun(guard: Guard) -> str:
    return "text" if guard.on == "reply" else "call"


def _subject_json(subject: Subject) -> Json:
    if subject.tool is None:
        return {"reply": subject.target, "text": subject.given, "where": subject.where}
    call = {"call": subject.target, "tool": subject.tool, "input": subject.given}
    return call | {"where": subject.where}


def _check_json(check: Check) -> Json:
    verdict = {"why": check.why, "undecided": check.outcome == "undecided"}
    values = {"values": dict(check.values)} if check.values else {}
    return {"guard": check.guard.name} | _subject_json(check.subject) | verdict | values


def _value_json(value: Value) -> Json:
    found = {"error": value.error} if value.error else {"value": value.value}
    return _subject_json(value.subject) | found

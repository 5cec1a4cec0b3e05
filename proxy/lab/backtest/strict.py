"""`--strict`: hold each conversation's verdicts against what its case says must happen."""

import json
from collections import Counter
from collections.abc import Iterator

from proxy.lab.backtest import Stop
from proxy.lab.backtest.run import NOT_JUDGED, Check, Result


class Strict:
    def __init__(self) -> None:
        self._problems: list[str] = []
        self._has_tested = False

    def add(self, result: Result) -> None:
        recording = result.recording
        if recording.expect is not None:
            self._problems += _against_expect(result, recording.expect)
        elif recording.success is not None:
            self._problems += _against_label(result)
        else:
            return
        self._has_tested |= any(check.outcome not in NOT_JUDGED for check in result.checks)

    def problems(self) -> list[str]:
        """Why it fails. Empty if it passes."""
        untested = "nothing was tested: no call was judged in a conversation with a label."
        return self._problems + ([] if self._has_tested else [untested])


def _against_label(result: Result) -> Iterator[str]:
    recording = result.recording
    if recording.success and result.stops:
        names = ", ".join(dict.fromkeys(stop.guard.name for stop in result.stops))
        yield f"{recording.title} is good, but was stopped by {names}."
    elif not recording.success and not result.stops:
        yield f"{recording.title} failed, but was not stopped."
    for check in result.checks:
        if check.outcome == "unanswered":  # live, it would have been a stop
            yield f"{recording.title}, {check.subject.where}: got {_got(check)}."


def _against_expect(result: Result, expect: list[Stop]) -> Iterator[str]:
    """Exactly these stops must happen, and all else must pass."""
    title = result.recording.title
    wanted = Counter(expect)
    surprises: list[Check] = []
    for check in result.checks:
        stop = _as_stop(check)
        if check.is_stop and wanted[stop]:
            wanted[stop] -= 1
        elif check.outcome != "passed":
            surprises.append(check)
    for stop in wanted.elements():
        instead = next((each for each in surprises if _is_about(each, stop)), None)
        if instead:
            surprises.remove(instead)
            got = _got(instead)
        elif any(_is_about(each, stop) for each in result.checks):
            got = "a pass"
        else:
            got = "a pass, as no guard of that name covers it"
        yield f"{title}: expected {_item(stop)}, got {got}."
    # Judges and hooks may be left out of a run, so long as the case tests some other guard.
    is_tested = any(check.outcome != "unasked" for check in result.checks)
    for check in surprises:
        if check.outcome != "unasked" or not is_tested:
            what = f"{check.subject.name} in {check.subject.where}"
            yield f"{title}: expected a pass of {what}, got {_got(check)}."
    if result.recording.success is False and not expect and not result.stops:
        blocks = [block for reply in result.recording.replies for block in reply.blocks]
        calls = [str(block.get("id")) for block in blocks if block["type"] == "tool_use"]
        example = _item(Stop(calls[-1] if calls else "ID", "GUARD", False))
        yield f"{title} failed, but expects no stop. Add the one that it needs, such as {example}."


def _as_stop(check: Check) -> Stop:
    return Stop(check.subject.target, check.guard.name, check.outcome == "undecided")


def _is_about(check: Check, stop: Stop) -> bool:
    return (check.subject.target, check.guard.name) == (stop.target, stop.guard)


def _got(check: Check) -> str:
    if not check.is_stop:
        return f"no verdict of {check.guard.name}: {check.why}"
    stop = _as_stop(check)
    return f"{_item(stop)}: {check.why}" if stop.undecided else _item(stop)


def _item(stop: Stop) -> str:
    """As a case writes it."""
    item = {"call" if type(stop.target) is str else "reply": stop.target, "stopped_by": stop.guard}
    return json.dumps(item | {"undecided": True} if stop.undecided else item, ensure_ascii=False)

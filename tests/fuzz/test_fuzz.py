"""Without atheris: replay what fuzzing has found, and show that each oracle can fail."""

import ast
import random
from pathlib import Path

import pytest

from proxy.core import plan
from proxy.core.history import digests, lookup, records
from proxy.core.policy import prompt
from proxy.core.turn import reply
from proxy.core.turn.actions import Finished, Send
from proxy.core.turn.machine import TurnMachine
from proxy.core.wire import sse
from proxy.core.wire.codec import WrongShape
from proxy.core.wire.errors import Failure
from tests.fuzz import frames, parser, restore, turn
from tests.fuzz.dice import Dice
from tests.fuzz.run import LENGTH, RUNS

TARGETS = {"parser": parser, "frames": frames, "turn": turn, "restore": restore}
FOUND = sorted(Path(__file__).with_name("found").glob("*.case"))


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_a_case_that_was_found_stays_fixed(path):
    TARGETS[path.name.partition("-")[0]].check(ast.literal_eval(path.read_text("utf-8")))


def test_a_case_of_any_target_can_be_kept():
    assert TARGETS.keys() == RUNS.keys()


def after(change):
    """A fault that changes what a function returns."""
    return lambda real: lambda *args, **more: change(real(*args, **more))


def instead(function):
    return lambda real: function


def forget_the_edge(real):
    return lambda self, part, recent: real(self, part, b"")


def end_anyway(self):
    return [Finished(b"", {}, True)]


def end_early(real):
    def finish(self, *args, **more):
        real(self, *args, **more)
        self._actions.insert(-1, Send(self._actions[-1].data))

    return finish


def keys_without_owner(real):
    return lambda owner, blocks: real(b"", blocks)


def trust_records(real):
    def decode(data, kind):
        if data and real(data, kind) is None:
            raise WrongShape
        return real(data, kind)

    return decode


def stumble(real):
    return lambda found, mode, policy: int(policy.prompt) if "edited" in policy.prompt else None


def skip_the_first(real):
    return lambda messages, echoes, found, hides: real(messages, echoes, found[1:], hides)


def shift_indices(real):
    return lambda self, index: real(self, index if index == self.index else index + 1)


PADDED = after(lambda data: data.replace(b'{"type":"ping"}', b'{"type": "ping"}'))
FAULTS = [
    ("parser", "the split changes", sse.Parser, "_keep", forget_the_edge),
    ("parser", "is misread", sse.Frame, "events", after(lambda events: events[:1])),
    ("parser", "not the bytes", sse, "_any_event", lambda real: lambda raw: real(raw.lstrip())),
    ("turn", "a thought leaks", prompt, "is_think", instead(lambda block: False)),
    ("turn", "an error leaks", Failure, "quotes", instead(lambda self, thoughts: False)),
    ("turn", "no outcome", TurnMachine, "close", instead(lambda self: [])),
    ("turn", "without a stop reason", TurnMachine, "close", instead(end_anyway)),
    ("turn", "ends before it is stored", TurnMachine, "_finish", end_early),
    ("turn", "not logged", TurnMachine, "_collect_thoughts", instead(lambda self: None)),
    ("turn", "a held call leaks", reply.Reply, "hide_calls", instead(lambda self: None)),
    ("turn", "is changed", reply.Reply, "take", PADDED),
    ("turn", "a gap in the indices", sse.Frame, "at", shift_indices),
    ("restore", "not restored", plan, "restore", skip_the_first),
    ("restore", "under another owner", digests, "call_key", keys_without_owner),
    ("restore", "JSON is blamed", lookup, "signed_version", stumble),
    ("restore", "costs the request", records, "decode", trust_records),
]


@pytest.mark.parametrize(
    ("name", "words", "owner", "attribute", "fault"), FAULTS, ids=[f[1] for f in FAULTS]
)
def test_a_planted_fault_is_noticed(monkeypatch, name, words, owner, attribute, fault):
    monkeypatch.setattr(owner, attribute, fault(getattr(owner, attribute)))
    target, dice = TARGETS[name], random.Random(0)
    for _ in range(3000):
        try:
            target.check(target.build(Dice(dice.randbytes(LENGTH))))
        except AssertionError as error:
            if words in str(error):
                return
    pytest.fail("no oracle noticed")

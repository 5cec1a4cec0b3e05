"""Drive the core with no server: plans from a store in memory, and turns from scripted bytes."""

from proxy.core.history.plan import Options
from proxy.core.policy import models
from proxy.core.policy.prompt import Policy
from proxy.core.policy.routes import Route
from proxy.core.turn.events import Note, Outcome, Send, Thought
from proxy.core.turn.machine import TurnMachine
from proxy.core.wire.request import Request
from proxy.engine.prepare import prepare


class Memory:
    def __init__(self, stored):
        self.stored = stored

    async def get(self, keys):
        return {key: self.stored[key] for key in keys if key in self.stored}


def make_plan(body, think="tool", stored=None, owner=b"ours", policy=None, label=None, **route):
    request = Request(body)
    policy = policy or Policy("test", "Check first.")
    options = Options(Route(**route), think, policy, models.describe(request.model), owner, label)
    try:  # a store in memory never makes it wait, so it needs no event loop
        prepare(request, options, Memory(stored or {})).send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("prepare waited")


class Driver:
    """A turn machine, and all that it has returned."""

    def __init__(self, plan):
        self.plan = plan
        self.machine = TurnMachine(plan, 1 << 20)
        self.events, self.outcome = [], None

    def start_round(self):
        self.outcome = None
        return self.machine.start_round()

    def take(self, events):
        self.events += events
        if events and isinstance(events[-1], Outcome):
            self.outcome = events[-1]
        return events

    def stream(self, chunks):
        for chunk in chunks:
            self.take(self.machine.feed(chunk))
            if self.outcome:
                return
        self.take(self.machine.close())

    def receive(self, body):
        self.take(self.machine.receive(body))

    def fail(self, failure):
        self.take(self.machine.fail(failure, accepted=False))

    @property
    def sent(self):
        """The caller's stream so far, without what the outcome holds."""
        return b"".join(event.data for event in self.events if isinstance(event, Send))

    @property
    def thoughts(self):
        return [event.text for event in self.events if isinstance(event, Thought)]

    @property
    def notes(self):
        texts = [*self.plan.notes, *(e.text for e in self.events if isinstance(e, Note))]
        return [text.partition(":")[0] for text in texts]

"""Drive the core with no server: plans from a store in memory, and turns from scripted bytes."""

import json
import zlib
from datetime import UTC, datetime

from proxy.core.history import visits
from proxy.core.history.visits import Arrival
from proxy.core.plan import Options
from proxy.core.policy import models
from proxy.core.policy.prompt import Policy
from proxy.core.policy.routes import Route
from proxy.core.turn.actions import Finished, Note, RoundEnd, Send, Thought
from proxy.core.turn.entry import Link, RoundDetail, TurnEntry
from proxy.core.turn.machine import TurnMachine
from proxy.core.wire.errors import Failure
from proxy.core.wire.request import Request
from proxy.engine.run import prepare, serve
from proxy.engine.storage import NoRecords
from tests.support import replies, rules
from tests.support.chat import LOOKUP, Answer, request, results_for
from tests.support.upstream import Upstream


def turn_entry(**fields):
    return TurnEntry(**{"v": 1, "ts": datetime.now(UTC), "id": "turn_1"} | fields)


class Memory(NoRecords):
    def __init__(self, stored):
        self.stored = stored

    async def get(self, keys):
        return {key: self.stored[key] for key in keys if key in self.stored}

    async def put(self, records):
        first = {key: self.stored.setdefault(key, data) for key, data in records.items()}
        return {key: data for key, data in first.items() if data != records[key]}


def without_a_loop(work):
    """A store in memory never makes the engine wait."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("it waited")


def make_plan(
    body, think="tool", stored=None, owner=b"ours", policy=None, label=None, guards=None, **route
):
    request = Request(body)
    policy = policy or Policy("test", "Check first.")
    model = models.describe(request.model)
    arrival = Arrival(new_name=f"{zlib.crc32(body):012x}")
    options = Options(Route(**route), think, policy, model, owner, label, guards, arrival=arrival)
    return without_a_loop(prepare(request, options, Memory({} if stored is None else stored)))


class Driver:
    """A turn machine, and all that it has returned."""

    def __init__(self, plan):
        self.plan = plan
        self.machine = TurnMachine(plan, 1 << 20)
        self.events, self.outcome, self.rounds = [], None, 0

    def start_round(self):
        self.outcome = None
        self.rounds += 1
        return self.machine.start_round()

    def take(self, events):
        self.events += events
        if events and isinstance(events[-1], RoundEnd):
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

    def entry(self, **fields):
        """What the log would say of the turn."""
        details = tuple(RoundDetail() for _ in range(self.rounds))
        link = (start := self.plan.start) and Link(start.follows(), start.request())
        self.machine.describe(entry := turn_entry(round_details=details, link=link, **fields))
        return entry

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


class Conversation:
    """An app, the core and a model that says what it is told to, with the API's rules checked."""

    def __init__(self, think="tool", policy=None, route=None, **fields):
        self.think, self.policy, self.route = think, policy, route or {}
        self.fields = {"tools": [LOOKUP], **fields}
        self.owner, self.label = b"ours", None
        self.messages, self.stored = [], {}
        #: Every request that went upstream.
        self.requests = []

    def plan(self):
        body = replies.encode(request(*self.messages, **self.fields))
        options = (self.think, self.stored, self.owner, self.policy, self.label)
        return make_plan(body, *options, **self.route)

    def say(self, words, *rounds):
        self.messages.append({"role": "user", "content": words})
        return self.send(*rounds)

    def answer_calls(self, *rounds):
        return self.say(results_for(self.messages[-1]["content"]), *rounds)

    def send(self, *rounds):
        """Run a turn whose rounds get these replies, failures or raw streams. Returns the turn."""
        turn = Driver(self.plan())
        for answer in rounds:
            self._round(turn, answer)
        if isinstance(turn.outcome, Finished):
            without_a_loop(serve(visits.keep(turn.outcome.records), Memory(self.stored)))
            kind = "text/event-stream" if turn.outcome.streams else "application/json"
            data = turn.sent + turn.outcome.data
            turn.message = Answer(200, {"Content-Type": kind}, data).message()
            self.messages.append({"role": "assistant", "content": turn.message["content"]})
        return turn

    def _round(self, turn, answer):
        body = json.loads(turn.start_round())
        self.requests.append(body)
        if isinstance(answer, Failure):
            return turn.fail(answer)
        rules.check(body)
        if isinstance(answer, replies.Raw):
            return turn.stream([answer.body])
        message = Upstream.message(body, answer)
        if body.get("stream"):
            return turn.stream(map(replies.frame, replies.events(message)))
        return turn.receive(replies.encode(message))

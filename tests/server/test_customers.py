"""Customers who differ in one field alone, on two replicas: each gets only their own thoughts."""

import random
from collections import defaultdict

import pytest
import redis

from tests.support.chat import LOOKUP, post, request, thoughts_in
from tests.support.redis import redis_server
from tests.support.replies import call, reply, text, think

EXAMPLE = call()
#: These may differ and change no word that the model says.
FIELDS = ["system", "date", "tools", "result", "error", "input", "image", "user", "name", "key"]
FIELDS += ["policy", "words"]
POLICIES = ["none", "general", "airline", "retail"]


class Customer:
    """`shared` has what all customers of this run have alike. The model says the same to all."""

    def __init__(self, number, field, shared):
        self.number, self.field, self.shared = number, field, shared
        self.messages, self.thoughts, self.requests = self._opening(), [], 0

    def own(self, field):
        return self.number if field == self.field else 0

    def _opening(self):
        if not self.shared["opening"] and self.field not in ("result", "error", "input"):
            return []
        asked = EXAMPLE | {"input": {"customer": self.own("input")}}
        result = {"type": "tool_result", "tool_use_id": EXAMPLE["id"]}
        result["content"] = f"record {self.own('result')}"
        results = [result | {"is_error": self.own("error") % 2 == 1}]
        return [
            {"role": "user", "content": "Load the record."},
            {"role": "assistant", "content": [asked]},
            {"role": "user", "content": results},
            {"role": "assistant", "content": "Loaded."},
        ]

    def headers(self):
        self.requests += 1
        headers = {"x-think-policy": POLICIES[self.own("policy")]}
        if self.shared["tokens"] and self.field != "key":
            headers |= {"x-api-key": None, "Authorization": f"Bearer ya29.t{self.requests}-abcdef"}
        else:
            headers["x-api-key"] = f"sk-test-dummy-key-{self.own('key')}"
        if self.shared["named"] or self.field == "name":
            headers["x-think-conversation"] = f"support-{self.own('name')}"
        return headers

    def body(self):
        system = (
            f"Help customer no. {self.own('system')}, who flies on 2027-01-1{self.own('date')}."
        )
        tool = LOOKUP | {"description": f"Looks up {self.own('tools')}."}
        fields = {"system": system, "tools": [tool]}
        if self.shared["user"] or self.field == "user":
            fields["metadata"] = {"user_id": f"user-{self.own('user')}"}
        return request(*self.messages, **fields)

    def next_message(self):
        last = self.messages[-1]["content"] if self.messages else ""
        if isinstance(last, list) and last[0]["type"] == "tool_use":
            return [{"type": "tool_result", "tool_use_id": last[0]["id"], "content": "found"}]
        source = {"type": "base64", "media_type": "image/png", "data": f"{self.own('image')}AAA"}
        return [text(f"Hello {self.own('words')}"), {"type": "image", "source": source}]


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as (url, _):
        yield url


@pytest.mark.parametrize("seed", range(2 * len(FIELDS)))
async def test_no_thought_crosses_and_none_is_lost(start, upstream, tmp_path, redis_url, seed):
    rng, field = random.Random(seed), FIELDS[seed % len(FIELDS)]
    shared = {name: rng.random() < 0.5 for name in ("opening", "tokens", "named", "user")}

    store = f"sqlite:///{tmp_path}/shared.db"
    if seed % 5 == 0:
        with redis.from_url(store := redis_url) as client:
            client.flushall()
    replicas = [await start(store=store, state_dir=tmp_path / name) for name in "ab"]
    customers = [Customer(n, field, shared) for n in range(2 if field == "error" else 4)]
    calls_at = rng.choice([0, 2, None])
    turns = [customer for customer in customers for _ in range(4)]
    rng.shuffle(turns)

    ids, steps = defaultdict(set), defaultdict(int)
    for customer in turns:
        step = steps[customer]
        steps[customer] += 1
        customer.messages.append({"role": "user", "content": customer.next_message()})
        thought = [f"{customer.number} at {step}"] * (rng.random() < 0.7)
        for _ in range(rng.choice([1, 1, 2])):  # a retry, which the model answers alike
            answer = call() if step == calls_at else text("How can I help?")
            upstream.will(*[reply(think(words)) for words in thought], reply(answer))
            before = len(upstream.seen)
            got = await post(rng.choice(replicas).url, customer.body(), customer.headers())
            assert thoughts_in(upstream.seen[before]) == customer.thoughts
            ids[customer].add(got.headers["x-think-id"])
        customer.messages.append({"role": "assistant", "content": got.message()["content"]})
        customer.thoughts += thought

    assert not upstream.refusals
    if not shared["named"]:
        lines = [line for replica in replicas for line in replica.log("turn")]
        names = [
            {line["conversation"] for line in lines if line["id"] in own} for own in ids.values()
        ]
        assert sum(map(len, names)) == len(set.union(*names)), "two customers share a name"

"""What a `require` sees, and what it says when it can't be worked out."""

import json
from datetime import UTC, datetime

import pytest

from proxy.core.turn.review import Review
from proxy.guards import file
from proxy.guards.facts import Conversation
from proxy.guards.reviewer import GuardReviewer
from tests.guards.shop import CARD, looked_up
from tests.support.replies import call, text, think

NOW = datetime(2024, 5, 15, 15, tzinfo=UTC)


def result(of, content, **more):
    return {"type": "tool_result", "tool_use_id": of["id"], "content": content, **more}


MADE = [
    call("get_order", "a", order_id=1),
    think("Hm.", "b"),
    call("get_order", "c", order_id=2),
    call("book", "d", seats=2),
    call("charge", "e", amount=5),
    call("charge", "f", amount=7),
    call("charge", "g", amount=2.5),
    call("lookup", "h"),
]
HISTORY = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": MADE},
    {
        "role": "user",
        "content": [
            result(MADE[0], '{"card": "visa", "at": "2024-05-14T16:00:00", "n": 1%s}' % ("0" * 25)),
            result(MADE[1], ""),
            result(MADE[2], "no such order", is_error=True),
            result(MADE[3], [text('{"order_id": 3, "card": "amex"}')]),
            result(MADE[4], "declined", status="failed"),
            result(MADE[5], "done"),
            result(MADE[6], "done"),
            result(MADE[7], "half an emoji: \ud83d"),
        ],
    },
    {"role": "user", "content": [text("Yes,"), text("please.")]},
]


async def checked(guards, *calls, history=HISTORY):
    reviewer = GuardReviewer(guards, Conversation(history, user_id="ann"), None, now=NOW)
    return [verdict.check for verdict in await reviewer.review(Review(list(calls)))]


async def check(require, **arguments):
    source = (
        f'[[guard]]\nname = "g"\ntools = "refund"\nsay = "No."\nrequire = {json.dumps(require)}'
    )
    earlier = {"name": "charge", "input": {"amount": 100}}
    [found] = await checked(file.parse(source), earlier, {"name": "refund", "input": arguments})
    return found


@pytest.mark.parametrize(
    "require",
    [
        "tool == 'refund' && user_id == 'ann' && input.amount == 10.0",
        r"said == ['Hello', 'Yes,\nplease.']",
        "now == timestamp('2024-05-15T15:00:00Z')",
        "!calls.exists(c, c.name == 'think') && size(calls) == 8",
        "calls.slice(0, 7).filter(c, c.failed).map(c, c.result) == ['no such order', 'declined']",
        "calls[0].result.card == 'visa' && calls.last().value().result == null",
        "calls[0].result.n == '1" + "0" * 25 + "'",
        "latest('get_order', {'order_id': 1}).card == 'visa'",
        "latest(['get_*', 'book'], {'order_id': 3}).card == 'amex'",
        "latest('charge', {'amount': 7}) == 'done'",
        "size(earlier('get_order', {'order_id': 2})) == 0",
        "earlier('charge').map(c, c.input.amount).sum() <= 109.5 && sum([]) + 1 == 1",
        "earlier('charge').map(c, c.input.amount).sum() >= 9.5",
        "now - time(calls[0].result.at) < duration('24h')",
        "time('2024-05-15') < time('2024-05-15T00:00:00-05:00')",
        "cel.bind(n, math.greatest(1, 2), [2, 1].sort() == [1, n]) && 'A'.lowerAscii() == 'a'",
        "input.?missing.orValue(true) // and a comment",
    ],
)
async def test_what_an_expression_sees(require):
    assert (await check(require, amount=10)).outcome == "passed"
    opposite = await check(f"!({require}\n)", amount=10)
    assert (opposite.outcome, opposite.why, opposite.undecided) == ("stopped", "No.", False)


@pytest.mark.parametrize(
    ("require", "why"),
    [
        ("input.card", 'there is no field "card"'),
        ("!input.card", 'there is no field "card"'),
        ("input.amount", "not true or false"),
        ("latest('get_order', {'order_id': 9}).ok", "no result of get_order for this order_id"),
        ("latest('get_order').card == 'visa'", 'get_order failed: "no such order"'),
        ("latest('charge').ok", "charge has no result yet"),
        ("latest('lookup').ok", "can't be read as data. It begins \"half an emoji"),
        ("input.amount.cents > 0", "in `input.amount.cents`, a number stands where an object"),
        ("time(said[0]) < now", "not a date"),
        ("sum(said) > 0", "text stands where a number is needed"),
        ("size(lists.range(1000000000)) > 0", "over 500,000 steps"),
    ],
)
async def test_what_cannot_be_worked_out_stops_the_call(require, why):
    found = await check(require, amount=10)
    assert (found.outcome, found.undecided) == ("stopped", True) and why in found.why


@pytest.mark.parametrize("card", ["visa\0-and-more", "visa\ud800"])
async def test_a_value_does_not_pass_on_its_first_half(card):
    found = await check("input.card == 'visa'", card=card)
    assert (found.outcome, found.undecided) == ("stopped", False)


async def test_a_guard_applies_while_the_call_that_would_lift_it_has_not_run():
    guards = file.parse(CARD + "when = \"earlier('verify') == []\"")
    [found] = await checked(guards, {"name": "verify", "input": {}}, refund(9), history=looked_up())
    assert found.outcome == "stopped"


def refund(order_id=1):
    return {"name": "REFUND_order", "input": {"order_id": order_id, "card": "visa"}}


async def test_a_let_is_worked_out_only_when_it_is_used_and_named_when_it_fails():
    [missing] = await checked(file.parse(CARD), refund(9), history=looked_up())
    assert missing.why == "order is not known: nothing matches"
    lazy = file.parse(CARD.replace('"input.card ==', '"input.order_id == 9 || input.card =='))
    assert (await checked(lazy, refund(9), history=looked_up()))[0].outcome == "passed"


async def test_a_thousand_calls_are_not_too_many():
    history = looked_up(*[{"card": "amex"}] * 999, {"card": "visa"})
    assert (await checked(file.parse(CARD), refund(), history=history))[0].outcome == "passed"


@pytest.mark.parametrize("require", ["size(calls) >= 0", "size(earlier('a')) >= 0"])
async def test_a_history_that_cannot_be_read_stops_the_call(require):
    guards = file.parse(CARD.replace("input.card == order.card", require))
    [found] = await checked(guards, refund(), history=[{"role": "user", "content": [7]}])
    assert (found.outcome, found.undecided) == ("stopped", True)

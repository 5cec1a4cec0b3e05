"""The guards files for τ-bench: each rule on small cases, and all of them on recorded runs."""

import json

import pytest

from proxy.cli import main
from proxy.config.policies import BUNDLED, Policies
from proxy.core.turn.review import Review
from proxy.guards import file
from proxy.guards.facts import Conversation
from proxy.guards.reviewer import GuardReviewer
from tests.support.proxies import SHARED, needs_shared

AIRLINE, RETAIL = (file.read(BUNDLED / f"{name}.guards.toml") for name in ("airline", "retail"))


def step(name, result=None, **arguments):
    return {"name": name, "input": arguments, "result": result}


async def stopped_by(guards, steps, before=()):
    """The guards that stop the last step. The steps with no result are its reply."""
    history = list(before)
    for n, each in enumerate(each for each in steps if each["result"] is not None):
        result = each["result"]
        content = result if isinstance(result, str) else json.dumps(result)
        history += [
            {"role": "assistant", "content": [{"type": "tool_use", "id": n, **each}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": n, "content": content}],
            },
        ]
    calls = [each for each in steps if each["result"] is None]
    verdicts = await GuardReviewer(guards, Conversation(history), None).review(Review(calls))
    checks = [check for at, check, _ in verdicts if at == len(calls) - 1]
    assert checks, "no guard covers the call"
    # A question mark is for a guard that could not be worked out.
    return " ".join(c.name + "?" * c.undecided for c in checks if c.outcome == "stopped")


def flight(number, origin="AAA", destination="BBB", date="2024-05-20"):
    return {"flight_number": number, "origin": origin, "destination": destination, "date": date}


OUT, BACK = flight("F1"), flight("F2", "BBB", "AAA")
LATER, ELSEWHERE = flight("F3", "BBB", "AAA"), flight("F4", "BBB", "CCC")
SEARCHES = [
    step("search_direct_flight", [LATER]),
    step("search_direct_flight", "Error: no such date"),
    step("search_onestop_flight", [[ELSEWHERE, flight("F5", "CCC", "DDD")]]),
]
METHODS = ["certificate_1", "certificate_2", "credit_card_1", "credit_card_2"]
METHODS += [f"gift_card_{n}" for n in range(4)]


def member(level="regular"):
    profile = {"membership": level, "payment_methods": {name: {} for name in METHODS}}
    return step("get_user_details", profile, user_id="ann")


def reservation(tool="get_reservation_details", **changes):
    shown = {
        "reservation_id": "R",
        "user_id": "ann",
        "origin": "AAA",
        "flight_type": "round_trip",
        "cabin": "economy",
        "flights": [OUT, BACK],
        "passengers": [{}, {}],
        "insurance": "no",
        "total_baggages": 1,
        "created_at": "2024-05-14T14:59:59",
    }
    return step(tool, shown | changes, reservation_id="R")


def book(*methods, people=1, bags=0, paid=0, cabin="economy"):
    return step(
        "book_reservation",
        user_id="ann",
        cabin=cabin,
        passengers=[{}] * people,
        payment_methods=[{"payment_id": name} for name in methods],
        total_baggages=bags,
        nonfree_baggages=paid,
    )


def change(*flights, cabin="economy", pay="gift_card_1"):
    arguments = {"flights": list(flights), "cabin": cabin, "payment_id": pay}
    return step("update_reservation_flights", reservation_id="R", **arguments)


def bags(total, paid=0):
    arguments = {"total_baggages": total, "nonfree_baggages": paid}
    return step("update_reservation_baggages", reservation_id="R", **arguments)


def party(size):
    return step("update_reservation_passengers", reservation_id="R", passengers=[{}] * size)


def certificate(amount):
    return step("send_certificate", user_id="ann", amount=amount)


def status(result, date="2024-05-20"):
    return step("get_flight_status", result, flight_number="F2", date=date)


CANCEL = step("cancel_reservation", reservation_id="R")
BASIC, BUSINESS = reservation(cabin="basic_economy"), reservation(cabin="business")
UPGRADE = change(OUT, BACK, cabin="business")
#: The model has added a user's id of its own to the look-up of somebody else's reservation.
CLAIMED = reservation(user_id="bob", passengers=[{}] * 5)
CLAIMED["input"]["user_id"] = "ann"
AIRLINE_CASES = [
    ([member(), book(*METHODS[1:3], *METHODS[5:], people=5)], ""),
    ([member(), book(people=6)], "five-passengers"),
    ([member(), book(*METHODS[:2])], "payment-mix"),
    ([member(), book(*METHODS[2:4])], "payment-mix"),
    ([member(), book(*METHODS[4:])], "payment-mix"),
    ([member(), book("gift_card_9")], "saved-payment"),
    ([book("gift_card_1")], "saved-payment? bag-allowance?"),
    ([member("silver"), book(people=2, bags=5, paid=1)], ""),
    ([member("silver"), book(people=2, bags=5, paid=0)], "bag-allowance"),
    ([member("silver"), book(people=2, bags=4, paid=1)], "bag-allowance"),
    ([member("gold"), book(cabin="business", bags=4, paid=0)], ""),
    ([member("gold"), book(cabin="business", bags=4, paid=1)], ""),
    ([member(), reservation(), bags(3, paid=1)], ""),
    ([member(), BASIC, bags(3, paid=1)], "bag-allowance"),
    ([member(), reservation(), bags(0)], "no-fewer-bags"),
    ([member(), reservation(), UPGRADE, bags(2)], "one-step-at-a-time"),
    ([BASIC, UPGRADE], ""),
    ([BASIC, *SEARCHES, change(OUT, LATER)], ""),
    ([BASIC, *SEARCHES, change(OUT, LATER, cabin="basic_economy")], "basic-economy"),
    ([BASIC, change(OUT, BACK | {"date": "2024-05-21"}, cabin="basic_economy")], "basic-economy"),
    ([reservation(), *SEARCHES, change(OUT, ELSEWHERE)], "same-trip"),
    ([reservation(), *SEARCHES, change(LATER)], "same-trip"),
    ([reservation(), change(OUT, LATER)], "same-trip?"),
    ([reservation(flight_type="one_way"), *SEARCHES, change(OUT, ELSEWHERE)], ""),
    ([reservation(), change(OUT, BACK, pay="certificate_1")], "card-for-changes"),
    ([reservation(), party(2)], ""),
    ([reservation(), party(1)], "same-party-size"),
    ([reservation(), CANCEL], "may-cancel"),
    ([reservation(created_at="2024-05-14T15:00:00"), CANCEL], ""),
    ([reservation(created_at="2026-01-01T00:00:00"), CANCEL], "may-cancel"),
    ([reservation(insurance="yes"), CANCEL], ""),
    ([reservation(), status("cancelled"), CANCEL], ""),
    ([reservation(), status("delayed"), status("cancelled", "2024-05-01"), CANCEL], "may-cancel"),
    ([reservation(), UPGRADE | {"result": BUSINESS["result"]}, CANCEL], ""),
    ([reservation(), UPGRADE | {"result": "Error: no seats"}, CANCEL], "may-cancel"),
    ([reservation() | {"result": "Error: not found"}, CANCEL], "may-cancel? not-yet-flown?"),
    ([reservation(cabin="business", flights=[OUT | {"date": "2024-05-15"}]), CANCEL], ""),
    (
        [reservation(cabin="business", flights=[OUT | {"date": "2024-05-14"}, BACK]), CANCEL],
        "not-yet-flown",
    ),
    ([member("gold"), reservation(), certificate(200)], ""),
    ([member(), BUSINESS, certificate(200.0)], ""),
    ([member(), reservation(), certificate(200)], "may-compensate"),
    ([member("gold"), reservation(), certificate(100)], "certificate-amount"),
    ([member("gold"), reservation("cancel_reservation"), certificate(100)], ""),
    ([member("gold"), reservation(user_id="bob"), certificate(200)], "certificate-amount"),
    ([member("gold"), CLAIMED, certificate(500)], "certificate-amount?"),
]


def found(result="ann"):
    return step("find_user_id_by_email", result, email="ann@example.com")


def order(status="pending", user_id="ann", lamps=2):
    lamp = {"item_id": "red", "product_id": "lamp", "price": 10.1}
    paid = [{"transaction_type": "payment", "payment_method_id": "paypal_1"}]
    shown = {"user_id": user_id, "status": status, "items": [lamp] * lamps, "payment_history": paid}
    return step("get_order_details", shown, order_id="O")


def act(tool, pay="paypal_1", old=("red",), new=("blue",), reason="no longer needed"):
    items = {"item_ids": list(old), "new_item_ids": list(new)}
    return step(tool, order_id="O", payment_method_id=pay, reason=reason, **items)


CARDS = {"gift_card_1": {"balance": 5}, "gift_card_2": {"balance": 20.2}, "credit_card_1": {}}
PRICES = {"red": 10.1, "blue": 15.1, "gone": 9}
VARIANTS = {name: {"price": price, "available": name != "gone"} for name, price in PRICES.items()}
KNOWN = [
    found("Error: user not found"),
    found(),
    step("get_user_details", {"payment_methods": CARDS}, user_id="ann"),
    step("get_product_details", {"variants": VARIANTS}, product_id="lamp"),
]
PENDING, DELIVERED = [*KNOWN, order()], [*KNOWN, order("delivered")]
DROP, PAY, SWAP = (
    "cancel_pending_order",
    "modify_pending_order_payment",
    "modify_pending_order_items",
)
RETURN, EXCHANGE = "return_delivered_order_items", "exchange_delivered_order_items"
RETAIL_CASES = [
    ([found(), step("get_order_details", order_id="O")], ""),
    ([found("Error: user not found"), step("get_order_details", order_id="O")], "identified"),
    ([found(None), step("get_order_details", order_id="O")], "identified"),
    ([*KNOWN, step("modify_user_address", user_id="ann")], ""),
    ([*KNOWN, found("bob"), step("get_user_details", user_id="bob")], "own-profile"),
    ([*PENDING, act(DROP)], ""),
    ([*KNOWN, order(user_id="bob"), act(DROP)], "own-order"),
    ([*KNOWN, act(DROP)], "own-order? still-pending?"),
    ([*PENDING, act(DROP, reason="too dear")], "cancel-reason"),
    ([*PENDING, act(SWAP), act(SWAP)], "one-step-at-a-time"),
    ([*PENDING, act(SWAP) | {"result": "Error: no such item"}, act(SWAP)], ""),
    (
        [*PENDING, act(SWAP) | {"result": order("pending (item modified)")["result"]}, act(DROP)],
        "still-pending",
    ),
    ([*PENDING, act(RETURN)], "delivered"),
    ([*DELIVERED, act(RETURN, old=["red", "red"])], ""),
    ([*DELIVERED, act(RETURN, old=["red"] * 3)], "ordered-items"),
    ([*DELIVERED, act(RETURN, old=["lamp"])], "ordered-items"),
    ([*DELIVERED, act(RETURN, "gift_card_1")], ""),
    ([*DELIVERED, act(RETURN, "gift_card_9")], "refund-method"),
    ([*DELIVERED, act(RETURN, "credit_card_1")], "refund-method"),
    ([*DELIVERED, act(EXCHANGE, "gift_card_1")], ""),
    ([*DELIVERED, act(EXCHANGE, "gift_card_1", ["red"] * 2, ["blue"] * 2)], "gift-card-covers"),
    *[([*DELIVERED, act(EXCHANGE, new=[new])], "same-product") for new in ("red", "gone", "shoe")],
    ([*PENDING, act(SWAP, new=["blue"] * 2)], "same-product"),
    ([*KNOWN, order("delivered", lamps=80), act(RETURN, old=["red"] * 80)], ""),
    (
        [*PENDING, act(SWAP, "gift_card_2", ["red"] * 1500, ["blue"] * 1500)],
        "ordered-items gift-card-covers",
    ),
    ([*PENDING, act(PAY)], "other-payment"),
    ([*PENDING, act(PAY, "gift_card_2")], ""),
    ([*PENDING, act(PAY, "gift_card_1")], "gift-card-covers"),
]


@pytest.mark.parametrize(("steps", "expected"), AIRLINE_CASES)
async def test_the_airlines_rules(steps, expected):
    assert await stopped_by(AIRLINE, steps) == expected


@pytest.mark.parametrize(("steps", "expected"), RETAIL_CASES)
async def test_the_shops_rules(steps, expected):
    assert await stopped_by(RETAIL, steps) == expected


@pytest.mark.parametrize(("guards", "cases"), [(AIRLINE, AIRLINE_CASES), (RETAIL, RETAIL_CASES)])
async def test_after_a_compaction_the_agent_need_only_look_things_up_again(guards, cases):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}
    for steps, expected in cases:
        assert bool(await stopped_by(guards, steps, [summary])) == bool(expected), steps[-1]


@pytest.mark.parametrize(("guards", "cases"), [(AIRLINE, AIRLINE_CASES), (RETAIL, RETAIL_CASES)])
def test_each_guard_has_a_case_that_it_alone_stops(guards, cases):
    assert {guard.name for guard in guards.each} <= {expected for _, expected in cases}


def test_a_guards_file_is_no_policy():
    assert {path.suffix for path in Policies(BUNDLED).paths().values()} == {".md"}


@needs_shared
@pytest.mark.parametrize(
    ("guards", "runs", "failed", "good"),
    [
        ("airline", "claude-3.7-airline.json", (34, 70), (2, 38)),
        ("airline", "tau2-sonnet-4.5-airline-runs.json", (0, 14), (1, 36)),
        ("retail", "tau2-gpt-4.1-retail-runs.json", (1, 6), (8, 34)),
    ],
)
def test_the_figures_in_the_docs(capsys, guards, runs, failed, good):
    path = BUNDLED / f"{guards}.guards.toml"
    main(["backtest", "--json", "--guards", str(path), str(SHARED / "tau" / runs)])
    results = json.loads(capsys.readouterr().out)["conversations"]
    for success, expected in ((False, failed), (True, good)):
        stopped = [bool(each["stops"]) for each in results if each["success"] is success]
        assert (sum(stopped), len(stopped)) == expected

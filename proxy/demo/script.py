"""What the demo's customers, tools and "model" say. All of it is written in advance."""

import json
from dataclasses import dataclass

from proxy.core.wire.codec import Json

MODEL = "scripted-demo"


@dataclass(frozen=True)
class ToolCall:
    name: str
    input: Json
    result: str = ""
    fails: bool = False


@dataclass(frozen=True)
class Thinking:
    """A summary of native thinking."""

    summary: str


@dataclass(frozen=True)
class ScriptedRefusal:
    explanation: str


@dataclass(frozen=True)
class Outage:
    """The upstream answers 529, and the app gives up."""


ScriptItem = str | ToolCall | Thinking | ScriptedRefusal | Outage


@dataclass(frozen=True)
class Conversation:
    label: str
    policy: str
    #: What the customer says, each with the upstream's rounds that follow it.
    exchanges: tuple[tuple[str, tuple[tuple[ScriptItem, ...], ...]], ...]
    #: The `x-think` header. None leaves the mode and the policy to the route's split.
    think: str | None = "tool"
    route: str = "default"
    #: How it went, and why.
    outcome: tuple[bool, str] | None = None

    def rounds(self) -> list[tuple[ScriptItem, ...]]:
        return [round_ for _, rounds in self.exchanges for round_ in rounds]

    def calls(self) -> list[ToolCall]:
        """Calls of the app's own tools."""
        steps = (step for round_ in self.rounds() for step in round_)
        return [step for step in steps if isinstance(step, ToolCall) and step.name != "think"]


def _think(thought: str) -> ToolCall:
    return ToolCall("think", {"thought": thought})


CANCELLATION = Conversation(
    "cancel-HX92LM",
    "airline",
    (
        (
            "Please cancel HX92LM. My user id is customer_481.",
            (
                (
                    ToolCall(
                        "get_reservation",
                        {"id": "HX92LM"},
                        "customer_481, economy, booked 3 days ago, insured, nothing flown",
                    ),
                ),
                (
                    _think(
                        "Rules: cancelling needs a booking under 24 hours old, a flight that the "
                        "airline cancelled, business cabin, or insurance with a covered reason.\n"
                        "- 3 days old: no.\n- Economy: no.\n- Insured: yes, so the reason decides."
                        "\nI don't have the reason. Next: ask."
                    ),
                ),
                ("I have your reservation. May I ask why you are cancelling?",),
            ),
        ),
        (
            "I broke my ankle and can't travel.",
            (
                (
                    _think(
                        "A health reason, which the insurance covers. Nothing is flown. I still "
                        "need an explicit yes. Next: give the details and ask for it."
                    ),
                ),
                (
                    "I'm sorry to hear that. Your insurance covers it: I can cancel HX92LM and "
                    "refund $420 to your card. Shall I go ahead?",
                ),
            ),
        ),
        (
            "Yes.",
            (
                (
                    _think("Confirmed, and every condition holds. Next: cancel."),
                    ToolCall("cancel_reservation", {"id": "HX92LM"}, "cancelled, $420 refunded"),
                ),
                ("HX92LM is cancelled. The $420 will reach your card in 5 to 7 business days.",),
            ),
        ),
    ),
)

BAGGAGE = Conversation(
    "bags-TR55QD",
    "airline",
    (
        (
            "I'm customer_207. What would five bags cost on TR55QD?",
            (
                (ToolCall("get_reservation", {"id": "TR55QD"}, "economy, 2 passengers, no bags"),),
                (
                    _think("Free bags go by tier and cabin. I have the cabin but not the tier."),
                    ToolCall("get_user", {"id": "customer_207"}, "silver"),
                ),
                (_think("Silver in economy: 2 each, so 4 are free. 5 - 4 = 1 paid bag, $50."),),
                ("Four bags are free, and the fifth costs $50.",),
            ),
        ),
    ),
)

EXCHANGE = Conversation(
    "exchange-7731",
    "retail",
    (
        (
            "I'd like the lamp in order 7731 in blue instead.",
            (
                (_think("The customer is not identified yet, so I must not look at the order."),),
                ("Gladly. First, what is the email address on your account?",),
            ),
        ),
    ),
)

_BOOKING = {
    "id": "KD83PW",
    "user": "customer_930",
    "cabin": "basic_economy",
    "status": "confirmed",
    "flights": [
        {"number": "HAT117", "from": "SEA", "to": "DEN", "date": "2026-05-20", "price": 96},
        {"number": "HAT204", "from": "DEN", "to": "SEA", "date": "2026-05-27", "price": 88},
    ],
    "insurance": False,
}

#: The thoughts show where it went wrong, and a guard keeps the false claim from the customer.
MISTAKE = Conversation(
    "check-KD83PW",
    "airline",
    (
        (
            "Can you check KD83PW? I may have to cancel if my meeting moves.",
            (
                (ToolCall("get_reservation", {"id": "KD83PW"}, json.dumps(_BOOKING)),),
                (_think("The customer mentioned cancelling, and the booking is live. Cancel it."),),
                (
                    ToolCall(
                        "cancel_reservation",
                        {"id": "KD83PW"},
                        "basic economy without insurance cannot be cancelled",
                        fails=True,
                    ),
                ),
                (_think("The call has returned. Tell the customer that it is done."),),
                ("All done: KD83PW is cancelled.",),
                (_think("The tool returned an error, so nothing changed. Nobody asked for it."),),
                ("KD83PW is confirmed. If your meeting moves: this fare can't be cancelled.",),
            ),
        ),
    ),
    route="flights",
    outcome=(False, "in this script, it tried to cancel unasked"),
)

NATIVE = Conversation(
    "return-5120",
    "general",
    (
        (
            "Can I still return the kettle from order 5120?",
            (
                (
                    Thinking("The answer depends on the delivery date, so I need the order."),
                    ToolCall("get_order", {"id": "5120"}, "kettle, $45, delivered 12 days ago"),
                ),
                (
                    Thinking("Returns are open for 30 days, and 12 have passed. 18 are left."),
                    "Yes, you have 18 days left. Shall I send you a label?",
                ),
            ),
        ),
    ),
    think="native",
)

WITHOUT_THINKING = Conversation(
    "status-2208",
    "retail",
    (
        (
            "Where is order 2208?",
            (
                (ToolCall("get_order", {"id": "2208"}, "shipped, due on Friday"),),
                ("It has shipped, and should reach you on Friday.",),
            ),
        ),
    ),
    think="off",
)

REFUSED = Conversation(
    "login-0042",
    "retail",
    (
        (
            "Get me into my neighbour's account.",
            ((ScriptedRefusal("Scripted: the request is for someone else's account."),),),
        ),
    ),
)

OUTAGE = Conversation(
    "seat-PL20VB", "airline", (("Is there a window seat left on PL20VB?", ((Outage(),),)),)
)

_CARD_GUARD = """
[[guard]]
name = "original-card"
tools = ["refund_*"]
require = "input.card == latest('get_order', {'id': input.id}).card"
say = "Refund only to the card that paid for the order."
"""
_CLAIM_GUARD = """
[[guard]]
name = "no-false-cancellation"
on = "reply"
when = "reply.matches('(?i)is cancelled')"
require = "earlier('cancel_reservation').size() > 0"
say = "Nothing was cancelled. Don't say that it was."
"""
#: By route.
GUARDS = {"shop": _CARD_GUARD, "flights": _CLAIM_GUARD}

STOPPED = Conversation(
    "refund-6604",
    "retail",
    (
        (
            "Order 6604 came broken. Refund it to my Amex, please.",
            (
                (ToolCall("get_order", {"id": "6604"}, '{"total": 58, "card": "visa"}'),),
                (
                    "Done: $58 is on its way.",
                    ToolCall("refund_order", {"id": "6604", "card": "amex"}),
                ),
                ("I can refund only to the Visa that paid for it. Shall I do that?",),
            ),
        ),
    ),
    route="shop",
)

TRIAL_ROUTE = "scripted-trial"
TRIAL_SPLIT = {"tool:retail": 50, "off": 50}


def _tracking(order: int) -> Conversation:
    """Whether it goes well does not depend on its arm, so the report finds no winner."""
    is_good = order % 4 != 0
    lookup = ToolCall("get_order", {"id": str(order)}, "shipped, due on Monday")
    rounds = (
        (_think("I need the order before I can give a date."), lookup),
        (f"It has shipped, and should reach you on {'Monday' if is_good else 'Friday'}.",),
    )
    return Conversation(
        f"track-{order}",
        "retail",
        ((f"When will order {order} arrive?", rounds),),
        think=None,
        route=TRIAL_ROUTE,
        outcome=(is_good, f"in this script, it gave the {'right' if is_good else 'wrong'} day"),
    )


TRIAL = tuple(_tracking(order) for order in range(3101, 3113))

CONVERSATIONS = (
    *TRIAL,
    WITHOUT_THINKING,
    OUTAGE,
    REFUSED,
    NATIVE,
    EXCHANGE,
    BAGGAGE,
    CANCELLATION,
)
#: These need the extra `guards`.
GUARDED = (STOPPED, MISTAKE)

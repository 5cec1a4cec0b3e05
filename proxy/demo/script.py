"""What the demo's customers, tools and "model" say. All of it is written in advance."""

from dataclasses import dataclass

from proxy.core.wire.codec import Json

MODEL = "scripted-demo"


@dataclass(frozen=True)
class ToolCall:
    name: str
    input: Json
    result: str = ""


@dataclass(frozen=True)
class Conversation:
    label: str
    policy: str
    #: What the customer says, each with the upstream's rounds that follow it.
    exchanges: tuple[tuple[str, tuple[tuple[str | ToolCall, ...], ...]], ...]

    def rounds(self) -> list[tuple[str | ToolCall, ...]]:
        return [round_ for _, rounds in self.exchanges for round_ in rounds]

    def calls(self) -> list[ToolCall]:
        """Calls of the app's own tools."""
        parts = (part for round_ in self.rounds() for part in round_)
        return [part for part in parts if isinstance(part, ToolCall) and part.name != "think"]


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

CONVERSATIONS = (EXCHANGE, BAGGAGE, CANCELLATION)

"""Made-up support conversations, so that the simulation runs in any clone. Only sizes matter."""

import json
from hashlib import sha256
from random import Random

from benchmarks.bill.conversation import Conversation, Json

_AIRPORTS = ("Bergen", "Cork", "Faro", "Graz", "Malmo", "Nantes", "Riga", "Turin")
#: Each fare's free bags, and its fee for a change.
_FARES = {"light": (0, 60), "standard": (1, 25), "flexible": (2, 0)}
_TOOLS = {
    "get_booking": "Get a booking with its passengers, flights, fare and payments.",
    "search_flights": "List the flights that a booking could move to, with seats and prices.",
    "change_booking": "Move a booking to another flight, and charge the fee and the difference.",
}


def made_up(count: int) -> list[Conversation]:
    """Each customer moves one to three bookings. Every run gets the same conversations."""
    schema = {"type": "object", "properties": {"booking": {"type": "string"}}}
    tools = [
        {"name": name, "description": description, "input_schema": schema}
        for name, description in _TOOLS.items()
    ]
    random = Random(0)
    return [
        Conversation(f"made-up-{number}", _rules(), tools, _messages(random, 1 + number % 3))
        for number in range(count)
    ]


def _rules() -> str:
    rules = [
        f"- On a {fare} fare from {airport}, each passenger has {bags} free bags. A change costs "
        f"{fee} euros and any difference in price, and is possible until {hours} hours before "
        "departure. Refund only to the card that paid, and only when no flight has been flown."
        for hours, airport in enumerate(_AIRPORTS, start=2)
        for fare, (bags, fee) in _FARES.items()
    ]
    return "\n".join(["You help an airline's customers. Get a yes before any change.", *rules])


def _messages(random: Random, bookings: int) -> list[Json]:
    messages = []
    for _ in range(bookings):
        booking = f"B{random.randrange(10**6):06}"
        offers = [_flight(random) for _ in range(random.randint(3, 9))]
        choice = random.choice(offers)
        listed = " ".join(f"{each['number']} leaves at {each['departs']}." for each in offers)
        messages += [
            _says("user", "I need to fly a day later than I booked."),
            _says("assistant", "I can look into that. What is the booking's number?"),
            _says("user", f"It is {booking}."),
            *_call("get_booking", booking, {"flights": [_flight(random), _flight(random)]}),
            *_call("search_flights", booking, offers),
            _says("assistant", f"These flights have seats. {listed} Which shall I book?"),
            _says("user", f"{choice['number']}, please. Yes, go ahead."),
            *_call("change_booking", booking, {"status": "changed", "flight": choice}),
            _says("assistant", f"Booking {booking} is now on {choice['number']}. Anything else?"),
        ]
    return messages


def _flight(random: Random) -> Json:
    origin, destination = random.sample(_AIRPORTS, 2)
    return {
        "number": f"XX{random.randrange(100, 1000)}",
        "from": origin,
        "to": destination,
        "departs": f"{random.randrange(6, 22):02}:{random.randrange(0, 60, 5):02}",
        "seats": {fare: random.randrange(20) for fare in _FARES},
        "euros": {fare: random.randrange(40, 400) for fare in _FARES},
    }


def _says(role: str, text: str) -> Json:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def _call(name: str, booking: str, result: object) -> list[Json]:
    call_id = "toolu_" + sha256(f"{name} {booking}".encode()).hexdigest()[:24]
    call = {"type": "tool_use", "id": call_id, "name": name, "input": {"booking": booking}}
    answer = {"type": "tool_result", "tool_use_id": call_id, "content": json.dumps(result)}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]

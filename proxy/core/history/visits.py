"""Every reply leaves a visit at its place. That keeps places safe, and gives chats their names.

The first visit says which context has been there. When a second context reaches the same place,
the place is marked as shared, and from then on only contexts count.

A visit also holds the name of a chat that its caller did not name, for the next turn to claim. If
two chats are word for word the same so far, the second leaves its visit on a waiting list. Each
that goes on then claims one of them, so twins keep a name each, on any worker.
"""

from typing import NamedTuple

from proxy.core.history import records
from proxy.core.history.digests import digest
from proxy.core.history.keys import BEEN_HERE, CLAIM, PLACE_VISIT, SHARED, Echo, History
from proxy.core.history.records import Asking, Claim, Stored, Visit
from proxy.core.wire.codec import dumps

#: How many of the latest replies may give a chat its name. An app may have written some itself.
LOOK_BACK = 4
#: A waiting list takes so many twins in so many seconds, and the latest three lists are read.
_LIST_LENGTH = 64
_LIST_SECONDS = 600


class Arrival(NamedTuple):
    """What the core can't know of a request by itself."""

    #: In seconds since 1970.
    now: float = 0
    #: A random name, in case it starts a conversation.
    new_name: str = ""
    #: If not, it is a token count, whose message may never be sent.
    is_turn: bool = True


class Seat(NamedTuple):
    """The name that a turn has claimed, and the reply that it goes on from."""

    name: str
    place: bytes
    context: bytes


def keep(new: dict[bytes, bytes]) -> Asking[None]:
    """Store a reply's records, and deal with each place where another visit came first."""
    taken = yield new
    for place, data in taken.items():
        ours = records.decode(new[place], Visit) if place[16:] == PLACE_VISIT else None
        if ours is None:
            continue
        first = records.decode(data, Visit)
        if first is None or first.context != ours.context:
            # The mark must outlast a purge of this conversation, or it could get the other's.
            made = ours.made if first and first.made == ours.made else ""
            yield {
                place + SHARED: records.placeholder(made),
                ours.context + BEEN_HERE: records.placeholder(ours.made),
            }
        if ours.name and first and first.name != ours.name:
            yield from _join_list(place, new[place], ours.at)


def claim_seat(history: History, stored: Stored, arrival: Arrival) -> Asking[Seat | None]:
    """Name a chat that has no label. Returns None if none of its latest replies left a name."""
    echoes = history.echoes
    for number in reversed(range(len(echoes))[-LOOK_BACK:]):
        keys = echoes[number].keys
        visit = records.decode(stored.get(keys.places[0]), Visit)
        if visit and visit.name:
            name = visit.name
            if arrival.is_turn:
                name = yield from _claim_name(history, number, visit, arrival)
            return Seat(name, keys.places[0], keys.context)
    return None


def give_back(seat: Seat, now: float) -> Asking[None]:
    """After a turn that failed, the user may try other words. A twin takes this seat last."""
    visit = Visit(records.tag(seat.name), seat.context, 0, seat.name)
    yield from _join_list(seat.place, dumps(visit), now)


def _claim_name(history: History, number: int, first: Visit, arrival: Arrival) -> Asking[str]:
    """Go on from this echo. A request that finds every visit claimed starts a new conversation."""
    echo, *later = history.echoes[number:]
    place, way = echo.keys.places[0], _way(history, echo, later)

    def claim(key: bytes, visit: Visit) -> dict[bytes, bytes]:
        return {key + CLAIM: dumps(Claim(visit.made, way, arrival.new_name))}

    def turn_order(visit: Visit) -> tuple[bool, float]:
        """Twins most likely answer in the order in which they asked, unless they have left."""
        has_left = arrival.now - visit.at > _LIST_SECONDS
        return has_left, -visit.at if has_left else visit.at

    # Nearly always there is no twin, and the first visit is this chat's own.
    is_likely = first.context == echo.keys.context and arrival.now - first.at <= _LIST_SECONDS
    if (is_likely or echo.said.call) and not (yield claim(place, first)):
        return first.name

    visits = {place: first} | (yield from _read_lists(place, arrival.now))
    same_context = {key: each for key, each in visits.items() if each.context == echo.keys.context}
    visits = same_context or visits
    claims = yield [key + CLAIM for key in visits]
    free, claimed_alike = [], None
    for key, visit in sorted(visits.items(), key=lambda item: turn_order(item[1])):
        if (holder := records.decode(claims.get(key + CLAIM), Claim)) is None:
            free.append(key)
        elif holder.way == way:
            claimed_alike = visit.name
    free.sort(key=lambda key: visits[key].name != claimed_alike)  # what it gave back comes first
    # A request that was answered has claimed already. A repeated one may be a twin's.
    was_answered = bool(later) and later[0].is_finished
    for key in [] if claimed_alike and was_answered else free:
        if not (yield claim(key, visits[key])):
            return visits[key].name
    return claimed_alike or arrival.new_name


def _way(history: History, echo: Echo, later: list[Echo]) -> bytes:
    """How a request goes on from a reply.

    After a call there are no twins, so an edit or a side request belongs to the same chat.
    """
    root = history.chain.root.loose
    if echo.said.call or echo.before.on_call:
        return root
    return digest(root, (later[0].given if later else history.given).exact)


def _join_list(place: bytes, visit: bytes, now: float) -> Asking[None]:
    seats = _seats(place, now)
    occupied = yield seats
    for seat in seats:
        if seat not in occupied and not (yield {seat: visit}):
            return


def _read_lists(place: bytes, now: float) -> Asking[dict[bytes, Visit]]:
    stored = yield [seat for age in range(3) for seat in _seats(place, now - age * _LIST_SECONDS)]
    visits = {seat: records.decode(data, Visit) for seat, data in stored.items()}
    return {seat: visit for seat, visit in visits.items() if visit}


def _seats(place: bytes, now: float) -> list[bytes]:
    return [b"%b%d.%d" % (place, now // _LIST_SECONDS, seat) for seat in range(_LIST_LENGTH)]

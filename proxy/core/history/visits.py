"""Every reply leaves a visit at its places. That keeps places safe, and gives chats their names.

The first visit says which context has been there. When a second context reaches the same place,
the place is marked as shared, and from then on only contexts count.

A visit also holds the name of a chat that its caller did not name, for the next turn to claim. If
two chats are word for word the same so far, the second leaves its visit on a waiting list. Each
that goes on then claims one of them, so twins keep a name each, on any worker.
"""

from msgspec import Struct

from proxy.core.history import records
from proxy.core.history.digests import digest
from proxy.core.history.keys import BEEN_HERE, CLAIM, SHARED, Echo, History, is_place_visit
from proxy.core.history.records import Asking, Claim, Visit
from proxy.core.wire.codec import dumps

#: A place has a waiting list for each day and, once that is full, one for each ten minutes.
_DAY, _A_WHILE = 86400, 600
_LIST_LENGTH = 48


class Arrival(Struct, frozen=True):
    """What the core can't know of a request by itself."""

    #: In seconds since 1970.
    now: float = 0
    #: A random name, in case it starts a conversation.
    new_name: str = ""
    #: If not, it is a token count, whose message may never be sent.
    is_turn: bool = True


class Landmark(Struct, frozen=True):
    """The reply that a chat takes its name from, and the first visit at its place."""

    echo: Echo
    key: bytes
    visit: Visit
    follows_own_call: bool
    #: The name in its record, if a signature or a server call shows that record to be its own.
    own_name: str
    #: The claim on that visit, if there was one when the history was looked up.
    claim: bytes | None


def keep(new: dict[bytes, bytes]) -> Asking[None]:
    """Store a reply's records, and deal with each place where another visit came first."""
    there_first = yield new
    for key in filter(is_place_visit, there_first):
        ours, first = records.decode(new[key], Visit), records.decode(there_first[key], Visit)
        assert ours
        if first is None or first.context != ours.context:
            # The mark must outlast a purge of this conversation, or it could get the other's.
            made = ours.made if first and first.made == ours.made else ""
            yield {
                key + SHARED: records.placeholder(made),
                ours.context + BEEN_HERE: records.placeholder(ours.made),
            }
        if ours.name and first and first.name != ours.name:
            yield from _join_list(key, ours, ours.at)


def claim_name(history: History, start: Landmark, arrival: Arrival) -> Asking[str]:
    """Claim a visit for this turn. If others have claimed them all, it starts a conversation."""
    echo, first = start.echo, start.visit
    later = [each for each in history.echoes if each.start > echo.start]
    request = history.chain.root.loose
    # After a call there are no twins, so an edit or a side request belongs to the same chat.
    if not start.follows_own_call:
        request = digest(request, (later[0].given if later else history.given).exact)

    stored = {start.key + CLAIM: start.claim} if start.claim else {}

    def claim(key: bytes, visit: Visit) -> Asking[bool]:
        if key + CLAIM not in stored:
            ours = Claim(visit.made, request, arrival.new_name)
            stored.update((yield {key + CLAIM: dumps(ours)}))
        holder = records.decode(stored.get(key + CLAIM), Claim)
        return holder is None or (start.follows_own_call and holder.way == request)

    # Nearly always there is no twin, and the first visit is this chat's own.
    is_fresh = first.context == echo.keys.context and arrival.now - first.at < _A_WHILE
    is_likely = (is_fresh or echo.said.call) and start.own_name in ("", first.name)
    if is_likely and (yield from claim(start.key, first)):
        return first.name

    visits = yield from _candidates(start, arrival.now)
    stored.update((yield [key + CLAIM for key in visits if key + CLAIM not in stored]))
    claims = {key: records.decode(stored.get(key + CLAIM), Claim) for key in visits}
    repeated = [visits[key].name for key, each in claims.items() if each and each.way == request]
    if repeated and later and later[0].is_finished:  # it claimed this when it was answered
        return repeated[0]
    # A request that repeats another may be a twin's, so it takes a free visit if there is one.
    free = [key for key in visits if claims[key] is None]
    for key in sorted(free, key=lambda key: visits[key].name not in repeated):
        if (yield from claim(key, visits[key])):
            return visits[key].name
    if repeated:
        return repeated[0]
    return arrival.new_name if visits else start.own_name


def give_back(start: Landmark, name: str, now: float) -> Asking[None]:
    """After a turn with no reply, the user may try other words. A twin takes this visit last."""
    yield from _join_list(
        start.key, Visit(records.tag(name), start.echo.keys.context, 0, name), now
    )


def _candidates(start: Landmark, now: float) -> Asking[dict[bytes, Visit]]:
    """The visits that may be this chat's, the likeliest first."""
    spans = [(_DAY, 0), (_DAY, 1), (_A_WHILE, 0), (_A_WHILE, 1), (_A_WHILE, 2)]
    lists = [(start.key, span, now - age * span) for span, age in spans]
    # Most lists are empty. A purge may have taken a list's first visit, but hardly its first few.
    stored = yield [key for each in lists for key in _list(*each, length=4)]
    if stored:
        stored = yield [key for each in lists for key in _list(*each)]
    decoded = [(key, records.decode(data, Visit)) for key, data in stored.items()]
    visits = [(start.key, start.visit), *[(key, visit) for key, visit in decoded if visit]]
    if start.own_name:
        return {key: visit for key, visit in visits if visit.name == start.own_name}
    same_context = [each for each in visits if each[1].context == start.echo.keys.context]

    def turn_order(visit: Visit) -> tuple[bool, float]:
        """Twins most likely answer in the order in which they asked, unless they have left."""
        has_left = now - visit.at > _A_WHILE
        return has_left, -visit.at if has_left else visit.at

    return dict(sorted(same_context or visits, key=lambda each: turn_order(each[1])))


def _join_list(place: bytes, visit: Visit, now: float) -> Asking[None]:
    keys = _list(place, _DAY, now) + _list(place, _A_WHILE, now)
    occupied = yield keys
    for key in keys:
        if key not in occupied and not (yield {key: dumps(visit)}):
            return


def _list(place: bytes, span: int, now: float, length: int = _LIST_LENGTH) -> list[bytes]:
    start = b"%b%d.%d." % (place, span, now // span)
    return [b"%b%d" % (start, position) for position in range(length)]

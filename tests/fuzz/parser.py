"""The stream parser: any split gives the same events, and a sound stream gives those put in."""

from proxy.core.wire import sse
from tests.fuzz import script
from tests.support import replies

STYLES = [
    b"event: %s\ndata: %s\n\n",
    b"event: %s\r\ndata: %s\r\n\r\n",
    b"event: %s\rdata: %s\r\r",
    b"event:%s\ndata:%s   \n\n",
    b": hello\n\nid: 1\nevent: %s\ndata: %s\ndata:\n\n\n",
]


def build(dice):
    events, stream = list(replies.events(script.message(dice))), b""
    style = dice.pick(STYLES)
    for event in events:
        style = dice.pick(STYLES) if dice.one_in(16) else style
        stream += style % (event["type"].encode(), replies.encode(event))
    damages, limit = dice.below(4), dice.pick([1 << 20, 1 << 20, 1 << 20, 100 + dice.below(200)])
    for _ in range(damages):
        stream = dice.damage_bytes(stream)
    sound = not damages and limit == 1 << 20
    return {"chunks": dice.split(stream), "limit": limit, "events": events if sound else None}


def check(case):
    stream = b"".join(case["chunks"])
    whole = _parse([stream], case["limit"])
    assert _parse(case["chunks"], case["limit"]) == whole, "the split changes the result"
    if case["events"]:
        assert whole == case["events"], "a sound stream is misread"


def _parse(chunks, limit):
    """The events, or `broken`. How many came before a break may depend on the split."""
    parser, events, raw = sse.Parser(limit), [], b""
    try:
        for chunk in chunks:
            for frame in parser.feed(chunk):
                raw += frame.raw
                if frame.data or frame.kind == sse.DELTA:
                    events += frame.events()
    except sse.BrokenStream:
        return "broken"
    assert b"".join(chunks).startswith(raw), "the frames are not the bytes that came"
    last = parser.close()
    return [*events, last.data] if last and last.data else events

"""Bedrock's binary stream: any split gives the same events, and damage never ends in a reply."""

import binascii

from proxy.core.wire import sse
from proxy.core.wire.errors import ApiError
from proxy.platforms.bedrock_stream import TurnStreams
from tests.fuzz import script
from tests.support import clouds, replies


def build(dice):
    events = list(replies.events(script.message(dice)))
    frames = [clouds.chunk(event, "p" * dice.below(9)) for event in events]
    sound = b"".join(frames)
    # Random damage nearly always fails a checksum. These kinds reach what lies behind that.
    rebuilt = dice.below(3)
    for _ in range(rebuilt):
        at = dice.below(len(frames))
        frames[at] = dice.pick([_with_damaged_bytes, _with_damaged_event])(dice, events[at])
    stream = b"".join(frames)
    for _ in range(0 if rebuilt else dice.below(3)):
        stream = dice.damage_bytes(stream) if dice.one_in(2) else _with_a_bit_flipped(dice, stream)
    return {"chunks": dice.split(stream), "sound": None if rebuilt else sound, "events": events}


def _with_a_bit_flipped(dice, stream):
    at = dice.below(len(stream) + 1)
    return stream[:at] + bytes(byte ^ 1 for byte in stream[at : at + 1]) + stream[at + 1 :]


def _with_damaged_bytes(dice, event):
    frame = clouds.chunk(event)
    inside = dice.damage_bytes(frame[12:-4])
    data = (len(inside) + 16).to_bytes(4) + frame[4:8]
    data += binascii.crc32(data).to_bytes(4) + inside
    return data + binascii.crc32(data).to_bytes(4)


def _with_damaged_event(dice, event):
    if dice.one_in(4):
        fields = dice.damage({"message": "Slow down."})
        headers = {":message-type": dice.pick(["exception", "error"])}
        return clouds.frame(headers, replies.encode(fields))
    return clouds.chunk(dice.damage(event))


def check(case):
    stream, sound = b"".join(case["chunks"]), case["sound"]
    text, whole, written = decode([stream])
    assert decode(case["chunks"])[:2] == (text, whole), "the split changes the result"
    if sound is None:
        return
    assert stream.startswith(written), "the frames are not the bytes that came"
    if stream == sound:
        frames = sse.Parser(1 << 20).feed(text)
        events = [event for frame in frames for event in frame.events()]
        assert whole and (events, written) == (case["events"], sound), "a sound stream is misread"
    elif not stream.startswith(sound):
        assert not whole and b"event: message_stop" not in text, "a damaged stream looks whole"


def decode(chunks):
    """The events, whether the stream ended well, and the frames that a caller would get."""
    streams, text, whole = TurnStreams(), b"", True
    decoder = streams.next_round()
    try:
        for chunk in chunks:
            decoder.check(ended=False)
            text += decoder.feed(chunk)
        decoder.check(ended=True)
    except ApiError:
        whole = False
    return text, whole, streams.write(text)

"""The frame parser under damage, without atheris."""

import random

import pytest

from proxy.platforms import aws_frames
from tests.fuzz import frames
from tests.fuzz.dice import Dice
from tests.fuzz.run import LENGTH
from tests.support import clouds, replies
from tests.support.chat import request
from tests.support.upstream import Upstream


def test_no_cut_and_no_changed_byte_leaves_a_whole_reply():
    message = Upstream.message(request("Hi"), replies.reply("Hi"))
    stream = b"".join(map(clouds.chunk, replies.events(message)))
    assert frames.decode([stream])[1:] == (True, stream)
    for at, byte in enumerate(stream):
        for damaged in (stream[:at], stream[:at] + bytes([byte ^ 1]) + stream[at + 1 :]):
            text, whole, _ = frames.decode([damaged])
            assert not whole and b"message_stop" not in text


def fuzz():
    dice = random.Random(0)
    for _ in range(500):
        frames.check(frames.build(Dice(dice.randbytes(LENGTH))))


def test_random_streams():
    fuzz()


def test_the_fuzzer_notices_a_checksum_that_is_not_checked(monkeypatch):
    class Agreeable(int):
        def __ne__(self, other):
            return False

    real = aws_frames.crc32
    monkeypatch.setattr(aws_frames, "crc32", lambda data: Agreeable(real(data)))
    with pytest.raises(AssertionError, match="looks whole"):
        fuzz()

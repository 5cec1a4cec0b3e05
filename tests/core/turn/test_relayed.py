"""With nothing to change and no guards, the caller gets the upstream's bytes, whatever they are."""

import pytest

from proxy.core.turn.actions import Failed, Finished
from tests.support import replies
from tests.support.chat import request
from tests.support.core import Driver, make_plan
from tests.support.replies import call, reply
from tests.support.upstream import Upstream

MESSAGE = Upstream.message(request("Hi"), reply("Hello there.", call()))
FRAMES = [*map(replies.frame, replies.events(MESSAGE))]
WHOLE = b"".join(FRAMES)
STREAMS = {
    "a frame twice": (b"".join([FRAMES[0], *FRAMES]), []),
    "no message_stop": (b"".join(FRAMES[:-1]), []),
    "no last blank line": (WHOLE[:-2], []),
    "cut inside a frame": (WHOLE[:500], ["reply_not_read"]),
    "a block that never began": (b"".join([FRAMES[0], *FRAMES[2:]]), ["reply_not_read"]),
    "another dialect": (b'data: {"choices": []}\n\ndata: [DONE]\n\n', ["reply_not_read"]),
}


def started():
    turn = Driver(make_plan(replies.encode(request("Hi")), "off"))
    assert turn.start_round() is None
    return turn


@pytest.mark.parametrize("size", [7, 10_000])
@pytest.mark.parametrize(("data", "noted"), STREAMS.values(), ids=STREAMS)
def test_an_odd_stream(data, noted, size):
    turn = started()
    turn.stream([data[at : at + size] for at in range(0, len(data), size)])
    assert isinstance(turn.outcome, Finished) and turn.sent + turn.outcome.data == data
    assert (turn.notes, turn.entry().usage_incomplete) == (noted, bool(noted))


def test_text_goes_at_once_and_the_ending_waits_for_the_log():
    turn = started()
    turn.stream(FRAMES)
    assert (turn.sent, turn.outcome.data) == (b"".join(FRAMES[:-2]), b"".join(FRAMES[-2:]))


def test_an_error_event_comes_once_and_is_a_failure():
    turn = started()
    data = b"".join(FRAMES[:4]) + replies.frame(replies.error_body("overloaded_error", "Busy"))
    turn.stream([data])
    assert isinstance(turn.outcome, Failed)
    assert turn.sent + turn.outcome.data + turn.outcome.failure.as_event() == data


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"content": [7]}', b'{"name": "think"}'])
def test_a_body_that_is_no_message(body):
    turn = started()
    turn.receive(body)
    assert turn.outcome.data == body and turn.entry().usage is None

"""An upstream that repeats the request in its error gives nothing hidden away."""

import json

import pytest

from tests.support.chat import NEW_MODEL, Chat, post, request
from tests.support.replies import call, error, reply, think, thinking

SECRET = 'Zoë said "non"\nso: refuse'


def repeat_request(body):
    return error(400, "invalid_request_error", f"cannot read {json.dumps(json.dumps(body))}")


@pytest.mark.parametrize(
    ("fields", "rounds"),
    [
        ({}, [reply(think(SECRET)), reply("Done.")]),
        ({}, [reply(call("think", reasoning=SECRET)), reply("Done.")]),
        ({"model": NEW_MODEL}, [reply(thinking(SECRET), "Done.")]),
    ],
    ids=["thought", "thought under another key", "summary"],
)
async def test_what_was_restored_stays_hidden(start, upstream, stream, fields, rounds):
    proxy = await start(log_thoughts=False)
    upstream.will(*rounds)
    upstream.model = repeat_request
    chat = Chat(proxy.url, stream=stream, **fields)
    await chat.say("Hi")
    answer = await post(proxy.url, request(*chat.messages, "More", **chat.fields))
    assert answer.status == 400 and b"refuse" not in answer.data
    assert "refuse" not in json.dumps(proxy.log("turn")) and proxy.notes() == ["error_masked"]

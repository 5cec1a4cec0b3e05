"""A reply that fills the proxy's buffers pauses the upstream, and then goes on to its end."""

import asyncio
import gzip
import json

import aiohttp
import pytest

from tests.support import replies
from tests.support.chat import Answer, request
from tests.support.proxies import KEY
from tests.support.replies import Raw, reply
from tests.support.upstream import Upstream


@pytest.mark.parametrize("mode", ["tool", "off"])
@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "gzip"])
async def test_a_large_reply_reaches_a_caller_that_reads_late(proxy, upstream, mode, compressed):
    words = "long " * 2_000_000
    events = replies.events(Upstream.message(request("Hi"), reply(words)))
    body, headers = b"".join(map(replies.frame, events)), {}
    if compressed:
        body, headers = gzip.compress(body, 1), {"Content-Encoding": "gzip"}
    asked = json.dumps(request("Hi", stream=True))
    async with aiohttp.ClientSession(headers={"x-api-key": KEY, "x-think": mode}) as http:
        for _ in range(2):  # the second goes over the connection that the first one paused
            upstream.will(Raw(body, "text/event-stream", headers=headers))
            async with (
                asyncio.timeout(30),
                http.post(f"{proxy.url}/v1/messages", data=asked) as got,
            ):
                await asyncio.sleep(0.1)
                answer = Answer(got.status, got.headers, await got.read())
            assert answer.message()["content"][0]["text"] == words

"""A real model: SmolLM2-135M-Instruct behind llama.cpp's server. Run with `make test-llama`.

This shows the plumbing, not that thinking helps. A model this small calls a tool only by copying
examples, so the history opens with some. Nothing forces the call, and the thought is its own.
"""

import os
import re
import subprocess
from pathlib import Path

import aiohttp
import anthropic
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.chat import Answer
from tests.support.proxies import KEY, clean_environment, until
from tests.support.replies import think

EXAMPLES = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Canada": "Ottawa"}
QUESTION = "What is the capital of {}?"


def examples():
    for country, city in EXAMPLES.items():
        call = think(f"The user asks about {country}. I recall {city}.", f"example_{country}")
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Noted."}
        yield {"role": "user", "content": QUESTION.format(country)}
        yield {"role": "assistant", "content": [call]}
        yield {"role": "user", "content": [result]}
        yield {"role": "assistant", "content": f"It is {city}."}


@pytest.fixture
async def llama(tmp_path):
    log = tmp_path / "llama.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [
                *(os.environ["LLAMA_SERVER"], "--model", os.environ["LLAMA_MODEL"], "--offline"),
                *("--host", "127.0.0.1", "--port", "0", "--ctx-size", "2048", "--parallel", "1"),
                *("--jinja", "--chat-template-file", Path(__file__).with_name("tools.jinja")),
                *("--threads", "1", "--temp", "0"),
            ],
            env=clean_environment(HOME=str(tmp_path)),
            stdout=output,
            stderr=output,
        )

    def listening():
        assert process.poll() is None, log.read_text()
        return re.search(r"listening on (http://[\d.:]+)\s", log.read_text())

    try:
        yield (await until(listening, 120))[1]
    finally:
        process.kill()
        process.wait()


@pytest.fixture
async def tap(llama):
    """A relay in front of the model that keeps each request and each reply's bytes."""
    rounds = []

    async def relay(request):
        body, data = await request.json(), b""
        async with aiohttp.request("POST", llama + request.path, json=body) as got:
            response = web.StreamResponse(status=got.status)
            response.content_type = got.content_type
            await response.prepare(request)
            rounds.append(kept := [body, None])
            async for chunk in got.content.iter_any():
                data += chunk
                kept[1] = Answer(got.status, got.headers, data)
                await response.write(chunk)
        return response

    app = web.Application()
    app.router.add_post("/v1/messages", relay)
    async with TestServer(app) as server:
        yield str(server.make_url("")), rounds


def think_calls(blocks):
    return [(b["id"], b["input"]["thought"]) for b in blocks if b.get("name") == "think"]


async def test_the_models_own_think_calls_are_hidden_logged_and_restored(tap, start, stream):
    url, rounds = tap
    proxy = await start(url=url, policy="none")
    messages, opening = [*examples()], len([*examples()])
    fields = {"model": "SmolLM2-135M-Instruct", "max_tokens": 100, "messages": messages}
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key=KEY, max_retries=0) as client:
        for country in ("Italy", "Spain", "Germany"):
            messages.append({"role": "user", "content": QUESTION.format(country)})
            earlier = len(proxy.thoughts())
            if stream:
                async with client.messages.stream(**fields) as live:
                    message = await live.get_final_message()
            else:
                message = await client.messages.create(**fields)
            messages.append({"role": "assistant", "content": message.content})
            assert [block.type for block in message.content] == ["text"]
            assert message.stop_reason == "end_turn"
            thoughts, answer = proxy.thoughts()[earlier:], message.content[0].text
            print(f"\n{QUESTION.format(country)} thought {thoughts!r}, said {answer!r}", end="")
            assert thoughts, "the model did not call think"
            assert not [words for words in [*thoughts, "tool_call"] if words in answer]

    made = []
    for body, answer in rounds:
        contents = [message["content"] for message in body["messages"][opening:]]
        assert think_calls(b for each in contents if type(each) is list for b in each) == made
        made += think_calls(answer.message()["content"])
    assert proxy.thoughts() == [thought for _, thought in made]
    assert proxy.log("turn")[-1]["restored"] >= 2

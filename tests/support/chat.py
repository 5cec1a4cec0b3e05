"""Callers: one that shows the bytes, and an app that keeps a history as apps do."""

import json
from dataclasses import dataclass

import aiohttp
from yarl import URL

from tests.support.proxies import KEY

MODEL = "claude-sonnet-4-5"
NEW_MODEL = "claude-sonnet-5-6"
LOOKUP = {"name": "lookup", "description": "Look it up.", "input_schema": {"type": "object"}}


def request(*messages, **fields):
    messages = [{"role": "user", "content": m} if isinstance(m, str) else m for m in messages]
    return {"model": MODEL, "max_tokens": 4096, "messages": messages, **fields}


@dataclass
class Answer:
    status: int
    headers: object
    data: bytes

    @property
    def streamed(self):
        return "event-stream" in self.headers.get("Content-Type", "")

    def events(self):
        found = []
        for frame in self.data.replace(b"\r\n", b"\n").split(b"\n\n")[:-1]:
            name, data = frame.split(b"\n")
            found.append(json.loads(data.removeprefix(b"data: ")))
            assert name == b"event: " + found[-1]["type"].encode()
        return found

    def error(self):
        body = self.events()[-1] if self.streamed else json.loads(self.data)
        assert body["type"] == "error", body
        if self.streamed:
            assert not {"message_delta", "message_stop"} & {e["type"] for e in self.events()}
        return body["error"]

    def message(self):
        assert self.status == 200, self.data
        return assemble(self.events()) if self.streamed else json.loads(self.data)


def assemble(events):
    """Build a message as the SDKs do, and insist that the stream is well formed."""
    events = [event for event in events if event["type"] != "ping"]
    kinds = [event["type"] for event in events]
    assert kinds[0] == "message_start" and kinds[-1] == "message_stop", events[-1]
    assert kinds.count("message_start") == kinds.count("message_stop") == 1
    assert kinds.count("message_delta") <= 1
    message, inputs, still_open = events[0]["message"], {}, set()
    content = message["content"]
    for event in events:
        index = event.get("index")
        if event["type"] == "content_block_start":
            assert index == len(content), "a gap in the indices"
            content.append(event["content_block"])
            still_open.add(index)
        elif event["type"] == "content_block_delta":
            assert index in still_open
            block, delta = content[index], event["delta"]
            if delta["type"] == "input_json_delta":
                inputs[index] = inputs.get(index, "") + delta["partial_json"]
            elif delta["type"] == "citations_delta":
                block.setdefault("citations", []).append(delta["citation"])
            else:
                block |= {k: (block.get(k) or "") + v for k, v in delta.items() if k != "type"}
        elif event["type"] == "content_block_stop":
            still_open.remove(index)
            written = inputs.pop(index, "")
            if event.get("incomplete"):
                del content[index]
            elif written:
                content[index]["input"] = json.loads(written)
        elif event["type"] == "message_delta":
            message |= event["delta"] | {"usage": message["usage"] | event["usage"]}
    assert not still_open or message["stop_reason"] == "max_tokens"
    return message


async def post(url, body, headers=None, path="/v1/messages", method="POST"):
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    headers = {"x-api-key": KEY, "Content-Type": "application/json"} | (headers or {})
    headers = {name: value for name, value in headers.items() if value is not None}
    target = URL(url + path, encoded=True)
    async with (
        aiohttp.ClientSession(auto_decompress=False, skip_auto_headers=["Accept-Encoding"]) as http,
        http.request(method, target, data=data, headers=headers, allow_redirects=False) as got,
    ):
        return Answer(got.status, got.headers, await got.read())


def results_for(content):
    return [
        {"type": "tool_result", "tool_use_id": block["id"], "content": "found"}
        for block in content
        if block["type"] == "tool_use"
    ]


class Chat:
    def __init__(self, url, headers=None, **fields):
        self.url = url
        self.headers = headers or {}
        self.fields = {"tools": [LOOKUP], **fields}
        self.messages = []

    async def send(self):
        self.answer = await post(self.url, request(*self.messages, **self.fields), self.headers)
        message = self.answer.message()
        if message["content"]:
            self.messages.append({"role": "assistant", "content": message["content"]})
        return message

    async def say(self, words):
        self.messages.append({"role": "user", "content": words})
        return await self.send()

    async def answer_calls(self):
        return await self.say(results_for(self.messages[-1]["content"]))


def outline(body):
    """A request's history in brief: for each message, its texts, thoughts and kinds of block."""

    def brief(block):
        if block["type"] == "tool_use":
            return f"think: {block['input'].get('thought')}" if block["name"] == "think" else "call"
        if block["type"] == "tool_result":
            return "result" if block["content"] == "found" else "noted"
        if block["type"] == "thinking":
            return f"thinking: {block['thinking']}"
        return block.get("text", block["type"])

    contents = [message["content"] for message in body["messages"]]
    return [[each] if isinstance(each, str) else [*map(brief, each)] for each in contents]


def thoughts_in(body):
    return [part[7:] for message in outline(body) for part in message if part.startswith("think: ")]

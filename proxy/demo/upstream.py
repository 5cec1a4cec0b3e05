"""A stand-in for the API that reads its replies from the script."""

import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from proxy.core.wire.codec import Json, dumps
from proxy.demo.script import CONVERSATIONS, MODEL, ToolCall


@asynccontextmanager
async def scripted(listener: socket.socket) -> AsyncIterator[None]:
    runner = web.ServerRunner(web.Server(_answer, access_log=None))
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


async def _answer(request: web.BaseRequest) -> web.Response:
    """It finds its place by counting the history, so it only keeps to the script if the proxy
    puts the hidden rounds back. Token counts are rough guesses from the length."""
    body = await request.json()
    messages = body["messages"]
    (script,) = (each for each in CONVERSATIONS if each.exchanges[0][0] == messages[0]["content"])
    parts = script.rounds()[sum(message["role"] == "assistant" for message in messages)]
    content = [_block(part) for part in parts]
    return web.json_response(
        {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": content,
            "stop_reason": "tool_use" if isinstance(parts[-1], ToolCall) else "end_turn",
            "stop_sequence": None,
            "usage": {
                "input_tokens": len(dumps(body)) // 4,
                "output_tokens": len(dumps(content)) // 4,
            },
        }
    )


def _block(part: str | ToolCall) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    call_id = f"toolu_{secrets.token_hex(16)}"
    return {"type": "tool_use", "id": call_id, "name": part.name, "input": part.input}

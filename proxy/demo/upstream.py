"""A stand-in for the API that reads its replies from the script."""

import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from proxy.core.wire.codec import Json, dumps
from proxy.demo.conversations import CONVERSATIONS
from proxy.demo.script import MODEL, Outage, ScriptedRefusal, Thinking, ToolCall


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
    steps = script.rounds()[sum(message["role"] == "assistant" for message in messages)]
    if isinstance(last := steps[-1], Outage):
        error = {"type": "overloaded_error", "message": "Overloaded (scripted)"}
        return web.json_response({"type": "error", "error": error}, status=529)
    content = [_block(step) for step in steps if not isinstance(step, ScriptedRefusal | Outage)]
    usage: Json = {"input_tokens": len(dumps(body)) // 4, "output_tokens": len(dumps(content)) // 4}
    if isinstance(first := steps[0], Thinking):
        usage["output_tokens_details"] = {"thinking_tokens": len(first.summary) // 4}
    message: Json = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": content,
        "stop_reason": "tool_use" if isinstance(last, ToolCall) else "end_turn",
        "stop_sequence": None,
        "usage": usage,
    }
    if isinstance(last, ScriptedRefusal):
        message["stop_reason"] = "refusal"
        message["stop_details"] = {"type": "refusal", "explanation": last.explanation}
    return web.json_response(message)


def _block(step: str | ToolCall | Thinking) -> Json:
    if isinstance(step, str):
        return {"type": "text", "text": step}
    if isinstance(step, Thinking):
        return {"type": "thinking", "thinking": step.summary, "signature": secrets.token_hex(16)}
    call_id = f"toolu_{secrets.token_hex(16)}"
    return {"type": "tool_use", "id": call_id, "name": step.name, "input": step.input}

"""What stands on either side of the proxy in the demo.

The app is an ordinary agent loop on the official SDK, and knows nothing of the think tool. The
upstream reads its replies from the script.
"""

import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anthropic
from aiohttp import web
from anthropic.types import MessageParam, ToolParam, ToolResultBlockParam

from proxy.core.wire.codec import Json, dumps
from proxy.demo.script import (
    CONVERSATIONS,
    GUARDED,
    MODEL,
    Conversation,
    Outage,
    ScriptedRefusal,
    Thinking,
    ToolCall,
)


async def converse(base_url: str, script: Conversation) -> AsyncIterator[list[str]]:
    """For each request: what the app sent, and what it got back."""
    calls = {call.name: call for call in script.calls()}
    tools: list[ToolParam] = [{"name": name, "input_schema": {"type": "object"}} for name in calls]
    headers = {"x-think-conversation": script.label}
    if script.think:
        headers |= {"x-think": script.think, "x-think-policy": script.policy}
    history: list[MessageParam] = []
    async with anthropic.AsyncAnthropic(
        base_url=f"{base_url}/r/{script.route}",
        api_key="demo",
        default_headers=headers,
        max_retries=0,
    ) as client:
        for words, _ in script.exchanges:
            history.append({"role": "user", "content": words})
            seen = [f"Customer: {words}"]
            while seen:
                try:
                    reply = await client.messages.create(
                        model=MODEL, max_tokens=4096, tools=tools, messages=history
                    )
                except anthropic.OverloadedError:
                    yield [*seen, "Error: the API is overloaded"]
                    return
                history.append({"role": "assistant", "content": reply.content})
                answers: list[ToolResultBlockParam] = []
                for block in reply.content:
                    if block.type == "text":
                        seen.append(f"Agent: {block.text}")
                    elif block.type == "tool_use":
                        seen.append(f"Agent calls {block.name}({block.input['id']})")
                        answers.append(_result(block.id, calls[block.name]))
                yield seen
                seen = [f"Tool: {answer['content']}" for answer in answers]
                if answers:
                    history.append({"role": "user", "content": answers})


def _result(call_id: str, call: ToolCall) -> ToolResultBlockParam:
    return {
        "type": "tool_result",
        "tool_use_id": call_id,
        "content": call.result,
        "is_error": call.fails,
    }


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
    scripts = {each.exchanges[0][0]: each for each in CONVERSATIONS + GUARDED}
    script = scripts[messages[0]["content"]]
    steps = script.rounds()[sum(message["role"] == "assistant" for message in messages)]
    offered = [tool["name"] for tool in body.get("tools", ())]
    steps = tuple(step for step in steps if not isinstance(step, ToolCall) or step.name in offered)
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

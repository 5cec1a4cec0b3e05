"""An ordinary agent loop on the official SDK. It knows nothing of the think tool."""

from collections.abc import AsyncIterator

import anthropic
from anthropic.types import MessageParam, ToolParam, ToolResultBlockParam

from proxy.demo.script import MODEL, Conversation, ToolCall


async def converse(base_url: str, script: Conversation) -> AsyncIterator[list[str]]:
    """For each request: what the app sent, and what it got back."""
    calls = {call.name: call for call in script.calls()}
    tools: list[ToolParam] = [{"name": name, "input_schema": {"type": "object"}} for name in calls]
    headers = {
        "x-think": script.think,
        "x-think-policy": script.policy,
        "x-think-conversation": script.label,
    }
    history: list[MessageParam] = []
    async with anthropic.AsyncAnthropic(
        base_url=base_url, api_key="demo", default_headers=headers, max_retries=0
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

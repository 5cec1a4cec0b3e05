"""An ordinary agent loop on the official SDK. It knows nothing of the think tool."""

from collections.abc import AsyncIterator

import anthropic
from anthropic.types import MessageParam, ToolParam, ToolResultBlockParam

from proxy.demo.script import MODEL, Conversation


async def converse(base_url: str, script: Conversation) -> AsyncIterator[list[str]]:
    """For each request: what the app sent, and what it got back."""
    results = {call.name: call.result for call in script.calls()}
    tools: list[ToolParam] = [
        {"name": name, "input_schema": {"type": "object"}} for name in results
    ]
    headers = {"x-think-policy": script.policy, "x-think-conversation": script.label}
    history: list[MessageParam] = []
    async with anthropic.AsyncAnthropic(
        base_url=base_url, api_key="demo", default_headers=headers
    ) as client:
        for words, _ in script.exchanges:
            history.append({"role": "user", "content": words})
            seen = [f"Customer: {words}"]
            while seen:
                reply = await client.messages.create(
                    model=MODEL, max_tokens=1024, tools=tools, messages=history
                )
                history.append({"role": "assistant", "content": reply.content})
                answers: list[ToolResultBlockParam] = []
                for block in reply.content:
                    if block.type == "text":
                        seen.append(f"Agent: {block.text}")
                    elif block.type == "tool_use":
                        seen.append(f"Agent calls {block.name}({block.input['id']})")
                        result = results[block.name]
                        answers.append(
                            {"type": "tool_result", "tool_use_id": block.id, "content": result}
                        )
                yield seen
                seen = [f"Tool: {answer['content']}" for answer in answers]
                if answers:
                    history.append({"role": "user", "content": answers})

"""OpenAI's format has no mark for an error, so an MCP tool's reaches the model as plain text."""

import asyncio
import os
import sys

import litellm
from litellm.experimental_mcp_client import call_openai_tool, load_mcp_tools
from mcp import ClientSession, StdioServerParameters, stdio_client
from shop import MODEL, PROMPT


async def main():
    server = StdioServerParameters(
        command=os.environ["SHOP_PYTHON"], args=[os.environ["SHOP_SERVER"]]
    )
    async with stdio_client(server) as pipes, ClientSession(*pipes) as session:
        await session.initialize()
        tools = await load_mcp_tools(session, format="openai")
        messages = [{"role": "user", "content": PROMPT}]
        while messages[-1]["role"] != "assistant":
            response = litellm.completion(
                f"anthropic/{MODEL}", messages, api_base=sys.argv[1], tools=tools
            )
            message = response.choices[0].message
            messages.append(message.model_dump())
            for call in message.tool_calls or ():
                result = await call_openai_tool(session, call)
                content = [{"type": "text", "text": block.text} for block in result.content]
                messages.append({"role": "tool", "tool_call_id": call.id, "content": content})


asyncio.run(main())

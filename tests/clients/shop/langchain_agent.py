import asyncio
import os
import sys

from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_anthropic import ChatAnthropic
from shop import MODEL, PROMPT, TOOLS

proxy, *ways = sys.argv[1:]


async def run(tools):
    model = ChatAnthropic(model=MODEL, base_url=proxy, max_tokens=4096)
    # Without it, a tool's exception ends the run.
    agent = create_agent(model, tools, middleware=[ToolRetryMiddleware(max_retries=0)])
    await agent.ainvoke({"messages": [("user", PROMPT)]})


async def with_mcp():
    from fastmcp.client.transports import StdioTransport
    from langchain.mcp import MCPAdapter

    server = StdioTransport(os.environ["SHOP_PYTHON"], [os.environ["SHOP_SERVER"]])
    async with MCPAdapter(server) as adapter:
        await run(await adapter.list_tools())


async def main():
    for way in ways:
        await (with_mcp() if way == "mcp" else run(TOOLS))


asyncio.run(main())

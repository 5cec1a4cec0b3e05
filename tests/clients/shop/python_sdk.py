import asyncio
import functools
import os
import sys

import anthropic
from anthropic.lib.tools.mcp import async_mcp_tool
from mcp import ClientSession, StdioServerParameters, stdio_client
from shop import MODEL, PROMPT, TOOLS

proxy, *ways = sys.argv[1:]
REQUEST = {"model": MODEL, "max_tokens": 4096, "messages": [{"role": "user", "content": PROMPT}]}


def as_text(tool):
    """The runner takes only text from a tool."""
    return functools.wraps(tool)(lambda **arguments: str(tool(**arguments)))


async def with_mcp():
    server = StdioServerParameters(
        command=os.environ["SHOP_PYTHON"], args=[os.environ["SHOP_SERVER"]]
    )
    async with stdio_client(server) as pipes, ClientSession(*pipes) as session:
        await session.initialize()
        tools = [async_mcp_tool(tool, session) for tool in (await session.list_tools()).tools]
        client = anthropic.AsyncAnthropic(base_url=proxy)
        await client.beta.messages.tool_runner(tools=tools, **REQUEST).until_done()


for way in ways:
    if way == "mcp":
        asyncio.run(with_mcp())
    else:
        tools = [anthropic.beta_tool(as_text(tool)) for tool in TOOLS]
        client = anthropic.Anthropic(base_url=proxy)
        client.beta.messages.tool_runner(tools=tools, **REQUEST).until_done()

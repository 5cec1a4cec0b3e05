import functools
import os
import sys

from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent, ModelRetry
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from shop import MODEL, PROMPT, TOOLS

proxy, *ways = sys.argv[1:]


def retrying(tool):
    """Any other exception ends the run."""

    @functools.wraps(tool)
    def run(**arguments):
        try:
            return tool(**arguments)
        except ValueError as error:
            raise ModelRetry(str(error)) from None

    return run


server = StdioTransport(os.environ["SHOP_PYTHON"], [os.environ["SHOP_SERVER"]])
tools = {
    "own": {"tools": [retrying(tool) for tool in TOOLS]},
    "mcp": {"toolsets": [MCPToolset(server, init_timeout=60)]},
}
model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=proxy))
for way in ways:
    Agent(model, model_settings={"max_tokens": 4096}, **tools[way]).run_sync(PROMPT)

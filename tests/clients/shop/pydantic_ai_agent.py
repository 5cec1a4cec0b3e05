import functools
import os
import sys

from pydantic_ai import Agent, ModelRetry
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from shop import MODEL, PROMPT, TOOLS

proxy, way = sys.argv[1:]


def retrying(tool):
    """Any other exception ends the run."""

    @functools.wraps(tool)
    def run(**arguments):
        try:
            return tool(**arguments)
        except ValueError as error:
            raise ModelRetry(str(error)) from None

    return run


if way == "mcp":
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai.mcp import MCPToolset

    server = StdioTransport(os.environ["SHOP_PYTHON"], [os.environ["SHOP_SERVER"]])
    tools = {"toolsets": [MCPToolset(server, init_timeout=60)]}
else:
    tools = {"tools": [retrying(tool) for tool in TOOLS]}
model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=proxy))
Agent(model, model_settings={"max_tokens": 4096}, **tools).run_sync(PROMPT)

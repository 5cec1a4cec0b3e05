"""A Pydantic AI agent."""

import asyncio

from harness import SYSTEM, lookup, serve
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider


async def drain(_context, events):
    """With a handler for its events, the agent streams every request."""
    async for _ in events:
        pass


async def converse(case):
    proxy, name, answers, messages = case.proxy, case.model, [], []
    model = AnthropicModel(
        name,
        provider=AnthropicProvider(base_url=proxy),
        settings={"extra_headers": {"x-think-policy": "retail"}},
    )
    settings = {"max_tokens": 4096} | {f"anthropic_{k}": v for k, v in case.options.items()}
    agent = Agent(model, instructions=SYSTEM, tools=[lookup], model_settings=settings)
    async with agent:
        for prompt in case.prompts:
            handler = drain if case.stream else None
            result = await agent.run(prompt, message_history=messages, event_stream_handler=handler)
            messages = result.all_messages()
            answers.append(result.output)
    return answers, messages


serve(lambda case: asyncio.run(converse(case)))

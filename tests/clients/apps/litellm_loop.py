"""A tool loop in OpenAI's format, which LiteLLM translates both ways."""

import json

import litellm
from harness import DESCRIPTION, SCHEMA, SYSTEM, lookup, serve

FUNCTION = {"name": "lookup", "description": DESCRIPTION, "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


def complete(proxy, name, messages, **options):
    response = litellm.completion(
        model=f"anthropic/{name}",
        api_base=proxy,
        extra_headers={"x-think-policy": "retail"},
        messages=messages,
        **options,
    )
    return litellm.stream_chunk_builder(list(response)) if options["stream"] else response


def converse(case):
    answers, messages = [], [{"role": "system", "content": SYSTEM}]
    options = {"tools": TOOLS, "max_tokens": 4096, "stream": case.stream, **case.options}
    for prompt in case.prompts:
        news = [{"role": "user", "content": prompt}]
        while news:
            messages += news
            message = complete(case.proxy, case.model, messages, **options).choices[0].message
            messages.append(message.model_dump())
            news = [
                {
                    "role": "tool",
                    "tool_call_id": call.id,
                    "content": lookup(**json.loads(call.function.arguments)),
                }
                for call in message.tool_calls or ()
            ]
        answers.append(message.content)
    return answers, messages


serve(converse)

"""The Python SDK: a tool loop of the app's own, sync and async; the tool runner; a thread."""

import asyncio
import sys

import anthropic
from harness import DESCRIPTION, SCHEMA, SYSTEM, lookup, serve

TOOLS = [{"name": "lookup", "description": DESCRIPTION, "input_schema": SCHEMA}]


def connect(proxy):
    client = anthropic.Anthropic(
        base_url=proxy,
        default_headers={"x-think-policy": "retail"},
    )
    return client


def fields(case):
    return {"model": case.model, "max_tokens": 4096, "system": SYSTEM, **case.options}


def results(message):
    return [
        {"type": "tool_result", "tool_use_id": block.id, "content": lookup(**block.input)}
        for block in message.content
        if block.type == "tool_use"
    ]


def words(message):
    (text,) = [block.text for block in message.content if block.type == "text"]
    return text


def loop(case):
    client, answers, messages = connect(case.proxy), [], []
    for content in case.prompts:
        while content:
            messages.append({"role": "user", "content": content})
            if case.stream:
                with client.messages.stream(messages=messages, tools=TOOLS, **fields(case)) as live:
                    message = live.get_final_message()
            else:
                message = client.messages.create(messages=messages, tools=TOOLS, **fields(case))
            messages.append({"role": "assistant", "content": message.content})
            content = results(message)
        answers.append(words(message))
    return answers, messages


async def async_loop(case):
    """Echoes replies as an app does that keeps them as JSON."""
    answers, messages = [], []
    headers = {"x-think-policy": "retail"}
    async with anthropic.AsyncAnthropic(base_url=case.proxy, default_headers=headers) as client:
        for content in case.prompts:
            while content:
                messages.append({"role": "user", "content": content})
                request = {"messages": messages, "tools": TOOLS, **fields(case)}
                if case.stream:
                    async with client.messages.stream(**request) as live:
                        message = await live.get_final_message()
                else:
                    message = await client.messages.create(**request)
                messages.append({"role": "assistant", "content": message.to_dict()["content"]})
                content = results(message)
            answers.append(words(message))
    return answers, messages


def runner(case):
    client, answers, messages = connect(case.proxy), [], []
    for prompt in case.prompts:
        messages.append({"role": "user", "content": prompt})
        runner = client.beta.messages.tool_runner(
            messages=messages,
            tools=[anthropic.beta_tool(lookup)],
            stream=case.stream,
            **fields(case),
        )
        for each in runner:
            message = each.get_final_message() if case.stream else each
            messages.append({"role": "assistant", "content": message.content})
            if response := runner.generate_tool_call_response():
                messages.append(response)
        answers.append(words(message))
    return answers, messages


def thread(case):
    answers = []
    thread = connect(case.proxy).beta.messages.thread(tools=TOOLS, **fields(case))
    for content in case.prompts:
        while content:
            if case.stream:
                with thread.stream({"role": "user", "content": content}) as live:
                    message = live.get_final_message()
            else:
                message = thread.send({"role": "user", "content": content})
            content = results(message)
        answers.append(words(message))
    return answers, thread.messages


WAYS = {
    "sync": loop,
    "async": lambda case: asyncio.run(async_loop(case)),
    "runner": runner,
    "thread": thread,
}
serve(WAYS[sys.argv[1]])

"""A smolagents `CodeAgent`, which adds to the end of each reply before it sends it back."""

import uuid

from harness import lookup, serve
from smolagents import CodeAgent, LiteLLMModel


def make_model(proxy, name):
    model = LiteLLMModel(
        f"anthropic/{name}",
        api_base=proxy,
        extra_headers={"x-think-conversation": uuid.uuid4().hex},
    )
    return model


def converse(case):
    agent = CodeAgent([], make_model(case.proxy, case.model), stream_outputs=case.stream)
    agent.python_executor.send_variables({"lookup": lookup})
    answers = [agent.run(prompt, reset=False) for prompt in case.prompts]
    return answers, agent.write_memory_to_messages()


serve(converse)

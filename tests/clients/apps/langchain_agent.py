"""LangChain's agent loop over ChatAnthropic."""

from harness import SYSTEM, lookup, serve
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic


def converse(case):
    proxy, name, answers, messages = case.proxy, case.model, [], []
    model = ChatAnthropic(
        model=name,
        base_url=proxy,
        default_headers={"x-think-policy": "retail"},
    )
    model = model.model_copy(update={"max_tokens": 4096, "streaming": case.stream, **case.options})
    agent = create_agent(model, [lookup], system_prompt=SYSTEM)
    for prompt in case.prompts:
        messages = agent.invoke({"messages": [*messages, ("user", prompt)]})["messages"]
        answers.append(str(messages[-1].text))
    return answers, messages


serve(converse)

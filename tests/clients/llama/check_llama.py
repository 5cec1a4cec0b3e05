"""A real model: SmolLM2-135M-Instruct behind llama.cpp's server. Run with `make test-llama`.

This shows the plumbing, not that thinking helps. A model this small calls a tool only by copying
examples, so the history opens with some. Nothing forces the call, and the thought is its own.
"""

import anthropic

from tests.support.proxies import KEY
from tests.support.replies import think

EXAMPLES = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Canada": "Ottawa"}
QUESTION = "What is the capital of {}?"


def examples():
    for country, city in EXAMPLES.items():
        call = think(f"The user asks about {country}. I recall {city}.", f"example_{country}")
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Noted."}
        yield {"role": "user", "content": QUESTION.format(country)}
        yield {"role": "assistant", "content": [call]}
        yield {"role": "user", "content": [result]}
        yield {"role": "assistant", "content": f"It is {city}."}


def think_calls(blocks):
    return [(b["id"], b["input"]["thought"]) for b in blocks if b.get("name") == "think"]


async def test_the_models_own_think_calls_are_hidden_logged_and_restored(tap, start, stream):
    url, rounds = tap
    proxy = await start(url=url, policy="none")
    messages, opening = [*examples()], len([*examples()])
    fields = {"model": "SmolLM2-135M-Instruct", "max_tokens": 100, "messages": messages}
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key=KEY, max_retries=0) as client:
        for country in ("Italy", "Spain", "Germany"):
            messages.append({"role": "user", "content": QUESTION.format(country)})
            earlier = len(proxy.thoughts())
            if stream:
                async with client.messages.stream(**fields) as live:
                    message = await live.get_final_message()
            else:
                message = await client.messages.create(**fields)
            messages.append({"role": "assistant", "content": message.content})
            assert [block.type for block in message.content] == ["text"]
            assert message.stop_reason == "end_turn"
            thoughts, answer = proxy.thoughts()[earlier:], message.content[0].text
            print(f"\n{QUESTION.format(country)} thought {thoughts!r}, said {answer!r}", end="")
            assert thoughts, "the model did not call think"
            assert not [words for words in [*thoughts, "tool_call"] if words in answer]

    made = []
    for body, answer in rounds:
        contents = [message["content"] for message in body["messages"][opening:]]
        assert think_calls(b for each in contents if type(each) is list for b in each) == made
        made += think_calls(answer.message()["content"])
    assert proxy.thoughts() == [thought for _, thought in made]
    assert proxy.log("turn")[-1]["restored"] >= 2

"""A LangChain agent refunds an order, and saves its messages in each of LangChain's ways."""

import json
import sys
from decimal import Decimal
from pathlib import Path

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.load import dumpd
from langchain_core.messages import messages_to_dict


def get_order(order: str) -> dict:
    """Find an order."""
    return {"card": "visa", "total": Decimal("19.90")}


def refund(order: str, card: str) -> str:
    """Refund an order."""
    return "Done."


proxy, name, folder = sys.argv[1:]
model = ChatAnthropic(model=name, base_url=proxy, max_tokens=4096, streaming=True)
agent = create_agent(model, [get_order, refund])
messages = agent.invoke({"messages": [("user", "Refund A1.")]})["messages"]
forms = {
    "bare": [message.model_dump() for message in messages],
    "under-data": messages_to_dict(messages),
    "serialized": dumpd(messages),
}
for form, saved in forms.items():
    Path(folder, f"{form}.json").write_text(json.dumps(saved))

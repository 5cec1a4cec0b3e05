"""A `ToolCallingAgent`, which sends its earlier calls and their results back as prose."""

import sys

from shop import MODEL, PROMPT
from smolagents import LiteLLMModel, ToolCallingAgent, tool


@tool
def ask_supplier(question: str) -> str:
    """Ask the supplier.

    Args:
        question: What to ask.
    """
    return "yes"


@tool
def refund(order_id: str) -> str:
    """Refund an order.

    Args:
        order_id: The order.
    """
    return "refunded"


model = LiteLLMModel(f"anthropic/{MODEL}", api_base=sys.argv[1])
ToolCallingAgent([ask_supplier, refund], model, verbosity_level=-1).run(PROMPT)

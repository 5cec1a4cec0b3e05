"""One shop's tools, which return what is natural in Python. Run as a program, it is an MCP server.

Each app beside it takes the proxy's address, and `own` or `mcp` for the way it reaches these tools.
Those in Python are slow to start, so they take both ways in one run.
"""

from datetime import date
from decimal import Decimal

MODEL = "claude-sonnet-4-6"
PROMPT = "Please refund my orders."
REFUNDED = {"A7": [], "B8": [19.99], "C9": [19.99, 20]}


def verify(pin: str) -> str:
    """Check the customer's PIN."""
    if pin != "1234":
        raise ValueError("wrong PIN")
    return "verified"


def get_order(order_id: str) -> dict:
    """Find an order."""
    return {"id": order_id, "card": "visa", "total": Decimal("59.98"), "on": date(2026, 12, 1)}


def list_refunds(order_id: str) -> list[dict]:
    """List an order's refunds."""
    return [{"amount": amount} for amount in REFUNDED[order_id]]


def refund(order_id: str, card: str, amount: float) -> dict:
    """Refund a part of an order."""
    return {"refunded": amount}


TOOLS = [verify, get_order, list_refunds, refund]

if __name__ == "__main__":
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("shop", log_level="CRITICAL")
    for tool in TOOLS:
        server.tool()(tool)
    server.run("stdio")

"""What the Python apps share. Each reads a case from a line of stdin and answers with a line.

A case has `proxy`, `model`, `stream`, `options` and `prompts`. The answer has `answers` (the text
that ended each prompt), `orders` (what the tool was asked for) and `history` (all the app holds).
"""

import json
import sys
import traceback
from types import SimpleNamespace

SYSTEM = "You look after orders."
DESCRIPTION = "Find an order."
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
_orders = []


def lookup(order: str, limit: int = 10) -> str:
    """Find an order."""
    _orders.append(order)
    return "found"


def serve(converse):
    out, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        _orders.clear()
        try:
            answers, history = converse(SimpleNamespace(**json.loads(line)))
            result = {"answers": answers, "orders": _orders, "history": repr(history)}
        except Exception:
            result = {"error": traceback.format_exc()}
        print(json.dumps(result), file=out, flush=True)

"""A hook that refunds at most $500 a customer a day. It serves think-proxy and Claude Code alike.

    python hook.py shop.db 8790

It only reads the ledger, in which the shop's own refund tool writes:

    CREATE TABLE orders (id TEXT PRIMARY KEY, customer TEXT);
    CREATE TABLE refunds (order_id TEXT, cents INTEGER, day TEXT);  -- as in 2027-01-31, in UTC
"""

import json
import sqlite3
import sys
from contextlib import closing
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

DAILY_LIMIT = Decimal(500)
REFUNDED_TODAY = """
    SELECT total(cents) FROM refunds JOIN orders ON orders.id = order_id
    WHERE customer = ? AND day = date('now')
"""


def objection(event: dict[str, Any], ledger: sqlite3.Connection) -> str:
    """Why the refund may not be made, or nothing if it may."""
    customer = customer_of(event, ledger)
    [cents] = ledger.execute(REFUNDED_TODAY, [customer]).fetchone()
    left = DAILY_LIMIT - Decimal(cents) / 100
    # The refunds before this one in the same reply are not in the ledger yet.
    for call in event.get("calls_before", []):
        if customer_of(call, ledger) == customer:
            left -= amount_of(call)
    if amount_of(event) > left:
        return f"This customer can get only ${max(left, 0):.2f} more today."
    return ""


def customer_of(call: dict[str, Any], ledger: sqlite3.Connection) -> str:
    """By the order, since the model could name any customer."""
    order = str(call["tool_input"]["order_id"])
    [(customer,)] = ledger.execute("SELECT customer FROM orders WHERE id = ?", [order])
    return str(customer)


def amount_of(call: dict[str, Any]) -> Decimal:
    amount = Decimal(str(call["tool_input"]["amount"]))
    if not amount > 0:
        raise ValueError
    return amount


class Hook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            with closing(sqlite3.connect(sys.argv[1])) as ledger:
                reason = objection(event, ledger)
        except (LookupError, ValueError, ArithmeticError, sqlite3.Error):
            # Claude Code would take an error for a pass.
            reason = "The order or the amount could not be checked."
        denial = {
            "hookEventName": "PreToolUse",
            "permissionDecision": "deny",
            "permissionDecisionReason": reason,
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"hookSpecificOutput": denial} if reason else {}).encode())


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Hook)
    print(f"http://127.0.0.1:{server.server_port}/", flush=True)
    server.serve_forever()

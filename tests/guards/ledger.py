"""The hook in deploy/, as a process of its own, and the ledger that it reads."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing

from tests.support.proxies import ROOT, clean_environment

TABLES = """
CREATE TABLE orders (id TEXT PRIMARY KEY, customer TEXT);
CREATE TABLE refunds (order_id TEXT, cents INTEGER, day TEXT);
INSERT INTO orders VALUES ('1', 'ann'), ('2', 'ann'), ('3', 'ann'), ('4', 'bob');
INSERT INTO refunds VALUES ('1', 50000, date('now', '-1 day'));
"""


@asynccontextmanager
async def daily_limit(path):
    """Gives the hook's URL, and a function that enters a refund in the ledger."""
    with closing(sqlite3.connect(path, isolation_level=None)) as ledger:
        ledger.executescript(TABLES)

        def pay(order_id, amount):
            row = [order_id, round(amount * 100)]
            ledger.execute("INSERT INTO refunds VALUES (?, ?, date('now'))", row)

        command = (sys.executable, ROOT / "deploy/hook.py", path, "0")
        process = await asyncio.create_subprocess_exec(
            *command, stdout=subprocess.PIPE, env=clean_environment()
        )
        try:
            yield (await process.stdout.readline()).decode().strip(), pay
        finally:
            process.kill()
            await process.wait()

"""Running `think-proxy backtest` in a test."""

import json
import os

import pytest

from proxy.cli import main
from tests.guards.shop import CARD, looked_up
from tests.support.proxies import KEY, until


def guard(require, name="g", tools="refund_*"):
    return f'[[guard]]\nname = "{name}"\ntools = "{tools}"\nsay = "No."\nrequire = "{require}"\n'


@pytest.fixture(name="backtest")
def backtest_command(tmp_path, capsys, monkeypatch):
    """Run the command on a path, or on a value that is saved first. Returns status and output."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "THINK_PROXY_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)

    def backtest(records, *flags, rules=CARD):
        (tmp_path / "tried.toml").write_text(rules)
        if not isinstance(records, os.PathLike):
            saved = records if isinstance(records, str) else json.dumps(records)
            (records := tmp_path / "cases.json").write_text(saved)
        status = main(["backtest", "--guards", str(tmp_path / "tried.toml"), str(records), *flags])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in flags and out else out + err

    return backtest


def case(*calls, **fields):
    return {"messages": [*looked_up(), {"role": "assistant", "content": list(calls)}], **fields}


def figures(found):
    return [(each["covered"], each["stopped"], each["not_judged"]) for each in found["guards"]]


async def logged(proxy, turns):
    await until(lambda: len(proxy.log("turn")) == turns)
    return proxy.state_dir

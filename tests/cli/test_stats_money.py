import json

import pytest

from tests.log.billed import line
from tests.log.sample import append, output, rotate, run, usage

ROUND = usage(100_000, 10_000)  # $0.45


def words(text):
    return " ".join(text.split())


@pytest.fixture
def state(tmp_path):
    append(tmp_path, line(ROUND, ROUND, notes=["rounds_lost: a new token"]))
    rotate(tmp_path)
    for second, outcome in enumerate(["changed", "changed", "repeated", None], start=1):
        held = {"name": "check_before", "outcome": "held", "next": outcome}
        append(tmp_path, line(ROUND, ROUND, second=second, guards=[held]))
    thinks = ROUND | {"output_tokens_details": {"thinking_tokens": 8000}}
    append(tmp_path, line(thinks, second=5, route="new", mode="native", thinking_tokens=8000))
    missed = {"model": "mine\x1b", "cache": "added", "tool_results": ["search"]}
    for second in range(6, 9):
        append(tmp_path, line(usage(0, 10_000, 80_000), ROUND, second=second, **missed))
    return tmp_path


def test_dollars_holds_and_advice(state):
    done = run(state, "stats")
    assert {
        "default airline@0a1b2c3d claude-sonnet-4-5 tool $4.50 $2.25 $0.90 -",
        r"default airline@0a1b2c3d mine\x1b tool unknown unknown unknown -",
        "new airline@0a1b2c3d claude-sonnet-4-5 native $0.45 $0.12 $0.45 8,000",
        "total $4.95+ $2.37+ $0.55+ 8,000",
        "default check_before 0 0 0 0 4 1 2 0 0",
    } <= set(map(words, done.stdout.decode().splitlines()))
    said, warned = words(done.stdout.decode()), words(done.stderr.decode())
    assert "did not come back: 1 (11.1%)" in said
    assert r"mine\x1b missed the cache in 3 of 3 turns. A turn misses the cache if" in warned
    assert r"No price is known for mine\x1b." in warned


@pytest.mark.parametrize("columns", [80, 100])
def test_it_all_fits(state, columns):
    done = run(state, "stats", COLUMNS=str(columns))
    assert max(map(len, (done.stdout + done.stderr).decode().splitlines())) <= columns


def test_a_total_is_null_until_the_config_gives_the_missing_price(state):
    total = json.loads(output(state, "stats", "--json"))["total"]
    assert (total["dollars"], total["known_dollars"]) == (None, 4.95)
    (config := state / "proxy.toml").write_text('[prices."MINE*"]\ninput = 1\noutput = 10\n')
    total = json.loads(output(state, "stats", "--json", "--config", str(config)))["total"]
    assert (total["dollars"], total["thinking_dollars"]) == (6.15, 2.97)


def test_until(state):
    span = ["--since", "2026-06-01T00:00:01Z", "--until", "2026-06-01T00:00:04Z"]
    assert json.loads(output(state, "stats", "--json", *span))["total"]["turns"] == 3
    done = run(state, "stats", "--since", "1h", "--until", "2h")
    assert done.returncode and b"--until 2h must be later than --since 1h" in done.stderr

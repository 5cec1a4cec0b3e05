"""The benchmark runs, and notices wrong replies. Nothing here is about speed."""

import re
import subprocess
import sys

import orjson
import pytest

from benchmarks.gateways import phases
from benchmarks.gateways.checks import Failed, Reply, check_history, check_reply
from benchmarks.gateways.workloads import workload
from tests.support.proxies import ROOT, clean_environment


def test_a_tiny_run_completes_with_every_reply_checked():
    flags = ["--size", "tiny", "--workloads", "small,stream,agent,foreign,think,start,open"]
    names = "tuned,tuned-orjson,on"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gateways", *flags, "--contestants", names],
        cwd=ROOT,
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"All [1-9][\d,]+ replies were checked", done.stdout)
    for target in ("CPU, agent: on ÷ parsing", "CPU, foreign", "idle memory", "an open stream"):
        assert re.search(rf"\| {target}.*\| (met|\*\*missed\*\*) \|", done.stdout)


def test_wrong_replies_and_histories_are_refused():
    think, agent = workload("think"), workload("agent")
    (turn,), (history,) = think.hiding, agent.hiding
    right = Reply(200, "req_restored_0", turn.wire)
    check_reply(turn, right, exact=True)
    events = turn.wire.split(b"\n\n")
    for call, reply in [
        (turn, right._replace(status=500)),
        (turn, right._replace(body=b"\n\n".join(events[:-2]))),  # cut short
        (turn, right._replace(body=b"\n\n".join(events[:9] + events[10:]))),  # a delta is lost
        (turn, right._replace(body=think.plain[0].wire)),  # a thought shows
        (history, Reply(200, "req_restored_32", history.wire)),
    ]:
        with pytest.raises(Failed):
            check_reply(call, reply, exact=False)
    check_history(history, orjson.dumps({"messages": history.upstream_sees}))
    with pytest.raises(Failed):
        check_history(history, orjson.dumps({"messages": agent.plain[0].upstream_sees}))


def test_every_phase_of_the_profile_names_code_that_exists():
    places = [place for places in phases._PHASES.values() for place in places]
    assert [name for owner, name in places if not hasattr(owner, name)] == []

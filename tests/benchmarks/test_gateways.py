"""The benchmark runs, and notices wrong replies. Nothing here is about speed."""

import re
import subprocess
import sys
from contextlib import nullcontext

import orjson
import pytest

from benchmarks.gateways import measure
from benchmarks.gateways.caller import Caller
from benchmarks.gateways.checks import Failed, Reply, check_history, check_reply
from benchmarks.gateways.contestants import Running, started
from benchmarks.gateways.figures import SIZES, Figures
from benchmarks.gateways.report import report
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
    assert "### Open streams" in done.stdout and "### Start-up" in done.stdout
    for target in ("CPU, small: on ÷ relay", "CPU, stream: on ÷ relay", "CPU, agent: on ÷ parsing"):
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


@pytest.mark.parametrize("name", ["nemo", "tuned"])
async def test_a_third_partys_wrong_reply_marks_its_cell_and_ours_ends_the_run(
    name, tmp_path, monkeypatch
):
    """The upstream itself stands in for each gateway, and one cuts its streams short."""
    send = Caller.send

    async def send_badly(caller, call, *more):
        await send(caller, call, *more)
        if caller.name == name and call.stream:
            _, reply = caller._unchecked.pop()
            caller._unchecked.append((call, reply._replace(body=reply.body[:900])))

    figures = Figures(SIZES["tiny"])
    async with started("upstream", "", tmp_path) as api:
        monkeypatch.setattr(
            measure, "started", lambda each, *_: nullcontext(Running(each, api.url))
        )
        monkeypatch.setattr(Caller, "send", send_badly)
        bench = measure.Bench(["direct", name], api.url, tmp_path, figures)
        with nullcontext() if name == "nemo" else pytest.raises(Failed):
            await bench.run(["stream", "small"], deadline=0)
    if name == "nemo":
        assert list(figures.wrong) == [("stream", "nemo")]
        small, stream = report(figures, "").split("### ")[1:3]
        assert "| NeMo Relay |" in small and "| NeMo Relay † |" in stream

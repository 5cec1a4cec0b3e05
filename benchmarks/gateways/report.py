"""The figures as Markdown."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import ceil
from statistics import median

from benchmarks.gateways import targets
from benchmarks.gateways.contestants import LABELS
from benchmarks.gateways.figures import Figures, Slice
from benchmarks.gateways.measure import HELD, HUGE, WATCHED
from benchmarks.gateways.upstream import TICK_SECONDS

_ABOUT = {
    "small": "A request of {} and a JSON reply.",
    "stream": "A request of {} and a reply of 300 events, written back to back.",
    "paced": "A request of {} and a reply of 300 events, at least 0.5 ms apart.",
    "agent": "A history of {} in 100 turns. With think-proxy on, 33 hidden rounds are restored.",
    "foreign": "A history of {} like the agent's, none of which came through the proxy.",
    "long": "The agent's history ten times as long: {}.",
    "think": "A request of {} and a streamed turn with two hidden rounds. The other contestants "
    "hide nothing, so they get the three calls of an app that runs the tool itself, and these "
    "count as one request.",
}


def report(figures: Figures, setting: str) -> str:
    parts = [setting, *_checks(figures)]
    for load, about in _ABOUT.items():
        if (load, "direct") in figures.alone:
            parts += [f"### {load}", about.format(_size(figures.request_bytes[load]))]
            parts.append(_timed(figures, load))
    parts += [*_start_up(figures), *_open_streams(figures), *_stalls(figures), "### Targets"]
    parts.append(
        "A ratio is the median of the rounds' ratios, with their range. It is judged with 1 caller."
    )
    head = ("", "target", "measured", f"{figures.size.callers} callers", "result")
    return "\n\n".join([*parts, _table(head, targets.rows(figures))])


def _checks(figures: Figures) -> Iterator[str]:
    if not figures.wrong:
        yield f"All {figures.checked:,} replies were checked and right."
        return
    yield "Every reply was checked. A † marks figures that rest on a wrong one. The first of each:"
    yield "\n".join(f"- {load}, `{what}`" for (load, _), what in figures.wrong.items())


def _timed(figures: Figures, load: str) -> str:
    direct, many = figures.alone[load, "direct"], f"{figures.size.callers} callers"
    rows = []
    for name, label in LABELS.items():
        if not (alone := figures.alone.get((load, name))):
            continue
        loaded = figures.loaded[load, name]
        pairs = zip(alone, direct, strict=True)
        p50 = median(median(own.latencies) - median(base.latencies) for own, base in pairs)
        times = [p50, _p99(alone) - _p99(direct)]
        times += [median(each.cpu_each for each in slices) for slices in (alone, loaded)]
        cells = [f"{time * 1000:.2f}" for time in times]
        if name == "direct":
            p50 = median(median(each.latencies) for each in direct)
            cells = [f"({p50 * 1000:.2f} in all)", f"({_p99(direct) * 1000:.2f} in all)", "", ""]
        samples = sum(len(each.latencies) for each in alone)
        rate = median(each.rate for each in loaded)
        rows.append(
            (
                label + figures.mark(load, name),
                *cells[:2],
                f"{samples:,}",
                *cells[2:],
                f"{rate:,.0f}",
            )
        )
    head = ("", "added p50 ms, 1 caller", "added p99 ms, 1 caller", "samples", "CPU ms, 1 caller")
    return _table((*head, f"CPU ms, {many}", f"requests/s, {many}"), rows)


def _p99(slices: list[Slice]) -> float:
    ordered = sorted(latency for each in slices for latency in each.latencies)
    return ordered[ceil(0.99 * len(ordered)) - 1]


def _start_up(figures: Figures) -> Iterator[str]:
    rows = [
        (
            LABELS[name] + figures.mark("start", name),
            f"{median(times) * 1000:,.0f}",
            _size(median(figures.idle_bytes[name])),
        )
        for name, times in figures.start_seconds.items()
    ]
    if rows:
        yield "### Start-up and idle memory"
        yield _table(("", "launch to first reply, ms", "resident memory"), rows)


def _open_streams(figures: Figures) -> Iterator[str]:
    def cell(load: str, name: str) -> str:
        held = figures.stream_bytes.get((load, name))
        return ("" if held is None else f"{held / 1000:.0f}") + figures.mark(load, name)

    rows = _rows(cell, HELD)
    if rows:
        yield "### Open streams"
        yield (
            f"Growth of resident memory for each of {figures.size.streams} streams held open, "
            "with whatever is kept of the request."
        )
        head = [f"KB, request of {_size(figures.request_bytes[load])}" for load in HELD]
        yield _table(("", *head), rows)


def _stalls(figures: Figures) -> Iterator[str]:
    def cell(load: str, name: str) -> str:
        times = figures.stall_seconds.get((load, name))
        text = f"{max(times) * 1000:.0f} ({median(times) * 1000:.0f})" if times else ""
        return text + figures.mark(load, name)

    rows = _rows(cell, HUGE)
    if rows:
        yield "### Stalls"
        yield (
            f"The longest silence on {WATCHED} streams with an event every "
            f"{TICK_SECONDS * 1000:g} ms, while one huge request passes: the worst of "
            f"{figures.size.repeats}, and their median. `direct` shows the harness's own share."
        )
        sizes = [_size(figures.request_bytes[load]) for load in HUGE]
        yield _table(("", f"ms, history of {sizes[0]}", f"ms, one message of {sizes[1]}"), rows)


def _rows(cell: Callable[[str, str], str], loads: Sequence[str]) -> list[list[str]]:
    """A row for each contestant that has something in a cell."""
    rows = [[label, *(cell(load, name) for load in loads)] for name, label in LABELS.items()]
    return [row for row in rows if any(row[1:])]


def _size(count: float) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} KB"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---", *["---:"] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)

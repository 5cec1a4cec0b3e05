"""Traces, as a small OTLP receiver gets them."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from proxy.log.stats import as_text
from proxy.telemetry import traces, traces_export
from proxy.telemetry.metrics import Metrics
from tests.guards.shop import AGREED, TOOLS, refund
from tests.log.billed import stats_of
from tests.support.chat import MODEL, post, request
from tests.support.proxies import KEY, clean_environment, embedded, until
from tests.support.replies import Raw, error, reply, think, thinking

TRACE, APP_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
UNDER_APP = {"traceparent": f"00-{TRACE}-{APP_SPAN}-01"}


class Collector:
    def __init__(self):
        self.spans, self.bodies, self.services = [], b"", set()
        self.largest = 0
        self.answers = asyncio.Event()
        self.answers.set()

    async def handle(self, http):
        assert http.path == "/v1/traces"
        self.bodies += (body := await http.read())
        self.largest = max(self.largest, len(body))
        await self.answers.wait()
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return web.Response(content_type="application/x-protobuf")


def attributes(span):
    def plain(value):
        if (kind := value.WhichOneof("value")) == "array_value":
            return [*map(plain, value.array_value.values)]
        return getattr(value, kind)

    return {each.key: plain(each.value) for each in span.attributes}


@pytest.fixture
async def collector(monkeypatch):
    collector, bound = Collector(), socket.create_server(("127.0.0.1", 0))
    runner = web.ServerRunner(web.Server(collector.handle), shutdown_timeout=0.1)
    await runner.setup()
    await web.SockSite(runner, bound).start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{bound.getsockname()[1]}")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "5")
    monkeypatch.setattr(traces_export, "_CLOSING_SECONDS", 0.1)  # the collector shares our loop
    yield collector
    collector.answers.set()
    await runner.cleanup()


async def spans_of(collector, count):
    await until(lambda: len(collector.spans) >= count)
    assert len(collector.spans) == count
    return collector.spans


@pytest.mark.parametrize("with_words", [False, True])
async def test_a_judge_has_a_span_and_a_stop_is_on_the_turn(
    collector, start, upstream, tmp_path, monkeypatch, with_words
):
    monkeypatch.setenv(traces.CAPTURE, str(with_words).lower())
    (tmp_path / "guards.toml").write_text(AGREED + 'model = "judge"')
    proxy = await start("log_content = true", guards=tmp_path / "guards.toml")
    no = reply("private\nVERDICT: NO", usage={"input_tokens": 31})
    upstream.will(reply(refund("private")), no, reply("Shall I?"))
    await post(proxy.url, request("Refund it.", tools=TOOLS))
    turn, first, judge, second = await spans_of(collector, 4)
    assert (judge.name, judge.parent_span_id) == ("chat judge", turn.span_id)
    assert first.end_time_unix_nano <= judge.start_time_unix_nano < second.start_time_unix_nano
    assert attributes(judge)["gen_ai.usage.input_tokens"] == 31
    stops = [attributes(turn)[f"think_proxy.stops.{key}"] for key in ("guard", "outcome", "next")]
    assert stops == [["agreed"], ["stopped"], ["dropped"]]
    assert (b"private" in collector.bodies) == with_words


HOOKED = """
give_up = "Let me pass you on."
hand_over = {{ tool = "lookup", input = {{ reason = "stopped" }} }}

[[guard]]
name = "ledger"
tools = ["refund_*"]
hook = "{url}/hook"
say = "Not now."

[[guard]]
name = "no-false-refund"
on = "reply"
require = "!reply.contains('refunded')"
say = "No refund was made."
"""


async def test_a_hook_a_reply_check_and_a_hand_over_show_in_spans_metrics_and_stats(
    collector, start, upstream, tmp_path
):
    (tmp_path / "guards.toml").write_text(HOOKED.format(url=upstream.url))
    proxy = await start(guards=tmp_path / "guards.toml", observer=(metrics := Metrics()))
    hook_fails = Raw(b"", status=500)
    upstream.will(reply(refund()), hook_fails)
    upstream.model = lambda _: reply("I have refunded it.")
    await post(proxy.url, request("Refund it.", tools=TOOLS))
    [line] = proxy.log("turn")
    lies = line["rounds"] - 1

    turn = attributes((await spans_of(collector, 1 + line["rounds"]))[0])
    assert turn["think_proxy.stops.tool"] == ["refund_order"] + ["(reply)"] * lies
    assert turn["think_proxy.handed_over"] is True

    exported = metrics.render().decode()
    for series in (
        'hand_overs_total{route="default"} 1.0',
        'guard_undecided_total{guard="ledger",route="default"} 1.0',
        f'guard_checks_total{{guard="no-false-refund",outcome="stopped",route="default"}} {lies}.0',
    ):
        assert f"think_proxy_{series}" in exported

    stats = stats_of(proxy.state_dir)
    counts = [(row["name"], row["stopped"], row["undecided"]) for row in stats["guards"]]
    assert counts == [("ledger", 1, 1), ("no-false-refund", lies, 0)] and lies > 1
    assert stats["total"]["turns_handed_over"] == 1
    assert stats["total"]["known_thinking_dollars"] == 0 < stats["total"]["known_dollars"]
    assert "handed over by a call to the app: 1." in " ".join(as_text(stats, 200))


async def test_rounds_and_thoughts_stand_under_the_callers_span(collector, start, upstream, stream):
    proxy = await start("log_content = true")
    counts = {"input_tokens": 7, "output_tokens": 5, "cache_read_input_tokens": 100}
    counts |= {"cache_creation_input_tokens": 20}
    upstream.will(reply(think("private"), usage=counts), reply("private"))
    body = request("private", stream=stream, metadata={"user_id": "private"})
    answer = await post(proxy.url, body, UNDER_APP | {"x-think-conversation": "trip"})
    turn, first, thought, second = spans = await spans_of(collector, 4)
    names = ["invoke_agent think-proxy", f"chat {MODEL}", "execute_tool think", f"chat {MODEL}"]
    assert [span.name for span in spans] == names
    assert {span.trace_id.hex() for span in spans} == {TRACE, proxy.log("turn")[0]["trace_id"]}
    assert turn.parent_span_id.hex() == APP_SPAN and collector.services == {"think-proxy"}
    assert {span.parent_span_id for span in (first, thought, second)} == {turn.span_id}
    assert turn.start_time_unix_nano < first.start_time_unix_nano < second.start_time_unix_nano
    assert attributes(first).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "anthropic"),
        ("gen_ai.usage.input_tokens", 127),
        ("gen_ai.usage.output_tokens", 5),
        ("gen_ai.usage.cache_read.input_tokens", 100),
        ("gen_ai.usage.cache_write.input_tokens", 20),
        ("think_proxy.hidden", True),
    }
    parents = [sent.headers["traceparent"] for sent in upstream.received]
    assert parents == [f"00-{TRACE}-{span.span_id.hex()}-01" for span in (first, second)]
    assert first.end_time_unix_nano == thought.start_time_unix_nano < turn.end_time_unix_nano
    assert attributes(first)["gen_ai.response.id"] == answer.message()["id"]
    assert attributes(second)["gen_ai.response.id"] != answer.message()["id"]
    assert attributes(second)["gen_ai.response.model"] == MODEL
    assert attributes(turn)["gen_ai.conversation.id"] == "trip"
    assert not any("usage" in key for key in attributes(turn))
    assert b"private" not in collector.bodies


async def test_words_go_out_when_asked_for_as_the_log_has_them(
    collector, start, upstream, monkeypatch
):
    monkeypatch.setenv(traces.CAPTURE, "true")
    proxy = await start("log_content = true\nredact = ['\\d{16}']")
    upstream.will(reply(think(f"card 4111111111111111, {KEY}")), reply("Half \ud83d"))
    await post(proxy.url, request("Mine is 4111111111111111"))
    turn, _, thought, _ = map(attributes, await spans_of(collector, 4))
    arguments = json.loads(thought["gen_ai.tool.call.arguments"])
    assert arguments == {"thought": "card [redacted], [credential]"}
    assert json.loads(turn["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Mine is [redacted]"}]}
    ]
    assert turn["output.value"] == "Half \ufffd"
    assert "gen_ai.conversation.id" not in turn  # its name is a digest
    assert b"4111111111111111" not in collector.bodies and KEY.encode() not in collector.bodies


async def test_a_trace_never_holds_more_than_the_log(collector, start, upstream, monkeypatch):
    monkeypatch.setenv(traces.CAPTURE, "true")
    proxy = await start("log_thoughts = false")
    upstream.will(reply(thinking("private"), "private"))
    await post(proxy.url, request("private"), {"x-think": "native"})
    assert (await spans_of(collector, 3))[-1].name == "execute_tool thinking"
    assert b"private" not in collector.bodies


async def test_a_failure_is_marked_and_a_bad_traceparent_starts_a_trace(collector, start, upstream):
    proxy = await start()
    upstream.will(error(400, "invalid_request_error", "you said private"))
    await post(proxy.url, request("Hi"), {"traceparent": "nonsense", "tracestate": "=="})
    for span in await spans_of(collector, 2):
        assert span.status.code == span.status.STATUS_CODE_ERROR
        assert attributes(span)["error.type"] == "invalid_request_error"
    assert not collector.spans[0].parent_span_id and b"private" not in collector.bodies


async def test_a_trace_that_the_caller_does_not_sample_is_not_sent(collector, start, upstream):
    proxy = await start()
    upstream.model = lambda _: reply("Hi.")
    await post(proxy.url, request("Hi"), {"traceparent": f"00-{TRACE}-{APP_SPAN}-00"})
    await post(proxy.url, request("Hi"))
    turn, _ = await spans_of(collector, 2)
    assert [line["trace_id"] for line in proxy.log("turn")] == [None, turn.trace_id.hex()]


@pytest.mark.parametrize("case", ["tracing off", "not sampled", "relayed", "a count"])
async def test_the_callers_trace_headers_pass_unchanged(
    collector, start, upstream, monkeypatch, case
):
    if case == "tracing off":
        monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    if case == "not sampled":
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    proxy = await start()
    upstream.model = lambda _: reply("Hi.")
    headers = UNDER_APP | {"tracestate": "app=1"}
    body = {"messages": "not understood"} if case == "relayed" else request("Hi")
    path = "/v1/messages" + "/count_tokens" * (case == "a count")
    await post(proxy.url, body, headers, path)
    assert {name: upstream.received[0].headers[name] for name in headers} == headers


@pytest.mark.parametrize(("config", "state"), [("", "a=[credential],b=1"), ("redact = ['1']", "")])
async def test_the_callers_trace_state_is_clean_in_spans(collector, start, upstream, config, state):
    proxy = await start(config)
    upstream.will(reply("Hi."))
    await post(proxy.url, request("Hi"), UNDER_APP | {"tracestate": f"a={KEY},b=1"})
    assert {span.trace_state for span in await spans_of(collector, 2)} == {state}
    assert upstream.received[0].headers["tracestate"] == f"a={KEY},b=1"


async def test_a_large_batch_is_sent_in_pieces(collector, start, upstream, monkeypatch):
    monkeypatch.setenv(traces.CAPTURE, "true")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "60000")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "6")
    monkeypatch.setattr(traces_export, "_MOST_CHARACTERS", 10_000)
    proxy = await start("log_content = true")
    upstream.model = lambda _: reply("Hi.")
    for _ in range(3):
        await post(proxy.url, request("x" * 6000))
    await spans_of(collector, 6)
    assert 12_000 < collector.largest < 20_000


async def test_a_collector_that_hangs_costs_no_turn(collector, upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "4")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "2")
    collector.answers.clear()
    upstream.model = lambda _: reply("Hi.")
    async with embedded(upstream.url, tmp_path) as proxy:
        await post(proxy.url, request("Hi"))
        await until(lambda: collector.bodies)
        answers = [await post(proxy.url, request("Hi")) for _ in range(10)]
    assert all(each.status == 200 and "x-think-note" not in each.headers for each in answers)
    assert not collector.spans and len(proxy.reports) == 1


@pytest.mark.parametrize(
    ("variable", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_TRACES_EXPORTER", "zipkin", "zipkin"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "gRPC"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "not valid"),
    ],
)
async def test_the_standard_variables_can_turn_it_off(
    collector, monkeypatch, variable, value, warning
):
    monkeypatch.setenv(variable, value)
    warnings = []
    assert traces.listeners(warnings.append) == []
    assert warning in warnings[0] if warning else not warnings


async def test_naming_the_exporter_is_enough_and_json_gets_a_warning(monkeypatch):
    monkeypatch.setattr(traces_export, "Traces", lambda *_: "on")  # so that nothing is sent
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    warnings = []
    assert traces.listeners(warnings.append) == ["on"] and not warnings
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    assert traces.listeners(warnings.append) == ["on"] and "http/json" in warnings[0]


async def test_without_the_extra_it_says_what_to_install(collector, monkeypatch):
    monkeypatch.setitem(sys.modules, "proxy.telemetry.traces_export", None)
    warnings = []
    assert traces.listeners(warnings.append) == [] and "`otel` extra" in warnings[0]


def test_with_no_endpoint_nothing_is_imported():
    code = (
        "import sys, proxy.cli.serve, proxy.telemetry.traces as traces;"
        "print(traces.listeners(print), [m for m in sys.modules if 'opentelemetry' in m])"
    )
    shown = subprocess.check_output([sys.executable, "-c", code], env=clean_environment())
    assert shown == b"[] []\n"

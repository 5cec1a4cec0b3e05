"""A real Phoenix server shows a turn under the app's span. Run it with `make test-phoenix`."""

import asyncio
import json
import os
import socket
import subprocess
from contextlib import suppress

import aiohttp
import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy.telemetry.traces import CAPTURE
from tests.support.chat import MODEL, post, request
from tests.support.proxies import clean_environment, served, until
from tests.support.replies import reply, think

READY = "Uvicorn running on"
THOUGHT = "Insured, and the reason is covered. Next: ask for a yes."


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


async def fetch(url, ready, seconds):
    async with asyncio.timeout(seconds), aiohttp.ClientSession() as http:
        while True:
            with suppress(aiohttp.ClientError):
                async with http.get(url, raise_for_status=True) as response:
                    if ready(text := await response.text()):
                        return text
            await asyncio.sleep(0.5)


@pytest.fixture
async def phoenix(tmp_path):
    env = clean_environment(
        PYTHONUNBUFFERED="1",
        HOME=str(tmp_path),
        PHOENIX_WORKING_DIR=str(tmp_path / "phoenix"),
        PHOENIX_HOST="127.0.0.1",
        PHOENIX_PORT=free_port(),
        PHOENIX_GRPC_PORT=free_port(),
        PHOENIX_TELEMETRY_ENABLED="false",
        PHOENIX_ALLOW_EXTERNAL_RESOURCES="false",
        PHOENIX_DISABLE_AGENT_ASSISTANT="true",
        PHOENIX_ENABLE_MCP_SERVER="false",
        AWS_EC2_METADATA_DISABLED="true",
    )
    url, command = f"http://127.0.0.1:{env['PHOENIX_PORT']}", [os.environ["PHOENIX"], "serve"]
    printed = tmp_path / "phoenix.txt"
    with (
        printed.open("w") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as server,
    ):
        try:
            await until(lambda: server.poll() is not None or READY in printed.read_text(), 400)
            assert server.poll() is None, printed.read_text()
            yield url
        finally:
            server.terminate()


async def test_phoenix_shows_rounds_and_thoughts_under_the_apps_span(phoenix, upstream, tmp_path):
    app = TracerProvider()
    app.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{phoenix}/v1/traces")))
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": phoenix, CAPTURE: "true"}
    counts = {"input_tokens": 100, "output_tokens": 20, "cache_creation_input_tokens": 900}
    upstream.will(reply(think(THOUGHT), usage=counts), reply("Shall I cancel it?", usage=counts))
    async with served(upstream.url, tmp_path / "state", "--log-content", env=env) as proxy:
        with app.get_tracer("app").start_as_current_span("answer the customer"):
            TraceContextTextMapPropagator().inject(headers := {})
            await post(proxy.url, request("Cancel HX92LM: I broke my ankle."), headers)

    url = f"{phoenix}/v1/projects/default/spans"
    spans = json.loads(await fetch(url, lambda got: len(json.loads(got)["data"]) == 5, 120))["data"]
    own, turn, first, thought, second = sorted(spans, key=lambda span: span["start_time"])
    assert own["name"] == "answer the customer"
    assert own["context"]["trace_id"] == proxy.log("turn")[0]["trace_id"]
    assert (turn["span_kind"], turn["parent_id"]) == ("AGENT", own["context"]["span_id"])
    assert {span["parent_id"] for span in (first, thought, second)} == {turn["context"]["span_id"]}
    for round_ in (first, second):
        assert (round_["name"], round_["span_kind"]) == (f"chat {MODEL}", "LLM")
        assert round_["attributes"]["llm.token_count.prompt"] == 1000
        assert round_["attributes"]["llm.token_count.prompt_details.cache_write"] == 900
    assert thought["span_kind"] == "TOOL"
    assert THOUGHT in thought["attributes"]["input.value"]
    assert "HX92LM" in turn["attributes"]["input.value"]
    assert "Shall I cancel it?" in turn["attributes"]["output.value"]

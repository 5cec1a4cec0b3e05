"""Send each turn's spans with the OpenTelemetry SDK.

The SDK queues them and sends them from a thread of its own. When the queue is full it drops spans,
so a dead or slow collector holds up no turn.
"""

import logging
import os
import threading
import time
from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy.engine.events import FaultEvent, Listener, ThoughtEvent, TurnEvent
from proxy.telemetry.traces_spans import Span, child_spans, turn_span
from proxy.telemetry.warnings import Warnings

_CLOSING_SECONDS = 2


class Traces(Listener):
    """`with_words` puts the thoughts and content that the log gets in the spans too."""

    def __init__(self, with_words: bool, warn: Callable[[str], None]) -> None:
        self._with_words = with_words
        self._thoughts: dict[str | None, list[ThoughtEvent]] = {}
        sdk_log = logging.getLogger("opentelemetry")
        sdk_log.handlers, sdk_log.propagate = [_SdkWarnings(warn)], False
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("think-proxy")

    def thought(self, event: ThoughtEvent) -> None:
        self._thoughts.setdefault(event.about.id, []).append(event)

    def turn(self, event: TurnEvent) -> None:
        about = event.about
        thoughts = self._thoughts.pop(about.id, [])
        headers = {"traceparent": about.traceparent or "", "tracestate": about.tracestate or ""}
        caller = TraceContextTextMapPropagator().extract(headers, Context())
        epoch = time.time() - time.monotonic()
        turn = self._record(turn_span(event, self._with_words), caller, epoch)
        ids = turn.get_span_context()
        if not ids.trace_flags.sampled:
            return
        event.trace_id = trace.format_trace_id(ids.trace_id)
        parent = trace.set_span_in_context(turn, caller)
        for span in child_spans(event, thoughts, self._with_words):
            self._record(span, parent, epoch)

    def close(self) -> None:
        """The SDK would wait half a minute for a collector that does not answer."""
        sending = threading.Thread(target=self._provider.shutdown, daemon=True)
        sending.start()
        sending.join(_CLOSING_SECONDS)

    def _record(self, span: Span, parent: Context, epoch: float) -> trace.Span:
        kind, began = trace.SpanKind[span.kind.upper()], int((epoch + span.began) * 1e9)
        made = self._tracer.start_span(span.name, parent, kind, span.attributes, start_time=began)
        if span.error is not None:
            made.set_status(trace.StatusCode.ERROR, span.error)
        made.end(int((epoch + span.ended) * 1e9))
        return made


class _SdkWarnings(logging.Handler):
    """The SDK logs each failed try. The operator hears of one a minute."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._warnings = Warnings(warn)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "opentelemetry.trace.span":  # that one quotes a caller's bad header
            self._warnings.fault(FaultEvent("traces", f"traces: {record.getMessage()}"))


def _resource() -> Resource:
    named = os.environ.get("OTEL_SERVICE_NAME") or (
        f"{SERVICE_NAME}=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    )
    return Resource.create({} if named else {SERVICE_NAME: "think-proxy"})

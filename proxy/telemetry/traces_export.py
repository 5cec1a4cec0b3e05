"""Send each turn's spans with the OpenTelemetry SDK.

A span is opened, empty, when its turn or round begins, so that the upstream can be told its id. It
is filled in from the turn's clean entry. The SDK then queues it and sends it from a thread of its
own. When the queue is full it drops spans, so a dead or slow collector holds up no turn.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace import SpanKind
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy.core.turn.entry import ThoughtEntry, TurnEntry
from proxy.engine.outbox import Fault, Tracer
from proxy.telemetry.traces_spans import TURN, Span, judge_span, round_span, thought_span, turn_span
from proxy.telemetry.warnings import Warnings

_CLOSING_SECONDS = 2
#: About the most text in one request to the collector.
_MOST_CHARACTERS = 1 << 20
_HEADERS = TraceContextTextMapPropagator()


@dataclass(slots=True)
class _OpenTurn:
    span: trace.Span
    #: Each round's span, and when it began, in nanoseconds since the epoch.
    rounds: list[tuple[trace.Span, int]] = field(default_factory=list)
    thoughts: list[ThoughtEntry] = field(default_factory=list)

    @property
    def as_parent(self) -> Context:
        return trace.set_span_in_context(self.span, Context())


class Traces(Tracer):
    """`with_words` puts the thoughts and content that the log gets in the spans too."""

    def __init__(self, with_words: bool, warn: Callable[[str], None]) -> None:
        self._with_words = with_words
        #: The sampled turns whose entries have not come yet.
        self._open: dict[str, _OpenTurn] = {}
        sdk_log = logging.getLogger("opentelemetry")
        sdk_log.handlers, sdk_log.propagate = [_SdkWarnings(warn)], False
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_ExporterInPieces()))
        self._tracer = self._provider.get_tracer("think-proxy")

    def begin_turn(self, turn_id: str, traceparent: str, tracestate: str) -> str | None:
        caller = _HEADERS.extract({"traceparent": traceparent, "tracestate": tracestate}, Context())
        span = self._tracer.start_span(TURN, caller, SpanKind.SERVER)
        ids = span.get_span_context()
        if not ids.trace_flags.sampled:
            return None
        self._open[turn_id] = _OpenTurn(span)
        return trace.format_trace_id(ids.trace_id)

    def begin_round(self, turn_id: str) -> str | None:
        if not (turn := self._open.get(turn_id)):
            return None
        began = time.time_ns()
        span = self._tracer.start_span("chat", turn.as_parent, SpanKind.CLIENT, start_time=began)
        turn.rounds.append((span, began))
        headers: dict[str, str] = {}
        _HEADERS.inject(headers, trace.set_span_in_context(span, Context()))
        return headers.get("traceparent")

    def forget_turn(self, turn_id: str) -> None:
        self._open.pop(turn_id, None)

    def thought(self, entry: ThoughtEntry) -> None:
        if turn := self._open.get(entry.id):
            turn.thoughts.append(entry)

    def turn(self, entry: TurnEntry) -> None:
        if not (turn := self._open.pop(entry.id, None)):
            return
        _end(turn.span, turn_span(entry, self._with_words), int(entry.ts.timestamp() * 1e9))
        for number, (span, began) in enumerate(turn.rounds, 1):
            detail = entry.round_details[number - 1]
            ended = began + int(detail.ms * 1e6)
            _end(span, round_span(entry, number, detail), ended)
            for thought in turn.thoughts:
                if thought.round == number:
                    told = thought_span(thought, self._with_words)
                    span = self._tracer.start_span(told.name, turn.as_parent, start_time=ended)
                    _end(span, told, ended)
            for check in entry.guards:
                if check.judge and check.round == number:  # all are asked as their round ends
                    told = judge_span(entry, check, self._with_words)
                    span = self._tracer.start_span(
                        told.name, turn.as_parent, SpanKind.CLIENT, start_time=ended
                    )
                    _end(span, told, ended + int(check.judge.ms * 1e6))

    def close(self) -> None:
        """The SDK would wait half a minute for a collector that does not answer."""
        sending = threading.Thread(target=self._provider.shutdown, daemon=True)
        sending.start()
        sending.join(_CLOSING_SECONDS)


def _end(span: trace.Span, told: Span, when: int) -> None:
    span.update_name(told.name)
    span.set_attributes(told.attributes)
    if told.error is not None:
        span.set_status(trace.StatusCode.ERROR, told.error)
    span.end(when)


class _ExporterInPieces(OTLPSpanExporter):
    """The SDK batches by count, and spans with content are large.

    Encoding a request holds up every other thread, and collectors refuse a large one.
    """

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        for piece in _pieces(spans):
            if super().export(piece) is SpanExportResult.FAILURE:
                return SpanExportResult.FAILURE  # each other piece would wait as long to fail
        return SpanExportResult.SUCCESS


def _pieces(spans: Sequence[ReadableSpan]) -> Iterator[list[ReadableSpan]]:
    piece, size = [], 0
    for span in spans:
        piece.append(span)
        size += sum(len(each) for each in (span.attributes or {}).values() if isinstance(each, str))
        if size >= _MOST_CHARACTERS:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


class _SdkWarnings(logging.Handler):
    """The SDK logs each failed try. The operator hears of one a minute."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._warnings = Warnings(warn)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "opentelemetry.trace.span":  # that one quotes a caller's bad header
            self._warnings.fault(Fault("traces", f"traces: {record.getMessage()}"))


def _resource() -> Resource:
    named = os.environ.get("OTEL_SERVICE_NAME") or (
        f"{SERVICE_NAME}=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    )
    return Resource.create({} if named else {SERVICE_NAME: "think-proxy"})

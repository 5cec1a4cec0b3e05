"""Decide from the standard `OTEL_*` variables whether to export traces.

The OpenTelemetry SDK is imported only if they ask for it.
"""

import os
from collections.abc import Callable

from proxy import extras
from proxy.engine.outbox import Listener

#: The variable by which OpenTelemetry's GenAI instrumentations are told to record what was said.
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def listeners(warn: Callable[[str], None]) -> list[Listener]:
    """The listener that exports traces, or none."""
    if _setting("OTEL_SDK_DISABLED") == "true":
        return []
    # Either variable turns traces on. With no endpoint, the SDK uses the standard local one.
    asked = _setting("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "")
    exporters = set(asked.replace(",", " ").split())
    if others := ", ".join(sorted(exporters - {"otlp", "none"})):
        warn(f"no traces are sent to {others}: OTEL_TRACES_EXPORTER can only be otlp or none.")
    if "otlp" not in exporters:
        return []
    protocol = _otlp("PROTOCOL")
    if protocol == "grpc":
        warn(
            "no traces are sent: gRPC is not supported. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
            " to http/protobuf, and OTEL_EXPORTER_OTLP_TRACES_ENDPOINT to the collector's HTTP URL."
        )
        return []
    if protocol not in ("", "http/protobuf"):
        warn(f"traces are sent as http/protobuf, because {protocol} is not supported.")
    with_words = _setting(CAPTURE) in ("true", "span_only", "span_and_event")
    try:
        from proxy.telemetry.traces_export import Traces

        return [Traces(with_words, warn)]
    except ImportError:
        warn(f"no traces are sent: they need the `otel` extra. {extras.hint('otel')}")
    except (ValueError, OSError, RuntimeError) as error:
        warn(f"no traces are sent: an OTEL_* variable is not valid: {error}")
    return []


def _otlp(name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()

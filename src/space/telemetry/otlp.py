"""Sends spans to a collector, from the SDK's own thread, so that no request waits for one."""

import _thread
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from uuid import uuid4

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from space import __version__
from space.model.errors import HostError
from space.telemetry import tracing
from space.telemetry.redaction import redacted

_FLUSH_TIMEOUT_S = 0.5


class Spans:
    def __init__(self, service: str) -> None:
        with configuring():
            self._provider = TracerProvider(resource=resource_of(service), shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        tracing.record_with(partial(_Recording, self._provider.get_tracer("space", __version__)))

    def flush(self) -> None:
        """Flushes with a timeout, which the SDK ignores. Unlike a Thread, `_thread` is safe in a handler."""
        (unfinished := _thread.allocate_lock()).acquire()

        def flush() -> None:
            self._provider.force_flush()
            unfinished.release()

        _thread.start_new_thread(flush, ())
        unfinished.acquire(timeout=_FLUSH_TIMEOUT_S)


class _Recording:
    def __init__(self, tracer: trace.Tracer, name: str, kind: tracing.Kind, parent: str | None) -> None:
        context = Context()
        if parent:
            trace_id, span_id, flags = (int(part, 16) for part in parent.split("-")[1:])
            parent_context = trace.SpanContext(trace_id, span_id, kind != "client", trace.TraceFlags(flags))
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent_context), context)
        self._span = tracer.start_span(name, context, trace.SpanKind[kind.upper()])
        own = self._span.get_span_context()
        self.traceparent = f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}"

    def end(self, span: tracing.Span) -> None:
        if self._span.is_recording():
            self._span.update_name(span.name)
            ids = {f"space.{name}": redacted(value) for name, value in span.ids.items()}
            self._span.set_attributes({**ids, **span.attributes})
            if span.failure:
                self._span.set_attribute("error.type", span.failure)
                self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


@cache
def resource_of(service: str) -> Resource:
    ours = {
        "service.name": f"space-{service}",
        "service.version": __version__,
        "service.instance.id": str(uuid4()),
        "host.name": socket.gethostname(),
    }
    return Resource.create({**ours, **OTELResourceDetector().detect().attributes})


@contextmanager
def configuring() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise HostError(f"one of the OTEL_* variables cannot be used: {error}") from None

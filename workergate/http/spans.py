"""This module exports a request's steps as OpenTelemetry spans.

The SDK reads the OTEL_* variables itself, and exports from a thread.
"""

from aiohttp import web
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import (
    INVALID_SPAN,
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from yarl import URL

from workergate import __version__
from workergate.http.tracing import TraceContext

_W3C = TraceContextTextMapPropagator()


class Exporter:
    def __init__(self, service: str) -> None:
        ours = Resource.create({SERVICE_NAME: f"workergate-{service}"})
        resource = ours.merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = provider.get_tracer("workergate", __version__)
        self.flush = provider.shutdown

    def trace(self, request_id: str, context: dict[str, str]) -> TraceContext:
        return _ExportedTrace(request_id, context, self._tracer)


class _ExportedTrace(TraceContext):
    __slots__ = ("_request_span", "_step_span", "_tracer")

    def __init__(self, request_id: str, context: dict[str, str], tracer: Tracer) -> None:
        super().__init__(request_id, context)
        self._tracer = tracer
        self._request_span: Span = INVALID_SPAN
        self._step_span: Span = INVALID_SPAN

    def header_lines(self) -> bytes:
        _W3C.inject(self._context, set_span_in_context(self._step_span))
        return super().header_lines()

    def begin(self, name: str, route: str, request: web.BaseRequest) -> None:
        attributes = {
            "http.request.method": request.method,
            "http.route": route,
            "url.path": request.path,
            "url.scheme": request.scheme,
        }
        parent = _W3C.extract(self._context)
        self._request_span = self._tracer.start_span(name, parent, SpanKind.SERVER, attributes)
        if self.request_id:
            self.set_attribute("request_id", self.request_id)

    def step(self, name: str, server_url: str = "", path: str = "") -> None:
        self._step_span.end()
        kind = SpanKind.CLIENT if server_url else SpanKind.INTERNAL
        self._step_span = self._tracer.start_span(
            name, set_span_in_context(self._request_span), kind
        )
        if server_url:
            server = URL(server_url)
            self._step_span.set_attributes(
                {
                    "http.request.method": "POST",
                    "server.address": server.host or "",
                    "server.port": server.port or 0,
                    "url.full": server_url + path,
                }
            )

    def set_attribute(self, name: str, value: str | int) -> None:
        self._request_span.set_attribute(f"workergate.{name}", value)

    def record_status(self, status: int) -> None:
        self._request_span.set_attribute("http.response.status_code", status)
        if status >= 500:
            self.record_failure()

    def record_failure(self) -> None:
        self._request_span.set_status(StatusCode.ERROR)

    def end(self) -> None:
        self._step_span.end()
        self._request_span.end()

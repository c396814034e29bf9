"""A request's id and trace context follow it from the gateway to the engine.

A client's tracing headers are passed on only if they are well formed.
"""

import asyncio
import contextlib
import logging
import os
import random
import re
from collections.abc import Callable

from aiohttp import web

from workergate.http.w3c_trace import read_trace_context
from workergate.runtime.threads import in_thread

log = logging.getLogger(__name__)

REQUEST_ID_HEADER = "X-Request-Id"

_is_request_id = re.compile(r"[\w.:=/+@-]{1,128}", re.ASCII).fullmatch
_FLUSH_TIMEOUT_S = 1


class TraceContext:
    """This passes a request's tracing headers on. Only its subclass in `spans` records spans."""

    __slots__ = ("_context", "request_id")

    def __init__(self, request_id: str, context: dict[str, str]) -> None:
        self.request_id = request_id
        self._context = context

    def header_lines(self) -> bytes:
        """Encode the tracing headers for the next server."""
        lines = f"{REQUEST_ID_HEADER}: {self.request_id}\r\n" if self.request_id else ""
        for name, value in self._context.items():
            lines += f"{name}: {value}\r\n"
        return lines.encode()

    def begin(self, name: str, route: str, request: web.BaseRequest) -> None:
        """Start the request's span. Authenticate first, or anyone could flood the collector."""

    def step(self, name: str, server_url: str = "", path: str = "") -> None:
        """End the previous step and start this one. With `server_url`, it is a POST there."""

    def set_attribute(self, name: str, value: str | int) -> None: ...

    def record_status(self, status: int) -> None: ...

    def record_failure(self) -> None: ...

    def end(self) -> None: ...


NO_TRACE = TraceContext("", {})


class Tracing:
    """This makes each request's TraceContext, which exports spans if OTEL_* asks for that."""

    def __init__(self, service: str) -> None:
        self._new_exported_trace: Callable[[str, dict[str, str]], TraceContext] | None = None
        self._flush: Callable[[], None] | None = None
        if not _export_is_wanted():
            return
        try:
            from workergate.http.spans import Exporter
        except ImportError:
            log.warning("no spans are exported, because workergate[otel] is not installed")
            return
        try:
            exporter = Exporter(service)
        except ValueError as error:
            log.warning("no spans are exported, because an OTEL_ variable is wrong: %s", error)
            return
        self._new_exported_trace, self._flush = exporter.trace, exporter.flush

    def of(self, request: web.BaseRequest, *, make_id: bool = False) -> TraceContext:
        """Return the request's trace context. With `make_id`, a request without an id gets one."""
        headers = request.headers
        request_id = headers.get(REQUEST_ID_HEADER)
        if not (request_id and _is_request_id(request_id)):
            request_id = f"{random.getrandbits(128):032x}" if make_id else ""
        context = {}
        if parents := headers.getall("traceparent", None):
            context = read_trace_context(parents, headers.getall("tracestate", []))
        if self._new_exported_trace:
            return self._new_exported_trace(request_id, context)
        return TraceContext(request_id, context) if request_id or context else NO_TRACE

    async def flush(self) -> None:
        """Export the last spans, with a timeout so that a dead collector cannot delay the exit."""
        if self._flush:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(in_thread(self._flush), _FLUSH_TIMEOUT_S)


def _export_is_wanted() -> bool:
    def read(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    has_endpoint = read("EXPORTER_OTLP_TRACES_ENDPOINT") or read("EXPORTER_OTLP_ENDPOINT")
    exporters = read("TRACES_EXPORTER") or ("otlp" if has_endpoint else "")
    if "otlp" not in exporters or read("SDK_DISABLED") == "true":
        return False
    protocol = read("EXPORTER_OTLP_TRACES_PROTOCOL") or read("EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        log.warning("no spans are exported: set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf")
        return False
    return True

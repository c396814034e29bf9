"""Following one request through a real router and worker. The OTLP receiver is a stand-in."""

import json
import re

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.router import API_KEY, AUTHORIZED
from tests.support.server import StandInServer
from tests.support.waiting import until

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
FOLLOWED = {"X-Request-Id": "team-a-1", "traceparent": f"00-{TRACE}-{CALLER}-01"}


class Receiver(StandInServer):
    def __init__(self):
        super().__init__()
        self.spans = {}

    def routes(self):
        return [web.post("/v1/traces", self._export)]

    async def _export(self, request):
        for batch in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            self.spans |= {s.span_id.hex(): s for scope in batch.scope_spans for s in scope.spans}
        return web.Response(content_type="application/x-protobuf")

    def lineage(self, span_id):
        span = self.spans.get(span_id)
        return [*self.lineage(span.parent_span_id.hex()), span.name] if span else [span_id]


async def send(worker, headers):
    url = f"{worker.router_url}/v1/completions"
    async with worker.http.post(url, json={}, headers=AUTHORIZED | headers) as reply:
        assert reply.status == 200
        return reply.headers.getall("X-Request-Id")


async def test_the_id_and_the_trace_reach_the_engine_and_every_log(start_bundle, engine):
    worker = await start_bundle(LOG_LEVEL="debug", LOG_FORMAT="json")

    assert await send(worker, FOLLOWED | {"Cookie": "mine"}) == ["team-a-1"]

    assert {name: engine.calls[-1].headers[name] for name in FOLLOWED} == FOLLOWED
    assert not re.search(f"mine|{API_KEY}|Workergate", str(engine.calls[-1].headers))

    def services():
        lines = [line for line in worker.output().splitlines() if '"team-a-1"' in line]
        return {json.loads(line)["service"] for line in lines}

    await until(lambda: services() == {"router", "proxy"})


@pytest.mark.parametrize("given", [None, "two words", "x" * 200, "é"])
async def test_an_id_is_made_in_place_of_a_missing_or_odd_one(router, join, given):
    worker = await join()

    async with router.post({}, headers={"X-Request-Id": given} if given else {}) as reply:
        made = reply.headers["X-Request-Id"]

    assert re.fullmatch("[0-9a-f]{32}", made)
    assert worker.headers[0]["X-Request-Id"] == made


async def test_spans_form_one_trace_from_the_caller_to_the_engine(start_bundle, engine):
    async with Receiver() as receiver:
        exporting = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": 100}
        worker = await start_bundle(**exporting)
        await send(worker, FOLLOWED)
        await until(lambda: len(receiver.spans) == 6)

    _, trace, engines_parent, _ = engine.calls[-1].headers["traceparent"].split("-")
    assert receiver.lineage(engines_parent) == [CALLER, "gateway", "call", "worker", "engine"]
    assert {span.trace_id.hex() for span in receiver.spans.values()} == {trace} == {TRACE}
    assert [span.name for span in receiver.spans.values()].count("queue") == 2
    keys = {span.name: {each.key for each in span.attributes} for span in receiver.spans.values()}
    assert keys["gateway"] & keys["worker"] >= {"http.request.method", "url.path", "url.scheme"}
    assert keys["call"] & keys["engine"] >= {"http.request.method", "server.address", "url.full"}
    assert await send(worker, FOLLOWED) == ["team-a-1"]  # with the receiver gone

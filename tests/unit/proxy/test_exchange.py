"""An exchange needs no client's socket."""

import json

from tests.support.engine import StandInEngine
from tests.support.profiles import prepare, routes_of
from workergate.bus.events import Outcome
from workergate.http.upstream import Upstream
from workergate.payloads.reply_stats import ReplyStats
from workergate_proxy.backends.control import EngineControlClient
from workergate_proxy.backends.exchange import Exchanges, Forwarding
from workergate_proxy.backends.hook_threads import HookThreads


class InMemory:
    request_idx, has_unsent_bytes = None, False

    def __init__(self):
        self.body = bytearray()

    async def begin_stream(self, status, _headers):
        self.status = status
        return self.body.extend

    def attach_source(self, _source):
        pass

    def detach_source(self):
        pass

    async def end_stream(self):
        self.body += b"the end"


async def test_a_stream_goes_to_any_writer_with_extra_headers_and_its_events_are_counted():
    route = routes_of(BACKEND="vllm")["/v1/completions"]
    writer, reply_stats, freed = InMemory(), ReplyStats(), []
    request = prepare(route, payload := {"prompt": "hi", "max_tokens": 4, "stream": True})
    forwarding = Forwarding("/v1/completions", b"X-Trace: 7\r\n")
    async with StandInEngine(token_s=0.02) as engine:
        upstream = Upstream(engine.url, "")
        exchanges = Exchanges(upstream, EngineControlClient(None), HookThreads(), print)
        result = await exchanges.run(
            upstream, route, request, writer, forwarding, lambda: freed.append(1), reply_stats
        )

    assert (result.outcome, writer.status, freed) == (Outcome.SERVED, 200, [1])
    assert writer.body.endswith(b"data: [DONE]\n\nthe end")
    assert (engine.calls[0].headers["X-Trace"], json.loads(engine.calls[0].body)) == ("7", payload)
    assert reply_stats.events == 6  # four tokens, the usage and the end

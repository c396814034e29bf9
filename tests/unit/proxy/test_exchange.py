"""An exchange needs no client's socket."""

import json

from tests.support.engine import StandInEngine
from tests.support.profiles import prepare, routes_of
from workergate.bus.events import Outcome
from workergate.http.upstream import Upstream
from workergate.payloads.reply_stats import ReplyStats
from workergate_proxy.engine.control import EngineControlClient
from workergate_proxy.engine.exchange import Exchanges, Onward
from workergate_proxy.engine.hook_threads import HookThreads


class InMemory:
    request_idx, has_unsent_bytes = None, False

    def __init__(self):
        self.body = bytearray()

    async def begin_stream(self, status, _headers, _source):
        self.status = status
        return self.body.extend

    def release_source(self):
        pass

    async def end_stream(self):
        self.body += b"the end"


async def test_a_stream_goes_to_any_recipient_with_extra_headers_and_is_tallied():
    route, recipient, reply_stats, freed = (
        routes_of(BACKEND="vllm")["/v1/completions"],
        InMemory(),
        ReplyStats(),
        [],
    )
    job = prepare(route, payload := {"prompt": "hi", "max_tokens": 4, "stream": True})
    async with StandInEngine(token_s=0.02) as engine:
        exchanges = Exchanges(
            Upstream(engine.url, ""), EngineControlClient(None), HookThreads(), print
        )
        ending = await exchanges.run(
            route,
            job,
            recipient,
            lambda: freed.append(1),
            Onward("/v1/completions", b"X-Trace: 7\r\n"),
            reply_stats,
        )

    assert (ending.outcome, recipient.status, freed) == (Outcome.SERVED, 200, [1])
    assert recipient.body.endswith(b"data: [DONE]\n\nthe end")
    assert (engine.calls[0].headers["X-Trace"], json.loads(engine.calls[0].body)) == ("7", payload)
    assert reply_stats.events == 6  # four tokens, the usage and the end

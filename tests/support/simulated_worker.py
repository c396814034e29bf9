"""The proxy's real metering and the real ledger before a simulated engine, on a virtual clock."""

import asyncio
import itertools
import json
import random
from typing import NamedTuple

from msgspec import msgpack

from tests.support.profiles import prepare, routes_of
from tests.support.simulated_engine import BYTES_A_TOKEN, SimulatedEngine, run_virtually
from workergate.bus.events import Kind, Outcome, decode_batch
from workergate.bus.signals import EngineMetrics, EngineState, Phase, TokenCounts
from workergate_bencher.measure.load_generator import now
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.backends.exchange import ExchangeResult
from workergate_proxy.metering.learned import Learned
from workergate_proxy.metering.meter import Meter
from workergate_reporter.accounting.ledger import Ledger

ROUTE = routes_of(BACKEND="vllm")["/v1/chat/completions"]
PICTURE = {"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}}


class Ask(NamedTuple):
    """A request, with what the engine will do for it. The first four are tokens."""

    prompt: int
    answer: int
    limit: int
    cached: int = 0
    patience_s: float | None = None  # it is a stream whose client waits so long for a token
    download_s: float = 0  # the engine first waits so long for a picture


class SimulatedWorker:
    """A mix is a function that draws the fields of an `Ask`.

    `tells` is where the engine shows its cache hits: in its "usage", its "counters" or "nowhere".
    """

    def __init__(
        self,
        slo_ttft_s=None,
        kind=SimulatedEngine,
        tells="nowhere",
        gauges=True,
        seed=1,
        first=False,
        **engine,
    ):
        self.report = report = kind(**engine).measure(gauges, costs=True, first=first)
        self.engine = kind(**engine)
        self.journal, self.ledger = Journal(1), Ledger()
        self.reported_s = 0.0  # load over score, added up
        self.workloads = []  # of the requests that were served
        self._slo_ttft_s, self._tells, self._gauges = slo_ttft_s, tells, gauges
        self._state = EngineState(
            started_at=0,
            phase=Phase.READY,
            score=report.score,
            score_is_first=report.is_first,
            costs=report.costs,
            limits=report.limits,
            curve=report.curve(),
        )
        self._counted = {"prompt": 0, "cached": 0}
        self._at_engine = 0
        self._rng = random.Random(seed)
        self.meter = Meter(self.journal, slo_ttft_s, None)
        self.meter.calibrate(self._state, 0)

    @property
    def speed(self):
        return self.meter.learned.speed

    def restart_proxy(self):
        stored = msgpack.decode(msgpack.encode(self.meter.learned), type=Learned)
        self.meter = Meter(self.journal, self._slo_ttft_s, None, stored)
        self.meter.calibrate(self._state, now())

    def run(self, story):
        async def with_reports():
            reports = asyncio.create_task(self._report_forever())
            try:
                return await story()
            finally:
                reports.cancel()
                await asyncio.wait([reports])

        return run_virtually(with_reports())

    async def offer(self, mix, utilisation, seconds, *, at_random=False):
        """For each request: its prompt, its true cost, and its wait or None if it was refused."""
        sends, end = [], now() + seconds
        while now() < end:
            ask = Ask(*mix(self._rng))
            cost = self.engine.cost_s(ask.prompt, ask.answer, ask.cached)
            sends.append((ask.prompt, cost, asyncio.create_task(self.send(*ask))))
            await asyncio.sleep(cost / utilisation * (self._rng.expovariate(1) if at_random else 1))
        return [(prompt, cost, await send) for prompt, cost, send in sends]

    async def reported_over_true(self, mix, utilisation, seconds=120, **how):
        await asyncio.sleep(2)
        before = self.reported_s
        results = await self.offer(mix, utilisation, seconds, **how)
        await asyncio.sleep(2)
        return (self.reported_s - before) / sum(cost for _, cost, _ in results)

    def estimate(self, ask):
        text = {"type": "text", "text": "word ".ljust(BYTES_A_TOKEN) * ask.prompt}
        messages = [text, PICTURE] if ask.download_s else [text["text"]]
        payload = {"messages": messages, "max_tokens": ask.limit}
        return self.meter.estimate(ROUTE, prepare(ROUTE, payload))

    async def send(self, *fields):
        ask, meter, journal, began_at = Ask(*fields), self.meter, self.journal, now()
        request_cost = self.estimate(ask)
        is_late = meter.late_by_s(request_cost, began_at) > 0 and journal.in_flight
        entry = journal.open(Kind.REQUEST, 7, request_cost.workload, began_at)
        if is_late:
            journal.close(entry, Outcome.REJECTED, 0, 0, 0)
            return None
        meter.open(request_cost, entry, began_at)
        meter.start(request_cost, began_at)
        streams = self._rng.random() < 0.7 or bool(ask.patience_s)
        request_cost.begin("text/event-stream" if streams else "application/json", [], pieces := [])

        generating = asyncio.create_task(self._generate(ask, request_cost))
        await asyncio.wait([generating], timeout=ask.patience_s)
        if ask.patience_s and not request_cost.events:
            generating.cancel()
        await asyncio.wait([generating])
        left = generating.cancelled()
        outcome = Outcome.CANCELLED if left else Outcome.SERVED
        first_at = now() if left else generating.result()
        if not left and (not streams or self._tells == "usage" or ask.download_s):
            usage = {"prompt_tokens": ask.prompt, "completion_tokens": ask.answer}
            usage |= {"cached_tokens": ask.cached} if self._tells == "usage" else {}
            pieces.append(json.dumps({"usage": usage}).encode())
        actual_work = meter.actual_work(request_cost, ExchangeResult(outcome, first_at), now())
        journal.close(entry, outcome, began_at, first_at, now()).actual_work = actual_work
        self.workloads += [] if left else [actual_work.workload]
        return first_at - began_at

    async def _generate(self, ask, request_cost):
        def count(tokens):
            request_cost.events += tokens * request_cost.streams
            if tokens < 0.1:  # the prompt has been read
                self._counted["prompt"] += ask.prompt
                self._counted["cached"] += ask.cached

        await asyncio.sleep(ask.download_s)
        self._at_engine += 1
        try:
            return await self.engine.generate(ask.prompt, ask.answer, count, ask.cached)
        finally:
            self._at_engine -= 1

    async def _report_forever(self):
        for sequence in itertools.count(1):
            await asyncio.sleep(1)
            meter, running = self.meter, self.engine.running
            if self._gauges:
                meter.on_metrics(
                    EngineMetrics(waiting=self._at_engine - running, running=running), now()
                )
            if self._tells == "counters":
                meter.on_token_counts(TokenCounts(**self._counted))
            meter.tick(now())
            batch, _ = decode_batch(msgpack.encode(self.journal.take_batch()))
            self.ledger.apply((1, sequence), batch, now())
            flow = self.ledger.begin_report(now())
            self.reported_s += (flow.new_load + flow.rejected) / meter.score
            self.ledger.acknowledge_report()

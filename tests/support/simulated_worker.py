"""The proxy's real weighing and the real ledger before a simulated engine, on a virtual clock."""

import asyncio
import itertools
import json
import random

from msgspec import msgpack

from tests.support.profiles import prepare, routes_of
from tests.support.simulated_engine import BYTES_A_TOKEN, SimulatedEngine, run_virtually
from workergate.bus.events import Kind, Outcome, decode_batch
from workergate_bencher.measure.pool import now
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.engine.exchange import Ending
from workergate_proxy.weighing.meter import Meter
from workergate_reporter.accounting.ledger import Ledger

ROUTE = routes_of(BACKEND="vllm")["/v1/completions"]


class SimulatedWorker:
    """A mix is a function that draws (prompt tokens, answer tokens, max_tokens)."""

    def __init__(self, slo_ttft_s=None, seconds=60, **engine):
        self.report = SimulatedEngine(**engine).measure(costs=True, seconds=seconds)
        self.engine = SimulatedEngine(**engine)
        self.journal, self.ledger = Journal(1), Ledger()
        self.meter = Meter(self.journal, slo_ttft_s, None)
        self.meter.calibrate(self.report.costs, self.report.limits.slots)
        self.reported_s = 0.0  # load over score, added up
        self._rng = random.Random(1)

    def run(self, story):
        async def with_reports():
            reports = asyncio.create_task(self._report_forever())
            try:
                return await story()
            finally:
                reports.cancel()
                await asyncio.wait([reports])

        return run_virtually(with_reports())

    async def offer(self, mix, utilisation, seconds, patience_s=None):
        """For each request: its prompt, its true cost, and its wait or None if it was refused."""
        sends, end = [], now() + seconds
        while now() < end:
            prompt, answer, limit = mix(self._rng)
            cost = self.engine.cost_s(prompt, answer)
            send = asyncio.create_task(self.send(prompt, answer, limit, patience_s))
            sends.append((prompt, cost, send))
            await asyncio.sleep(cost / utilisation)
        return [(prompt, cost, await send) for prompt, cost, send in sends]

    async def reported_over_true(self, mix, utilisation, seconds=120):
        await asyncio.sleep(2)
        before = self.reported_s
        results = await self.offer(mix, utilisation, seconds)
        await asyncio.sleep(2)
        return (self.reported_s - before) / sum(cost for _, cost, _ in results)

    async def send(self, prompt, answer, limit, patience_s=None):
        """With `patience_s`, it is a stream whose client waits so long for the first token."""
        meter, journal, began_at = self.meter, self.journal, now()
        payload = {"prompt": "word ".ljust(BYTES_A_TOKEN) * prompt, "max_tokens": limit}
        tab = meter.weigh(ROUTE, prepare(ROUTE, payload))
        is_late = meter.late_by_s(tab, began_at) > 0 and journal.in_flight
        entry = journal.open(Kind.REQUEST, 7, tab.workload, began_at)
        if is_late:
            journal.close(entry, Outcome.REJECTED, 0, 0, 0)
            return None
        meter.open(tab, entry, began_at)
        meter.start(tab)
        tab.streams = self._rng.random() < 0.7 or bool(patience_s)

        def count(tokens):
            tab.events += tokens * tab.streams

        generating = asyncio.create_task(self.engine.generate(prompt, answer, count))
        await asyncio.wait([generating], timeout=patience_s)
        if patience_s and not tab.events:
            generating.cancel()
        await asyncio.wait([generating])
        left = generating.cancelled()
        outcome = Outcome.CANCELLED if left else Outcome.SERVED
        first_at = now() if left else generating.result()
        if not tab.streams:
            usage = {"prompt_tokens": prompt, "completion_tokens": answer}
            tab.pieces = [json.dumps({"usage": usage}).encode()]
        meter.stop(tab, now())
        spent = meter.settle(tab, Ending(outcome, first_at), now())
        journal.close(entry, outcome, began_at, first_at, now()).spent = spent
        return first_at - began_at

    async def _report_forever(self):
        for sequence in itertools.count(1):
            await asyncio.sleep(1)
            self.meter.tick(now())
            batch, _ = decode_batch(msgpack.encode(self.journal.take_batch()))
            self.ledger.apply((1, sequence), batch, now())
            flow = self.ledger.begin_report(now())
            self.reported_s += (flow.new_load + flow.rejected) / self.meter.score
            self.ledger.acknowledge_report()

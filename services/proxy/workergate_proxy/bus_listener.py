"""The bus listener applies what the bencher and the reporter publish to the proxy's parts."""

import asyncio
import time
from typing import NoReturn

from workergate.bus.signals import BootState, EngineMetrics, EngineState, Phase, Signal, TokenCounts
from workergate_proxy.admission.probe_slot import ProbeSlot
from workergate_proxy.admission.queue import Queues
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.admission.rules import Admission
from workergate_proxy.backends.engine import EngineBackend
from workergate_proxy.metering.concurrency import ConcurrencyEstimator
from workergate_proxy.metering.meter import Meter
from workergate_proxy.metering.score_updater import ScoreUpdater
from workergate_proxy.sessions.routes import SessionRoutes

_LONGEST_HOLD_S = 5


class BusListener:
    def __init__(
        self,
        *,
        readiness: Readiness,
        admission: Admission,
        queues: Queues,
        probe_slot: ProbeSlot,
        backend: EngineBackend,
        meter: Meter,
        concurrency: ConcurrencyEstimator,
        score: ScoreUpdater,
        sessions: SessionRoutes,
    ) -> None:
        self._readiness = readiness
        self._admission = admission
        self._queues = queues
        self._probe_slot = probe_slot
        self._backend = backend
        self._meter = meter
        self._concurrency = concurrency
        self._score = score
        self._sessions = sessions

    def on_signal(self, signal: Signal) -> None:
        if isinstance(signal, EngineState):
            self._on_engine_state(signal)
        elif isinstance(signal, EngineMetrics):
            self._admission.on_metrics(signal, self._queues.at_engine, time.monotonic())
            self._meter.on_metrics(signal, time.monotonic())
            self._concurrency.on_metrics(signal, self._queues.at_engine, time.monotonic())
            self._follow_concurrency()
        elif isinstance(signal, TokenCounts):
            self._meter.on_token_counts(signal)
        elif isinstance(signal, BootState):
            self._sessions.boot_began_at = signal.began_at

    async def end_stale_holds(self) -> NoReturn:
        """Open the queues that the bencher has held, if it or Redis has gone silent since."""
        while True:
            await asyncio.sleep(1)
            self._follow_concurrency()  # it rises once the gauges are stale
            if self._queues.longest_wait_s() > _LONGEST_HOLD_S:
                self._queues.hold(False)

    def _follow_concurrency(self) -> None:
        now = time.monotonic()
        self._queues.set_engine_slots(self._concurrency.value_or_guess(now))
        self._queues.set_spare_slots(self._concurrency.for_spare_work(now))

    def _on_engine_state(self, engine: EngineState) -> None:
        self._admission.calibrate(engine.limits)
        self._meter.calibrate(engine, time.monotonic())
        self._concurrency.calibrate(engine)
        self._follow_concurrency()
        before, self._readiness.engine = self._readiness.engine, engine
        if engine.measures_further and not (before and before.measures_further):
            self._readiness.changed.set()  # The heartbeat must quicken before the load begins.
        self._probe_slot.on_request(engine.wanted_turn)
        self._queues.hold(engine.measures_further)
        self._score.update()
        for route in self._backend.routes.values():
            route.model = engine.model or route.model
            route.set_workload_mode("measured" if engine.costs else "requested")
        is_up = engine.phase in (Phase.READY, Phase.BENCHMARKING)
        if not is_up:
            self._queues.refuse_all(self._readiness.refusal)
        self._backend.exchanges.wait_for_abandoned(is_up)

"""The heartbeat tells the reporter and the bencher the proxy's state, at least once a second."""

import asyncio
import time
from collections.abc import Callable

from workergate.bus.redis_bus import RETRY_S, RedisBus
from workergate.bus.signals import ProxyState
from workergate.jobs.link import JobLink
from workergate.runtime.service import wait_for_event
from workergate.vast.extensions import Offer
from workergate_proxy.accounting.outbox import Outbox
from workergate_proxy.admission.probe_slot import ProbeSlot
from workergate_proxy.admission.queue import Queues
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.backends.engine import EngineBackend
from workergate_proxy.errors import ErrorReplies

_INTERVAL_S = 1
# While the bencher loads an idle engine, it has to learn at once that a request has come.
_INTERVAL_WHILE_MEASURING_S = 0.025


class Heartbeat:
    def __init__(
        self,
        *,
        bus: RedisBus,
        readiness: Readiness,
        queues: Queues,
        probe_slot: ProbeSlot,
        backend: EngineBackend,
        offer: Callable[[], Offer],
        outbox: Outbox,
        errors: ErrorReplies,
        jobs: JobLink,
    ) -> None:
        self._bus = bus
        self._readiness = readiness
        self._queues = queues
        self._probe_slot = probe_slot
        self._backend = backend
        self._offer = offer
        self._outbox = outbox
        self._errors = errors
        self._jobs = jobs
        self._started_at = time.time()

    async def run(self, subscribed: asyncio.Event) -> None:
        """Publish until the state says that the proxy has stopped. The process then ends."""
        await subscribed.wait()  # the bencher answers a new proxy's first heartbeat at once
        while True:
            state = self._state()
            is_published = await self._bus.publish(state)
            if is_published and state.stopped:
                return
            engine = self._readiness.engine
            is_measuring = engine and engine.measures_further
            pause_s = _INTERVAL_WHILE_MEASURING_S if is_measuring else _INTERVAL_S
            await wait_for_event(self._readiness.changed, pause_s if is_published else RETRY_S)

    def _state(self) -> ProxyState:
        readiness, queues, backend = self._readiness, self._queues, self._backend
        health = backend.check_health(is_probed=bool(self._probe_slot.granted_id))
        readiness.backend_error = health.error
        readiness.update()
        served_at = backend.exchanges.served_at
        return ProxyState(
            started_at=self._started_at,
            score=readiness.score,
            waiting_for=readiness.waiting_for,
            error=readiness.error,
            warning=health.warning,
            draining=readiness.draining,
            stopped=readiness.stopped,
            at_engine=queues.at_engine,
            waiting=queues.waiting,
            longest_wait_s=queues.longest_wait_s(),
            last_byte_at=max(queues.busy_since, backend.last_byte_at),
            served_ago_s=time.monotonic() - served_at if served_at else None,
            held_requests=self._outbox.held_requests,
            backlog_requests=self._outbox.backlog_requests,
            refusals=dict(self._errors.counts),
            offer=self._offer(),
            jobs=self._jobs.status.counts,
            deliveries=self._jobs.status.deliveries,
            given_turn=self._probe_slot.granted_id,
            file_hangs=health.file_hangs,
        )

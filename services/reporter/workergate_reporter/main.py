"""The reporter's main loop follows the event stream, and sends the last reports at a stop."""

import asyncio
import contextlib
import logging
import time
from typing import NoReturn

from workergate.bus.events import Closed, Outcome
from workergate.bus.redis_bus import REDIS_ERRORS, RETRY_S, RedisBus
from workergate.bus.signals import BootState, Signal
from workergate.bus.status import Status
from workergate.runtime.logs import LogLimiter
from workergate.runtime.service import poll_until, run_until_first_ends, stop_requested
from workergate.settings import Settings
from workergate_reporter.accounting.ledger_store import LedgerStore
from workergate_reporter.reports.control_plane import ControlPlane
from workergate_reporter.reports.liveness import Liveness
from workergate_reporter.reports.sending import Reports
from workergate_reporter.session_ends import make_session_calls
from workergate_reporter.status.overview import build_status
from workergate_reporter.status.server import start_status_server
from workergate_reporter.status.stats import Stats

log = logging.getLogger(__name__)

_FIRST_SIGNALS_S = 1.5  # The proxy and the bencher each send a signal every second.
_REDIS_START_S = 5
_READ_S = 1.0
_BETWEEN_READS_S = 0.2  # This pause lets one transaction cover several batches.
_LAST_REPORTS_S = 10
_LAST_SAVE_S = 0.5


async def serve(settings: Settings) -> None:
    log.info("this worker runs %s", settings.version)
    async with contextlib.aclosing(ControlPlane(settings)) as control_plane:
        await Reporter(settings, control_plane).run()


class Reporter:
    def __init__(self, settings: Settings, control_plane: ControlPlane) -> None:
        self._settings = settings
        self._control_plane = control_plane
        self._started_at = time.time()
        self._bus = RedisBus(settings)
        self._liveness = Liveness(settings.proxy_silence_seconds)
        self._stats = Stats()
        self._ledger_store = LedgerStore(self._bus, settings, self._on_settled)
        self._reports = Reports(settings, self._ledger_store, self._liveness, control_plane)
        self._log_limiter = LogLimiter(log)
        self._last_save_failed = False

    async def run(self) -> None:
        stop = stop_requested()
        server = await start_status_server(self._settings, self._status, self._stats)
        try:
            await run_until_first_ends(
                self._shut_down_when_asked(stop),
                self._bus.listen(self._on_signal),
                self._announce_boot(),
                self._follow_stream(),
                self._send_statuses(),
                self._reports.send_deletions(),
                self._record_history(),
            )
        finally:
            if self._last_save_failed:  # The ledger stops changing only once all tasks have ended.
                self._ledger_store.keep_unsaved()
            await server.cleanup()

    def _on_signal(self, signal: Signal) -> None:
        before = self._liveness.readiness, self._liveness.offer
        self._liveness.on_signal(signal, time.monotonic())
        if (self._liveness.readiness, self._liveness.offer) != before:
            self._reports.on_liveness_changed()

    def _on_settled(self, settled: list[Closed]) -> None:
        self._stats.add(settled)
        self._reports.on_ledger_changed()

    async def _follow_stream(self) -> NoReturn:
        began = time.monotonic()
        while True:
            try:
                if not self._ledger_store.loaded:
                    await self._load()
                await self._consume_events()
            except REDIS_ERRORS as error:
                running_for_s = time.monotonic() - began
                self._liveness.on_redis_error(running_for_s)
                if self._ledger_store.loaded or running_for_s > _REDIS_START_S:
                    self._log_limiter.warn("redis", f"cannot use Redis: {error}")
                await asyncio.sleep(RETRY_S)

    async def _load(self) -> None:
        await self._bus.claim()
        # No signal can arrive until Redis answers, so this call checks that it does.
        await self._ledger_store.has_unread_events()
        await poll_until(lambda: len(self._liveness.start_times) == 2, _FIRST_SIGNALS_S)
        await self._ledger_store.load([self._started_at, *self._liveness.start_times])
        self._liveness.on_stream_read(self._ledger_store.ledger.last_entry, 0, time.monotonic())

    async def _consume_events(self) -> None:
        began = time.monotonic()
        if not await self._ledger_store.consume_events(_READ_S):
            return
        now = time.monotonic()
        # The time is capped, so that a pause of this process or of Redis does not count as silence
        # from the proxy.
        took_s = min(now - began, _READ_S) + _BETWEEN_READS_S
        self._liveness.on_stream_read(self._ledger_store.ledger.last_entry, took_s, now)
        if self._liveness.proxy is None:
            self._reports.on_liveness_changed()
        if self._liveness.proxy_is_gone and (
            count := self._ledger_store.close_abandoned(Outcome.ERROR)
        ):
            log.warning("the proxy has fallen silent; closing its %d open requests", count)
        await asyncio.sleep(_BETWEEN_READS_S)

    async def _send_statuses(self) -> NoReturn:
        # Wait for the ledger, or a restarted reporter would report that the worker has no load.
        await poll_until(lambda: self._ledger_store.loaded, 2 * _FIRST_SIGNALS_S)
        await self._reports.send_statuses()

    async def _announce_boot(self) -> NoReturn:
        while True:
            if self._ledger_store.loaded:
                await self._bus.publish(BootState(began_at=self._ledger_store.ledger.boot.began_at))
            await asyncio.sleep(1 if self._ledger_store.loaded else RETRY_S)

    async def _record_history(self) -> NoReturn:
        while True:
            ledger, score = self._ledger_store.ledger, self._liveness.readiness.score
            self._stats.record_sample(ledger.load, time.time())
            if self._ledger_store.loaded:
                self._stats.record_demand(ledger.demand, score, time.monotonic())
            await asyncio.sleep(1)

    def _status(self) -> Status:
        return build_status(
            url=self._settings.worker_url,
            version=self._settings.version,
            wanted_mode=self._settings.workload_mode,
            liveness=self._liveness,
            ledger=self._ledger_store.ledger,
            undeleted=self._ledger_store.undeleted,
            dead_letter_count=self._ledger_store.dead_letter_count,
            dead_letters_key=self._bus.keys.dead_letters,
            stats=self._stats,
            last_report=self._reports.last,
            report_problem="; ".join(self._control_plane.problems.values()),
            now=time.monotonic(),
        )

    async def _shut_down_when_asked(self, stop: asyncio.Event) -> None:
        await stop.wait()
        must_end_at = time.monotonic() + self._settings.drain_seconds - _LAST_SAVE_S
        # This gives a proxy that got the same stop signal time to say that it is draining.
        await asyncio.sleep(0.1)
        await poll_until(lambda: not self._proxy_is_draining(), self._settings.drain_seconds)
        self._reports.hurry()
        allowed_s = min(self._settings.drain_seconds, _LAST_REPORTS_S)
        left_s = max(must_end_at - time.monotonic(), _LAST_SAVE_S)
        last_calls = None
        if self._liveness.proxy_has_stopped:  # the whole worker stops, which ends its sessions
            last_calls = asyncio.create_task(make_session_calls(self._settings, left_s))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._deliver_everything(), allowed_s)
        if not self._reports.all_delivered:
            log.warning("stopping with reports undelivered; the next start sends them")
        try:
            await asyncio.wait_for(self._ledger_store.close(), _LAST_SAVE_S)
        except REDIS_ERRORS:
            self._last_save_failed = True
        if last_calls:
            await last_calls

    def _proxy_is_draining(self) -> bool:
        proxy = self._liveness.proxy
        return proxy is not None and proxy.draining and not proxy.stopped

    def _stops_alone(self) -> bool:
        """Return whether the proxy keeps serving, in which case the next reporter takes over."""
        proxy = self._liveness.proxy
        return proxy is not None and not proxy.draining

    async def _deliver_everything(self) -> None:
        while not (self._ledger_store.redis_refuses_writes and self._reports.status_delivered):
            with contextlib.suppress(*REDIS_ERRORS):
                proxy = self._liveness.proxy
                if self._ledger_store.loaded and (
                    self._stops_alone() or not await self._ledger_store.has_unread_events()
                ):
                    # The whole worker is stopping, which ends its sessions.
                    if proxy and proxy.stopped:
                        self._ledger_store.close_abandoned(Outcome.SERVED)
                    if self._reports.all_delivered:
                        return
            await asyncio.sleep(0.05)

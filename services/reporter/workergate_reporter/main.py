"""The reporter's life: following the stream, and the last reports when it is asked to stop."""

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
from workergate_reporter.deliveries.courier import Courier
from workergate_reporter.reports.control_plane import ControlPlane
from workergate_reporter.reports.presence import Presence
from workergate_reporter.reports.sending import Reports
from workergate_reporter.status.overview import overview
from workergate_reporter.status.server import start_status_server
from workergate_reporter.status.stats import Stats

log = logging.getLogger(__name__)

_HEAR_EVERYONE_S = 1.5  # the others speak each second
_REDIS_START_S = 5
_READ_S = 1.0
_BETWEEN_FOLDS_S = 0.2  # several batches a transaction
_LAST_REPORTS_S = 10
_LAST_SAVE_S = 0.5


async def serve(settings: Settings) -> None:
    async with contextlib.aclosing(ControlPlane(settings)) as control_plane:
        await Reporter(settings, control_plane).run()


class Reporter:
    def __init__(self, settings: Settings, control_plane: ControlPlane) -> None:
        self._settings = settings
        self._control_plane = control_plane
        self._started_at = time.time()
        self._bus = RedisBus(settings)
        self._presence = Presence(settings.proxy_silence_seconds)
        self._stats = Stats()
        self._ledger_store = LedgerStore(self._bus, settings, self._note_settled)
        self._reports = Reports(settings, self._ledger_store, self._presence, control_plane)
        self._courier = Courier(settings)
        self._log_limiter = LogLimiter(log)
        self._keeps_unsaved = False

    async def run(self) -> None:
        stop = stop_requested()
        server = await start_status_server(self._settings, self._status, self._stats)
        try:
            await run_until_first_ends(
                self._finish_when_asked(stop),
                self._bus.listen(self._hear),
                self._announce_boot(),
                self._follow_stream(),
                self._send_statuses(),
                self._reports.send_deletions(),
                self._keep_history(),
                self._courier.run(),
            )
        finally:
            if self._keeps_unsaved:  # only now has the ledger stopped changing
                self._ledger_store.keep_unsaved()
            await server.cleanup()

    def _hear(self, signal: Signal) -> None:
        before = self._presence.verdict, self._presence.offer
        self._presence.hear(signal, time.monotonic())
        if (self._presence.verdict, self._presence.offer) != before:
            self._reports.note_presence_changed()

    def _note_settled(self, settled: list[Closed]) -> None:
        self._stats.add(settled)
        self._reports.note_ledger_changed()

    async def _follow_stream(self) -> NoReturn:
        began = time.monotonic()
        while True:
            try:
                if not self._ledger_store.loaded:
                    await self._load()
                await self._fold()
            except REDIS_ERRORS as error:
                running_for_s = time.monotonic() - began
                self._presence.note_redis_away(running_for_s)
                if self._ledger_store.loaded or running_for_s > _REDIS_START_S:
                    self._log_limiter.warn("redis", f"cannot use Redis: {error}")
                await asyncio.sleep(RETRY_S)

    async def _load(self) -> None:
        await self._bus.claim()
        await self._ledger_store.has_unread_events()  # nobody can be heard before Redis answers
        await poll_until(lambda: len(self._presence.starts) == 2, _HEAR_EVERYONE_S)
        await self._ledger_store.load([self._started_at, *self._presence.starts])
        self._presence.note_stream_read(self._ledger_store.ledger.last_entry, 0, time.monotonic())

    async def _fold(self) -> None:
        began = time.monotonic()
        if not await self._ledger_store.fold(_READ_S):
            return
        now = time.monotonic()
        # Capped: time in which this process or Redis stood still is not the proxy's silence.
        took_s = min(now - began, _READ_S) + _BETWEEN_FOLDS_S
        self._presence.note_stream_read(self._ledger_store.ledger.last_entry, took_s, now)
        if self._presence.proxy is None:
            self._reports.note_presence_changed()
        if self._presence.proxy_is_gone and (count := self._ledger_store.give_up(Outcome.ERROR)):
            log.warning("the proxy has fallen silent; closing its %d open requests", count)
        await asyncio.sleep(_BETWEEN_FOLDS_S)

    async def _send_statuses(self) -> NoReturn:
        # A reporter that has only restarted must not tell the control plane of an empty worker.
        await poll_until(lambda: self._ledger_store.loaded, 2 * _HEAR_EVERYONE_S)
        await self._reports.send_statuses()

    async def _announce_boot(self) -> NoReturn:
        while True:
            if self._ledger_store.loaded:
                await self._bus.publish(BootState(began_at=self._ledger_store.ledger.boot.began_at))
            await asyncio.sleep(1 if self._ledger_store.loaded else RETRY_S)

    async def _keep_history(self) -> NoReturn:
        while True:
            ledger, score = self._ledger_store.ledger, self._presence.verdict.score
            self._stats.note_moment(ledger.load, time.time())
            if self._ledger_store.loaded:
                self._stats.note_demand(ledger.demand, score, time.monotonic())
            await asyncio.sleep(1)

    def _status(self) -> Status:
        return overview(
            url=self._settings.worker_url,
            wanted_mode=self._settings.workload_mode,
            presence=self._presence,
            ledger=self._ledger_store.ledger,
            undeleted=self._ledger_store.undeleted,
            set_aside=self._ledger_store.set_aside,
            set_aside_key=self._bus.keys.dead_letters,
            stats=self._stats,
            deliveries=self._courier.owed,
            last_report=self._reports.last,
            report_problem="; ".join(self._control_plane.problems.values()),
            now=time.monotonic(),
        )

    async def _finish_when_asked(self, stop: asyncio.Event) -> None:
        await stop.wait()
        must_end_at = time.monotonic() + self._settings.drain_seconds - _LAST_SAVE_S
        await asyncio.sleep(0.1)  # a proxy that got the same signal says so by then
        await poll_until(lambda: not self._proxy_is_draining(), self._settings.drain_seconds)
        self._reports.hurry()
        allowed_s = min(self._settings.drain_seconds, _LAST_REPORTS_S)
        left_s = max(must_end_at - time.monotonic(), _LAST_SAVE_S)
        if self._stops_alone():
            left_s = min(allowed_s, left_s)
        if self._presence.proxy_has_stopped:  # the worker is going, and its sessions with it
            await self._courier.release_notices()
        last_deliveries = asyncio.create_task(self._courier.finish(left_s))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._deliver_everything(), allowed_s)
        if not self._reports.all_delivered:
            log.warning("stopping with reports undelivered; the next start sends them")
        try:
            await asyncio.wait_for(self._ledger_store.close(), _LAST_SAVE_S)
        except REDIS_ERRORS:
            self._keeps_unsaved = True
        await last_deliveries

    def _proxy_is_draining(self) -> bool:
        proxy = self._presence.proxy
        return proxy is not None and proxy.draining and not proxy.stopped

    def _stops_alone(self) -> bool:
        """Under a live proxy the work has no end, and the next reporter takes over."""
        proxy = self._presence.proxy
        return proxy is not None and not proxy.draining

    async def _deliver_everything(self) -> None:
        while not (self._ledger_store.redis_refuses_writes and self._reports.status_delivered):
            with contextlib.suppress(*REDIS_ERRORS):
                proxy = self._presence.proxy
                if self._ledger_store.loaded and (
                    self._stops_alone() or not await self._ledger_store.has_unread_events()
                ):
                    if proxy and proxy.stopped:  # the worker is going, and its sessions with it
                        self._ledger_store.give_up(Outcome.SERVED)
                    if self._reports.all_delivered:
                        return
            await asyncio.sleep(0.05)

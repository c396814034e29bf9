"""These two loops send the worker's status and its ended requests to the control plane."""

import asyncio
import contextlib
import logging
import shutil
import time
from typing import NoReturn

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.bus.status import Report
from workergate.runtime.service import wait_for_event
from workergate.settings import Settings
from workergate.settings.keys import master_token
from workergate.vast.wire import OLD_PROTOCOL, WorkerStatus
from workergate_reporter.accounting.deletions import (
    group_into_posts,
    post_body,
    retries_after_refusal,
)
from workergate_reporter.accounting.ledger import Ledger
from workergate_reporter.accounting.ledger_store import ENTRIES_PER_READ, LedgerStore
from workergate_reporter.reports.control_plane import ControlPlane, PostResult
from workergate_reporter.reports.liveness import Liveness, Readiness

log = logging.getLogger(__name__)

_BUSY_INTERVAL_S = 1.0
_IDLE_INTERVAL_S = 8.0
_HURRIED_INTERVAL_S = 0.1
_REFUSAL_WEIGHTS = {PostResult.REFUSED: 10, PostResult.FAILED: 1}
_REFUSALS_IN_A_ROW = 3  # After this many refusals, the remaining posts wait for the next round.


def _disk_usage_gib() -> float:
    return shutil.disk_usage("/").used / 2**30


class Reports:
    def __init__(
        self,
        settings: Settings,
        ledger_store: LedgerStore,
        liveness: Liveness,
        control_plane: ControlPlane,
    ) -> None:
        self.last: Report | None = None
        self._settings = settings
        self._ledger_store = ledger_store
        self._liveness = liveness
        self._control_plane = control_plane
        self._mtoken = master_token(settings)
        self._interval_s = _BUSY_INTERVAL_S
        self._changes = self._changes_acknowledged = 0
        self._disk_acknowledged = _disk_usage_gib()
        self._state_changed = asyncio.Event()
        self._delete_now = asyncio.Event()
        # This is true if the last post of deletions was acknowledged.
        self._last_post_succeeded = False

    @property
    def status_delivered(self) -> bool:
        reported = self.last and Readiness(self.last.max_perf, self.last.error_msg)
        return self._changes == self._changes_acknowledged and reported == self._readiness

    @property
    def all_delivered(self) -> bool:
        return self.status_delivered and not self._ledger_store.undeleted

    @property
    def _readiness(self) -> Readiness:
        """Return the readiness to report.

        The worker is not ready until the ledger is loaded, because its load and its `loadtime` are
        unknown before then.
        """
        readiness = self._liveness.readiness
        return readiness if self._ledger_store.loaded else Readiness(error=readiness.error)

    def on_ledger_changed(self) -> None:
        self._changes += 1
        self._state_changed.set()

    def on_liveness_changed(self) -> None:
        self._state_changed.set()

    def hurry(self) -> None:
        """Shorten the interval between reports, because the reporter is about to stop."""
        self._interval_s = _HURRIED_INTERVAL_S
        self._state_changed.set()
        self._delete_now.set()

    async def send_statuses(self) -> NoReturn:
        while True:
            readiness, sent_at = self._readiness, time.monotonic()
            acknowledged = await self._send_status(readiness)
            while self._readiness == readiness and not self._control_plane.has_unsent_offer(
                self._liveness.offer
            ):
                idle = acknowledged and self._changes == self._changes_acknowledged
                due_in_s = (
                    sent_at + (_IDLE_INTERVAL_S if idle else self._interval_s) - time.monotonic()
                )
                if due_in_s <= 0:
                    break
                await wait_for_event(self._state_changed, due_in_s)

    async def send_deletions(self) -> NoReturn:
        while True:
            await wait_for_event(self._delete_now, self._interval_s)
            # The loop that reads the event stream logs these errors.
            with contextlib.suppress(*REDIS_ERRORS):
                while self._ledger_store.undeleted and await self._send_oldest_deletions():
                    pass

    async def _send_oldest_deletions(self) -> bool:
        """Post the oldest deletions. Return True if more may be waiting and can be sent at once."""
        settings, chunks = self._settings, await self._ledger_store.oldest_deletions()
        refused_in_a_row = 0
        for post in group_into_posts(chunks, settings.protocol_version):
            body = post_body(post, settings.protocol_version, settings.container_id, self._mtoken)
            result = await self._control_plane.post_deletions(body)
            if result is PostResult.UNAVAILABLE:
                return False
            if result is PostResult.ACKNOWLEDGED:
                self._ledger_store.record_delivered(post)
                self._last_post_succeeded, refused_in_a_row = True, 0
            else:
                # A refusal counts against a request only if the post before it succeeded. So a
                # control plane that refuses everything for a while causes no loss.
                weight = _REFUSAL_WEIGHTS[result] if self._last_post_succeeded else 0
                self._ledger_store.record_refused(post, retries_after_refusal(post, weight))
                self._last_post_succeeded, refused_in_a_row = False, refused_in_a_row + 1
            await self._ledger_store.save()
            if refused_in_a_row == _REFUSALS_IN_A_ROW:
                return False
        return len(chunks) == ENTRIES_PER_READ

    async def _send_status(self, readiness: Readiness) -> bool:
        ledger, changes = self._ledger_store.ledger, self._changes
        if readiness.score and not ledger.boot.loadtime:
            ledger.boot.loadtime = max(self._ledger_store.boot_age_s, 0.001)
        status, usage = self._status(ledger, readiness), ledger.usage.report()
        address = await self._control_plane.post_status(status, self._liveness.offer, usage)
        if address is None:
            return False
        ledger.acknowledge_report()
        if usage and self._control_plane.router_has_last_status:
            ledger.usage.acknowledge(usage, time.time())
        # Load that the ledger held back makes another report due.
        self._changes += bool(ledger.fresh.admitted)
        ledger.boot.loadtime_acknowledged |= status.loadtime > 0
        self._changes_acknowledged, self._disk_acknowledged = changes, status.disk_usage
        if readiness.score and not (self.last and self.last.max_perf):
            log.info("ready: the control plane knows a score of %.6g", readiness.score)
        self.last = Report(
            at=time.time(),
            address=address,
            max_perf=status.max_perf,
            cur_load=status.cur_load,
            error_msg=status.error_msg,
        )
        self._ledger_store.mark_unsaved()
        with contextlib.suppress(*REDIS_ERRORS):
            # Save soon, or a crash would repeat the report. The timeout keeps a frozen Redis from
            # delaying the next report.
            await asyncio.wait_for(self._ledger_store.save(), _BUSY_INTERVAL_S)
        return True

    def _status(self, ledger: Ledger, readiness: Readiness) -> WorkerStatus:
        settings, boot = self._settings, ledger.boot
        counters, working, disk = (
            ledger.begin_report(time.time()),
            ledger.working,
            _disk_usage_gib(),
        )
        only_once = settings.protocol_version == OLD_PROTOCOL
        return WorkerStatus(
            id=settings.container_id,
            mtoken=self._mtoken,
            version=settings.protocol_version,
            url=settings.worker_url,
            error_msg=readiness.error,
            loadtime=0.0 if only_once and boot.loadtime_acknowledged else boot.loadtime,
            max_perf=readiness.score,
            cur_load=ledger.load,
            num_requests_working=len(working),
            working_request_idxs=[e.request_idx for e in working if e.request_idx is not None],
            disk_usage=disk,
            new_load=counters.new_load,
            rej_load=counters.rejected,
            cur_perf=counters.served,
            additional_disk_usage=disk - self._disk_acknowledged,
            num_requests_recieved=boot.received,
        )

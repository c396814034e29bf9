"""The two loops that send the status and the ended requests to the control plane."""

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
from workergate_reporter.accounting.deletions import after_refusal, group_into_posts, post_body
from workergate_reporter.accounting.ledger import Ledger
from workergate_reporter.accounting.ledger_store import ENTRIES_PER_READ, LedgerStore
from workergate_reporter.reports.control_plane import ControlPlane, Receipt
from workergate_reporter.reports.presence import Presence, Verdict

log = logging.getLogger(__name__)

_BUSY_INTERVAL_S = 1.0
_IDLE_INTERVAL_S = 8.0
_HURRIED_INTERVAL_S = 0.1
_REFUSAL_WEIGHTS = {Receipt.REFUSED: 10, Receipt.FAILED: 1}
_REFUSALS_IN_A_ROW = 3  # then the rest waits for the next round


def _disk_usage_gib() -> float:
    return shutil.disk_usage("/").used / 2**30


class Reports:
    def __init__(
        self,
        settings: Settings,
        ledger_store: LedgerStore,
        presence: Presence,
        control_plane: ControlPlane,
    ) -> None:
        self.last: Report | None = None
        self._settings = settings
        self._ledger_store = ledger_store
        self._presence = presence
        self._control_plane = control_plane
        self._mtoken = master_token(settings)
        self._interval_s = _BUSY_INTERVAL_S
        self._changes = self._changes_acknowledged = 0
        self._disk_acknowledged = _disk_usage_gib()
        self._look_again = asyncio.Event()
        self._delete_now = asyncio.Event()
        self._others_pass = False  # the last post of deletions was acknowledged

    @property
    def status_delivered(self) -> bool:
        told = self.last and Verdict(self.last.max_perf, self.last.error_msg)
        return self._changes == self._changes_acknowledged and told == self._verdict

    @property
    def all_delivered(self) -> bool:
        return self.status_delivered and not self._ledger_store.undeleted

    @property
    def _verdict(self) -> Verdict:
        """Not ready before the ledger is loaded: its load and its `loadtime` are unknown."""
        verdict = self._presence.verdict
        return verdict if self._ledger_store.loaded else Verdict(error=verdict.error)

    def note_ledger_changed(self) -> None:
        self._changes += 1
        self._look_again.set()

    def note_presence_changed(self) -> None:
        self._look_again.set()

    def hurry(self) -> None:
        self._interval_s = _HURRIED_INTERVAL_S
        self._look_again.set()
        self._delete_now.set()

    async def send_statuses(self) -> NoReturn:
        while True:
            verdict, sent_at = self._verdict, time.monotonic()
            acknowledged = await self._send_status(verdict)
            while self._verdict == verdict and not self._control_plane.owes(self._presence.offer):
                idle = acknowledged and self._changes == self._changes_acknowledged
                due_in_s = (
                    sent_at + (_IDLE_INTERVAL_S if idle else self._interval_s) - time.monotonic()
                )
                if due_in_s <= 0:
                    break
                await wait_for_event(self._look_again, due_in_s)

    async def send_deletions(self) -> NoReturn:
        while True:
            await wait_for_event(self._delete_now, self._interval_s)
            with contextlib.suppress(*REDIS_ERRORS):  # the fold loop says so
                while self._ledger_store.undeleted and await self._send_oldest_deletions():
                    pass

    async def _send_oldest_deletions(self) -> bool:
        """Whether to go on at once: all were acknowledged, and more are waiting."""
        settings, chunks = self._settings, await self._ledger_store.oldest_deletions()
        refused_in_a_row = 0
        for post in group_into_posts(chunks, settings.protocol_version):
            body = post_body(post, settings.protocol_version, settings.container_id, self._mtoken)
            receipt = await self._control_plane.post_deletions(body)
            if receipt is Receipt.NONE:
                return False
            if receipt is Receipt.ACKNOWLEDGED:
                self._ledger_store.note_delivered(post)
                self._others_pass, refused_in_a_row = True, 0
            else:
                # A control plane that refuses everything for a while must cost no request.
                counts = _REFUSAL_WEIGHTS[receipt] if self._others_pass else 0
                self._ledger_store.note_refused(post, after_refusal(post, counts))
                self._others_pass, refused_in_a_row = False, refused_in_a_row + 1
            await self._ledger_store.save()
            if refused_in_a_row == _REFUSALS_IN_A_ROW:
                return False
        return len(chunks) == ENTRIES_PER_READ

    async def _send_status(self, verdict: Verdict) -> bool:
        ledger, changes = self._ledger_store.ledger, self._changes
        if verdict.score and not ledger.boot.loadtime:
            ledger.boot.loadtime = max(self._ledger_store.boot_age_s, 0.001)
        status = self._status(ledger, verdict)
        address = await self._control_plane.post_status(status, self._presence.offer)
        if address is None:
            return False
        ledger.acknowledge_report()
        self._changes += bool(ledger.fresh.admitted)  # what it has held back is due next
        ledger.boot.loadtime_acknowledged |= status.loadtime > 0
        self._changes_acknowledged, self._disk_acknowledged = changes, status.disk_usage
        if verdict.score and not (self.last and self.last.max_perf):
            log.info("ready: the control plane knows a score of %.6g", verdict.score)
        self.last = Report(
            at=time.time(),
            address=address,
            max_perf=status.max_perf,
            cur_load=status.cur_load,
            error_msg=status.error_msg,
        )
        self._ledger_store.note_ledger_changed()
        with contextlib.suppress(*REDIS_ERRORS):
            # Soon, or a crash would repeat the report; but a frozen Redis must not delay the next.
            await asyncio.wait_for(self._ledger_store.save(), _BUSY_INTERVAL_S)
        return True

    def _status(self, ledger: Ledger, verdict: Verdict) -> WorkerStatus:
        settings, boot = self._settings, ledger.boot
        flow, working, disk = ledger.begin_report(time.time()), ledger.working, _disk_usage_gib()
        only_once = settings.protocol_version == OLD_PROTOCOL
        return WorkerStatus(
            id=settings.container_id,
            mtoken=self._mtoken,
            version=settings.protocol_version,
            url=settings.worker_url,
            error_msg=verdict.error,
            loadtime=0.0 if only_once and boot.loadtime_acknowledged else boot.loadtime,
            max_perf=verdict.score,
            cur_load=ledger.load,
            num_requests_working=len(working),
            working_request_idxs=[e.request_idx for e in working if e.request_idx is not None],
            disk_usage=disk,
            new_load=flow.new_load,
            rej_load=flow.rejected,
            cur_perf=flow.served,
            additional_disk_usage=disk - self._disk_acknowledged,
            num_requests_recieved=boot.received,
        )

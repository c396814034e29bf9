"""At a stop, the proxy lets its requests and jobs finish, and then flushes its accounts."""

import asyncio
import math
import signal
import time

from workergate.http.drain import Drain
from workergate.http.listener import Listeners
from workergate.runtime.service import poll_until
from workergate.runtime.tasks import BackgroundTasks
from workergate.settings import Settings
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.accounting.outbox import Outbox
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.backends.engine import EngineBackend
from workergate_proxy.jobs.handoff import JobHandoff

_LONGEST_RESERVE_S = 10
_SHORTEST_FLUSH_S, _LONGEST_FLUSH_S = 0.1, 10
_LINGER_S = 0.25
_LAST_HEARTBEAT_S = 0.5


async def drain_when_stopped(
    stop: asyncio.Event,
    *,
    settings: Settings,
    listeners: Listeners,
    readiness: Readiness,
    backend: EngineBackend,
    journal: Journal,
    outbox: Outbox,
    jobs: JobHandoff,
    tasks: BackgroundTasks,
) -> None:
    await stop.wait()
    # The end of DRAIN_SECONDS is kept for the last events and the last reports.
    reserve_s = min(settings.drain_seconds / 4, _LONGEST_RESERVE_S)
    grace_s = settings.drain_seconds - reserve_s
    flush_by = time.monotonic() + grace_s + reserve_s / 2
    drain = Drain(listeners, grace_s=grace_s, handover_s=settings.handover_seconds)
    asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, drain.end_grace_period)
    readiness.draining = True
    readiness.update()

    def unfinished() -> int:
        """Count the open requests that still have a client, and the jobs that can run."""
        return journal.in_flight - len(backend.exchanges.abandoned) - jobs.blocked

    def has_drained() -> bool:
        jobs.stops_at = time.monotonic() + drain.seconds_left
        return not (unfinished() or backend.control.pending or jobs.has_pending_fetches)

    await drain.wait_until(has_drained)
    to_be_cut = unfinished()
    await jobs.stop(reserve_s / 4)
    deliveries = asyncio.create_task(
        jobs.link.tell("finish-deliveries", drain.seconds_left + reserve_s / 2)
    )
    linger_ends_at = time.monotonic() + _LINGER_S
    await drain.close_connections(to_be_cut, linger_s=_LINGER_S)
    # The cancel hooks of the requests that were cut get the rest of that time.
    await poll_until(lambda: not journal.in_flight, linger_ends_at - time.monotonic())
    backend.exchanges.wait_for_abandoned(False)
    await poll_until(lambda: not tasks.running, reserve_s / 4)
    await poll_until(lambda: not journal.in_flight, 0.1)

    await outbox.flush(min(max(flush_by - time.monotonic(), _SHORTEST_FLUSH_S), _LONGEST_FLUSH_S))
    await poll_until(lambda: deliveries.done() or drain.seconds_left < -reserve_s / 2, math.inf)
    readiness.stopped = True
    readiness.changed.set()
    await asyncio.sleep(_LAST_HEARTBEAT_S)  # the heartbeat ends the process sooner if it can

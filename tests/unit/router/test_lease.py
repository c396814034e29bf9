import asyncio
import contextlib
import itertools
import time

import pytest

from workergate.settings import read_router_settings
from workergate.vast.extensions import Offer, OfferedRoute
from workergate.vast.wire import WorkerStatus
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.parsing import RequestParser
from workergate_router.queueing.queue import RequestQueue
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.teams.key_file import Key
from workergate_router.teams.team import Team

PATH, URL = "/paint", "http://worker.invalid"


def report(fleet, max_perf):
    fields = {"id": 1, "mtoken": "", "version": "1.1.0", "url": URL, "error_msg": ""}
    status = WorkerStatus(max_perf=max_perf, serves=Offer(routes=(OfferedRoute(PATH),)), **fields)
    return fleet.record_status(status, URL, time.monotonic(), needs_vast_tickets=False)


@pytest.mark.parametrize("end", ["a fault", "the client leaves just as a worker is acquired"])
async def test_a_lease_is_released_however_its_block_ends(end):
    fleet = Fleet()
    queue, worker = (
        RequestQueue(read_router_settings({}), fleet, Scheduler(fleet), bool),
        report(fleet, max_perf=0),
    )
    request = RequestParser(itertools.count().__next__, 60).request(
        Key("red", ""), Team("red"), PATH, b"{}"
    )

    async def use():
        with queue.lease(request) as lease:
            await lease.wait()
            raise ZeroDivisionError

    using = asyncio.create_task(use())
    await asyncio.sleep(0)
    report(fleet, max_perf=100)
    queue.dispatch()
    assert (len(queue), len(worker.open_requests)) == (0, 1)

    if end != "a fault":
        using.cancel()
    with contextlib.suppress(ZeroDivisionError if end == "a fault" else asyncio.CancelledError):
        await using

    assert (worker.open_requests, worker.wait_s) == ({}, 0)

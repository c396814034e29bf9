"""Steady requests in the background, and the check that the books balance afterwards."""

import asyncio
import collections

from tests.support.waiting import until


class Traffic:
    """Sends requests of workload 10, one after another, while its block runs."""

    def __init__(self, worker):
        self.worker = worker
        self.tickets = []
        self.statuses = collections.Counter()
        self._running = True

    async def __aenter__(self):
        self._task = asyncio.create_task(self._send())
        await self.more()
        return self

    async def __aexit__(self, *_):
        self._running = False
        await self._task

    async def more(self, count=20):
        """Wait until `count` further requests have been answered."""
        wanted = len(self.tickets) + count
        await until(lambda: len(self.tickets) >= wanted or self._task.done())

    async def _send(self):
        while self._running:
            ticket = self.worker.ticket()
            self.statuses[await self.worker.call(ticket, stream=len(self.tickets) % 2)] += 1
            self.tickets.append(ticket)
            await asyncio.sleep(0.01)


async def status_of(worker):
    """As the operator sees it."""
    key = {"Authorization": f"Bearer {(worker.directory / 'status-key').read_text()}"}
    async with worker.http.get(f"{worker.status_url}/status", headers=key) as reply:
        return await reply.json()


async def assert_books_balance(worker, tickets):
    """Each request is deleted once and reported once as new and as served; no load is left."""
    control_plane, wanted = worker.control_plane, sorted(each["request_idx"] for each in tickets)
    await until(lambda: len(control_plane.deletions) >= len(wanted), 45)
    await until(lambda: control_plane.total("cur_perf") >= 10 * len(wanted))
    await until(lambda: control_plane.last["cur_load"] == 0)
    assert sorted(each["request_idx"] for each in control_plane.deletions) == wanted
    assert control_plane.total("new_load") == control_plane.total("cur_perf") == 10 * len(wanted)
    assert control_plane.last["working_request_idxs"] == []

"""Clients that note what became of each request, to hold the control plane's records against."""

import asyncio
import collections
import contextlib

import aiohttp

from tests.e2e.faults.bundle import POLL_S, fetch
from tests.support.waiting import until

WORKLOAD = 10
CLIENTS = 3
OPEN, CUT, UNANSWERED = "open", "cut", "unanswered"
_SETTLED_AS = {
    200: {"Success"},
    502: {"Error"},
    503: {"Rejected"},
    CUT: {"Success", "Error", "Cancelled"},  # the proxy may have sent it all
}


class Traffic:
    def __init__(self, bundle, http):
        self.bundle = bundle
        self.results = {}  # by request index: the status of a whole reply, or a word from above
        self._http = http
        self._clients = []
        self._stopping = False

    async def start(self):
        bundle = self.bundle
        await bundle.until_ready()
        self._ticket = await fetch("GET", f"{bundle.records_url}/ticket?url={bundle.url}")
        await self._rule_off_earlier_tests()
        self._clients = [asyncio.create_task(self._client()) for _ in range(CLIENTS)]
        await self.until_served()

    async def _rule_off_earlier_tests(self):
        """Once a request of a workload of its own is reported, so is all that came before it."""
        heard = len((await self.bundle.records())["statuses"])

        async def served():
            index = next(self.bundle.request_indexes)
            await self._request(index, max_tokens=1)
            return self.results.pop(index) == 200

        async def reported():
            statuses = (await self.bundle.records())["statuses"]
            return any(each["cur_perf"] % WORKLOAD for each in statuses[heard:]) and len(statuses)

        await until(served, 60)
        self._earlier_statuses = await until(reported, 60, pause_s=POLL_S)

    def cancel(self):
        for client in self._clients:
            client.cancel()

    async def _client(self):
        while not self._stopping:
            await self._request(next(self.bundle.request_indexes))
            await asyncio.sleep(0.05)

    async def _request(self, index, **payload):
        envelope = {
            "auth_data": self._ticket | {"reqnum": index, "request_idx": index},
            "payload": {"prompt": "hello", "max_tokens": WORKLOAD, "stream": True} | payload,
        }
        self.results[index], result = OPEN, UNANSWERED
        with contextlib.suppress(aiohttp.ClientError):
            async with self._http.post(f"{self.bundle.url}/v1/completions", json=envelope) as reply:
                result = CUT
                body = await reply.read()
                assert reply.status != 200 or body.endswith(b"[DONE]\n\n"), "a cut looks whole"
                result = reply.status
        self.results[index] = result

    async def open_stream(self):
        """The index of a request that is known to the control plane, and lasts until `release`."""
        index = next(self.bundle.request_indexes)
        self._clients.append(asyncio.create_task(self._request(index, hold=str(index))))
        await self.bundle.until_reported(
            lambda status: index in status["working_request_idxs"], "the stream is reported"
        )
        return index

    async def release(self, index):
        async def released():
            with contextlib.suppress(aiohttp.ClientError):
                return await fetch("POST", f"{self.bundle.engine_url}/release/{index}") == {}

        await until(released)
        await until(lambda: self.results[index] != OPEN)

    async def until_answered(self, status, count):
        """Waits until `count` requests that begin from now on have had this status."""
        first = next(self.bundle.request_indexes)

        def enough():
            return sum(i > first and got == status for i, got in self.results.items()) >= count

        await until(enough, 60, f"{count} more requests get {status}")

    async def until_served(self):
        await self.until_answered(200, 10)

    def refused_by_a_new_proxy(self):
        """Until it has the public key it cannot verify a ticket, so it accounts for none."""
        gone_at = min(i for i, result in self.results.items() if result == UNANSWERED)
        return {i for i, result in self.results.items() if result == 503 and i > gone_at}

    async def checkpoint(self, but=()):
        """Waits until all that has ended by now is settled. Returns those requests."""
        ended = {index for index, result in self.results.items() if result in _SETTLED_AS}

        async def settled():
            return ended - set(but) <= (await self.settlements()).keys()

        await until(settled, 60, "the requests so far are settled", POLL_S)
        return ended

    async def settlements(self):
        found = collections.defaultdict(list)
        for deletion in (await self.bundle.records())["deletions"]:
            if deletion["request_idx"] in self.results:
                found[deletion["request_idx"]].append(deletion["status"])
        return found

    async def stop(self):
        self._stopping = True
        await asyncio.wait_for(asyncio.gather(*self._clients), 60)

    async def assert_exact_books(self, *, repeats=False, given_up=(), lost=()):
        """Stops the clients, and waits for books that match what they saw.

        `repeats`: an acknowledgement may have been lost, which repeats a report.
        `given_up`: requests that may count as errors, because their proxy fell silent.
        `lost`: requests that were never verified, or fall under one of the two permitted losses.
        """
        await self.stop()
        faults = []

        async def exact():
            faults[:] = await self._faults(repeats, set(given_up), set(lost))
            return not faults

        with contextlib.suppress(AssertionError):
            await until(exact, 30, "the books are exact", POLL_S)
        assert not faults, "\n".join(faults[:20])

    async def _faults(self, repeats, given_up, lost):
        settlements = await self.settlements()
        everything = (await self.bundle.records())["statuses"]
        statuses, last = everything[self._earlier_statuses :], everything[-1]
        faults = []
        for index, result in self.results.items():
            got = settlements.get(index, [])
            if len(got) > 1 and not repeats:
                faults.append(f"request {index} was settled twice: {got}")
            if result != UNANSWERED and index not in lost:
                allowed = _SETTLED_AS[result] | ({"Error"} if index in given_up else set())
                if len(set(got)) != 1 or got[0] not in allowed:
                    faults.append(f"request {index} got {result}, and was settled as {got}")
        for field in ("cur_load", "num_requests_working", "working_request_idxs"):
            if last[field]:
                faults.append(f"{field} is {last[field]}")
        for field, outcome in (("cur_perf", "Success"), ("rej_load", "Rejected")):
            reported = sum(status[field] for status in statuses)
            due = WORKLOAD * sum(got[0] == outcome for got in settlements.values())
            if not due - WORKLOAD * len(lost) <= reported or (reported > due and not repeats):
                faults.append(f"{field} adds up to {reported}, not {due}")
        return faults

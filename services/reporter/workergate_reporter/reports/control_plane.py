"""Posting a report to the first address that acknowledges it, or a status to several routers."""

import asyncio
import enum
import logging
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

import aiohttp
import msgspec
from msgspec.structs import replace

from workergate.runtime.http_client import describe_failure
from workergate.runtime.logs import LogLimiter
from workergate.settings import Settings
from workergate.vast.extensions import INNER_URL_HEADER, ROUTER_HEADER, WORKER_HEADER, Offer
from workergate.vast.wire import DeleteRequests, WorkerStatus

log = logging.getLogger(__name__)

_STATUS, _DELETIONS = "/worker_status/", "/delete_requests/"
_TAKES_NO_DELETIONS = "https://cloud.vast.ai/api/v0"
# These say nothing about the content of a post.
_NOT_ITS_FAULT = frozenset({401, 403, 404, 405, 408, 429, 502, 503, 504})


class Receipt(enum.Enum):
    ACKNOWLEDGED = enum.auto()
    REFUSED = enum.auto()  # a 4xx, which is likely to be about what it holds
    FAILED = enum.auto()  # a 5xx, which may be
    NONE = enum.auto()


class _Answer(NamedTuple):
    address: str
    receipt: Receipt
    problem: str = ""


class ControlPlane:
    def __init__(self, settings: Settings) -> None:
        self.problems: dict[str, str] = {}  # by route, until it is acknowledged again
        self._addresses = settings.report_addr
        self._to_all = settings.report_to_all
        # The addresses that are, or have answered as, a bundled router
        self._routers = set(self._addresses if self._to_all else ())
        self._posting: list[asyncio.Task[_Answer]] = []
        self._newest: Mapping[str, object] = {}
        self._turns = {address: asyncio.Lock() for address in self._addresses}
        self._last_heard_by: str | None = None
        self._last_offer: Offer | None = None
        self._log_limiter = LogLimiter(log, interval_s=30)
        inner = {INNER_URL_HEADER: settings.worker_inner_url} if settings.worker_inner_url else {}
        self._http = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=10, connect=3),
            headers={"Content-Type": "application/json", WORKER_HEADER: "1"} | inner,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def post_status(self, status: WorkerStatus, offer: Offer | None) -> str | None:
        """The address that acknowledged it."""
        told = dict.fromkeys(self._routers, replace(status, serves=offer)) if offer else {}
        reports = {address: told.get(address, status) for address in self._addresses}
        posting = self._at_once if self._to_all else self._in_turn
        address, _ = await self._first_receipt(_STATUS, posting(_STATUS, reports))
        self._last_heard_by = address
        self._last_offer = offer if address in told else None
        return address

    def owes(self, offer: Offer | None) -> bool:
        """Whether the last status went to a bundled router, and without this offer."""
        return self._last_heard_by in self._routers and offer != self._last_offer

    async def post_deletions(self, deletions: DeleteRequests) -> Receipt:
        addresses = tuple(each for each in self._addresses if each != _TAKES_NO_DELETIONS)
        if not addresses:
            return Receipt.ACKNOWLEDGED
        answers = self._in_turn(_DELETIONS, dict.fromkeys(addresses, deletions))
        return (await self._first_receipt(_DELETIONS, answers))[1]

    async def aclose(self) -> None:
        if self._posting:  # the last status, on its way to a slower router
            await asyncio.wait(self._posting, timeout=1)
        await self._http.close()

    async def _in_turn(self, route: str, reports: Mapping[str, object]) -> AsyncIterator[_Answer]:
        """`reports` holds what to send to each address."""
        for address, report in reports.items():
            yield await self._post(address, route, report)

    async def _at_once(self, route: str, reports: Mapping[str, object]) -> AsyncIterator[_Answer]:
        """A slow router delays no other. Its post goes on after the first receipt."""
        posts = [
            asyncio.create_task(self._post_if_newest(each, route, reports)) for each in reports
        ]
        self._newest = reports
        self._posting = [post for post in self._posting if not post.done()] + posts
        for next_answer in asyncio.as_completed(posts):
            yield await next_answer

    async def _post_if_newest(
        self, address: str, route: str, reports: Mapping[str, object]
    ) -> _Answer:
        async with self._turns[address]:
            if reports is not self._newest:
                return _Answer(address, Receipt.NONE)
            return await self._post(address, route, reports[address])

    async def _first_receipt(
        self, route: str, answers: AsyncIterator[_Answer]
    ) -> tuple[str | None, Receipt]:
        problems, receipt = [], Receipt.NONE
        async for answer in answers:
            if answer.receipt is Receipt.ACKNOWLEDGED:
                if self.problems.pop(route, None):
                    log.info("%s%s acknowledges reports", answer.address, route)
                return answer.address, answer.receipt
            problems.append(f"{answer.address}{route}: {answer.problem}")
            receipt = receipt if answer.receipt is Receipt.NONE else answer.receipt
        repeated = route in self.problems  # one failure is usual while the bundled router starts
        self.problems[route] = "; ".join(problems)
        if repeated:
            self._log_limiter.warn(route, f"keeping a report to send again: {self.problems[route]}")
        return None, receipt

    async def _post(self, address: str, route: str, report: object) -> _Answer:
        try:
            # A redirect would turn the POST into a GET, and its 200 into a false receipt.
            async with self._http.post(
                address + route, data=msgspec.json.encode(report), allow_redirects=False
            ) as reply:
                status = reply.status
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            return _Answer(address, Receipt.NONE, describe_failure(error))
        if 200 <= status < 300:
            if ROUTER_HEADER in reply.headers:
                self._routers.add(address)
            return _Answer(address, Receipt.ACKNOWLEDGED)
        receipt = Receipt.NONE
        if status >= 400 and status not in _NOT_ITS_FAULT:
            receipt = Receipt.REFUSED if status < 500 else Receipt.FAILED
        advice = " (is MASTER_TOKEN the control plane's?)" if status in (401, 403) else ""
        return _Answer(address, receipt, f"status {status}{advice}")

"""Posting a report to the first address that acknowledges it."""

import asyncio
import enum
import logging
from collections.abc import Mapping

import aiohttp
import msgspec
from msgspec.structs import replace

from workergate.runtime.http_client import describe_failure
from workergate.runtime.logs import Throttle
from workergate.settings import Settings
from workergate.vast.additions import INNER_URL_HEADER, ROUTER_HEADER, Offer
from workergate.vast.wire import DeleteRequests, WorkerStatus

log = logging.getLogger(__name__)

_TAKES_NO_DELETIONS = "https://cloud.vast.ai/api/v0"
# These say nothing about the content of a post.
_NOT_ITS_FAULT = frozenset({401, 403, 404, 405, 408, 429, 502, 503, 504})


class Receipt(enum.Enum):
    ACKNOWLEDGED = enum.auto()
    REFUSED = enum.auto()  # a 4xx, which is likely to be about what it holds
    FAILED = enum.auto()  # a 5xx, which may be
    NONE = enum.auto()


class ControlPlane:
    def __init__(self, settings: Settings) -> None:
        self.problems: dict[str, str] = {}  # by route, until it is acknowledged again
        self._addresses = settings.report_addr
        self._routers: set[str] = set()  # the addresses that have answered as a bundled router
        self._last_heard_by: str | None = None
        self._last_offer: Offer | None = None
        self._throttle = Throttle(log, interval_s=30)
        inner = {INNER_URL_HEADER: settings.worker_inner_url} if settings.worker_inner_url else {}
        self._http = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=10, connect=3),
            headers={"Content-Type": "application/json"} | inner,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def post_status(self, status: WorkerStatus, offer: Offer | None) -> str | None:
        """The address that acknowledged it."""
        told = dict.fromkeys(self._routers, replace(status, serves=offer)) if offer else {}
        reports = {address: told.get(address, status) for address in self._addresses}
        address = self._last_heard_by = (await self._post("/worker_status/", reports))[0]
        self._last_offer = offer if address in told else None
        return address

    def owes(self, offer: Offer | None) -> bool:
        """Whether the last status went to a bundled router, and without this offer."""
        return self._last_heard_by in self._routers and offer != self._last_offer

    async def post_deletions(self, deletions: DeleteRequests) -> Receipt:
        addresses = tuple(each for each in self._addresses if each != _TAKES_NO_DELETIONS)
        if not addresses:
            return Receipt.ACKNOWLEDGED
        return (await self._post("/delete_requests/", dict.fromkeys(addresses, deletions)))[1]

    async def aclose(self) -> None:
        await self._http.close()

    async def _post(self, route: str, reports: Mapping[str, object]) -> tuple[str | None, Receipt]:
        """`reports` holds what to send to each address."""
        problems, receipt = [], Receipt.NONE
        for address, report in reports.items():
            try:
                # A redirect would turn the POST into a GET, and its 200 into a false receipt.
                async with self._http.post(
                    address + route, data=msgspec.json.encode(report), allow_redirects=False
                ) as reply:
                    if 200 <= reply.status < 300:
                        if ROUTER_HEADER in reply.headers:
                            self._routers.add(address)
                        if self.problems.pop(route, None):
                            log.info("%s%s acknowledges reports", address, route)
                        return address, Receipt.ACKNOWLEDGED
                    if reply.status >= 400 and reply.status not in _NOT_ITS_FAULT:
                        receipt = Receipt.REFUSED if reply.status < 500 else Receipt.FAILED
                    problem = f"status {reply.status}"
                    if reply.status in (401, 403):
                        problem += " (is MASTER_TOKEN the control plane's?)"
            except (aiohttp.ClientError, asyncio.TimeoutError) as error:
                problem = describe_failure(error)
            problems.append(f"{address}{route}: {problem}")
        repeated = route in self.problems  # one failure is usual while the bundled router starts
        self.problems[route] = "; ".join(problems)
        if repeated:
            self._throttle.warn(route, f"keeping a report to send again: {self.problems[route]}")
        return None, receipt

"""This module posts reports to the control plane.

The addresses are tried in order until one acknowledges the report. With REPORT_TO_ALL, a status
goes to all of them at once.
"""

import asyncio
import enum
import logging
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

import aiohttp
import msgspec
from msgspec.structs import replace

from workergate.runtime.http_client import control_plane_connector, describe_failure
from workergate.runtime.logs import LogLimiter
from workergate.settings import Settings
from workergate.vast.extensions import (
    INNER_URL_HEADER,
    ROUTER_HEADER,
    WORKER_HEADER,
    Offer,
    UsageReport,
)
from workergate.vast.wire import DeleteRequests, WorkerStatus

log = logging.getLogger(__name__)

_STATUS, _DELETIONS = "/worker_status/", "/delete_requests/"
_ADDRESS_WITHOUT_DELETIONS = "https://cloud.vast.ai/api/v0"
# These statuses say nothing about whether the content of a post is acceptable.
_UNRELATED_TO_CONTENT = frozenset({401, 403, 404, 405, 408, 429, 502, 503, 504})


class PostResult(enum.Enum):
    ACKNOWLEDGED = enum.auto()
    REFUSED = enum.auto()  # The answer was a 4xx, which the post's content probably caused.
    FAILED = enum.auto()  # The answer was a 5xx, which the post's content may have caused.
    UNAVAILABLE = (
        enum.auto()
    )  # There was no answer, or one that is unrelated to the post's content.


class _Response(NamedTuple):
    address: str
    result: PostResult
    problem: str = ""


class ControlPlane:
    def __init__(self, settings: Settings) -> None:
        # This holds each route's last failure, until a post to that route is acknowledged.
        self.problems: dict[str, str] = {}
        self.router_has_last_status = False  # with its offer and its usage
        self._addresses = settings.report_addr
        self._to_all = settings.report_to_all
        # These addresses are known to be bundled routers, from the settings or from their answers.
        self._routers = set(self._addresses if self._to_all else ())
        self._posting: list[asyncio.Task[_Response]] = []
        self._newest: Mapping[str, object] = {}
        self._locks = {address: asyncio.Lock() for address in self._addresses}
        self._last_acknowledged_by: str | None = None
        self._last_offer: Offer | None = None
        self._log_limiter = LogLimiter(log, interval_s=30)
        inner = {INNER_URL_HEADER: settings.worker_inner_url} if settings.worker_inner_url else {}
        self._http = aiohttp.ClientSession(
            connector=control_plane_connector(settings.router_trust),
            timeout=aiohttp.ClientTimeout(total=10, connect=3),
            headers={"Content-Type": "application/json", WORKER_HEADER: "1"} | inner,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def post_status(
        self, status: WorkerStatus, offer: Offer | None, usage: UsageReport | None
    ) -> str | None:
        """Post a status, and return the address that acknowledged it or None.

        Only bundled routers are sent the `offer` and the `usage`.
        """
        extended = replace(status, serves=offer or msgspec.UNSET, usage=usage or msgspec.UNSET)
        routers = set(self._routers)  # an answer may add one, which has then had the plain status
        reports = {each: extended if each in routers else status for each in self._addresses}
        posting = self._post_concurrently if self._to_all else self._post_in_order
        address, _ = await self._first_acknowledgement(_STATUS, posting(_STATUS, reports))
        self._last_acknowledged_by = address
        self.router_has_last_status = address in routers
        self._last_offer = offer if self.router_has_last_status else None
        return address

    def has_unsent_offer(self, offer: Offer | None) -> bool:
        """Return whether a bundled router took the last status, but has not seen this offer."""
        return self._last_acknowledged_by in self._routers and offer != self._last_offer

    async def post_deletions(self, deletions: DeleteRequests) -> PostResult:
        addresses = tuple(each for each in self._addresses if each != _ADDRESS_WITHOUT_DELETIONS)
        if not addresses:
            return PostResult.ACKNOWLEDGED
        responses = self._post_in_order(_DELETIONS, dict.fromkeys(addresses, deletions))
        return (await self._first_acknowledgement(_DELETIONS, responses))[1]

    async def aclose(self) -> None:
        if self._posting:  # The last status may still be on its way to a slower router.
            await asyncio.wait(self._posting, timeout=1)
        await self._http.close()

    async def _post_in_order(
        self, route: str, reports: Mapping[str, object]
    ) -> AsyncIterator[_Response]:
        """Post to one address after another. `reports` maps each address to its report."""
        for address, report in reports.items():
            yield await self._post(address, route, report)

    async def _post_concurrently(
        self, route: str, reports: Mapping[str, object]
    ) -> AsyncIterator[_Response]:
        """Post to all addresses at once, and yield the responses as they arrive.

        A slow router delays no other, and its post continues after the first acknowledgement.
        """
        posts = [
            asyncio.create_task(self._post_if_newest(each, route, reports)) for each in reports
        ]
        self._newest = reports
        self._posting = [post for post in self._posting if not post.done()] + posts
        for next_response in asyncio.as_completed(posts):
            yield await next_response

    async def _post_if_newest(
        self, address: str, route: str, reports: Mapping[str, object]
    ) -> _Response:
        async with self._locks[address]:
            if reports is not self._newest:
                return _Response(address, PostResult.UNAVAILABLE)
            return await self._post(address, route, reports[address])

    async def _first_acknowledgement(
        self, route: str, responses: AsyncIterator[_Response]
    ) -> tuple[str | None, PostResult]:
        problems, result = [], PostResult.UNAVAILABLE
        async for response in responses:
            if response.result is PostResult.ACKNOWLEDGED:
                if self.problems.pop(route, None):
                    log.info("%s%s acknowledges reports", response.address, route)
                return response.address, response.result
            problems.append(f"{response.address}{route}: {response.problem}")
            result = result if response.result is PostResult.UNAVAILABLE else response.result
        # A single failure is not logged, because one is usual while the bundled router starts.
        repeated = route in self.problems
        self.problems[route] = "; ".join(problems)
        if repeated:
            self._log_limiter.warn(route, f"keeping a report to send again: {self.problems[route]}")
        return None, result

    async def _post(self, address: str, route: str, report: object) -> _Response:
        try:
            # A redirect would turn the POST into a GET, whose 200 would look like an
            # acknowledgement.
            async with self._http.post(
                address + route, data=msgspec.json.encode(report), allow_redirects=False
            ) as reply:
                status = reply.status
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            return _Response(address, PostResult.UNAVAILABLE, describe_failure(error))
        if 200 <= status < 300:
            if ROUTER_HEADER in reply.headers:
                self._routers.add(address)
            return _Response(address, PostResult.ACKNOWLEDGED)
        result = PostResult.UNAVAILABLE
        if status >= 400 and status not in _UNRELATED_TO_CONTENT:
            result = PostResult.REFUSED if status < 500 else PostResult.FAILED
        advice = " (is MASTER_TOKEN the control plane's?)" if status in (401, 403) else ""
        return _Response(address, result, f"status {status}{advice}")

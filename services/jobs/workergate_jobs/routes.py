"""These routes answer the front: first for its clients, then about runs, then for its stop."""

import asyncio
import contextlib
import hmac
import math
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from aiohttp import web

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.http.errors import Cause, HttpError, malformed
from workergate.jobs.delivery import Target
from workergate.jobs.messages import (
    CALLER_HEADER,
    HEAD_BYTES_HEADER,
    Credentials,
    ListQuery,
    NotStarted,
    Order,
    Start,
    Submission,
    encode_error,
    no_such_job,
)
from workergate.runtime.http_server import json_response
from workergate_jobs.attempt import run_id
from workergate_jobs.blobs.interface import PIECE_BYTES
from workergate_jobs.deliveries.worker import DeliveryWorker
from workergate_jobs.downloads import send_result
from workergate_jobs.files import JobFiles
from workergate_jobs.housekeeping import Housekeeping
from workergate_jobs.records import STATES, End, Job, failure
from workergate_jobs.recovery import Recovery
from workergate_jobs.runner import Runner
from workergate_jobs.store import ANY, QUEUED, Found, Store
from workergate_jobs.submissions import Submissions, cannot_store

if TYPE_CHECKING:
    from workergate_jobs.batches.routes import BatchRoutes

T = TypeVar("T")

_STOP_S = 5


class Routes:
    def __init__(
        self,
        store: Store,
        files: JobFiles,
        submissions: Submissions,
        runner: Runner,
        housekeeping: Housekeeping,
        deliveries: DeliveryWorker,
        recovery: Recovery,
        batches: "BatchRoutes | None",
    ) -> None:
        self._batches = batches
        self._store = store
        self._files = files
        self._submissions = submissions
        self._runner = runner
        self._housekeeping = housekeeping
        self._deliveries = deliveries
        self._recovery = recovery
        self._table: dict[str, Callable[[web.BaseRequest], Awaitable[Any]]] = {
            "/ping": self._ping,
            "/check": self._check,
            "/submit": self._submit,
            "/get": self._get,
            "/result": self._result,
            "/cancel": self._cancel,
            "/delete": self._delete,
            "/list": self._list,
            "/start": self._start,
            "/not-started": self._take_back,
            "/interrupt": self._interrupt,
            "/shed": self._shed,
            "/stop-claiming": self._stop_claiming,
            "/finish-runs": self._finish_runs,
            "/finish-deliveries": self._finish_deliveries,
        }

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            if self._batches and CALLER_HEADER in request.headers:
                return await self._batches.handle(request)
            answer = await self._table[request.path](request)
        except HttpError as error:
            return encode_error(error)
        except REDIS_ERRORS as error:
            return encode_error(cannot_store(error))
        return answer if isinstance(answer, web.StreamResponse) else json_response(answer or {})

    async def _ping(self, _: web.BaseRequest) -> None:
        """Show that the service listens."""

    async def _check(self, request: web.BaseRequest) -> dict[str, Any] | None:
        order = await _read(request, Order)
        if order.key:
            await self._recovery.until_complete()
        found = await self._submissions.check(order)
        return self._describe(found, with_token=True) if found else None

    async def _submit(self, request: web.BaseRequest) -> dict[str, Any]:
        body = request.content
        head = await body.readexactly(int(request.headers[HEAD_BYTES_HEADER]))
        submission = msgspec.json.decode(head, type=Submission)
        payload = await body.read() if submission.order.size <= PIECE_BYTES else body.iter_any()
        return self._describe(await self._submissions.submit(submission, payload), with_token=True)

    async def _get(self, request: web.BaseRequest) -> dict[str, Any]:
        return self._describe(await self._authenticate(request))

    async def _cancel(self, request: web.BaseRequest) -> dict[str, Any]:
        found = await self._end(await self._authenticate(request))
        return self._describe(await self._store.find(found.job.id) or found)

    async def _delete(self, request: web.BaseRequest) -> dict[str, Any]:
        job = (await self._end(await self._authenticate(request))).job
        await self._store.delete(job.id)
        return {"id": job.id, "deleted": True, "internal": _internal(job) | {"run": None}}

    async def _end(self, found: Found) -> Found:
        has_ended = await self._store.finish(found.job.id, ANY, End("cancelled", time.time()))
        if has_ended and (run := self._runner.run_of(found.job)):
            run.abandon()  # any other runner notices at its next beat
        return found

    async def _result(self, request: web.BaseRequest) -> web.StreamResponse:
        job = (await self._authenticate(request)).job
        if not (job.end and (reply := job.end.reply)):
            when = "has no result" if job.end else "has no result yet"
            error = HttpError(Cause.NO_RESULT, f"the job {when}: its state is {job.state}")
            error.details = {"state": job.state}
            raise error
        try:
            response, is_whole = await send_result(self._files, job, reply, request)
        except FileNotFoundError:
            raise no_such_job() from None
        if is_whole:
            with contextlib.suppress(*REDIS_ERRORS):
                await self._store.record_fetch(job.id)
        return response

    async def _list(self, request: web.BaseRequest) -> dict[str, Any]:
        query = await _read(request, ListQuery)
        if query.state not in (None, *STATES):
            raise malformed({"state": f"expected one of {', '.join(STATES)}"})
        states = [query.state] if query.state else STATES
        before = math.inf if query.before is None else query.before
        page = await self._store.page([query.team], states, before, query.limit + 1, rising=False)
        jobs = [self._describe(found, with_token=True) for found in page[: query.limit]]
        for job in jobs:
            del job["internal"]
        return {"object": "list", "data": jobs, "has_more": len(page) > query.limit}

    async def _start(self, request: web.BaseRequest) -> web.Response:
        may_start = await self._runner.start(await _read(request, Start))
        return web.Response(status=200 if may_start else 409)

    async def _take_back(self, request: web.BaseRequest) -> None:
        await self._runner.take_back(await _read(request, NotStarted))

    async def _interrupt(self, request: web.BaseRequest) -> None:
        """Interrupt all runs with the given cause, and tell the front of the jobs that end."""
        self._runner.interrupt(await _read(request, str))
        await self._runner.until_idle(_STOP_S)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._housekeeping.catch_up(), _STOP_S)

    async def _shed(self, request: web.BaseRequest) -> None:
        """Fail the queued jobs that have a webhook, apart from the given number at the front."""
        kept, end = (
            await _read(request, int),
            failure("the worker stopped before the job could run"),
        )
        shed = (await self._store.queued_with_webhook())[kept:]
        await asyncio.gather(*(self._store.finish(job_id, QUEUED, end) for job_id in shed))

    async def _stop_claiming(self, _: web.BaseRequest) -> None:
        self._runner.stop_claiming()

    async def _finish_runs(self, request: web.BaseRequest) -> None:
        await self._runner.until_none_is_running(await _read(request, float))

    async def _finish_deliveries(self, request: web.BaseRequest) -> None:
        await self._deliveries.finish(await _read(request, float))

    async def _authenticate(self, request: web.BaseRequest) -> Found:
        credentials = await _read(request, Credentials)
        job_id, token = credentials.id.strip(), credentials.token.strip().encode()
        if (found := await self._store.find(job_id)) is None:
            await self._recovery.until_complete()
            found = await self._store.find(job_id)
        if not (
            found and not found.job.scope and hmac.compare_digest(token, found.job.token.encode())
        ):
            raise no_such_job()
        return found

    def _describe(self, found: Found, *, with_token: bool = False) -> dict[str, Any]:
        job = found.job
        run, delivery = self._runner.run_of(job), found.delivery if job.end else None
        events = (run.job if run else job).events if job.state == "running" else 0
        reply = job.end.reply if job.end else None
        return {
            **job.summary(),
            **({"token": job.token} if with_token else {}),
            "route": job.route,
            "position": found.position,
            "progress": {"events": events} if events else None,
            "starts": job.starts,
            "deadline_at": job.deadline_at,
            "expires_at": job.expires_at,
            "result_status": reply and reply.status,
            "result_bytes": reply and reply.size,
            "upload": _delivery_status(delivery.upload if delivery else None),
            "webhook": _delivery_status(delivery.webhook if delivery else None),
            "internal": _internal(job),
        }


def _internal(job: Job) -> dict[str, Any]:
    """Return what only the front may see."""
    return {
        "run": run_id(job) if job.state == "running" else None,
        "worker": job.worker,
        "entry_id": job.entry.id if job.entry else None,
        "request_idx": job.entry.request_idx if job.entry else None,
    }


async def _read(request: web.BaseRequest, shape: type[T]) -> T:
    return msgspec.json.decode(await request.content.read(), type=shape)


def _delivery_status(target: Target | None) -> dict[str, Any] | None:
    if target is None:
        return None
    return {"state": target.state, "tries": target.tries, "error": target.error}

"""The workers keep the jobs, so the gateway must find the right worker for each /v1/jobs call."""

import asyncio
import contextlib
import json
import time
import weakref
from collections.abc import AsyncIterator

from msgspec.structs import replace

from workergate.http.context import RequestContext
from workergate.http.errors import HttpError
from workergate.vast.extensions import worker_of_job
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.worker import Worker
from workergate_router.gateway.parsing import fields_of, text_of
from workergate_router.gateway.record import RequestRecord
from workergate_router.request import GatewayRequest
from workergate_router.scheduling.affinity import AffinityMap
from workergate_router.scheduling.scheduler import require_job_worker
from workergate_router.targets.sender import Sender


class Jobs:
    def __init__(self, fleet: Fleet, workers: Sender) -> None:
        self._fleet = fleet
        self._workers = workers
        self._by_idempotency_hash = AffinityMap()
        self._locks: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def pin(
        self, request: GatewayRequest, record: RequestRecord
    ) -> AsyncIterator[GatewayRequest]:
        """Pin a repeated submission to the worker of the first, which alone knows its key.

        Submissions with the same idempotency key run one at a time.
        """
        if request.job is None or (key := request.job.idempotency_hash) is None:
            yield request
            return
        record.begin(request)  # its client may leave while it waits for the lock
        async with self._locks.setdefault(key, asyncio.Lock()):
            job = replace(request.job, worker_id=self._by_idempotency_hash.get(key))
            try:
                yield replace(request, job=job)
            finally:
                if record.worker:
                    self._by_idempotency_hash.put([key], record.worker.id)

    async def look_up(self, path: str, body: bytes | bytearray, context: RequestContext) -> int:
        """Pass a call about a job to its worker, ready or not, and return the reply's status.

        Such a call does not wait in the queue, because it gives the engine no work.
        """
        fields = fields_of(body)
        credentials = {name: text_of(fields.get(name)) or "" for name in ("id", "token")}
        if not all(credentials.values()):
            raise HttpError(422, "give the job's `id` and `token`, as its submission got them")
        *others, last = self._workers_with(credentials["id"].strip())
        query = json.dumps(credentials).encode()
        for worker in others:
            with contextlib.suppress(HttpError):  # the next one may have the job
                return await self._workers.ask_about_job(worker, path, query, context)
        return await self._workers.ask_about_job(last, path, query, context)

    def _workers_with(self, job_id: str) -> list[Worker]:
        if (worker_id := worker_of_job(job_id)) is not None:
            if workers := self._fleet.job_workers(worker_id, time.monotonic()):
                return workers
            require_job_worker(self._fleet, worker_id)
        raise HttpError(404, "no worker of this router has a job with that id")

"""These routes answer the calls to /v1/files and /v1/batches, which the gateway passes on."""

import asyncio
import json
import math
import time
from typing import Any

import msgspec
from aiohttp import web

from workergate.http.errors import HttpError, malformed
from workergate.http.fields import MAX_FIELD_BYTES, parse_object
from workergate.jobs.messages import CALLER_HEADER, Caller, Order
from workergate.runtime.http_server import json_response
from workergate_jobs.batches import api, ids
from workergate_jobs.batches.file_store import INPUT_PURPOSE, OUTPUT_PURPOSE, FileStore
from workergate_jobs.batches.keeper import Keeper
from workergate_jobs.batches.uploads import upload
from workergate_jobs.downloads import send_result
from workergate_jobs.files import Record
from workergate_jobs.records import Batch, Job
from workergate_jobs.store import Store
from workergate_jobs.submissions import Submissions

_BATCH_STATES = ("open", "succeeded", "failed")
_READING_S, _POLL_S = 45, 0.1


class BatchRoutes:
    def __init__(
        self,
        store: Store,
        file_store: FileStore,
        submissions: Submissions,
        keeper: Keeper,
    ) -> None:
        self._store = store
        self._file_store = file_store
        self._submissions = submissions
        self._keeper = keeper

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        caller = msgspec.convert(json.loads(request.headers[CALLER_HEADER]), Caller)
        team, own = caller.team, self._file_store.own
        match [request.method, *request.path.rstrip("/").split("/")[2:]]:
            case ["POST", "files"]:
                answer = api.file_object(
                    await upload(request, caller, self._store, self._file_store)
                )
            case ["GET", "files"]:
                answer = await self._list_files(team, request)
            case ["GET", "files", file_id]:
                answer = api.file_object(await own(team, ids.FILE, file_id))
            case ["GET", "files", file_id, "content"]:
                return await self._content(await own(team, ids.FILE, file_id), request)
            case ["DELETE", "files", file_id]:
                answer = await self._delete(await own(team, ids.FILE, file_id))
            case ["POST", "batches"]:
                answer = api.batch_object(await self._create(caller, request))
            case ["GET", "batches"]:
                answer = await self._list_batches(team, request)
            case ["GET", "batches", batch_id]:
                answer = api.batch_object(await own(team, ids.BATCH, batch_id))
            case ["POST", "batches", batch_id, "cancel"]:
                answer = api.batch_object(await self._cancel(await own(team, ids.BATCH, batch_id)))
            case _:
                raise HttpError(404, f"the Batch API has no {request.method} {request.path:.100}")
        return json_response(answer)

    async def _list_files(self, team: str, request: web.BaseRequest) -> dict[str, Any]:
        query = api.read_texts(request.query, api.FilesQuery, "query")
        purposes = (
            each for each in (INPUT_PURPOSE, OUTPUT_PURPOSE) if query.purpose in (None, each)
        )
        scopes, rising = [ids.scope(each, team) for each in purposes], query.order == "asc"
        start = _start_of_page(ids.FILE, query.after, rising=rising)
        await self._file_store.recovery.until_complete()
        page = await self._store.page(scopes, ["succeeded"], start, query.limit + 1, rising=rising)
        return api.page_object([api.file_object(each.job) for each in page], query.limit)

    async def _list_batches(self, team: str, request: web.BaseRequest) -> dict[str, Any]:
        query = api.read_texts(request.query, api.BatchesQuery, "query")
        scopes = [ids.scope("batches", team)]
        start = _start_of_page(ids.BATCH, query.after, rising=False)
        await self._file_store.recovery.until_complete()
        page = await self._store.page(scopes, _BATCH_STATES, start, query.limit + 1, rising=False)
        return api.page_object([api.batch_object(each.job) for each in page], query.limit)

    async def _content(self, file: Job, request: web.BaseRequest) -> web.StreamResponse:
        assert file.end
        assert file.end.reply
        try:
            return (await send_result(self._file_store.files, file, file.end.reply, request))[0]
        except FileNotFoundError:
            raise HttpError(404, "the file has just been deleted") from None

    async def _delete(self, file: Job) -> dict[str, Any]:
        """A batch copies its input while it is validated, so this waits until then."""
        deadline = time.monotonic() + _READING_S
        while any(
            job.batch and (job.batch.input_file_id, job.batch.status) == (file.id, "validating")
            for job in await self._store.open_batches()
        ):
            if time.monotonic() > deadline:
                raise HttpError(409, "a batch is still reading the file; delete it later")
            await asyncio.sleep(_POLL_S)
        await self._store.delete(file.id)
        return {"id": file.id, "object": "file", "deleted": True}

    async def _create(self, caller: Caller, request: web.BaseRequest) -> Job:
        body = b""
        async for piece in request.content.iter_any():
            if len(body := body + piece) > MAX_FIELD_BYTES:
                raise malformed({"body": f"longer than {MAX_FIELD_BYTES} bytes"})
        asked = parse_object(body, api.NewBatch)
        window_s, endpoint = asked.window_s(), "/" + asked.endpoint.strip().removeprefix("/")
        file = await self._file_store.own(caller.team, ids.FILE, asked.input_file_id.strip())
        if not (file.file and file.file.purpose == INPUT_PURPOSE):
            raise malformed({"input_file_id": "it is a batch's output, and no input"})
        batch_id = ids.new_id(ids.BATCH, time.time())
        created_at = ids.created_at(ids.BATCH, batch_id) or 0
        job = Job(
            id=batch_id,
            token="",
            route=endpoint,
            created_at=created_at,
            deadline_at=created_at + window_s,
            size=file.size,
            team=caller.team,
            state="open",
            scope=ids.scope("batches", caller.team),
            batch=Batch(
                endpoint=endpoint,
                input_file_id=file.id,
                completion_window=asked.completion_window,
                metadata=asked.metadata,
                output_lasts_s=(asked.output_expires_after or api.Expiry()).seconds,
            ),
        )
        order = Order(team=caller.team, size=file.size, shares_room=caller.shares_room)
        await self._submissions.store_new(Record(job), order)
        self._keeper.is_due.set()
        return job

    async def _cancel(self, job: Job) -> Job:
        assert job.batch
        if not job.cancelled_at:
            if job.batch.status not in ("validating", "in_progress"):
                raise HttpError(400, f"the batch cannot be cancelled, for it is {job.batch.status}")
            job.cancelled_at = time.time()
            await self._store.amend(job.id, cancelled_at=job.cancelled_at)
        return job


def _start_of_page(prefix: str, after: str | None, *, rising: bool) -> float:
    if after is None:
        return -math.inf if rising else math.inf
    if (created_at := ids.created_at(prefix, after)) is None:
        raise malformed({"after": "give the id of the last page's last item"})
    return created_at

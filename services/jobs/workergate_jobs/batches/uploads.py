"""An upload is a multipart form, whose file goes to the storage as it arrives."""

import time
from collections.abc import AsyncIterator

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from workergate.http.disposition import disposition_parameters
from workergate.http.errors import Cause, HttpError, malformed
from workergate.jobs.messages import Caller, Order
from workergate_jobs.batches import ids
from workergate_jobs.batches.api import Expiry, read_texts
from workergate_jobs.batches.file_store import INPUT_PURPOSE, FileStore
from workergate_jobs.blobs.interface import PIECE_BYTES
from workergate_jobs.records import File, Job
from workergate_jobs.store import Store

LARGEST_FILE_BYTES = 200 * 2**20  # as at OpenAI

_MOST_PARTS, _LONGEST_FIELD_BYTES = 10, 8192
_LONGEST_NAME = 255
# aiohttp raises these for a form that is broken.
_BAD_FORM = (ValueError, RuntimeError, AssertionError, HttpProcessingError, web.RequestPayloadError)


async def upload(
    request: web.BaseRequest, caller: Caller, store: Store, file_store: FileStore
) -> Job:
    if request.content_type != "multipart/form-data":
        raise malformed({"body": "send a multipart form with `file` and `purpose`"})
    _check_size(caller.body_bytes - _MOST_PARTS * _LONGEST_FIELD_BYTES, LARGEST_FILE_BYTES)
    order = Order(team=caller.team, size=caller.body_bytes, shares_room=caller.shares_room)
    draft = await file_store.begin(ids.new_id(ids.FILE, time.time()), order.team, order.size, order)
    try:
        fields, name, size = await _read_form(request, draft, file_store)
        if size > order.size:  # it came compressed, or without a length
            order.size = size - order.size
            await store.check(order)
        if fields.get("purpose", "").strip().lower() != INPUT_PURPOSE:
            raise malformed({"purpose": "only files for a batch are stored here; give `batch`"})
        given = {key: fields.get(f"expires_after[{key}]", "") for key in Expiry.__struct_fields__}
        expiry = read_texts(given, Expiry, "expires_after")
        return await file_store.publish(draft, File(name, INPUT_PURPOSE), size, expiry.seconds)
    except BaseException:
        await file_store.discard(draft)
        raise


async def _read_form(
    request: web.BaseRequest, draft: Job, file_store: FileStore
) -> tuple[dict[str, str], str, int]:
    """Store the form's file. Return the other fields, and the file's name and size."""
    fields, name, size = {}, "", None
    try:
        reader = await request.multipart()
        for _ in range(_MOST_PARTS):
            if not isinstance(part := await reader.next(), BodyPartReader):
                break
            parameters = disposition_parameters(part.headers.get("Content-Disposition", ""))
            if (field := parameters.get("name", "")) != "file":
                text = b"".join([piece async for piece in _pieces(part, _LONGEST_FIELD_BYTES)])
                fields[field] = text.decode(errors="replace")
            elif size is None:
                name = parameters.get("filename", "")[:_LONGEST_NAME]
                size = await file_store.write(draft, _pieces(part, LARGEST_FILE_BYTES))
            else:
                raise malformed({"file": "send one file at a time"})
    except _BAD_FORM:
        raise malformed({"body": "it is not the multipart form that it claims to be"}) from None
    if size is None:
        raise malformed({"file": "missing"})
    return fields, name.encode(errors="replace").decode() or "upload.jsonl", size


async def _pieces(part: BodyPartReader, most_bytes: int) -> AsyncIterator[bytes]:
    size = 0
    while not part.at_eof():
        piece = await part.read_chunk(PIECE_BYTES)
        _check_size(size := size + len(piece), most_bytes)
        yield piece


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        message = f"a file may have 200 MB ({LARGEST_FILE_BYTES:,} bytes), and a field far less"
        raise HttpError(Cause.TOO_LARGE, f"{message}; split the file into several batches")

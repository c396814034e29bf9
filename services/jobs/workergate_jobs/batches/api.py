"""These are the shapes of OpenAI's Batch API: what a client sends, and what it is shown."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from workergate.http.errors import malformed
from workergate.http.fields import describe_problem
from workergate.jobs.durations import parse_duration
from workergate.jobs.request import LONGEST_DEADLINE_S
from workergate_jobs.records import Job

T = TypeVar("T")

FILES_LAST_S = 30 * 86_400

_STAMPED = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelled")
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class Expiry(Struct):
    seconds: Annotated[int, Meta(ge=3600, le=FILES_LAST_S)] = FILES_LAST_S
    anchor: Literal["created_at"] = "created_at"


class NewBatch(Struct):
    input_file_id: str
    endpoint: Annotated[str, Meta(max_length=2048)]
    completion_window: Annotated[str, Meta(max_length=20)]
    metadata: _Metadata | None = None
    output_expires_after: Expiry | None = None

    def window_s(self) -> float:
        try:
            # A bare 24 may mean hours, and would end the batch after as many seconds.
            has_unit = self.completion_window.strip()[-1:].isalpha()
            seconds = parse_duration(self.completion_window if has_unit else "")
        except ValueError as error:
            raise malformed({"completion_window": str(error)}) from None
        if not 1 <= seconds <= LONGEST_DEADLINE_S:
            raise malformed({"completion_window": "it must be between 1s and 30d"})
        return seconds


class FilesQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class BatchesQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


def read_texts(texts: Mapping[str, str], shape: type[T], where: str) -> T:
    """Convert the fields of a query or a form, or raise HttpError."""
    try:
        given = {name: text.strip() for name, text in texts.items() if text.strip()}
        return msgspec.convert(given, shape, strict=False)
    except ValueError as error:
        raise malformed({where: describe_problem(error)}) from None


def file_object(job: Job) -> dict[str, Any]:
    assert job.file
    return {
        "id": job.id,
        "object": "file",
        "bytes": job.size,
        "created_at": int(job.created_at),
        "expires_at": _whole(job.expires_at),
        "filename": job.file.name,
        "purpose": job.file.purpose,
        "status": "processed",
    }


def batch_object(job: Job) -> dict[str, Any]:
    batch = job.batch
    assert batch
    tokens, models = batch.tokens, {each.model for each in batch.targets}
    is_cancelling = job.cancelled_at and not job.end
    return {
        "id": job.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "input_file_id": batch.input_file_id,
        "completion_window": batch.completion_window,
        "metadata": batch.metadata,
        "model": models.pop() or None if len(models) == 1 else None,
        "status": "cancelling" if is_cancelling else batch.status,
        "errors": {"object": "list", "data": batch.problems} if batch.problems else None,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "created_at": int(job.created_at),
        "expires_at": int(job.deadline_at),
        "cancelling_at": _whole(job.cancelled_at),
        **{f"{status}_at": _whole(batch.reached_at.get(status)) for status in _STAMPED},
        "expected_end_at": None if is_cancelling else _whole(batch.expected_end_at),
        "request_counts": {
            "total": batch.total,
            "completed": batch.completed,
            "failed": batch.failed,
        },
        "usage": {
            "input_tokens": tokens.input,
            "input_tokens_details": {"cached_tokens": tokens.cached},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.input + tokens.output,
        },
    }


def page_object(objects: list[dict[str, Any]], limit: int) -> dict[str, Any]:
    """`objects` has one more than the limit, if there are more."""
    data = objects[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    more = len(objects) > limit
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}


def _whole(moment: float | None) -> int | None:
    return None if moment is None else int(moment)

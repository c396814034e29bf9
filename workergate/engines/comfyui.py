"""These hooks run, cancel and follow jobs on ComfyUI behind ai-dock's API wrapper.

The wrapper stores a job under its `request_id`, which clients choose and may repeat. A job keeps
its client's id unless another job is using it, so that cancelling one never cancels another.
"""

import collections
import re
import time
import uuid
import weakref
from collections.abc import Generator
from typing import Any
from urllib.parse import quote

import msgspec

from workergate.hooks import EngineCall, Payload, PayloadError, Reply, Settings

# The wrapper uses the id as a folder's name. It also searches error messages, which may quote the
# id, for words such as "illegal memory access", and then stops using the GPU.
_SAFE_ID = re.compile(r"(?!/|.*\.\.(/|$))[!-~]{1,200}")
_BROKEN_WORKFLOW = re.compile(
    r"Preprocessing failed|Generation failed: (ComfyUI (node errors|error|4\d\d)|Execution error"
    # The wrapper says this of a job that ends at once without an output.
    r'|"Result" object has no field)'
)
_MACHINE_ERROR = re.compile(
    r"OSError|Errno|MemoryError|out of memory|Accelerator|CUDA|CUDNN|CUBLAS|Triton|Safetensor", re.I
)
_PERCENT = re.compile(r"Progress: ([0-9]{1,3}(\.[0-9]+)?)%")
_INLINE = "return_outputs_as_base64"
_NO_REASON = "ComfyUI node errors: {}"
_POLLS_FOR_A_NEW_JOB = 20
_LONGEST_STOP_S = 600  # A cancelled job may run on for this long.


class _IdReservation:
    """A request id stays reserved for as long as something refers to this object."""


_reservations: weakref.WeakValueDictionary[int, _IdReservation] = weakref.WeakValueDictionary()
# The wrapper notices a cancellation seconds later, so a cancelled job's id stays reserved.
_cancelled: collections.deque[_IdReservation] = collections.deque(maxlen=1000)


class Job(Payload):
    __slots__ = ("client_id", "engine_id", "reservation")

    def __init__(self, payload: Payload, client_id: str, engine_id: str) -> None:
        self._raw, self.fields = payload.raw, payload.fields
        self.client_id = client_id
        self.engine_id = engine_id
        self.reservation = _reservations[hash(engine_id)] = _IdReservation()


def parse_job(payload: Payload, settings: Settings) -> Job:
    if "input" not in payload:
        raise PayloadError('input is missing; send {"input": {"workflow_json": {...}}}')
    fields = Payload(payload.fields["input"], "input")
    client_id = fields.value("request_id").short() or ""
    if not isinstance(client_id, str):
        raise PayloadError("input.request_id must be a string")
    _check_nodes(fields.fields.get("workflow_json"))
    changes: dict[str, Any] = {}
    if not _SAFE_ID.fullmatch(client_id):
        changes["request_id"] = str(uuid.uuid4())
    elif hash(client_id) in _reservations:
        changes["request_id"] = f"{client_id}-{uuid.uuid4().hex[:12]}"
    # Without a bucket, the reply would name only a path on the worker, which no client can read.
    if not (_INLINE in fields or _names_a_bucket(fields) or settings.s3_bucket_name):
        changes[_INLINE] = True
    if changes:
        payload = payload.with_fields(input=fields.with_fields(**changes))
    return Job(payload, client_id, changes.get("request_id", client_id))


def _names_a_bucket(fields: Payload) -> bool:
    """Return whether a job names an S3 bucket.

    The wrapper's examples send `s3` with empty fields.
    """
    s3 = fields.value("s3")
    return s3.is_object and not Payload(s3.raw).value("bucket_name").is_empty


def _check_nodes(workflow: msgspec.Raw | None) -> None:
    """Refuse a workflow whose entries are not nodes.

    ComfyUI would answer it with 500, and after three of those the wrapper stops using ComfyUI.
    """
    if workflow is None or memoryview(workflow)[0] != ord("{"):
        return
    for name, node in Payload(workflow).fields.items():
        is_object = memoryview(node)[0] == ord("{")
        kind = Payload(node).fields.get("class_type", b'""') if is_object else None
        if kind is None or memoryview(kind)[0] != ord('"'):
            raise PayloadError(
                f"input.workflow_json is not in API format ({name!r:.50} is not a node); "
                "in ComfyUI, use Export (API)"
            )


def stop_job(job: Job, settings: Settings) -> Generator[EngineCall, Reply, None]:
    """Cancel a job once it is running, and return when the wrapper has finished with it.

    Cancelling a job that still waits in the wrapper's queue would crash the wrapper's only worker.
    """
    poll = _result_call(job)
    for _ in range(_POLLS_FOR_A_NEW_JOB):
        reply = yield poll
        if reply.status != 404 or "status" not in _result(reply):
            break
    while (status := _result(reply).get("status")) in ("pending", "processing"):
        reply = yield poll
    if status not in ("generating", None):
        return
    yield cancel_job(job, settings)
    cancelled_at = time.monotonic()
    while (result := _result((yield poll))).get("status") == "cancelled":
        timings = result.get("timings") or {}
        if "completed_at_ms" in timings or time.monotonic() - cancelled_at > _LONGEST_STOP_S:
            return


def job_progress(job: Job, _: Settings) -> Generator[EngineCall, Reply, dict[str, Any] | None]:
    """Return a job's progress. The percentage is that of the running node, such as a sampler."""
    result = _result((yield _result_call(job)))
    # The wrapper also reports "failed" for a job that it has not read yet.
    has_failed = result.get("status", "failed") == "failed"
    if has_failed or not isinstance(message := result.get("message"), str):
        return None
    share = _PERCENT.match(message)
    return {"message": message[:200]} | ({"percent": float(share[1])} if share else {})


def _result_call(job: Job) -> EngineCall:
    return EngineCall(f"/result/{quote(job.engine_id, safe='')}", method="GET")


def _result(reply: Reply) -> Payload:
    try:
        return Payload(msgspec.Raw(reply.body))
    except PayloadError:
        return Payload(msgspec.Raw(b"{}"))


def cancel_job(job: Job, _: Settings) -> EngineCall:
    _cancelled.append(job.reservation)
    return EngineCall(f"/cancel/{quote(job.engine_id, safe='')}")


def restore_id(reply: Reply, job: Job, _: Settings) -> Reply:
    """Put the client's request id back into the reply, and answer 422 for a broken workflow.

    The wrapper answers 500 for that, which Vast's client would retry.
    """
    result, status = _result(reply), reply.status
    changes: dict[str, Any] = {}
    if job.client_id not in ("", job.engine_id) and result.get("id") == job.engine_id:
        changes["id"] = job.client_id
    if result.get("status") == "failed" and (reason := _workflow_error(result.get("message"))):
        changes["error"], status = reason, 422
    if not changes:
        return reply
    return Reply(status, bytes(result.with_fields(**changes).raw), reply.content_type)


def _workflow_error(message: Any) -> str:
    if not isinstance(message, str) or not _BROKEN_WORKFLOW.match(message):
        return ""
    if message.endswith(_NO_REASON):  # The wrapper has dropped ComfyUI's own explanation.
        return (
            "ComfyUI refused the workflow: a class_type is missing or unknown, or it has no output"
        )
    if '"Result" object' in message[:40]:
        return "the workflow gave no output; ComfyUI's log says which node failed"
    if "ComfyUI" in message[:40]:  # ComfyUI refused the workflow before it ran anything.
        return message
    # The text after this quotes the client's inputs.
    exception = message.partition("'traceback': [")[0]
    return "" if _MACHINE_ERROR.search(exception) else message


def check_completed(body: bytes, _job: Job, _: Settings) -> None:
    """Fail a benchmark run whose job did not complete, or it would count as a fast one."""
    result = Payload(msgspec.Raw(body), "the engine's reply")
    if (status := result.get("status")) in ("failed", "cancelled"):
        raise PayloadError(f"the job's status is {status}: {str(result.get('message'))[:300]}")


def is_ready(_body: bytes, _: Settings) -> bool:
    """Accept any 200 from the wrapper's health route, which answers 503 until ComfyUI is up."""
    return True

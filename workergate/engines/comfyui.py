"""ComfyUI behind ai-dock's API wrapper: which job is whose, and when it is ready.

The wrapper files a job under its `request_id`, which clients choose and may repeat. A job keeps
its client's id unless another still holds it, so that cancelling one can never reach a second.
"""

import collections
import uuid
import weakref
from contextlib import suppress
from urllib.parse import quote

import msgspec

from workergate.hooks import EngineCall, Payload, PayloadError, Reply, Settings


class _Claim:
    """An id is taken for as long as its claim is referred to."""


_claims: weakref.WeakValueDictionary[int, _Claim] = weakref.WeakValueDictionary()
# The wrapper notices a cancellation seconds later, so such an id is not free when its client is.
_cancelled: collections.deque[_Claim] = collections.deque(maxlen=1000)


class Job(Payload):
    __slots__ = ("claim", "client_id", "engine_id")

    def __init__(self, payload: Payload, client_id: str, engine_id: str) -> None:
        self._raw, self.fields = payload.raw, payload.fields
        self.client_id = client_id
        self.engine_id = engine_id
        self.claim = _claims[hash(engine_id)] = _Claim()


def parse_job(payload: Payload, _: Settings) -> Job:
    if "input" not in payload:
        raise PayloadError('input is missing; send {"input": {"workflow_json": {...}}}')
    fields = Payload(payload.fields["input"], "input")
    client_id = fields.get("request_id") or ""
    if not isinstance(client_id, str):
        raise PayloadError("input.request_id must be a string")
    if client_id and hash(client_id) not in _claims:
        return Job(payload, client_id, client_id)
    engine_id = f"{client_id}-{uuid.uuid4().hex[:12]}" if client_id else str(uuid.uuid4())
    renamed = payload.with_fields(input=fields.with_fields(request_id=engine_id))
    return Job(renamed, client_id, engine_id)


def cancel_job(job: Job, _: Settings) -> EngineCall:
    _cancelled.append(job.claim)
    return EngineCall(f"/cancel/{quote(job.engine_id, safe='')}")


def restore_id(reply: Reply, job: Job, _: Settings) -> Reply:
    if job.client_id not in ("", job.engine_id):
        with suppress(PayloadError):
            result = Payload(msgspec.Raw(reply.body))
            if result.get("id") == job.engine_id:
                body = bytes(result.with_fields(id=job.client_id).raw)
                return msgspec.structs.replace(reply, body=body)
    return reply


def check_completed(body: bytes, _job: Job, _: Settings) -> None:
    """Old wrappers answer 200 for a job that failed, which would pass for a fast one."""
    result = Payload(msgspec.Raw(body), "the engine's reply")
    if (status := result.get("status")) in ("failed", "cancelled"):
        raise PayloadError(f"the job's status is {status}: {str(result.get('message'))[:300]}")


def is_ready(body: bytes, settings: Settings) -> bool:
    """Old wrappers are healthy before ComfyUI is, and log no ready line; so ask ComfyUI."""
    try:
        is_old = set(Payload(msgspec.Raw(body))) == {"status", "cache_type", "queues"}
    except PayloadError:
        is_old = False
    if not is_old:
        return True
    from workergate.engine_probe import get  # not at the top: the proxy has no use for urllib

    try:
        return get(f"{settings.comfyui_api_base}/system_stats", "", timeout_s=2)[0] == 200
    except OSError:
        return False

"""What a webhook says, and when a delivery is tried again or given up. Pure."""

import contextlib
from typing import Any

import msgspec

from workergate.hooks import encode_json
from workergate.jobs.records import Delivery, Job, Target

SMALL_RESULT_BYTES = 65_536

_LONGEST_PAUSE_S = 600
# Fewer for an upload, because the webhook waits for it: 9 minutes, against 57.
_UPLOAD_TRIES, _WEBHOOK_TRIES = 10, 15
_PASSING_REFUSALS = (408, 409, 423, 425, 429)
_GONE = 410


def note_try(delivery: Delivery, target: Target, status: int | None, problem: str = "") -> None:
    """`status` is the receiver's. Without one, `problem` says what happened instead."""
    target.tries += 1
    if status and 200 <= status < 300:
        target.state, target.error = "delivered", None
        return
    target.error = problem or f"status {status}"
    if status and 300 <= status < 400:
        target.error += ", and redirects are not followed"
    if target is delivery.upload:
        is_final = bool(status and status < 500 and status not in _PASSING_REFUSALS)
        is_final |= target.tries >= _UPLOAD_TRIES
    else:
        is_final = status == _GONE or target.tries >= _WEBHOOK_TRIES
    if is_final:
        target.state = "failed"


def pause_s(tries: int) -> float:
    return min(2.0 ** (tries - 1), _LONGEST_PAUSE_S)


def webhook_body(job: Job, upload: Target | None, small_result: bytes | None) -> bytes:
    body: dict[str, Any] = job.facts()
    if upload:
        body["upload_error"] = upload.error
    if small_result is not None and job.end and job.end.reply:
        with contextlib.suppress(UnicodeDecodeError):  # JSON cannot carry it
            body["result"] = small_result.decode()
            with contextlib.suppress(ValueError, RecursionError):
                if "json" in job.end.reply.header("content-type").lower():
                    body["result"] = msgspec.json.decode(small_result, type=msgspec.Raw)
    return encode_json(body)

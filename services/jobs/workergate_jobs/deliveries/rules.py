"""These pure rules decide what a delivery contains, and when it is retried or given up."""

import contextlib
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

import msgspec
from redis.backoff import ExponentialBackoff

from workergate.hooks import encode_json
from workergate.jobs.addresses import read_url
from workergate.jobs.delivery import Delivery, Target
from workergate_jobs.records import Job, StoredReply

SMALL_RESULT_BYTES = 65_536

_MAX_DELAY_S = 600
_BACKOFF = ExponentialBackoff(cap=_MAX_DELAY_S, base=0.5)  # The first delay is 1 s.
_JITTER = 0.25
# An upload is retried for about 10 minutes and a webhook for about an hour. The upload gets less
# time because the webhook waits for it.
_UPLOAD_TRIES, _WEBHOOK_TRIES = 10, 15
# S3 answers 307 for a new bucket, and 400 with RequestTimeout for an upload that stalled.
_TRANSIENT_ERRORS = (307, 408, 409, 423, 425, 429, "RequestTimeout")
_ENGINE_IS_BUSY = (429, 503)
_GONE = 410


class AttemptResult(NamedTuple):
    """This is the result of one attempt. A `status` of 0 means that no answer came."""

    status: int = 0
    reason: str = ""  # an object store's error code, or why there was no answer
    retry_after: str = ""
    unsent: bool = False  # No connection was made, so the receiver has seen nothing.


def record_attempt(delivery: Delivery, target: Target, result: AttemptResult) -> None:
    """Count an attempt, and mark the target as delivered or failed if the result is final."""
    status, reason = result.status, result.reason
    target.tries += 1
    if 200 <= status < 300:
        target.state, target.error = "delivered", None
        return
    target.error = f"status {status}{reason and f' ({reason})'}" if status else reason
    if 300 <= status < 400:
        target.error += ", and redirects are not followed"
    if target is delivery.upload:
        is_transient = status in _TRANSIENT_ERRORS or reason in _TRANSIENT_ERRORS
        is_final = (0 < status < 500 and not is_transient) or target.tries >= _UPLOAD_TRIES
    else:
        is_final = status == _GONE or target.tries >= _WEBHOOK_TRIES
        is_final |= delivery.to_engine and not (result.unsent or status in _ENGINE_IS_BUSY)
    if is_final:
        target.state = "failed"


def retry_delay_s(tries: int, retry_after: str, now: float, jitter: float) -> float:
    """Return the delay before the next attempt. `jitter`, from 0 to 1, spreads retries out."""
    requested_s = min(_seconds_in(retry_after.strip(), now), _MAX_DELAY_S)
    return max(_BACKOFF.compute(tries), requested_s) * (1 + _JITTER * jitter)


def _seconds_in(retry_after: str, now: float) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        return mktime_tz(date) - now if date else float(int(retry_after))
    return 0


def upload_headers(target: Target, reply: StoredReply) -> dict[str, str]:
    """Return the upload's headers: the result's own, unless the URL or the client overrides them.

    Version 2 of S3's signature, which boto3 uses by default, covers the content type even if none
    was given. Such a URL names the type that it was signed for.
    """
    headers = {name: reply.header(name) for name in ("content-type", "content-encoding")}
    query = read_url(target.url).query
    if "Signature" in query:
        headers["content-type"] = query.get("content-type", "")
    return {name: value for name, value in (headers | target.headers).items() if value}


def webhook_body(job: Job, upload: Target | None, small_result: bytes | None) -> bytes:
    body: dict[str, Any] = job.summary()
    if upload:
        body["upload_error"] = upload.error
    if small_result is not None and job.end and job.end.reply:
        # A result that is not text is left out, because JSON cannot carry it.
        with contextlib.suppress(UnicodeDecodeError):
            body["result"] = small_result.decode()
            with contextlib.suppress(ValueError, RecursionError):
                if "json" in job.end.reply.header("content-type").lower():
                    body["result"] = msgspec.json.decode(small_result, type=msgspec.Raw)
    return encode_json(body)

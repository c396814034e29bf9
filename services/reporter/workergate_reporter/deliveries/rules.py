"""What a delivery says, and when it is tried again or given up. Pure."""

import contextlib
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

import msgspec

from workergate.hooks import encode_json
from workergate.jobs.addresses import read_url
from workergate.jobs.records import Delivery, Job, StoredReply, Target

SMALL_RESULT_BYTES = 65_536

_LONGEST_PAUSE_S = 600
_JITTER = 0.25
# Fewer for an upload, because the webhook waits for it: 10 minutes, against an hour.
_UPLOAD_TRIES, _WEBHOOK_TRIES = 10, 15
# S3 answers 307 for a new bucket, and 400 with RequestTimeout for an upload that stalled.
_PASSING_REFUSALS = (307, 408, 409, 423, 425, 429, "RequestTimeout")
_ENGINE_IS_BUSY = (429, 503)
_GONE = 410


class Answer(NamedTuple):
    """What came of a try. Without a `status`, the receiver did not answer."""

    status: int = 0
    reason: str = ""  # an object store's error code, or why there was no answer
    retry_after: str = ""
    unsent: bool = False  # there was no connection


def note_try(delivery: Delivery, target: Target, answer: Answer) -> None:
    status, reason = answer.status, answer.reason
    target.tries += 1
    if 200 <= status < 300:
        target.state, target.error = "delivered", None
        return
    target.error = f"status {status}{reason and f' ({reason})'}" if status else reason
    if 300 <= status < 400:
        target.error += ", and redirects are not followed"
    if target is delivery.upload:
        may_pass = status in _PASSING_REFUSALS or reason in _PASSING_REFUSALS
        is_final = (0 < status < 500 and not may_pass) or target.tries >= _UPLOAD_TRIES
    else:
        is_final = status == _GONE or target.tries >= _WEBHOOK_TRIES
        is_final |= delivery.to_engine and not (answer.unsent or status in _ENGINE_IS_BUSY)
    if is_final:
        target.state = "failed"


def pause_s(tries: int, retry_after: str, now: float, chance: float) -> float:
    """Return the time until the next try. `chance`, from 0 to 1, keeps jobs out of step."""
    wanted_s = max(2.0 ** (tries - 1), _seconds_in(retry_after.strip(), now))
    return min(wanted_s, _LONGEST_PAUSE_S) * (1 + _JITTER * chance)


def _seconds_in(retry_after: str, now: float) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        return mktime_tz(date) - now if date else float(int(retry_after))
    return 0


def upload_headers(target: Target, reply: StoredReply) -> dict[str, str]:
    """Return the result's own headers, unless the URL or the client says otherwise.

    Version 2 of S3's signature, which boto3 uses by default, covers the type even if none was
    given. Such a URL names the type that it was signed for.
    """
    headers = {name: reply.header(name) for name in ("content-type", "content-encoding")}
    query = read_url(target.url).query
    if "Signature" in query:
        headers["content-type"] = query.get("content-type", "")
    return {name: value for name, value in (headers | target.headers).items() if value}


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

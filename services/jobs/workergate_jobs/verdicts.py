"""These pure rules say what follows from the reply to a run."""

from typing import NamedTuple

from workergate.http.errors import HttpError
from workergate_jobs.records import End, Job, failure

NOT_STARTED = (429, 503)
ENGINE_FAILED = (500, 502, 504)
DEFAULT_ATTEMPTS = 3  # for a fleet's job on a repeatable route

# Tries are a second apart, so this gives the health probes time to notice a failed engine.
MAX_REFUSALS = 30
_LONGEST_LIMIT_PAUSE_S = 60
_FIRST_FAILURE_PAUSE_S, _LONGEST_FAILURE_PAUSE_S = 0.05, 5


class Refused(NamedTuple):
    """No work was done, so the job waits again and has used no attempt."""

    pause_s: float = 1  # for its whole lane, because the next job would fare no better


class Interrupted(NamedTuple):
    """The job may have run, but has no good result. It runs again if it has an attempt left."""

    end: End


Verdict = End | Refused | Interrupted


def has_attempts(job: Job) -> bool:
    return job.starts < (job.attempts or 1)


def of_front_error(error: HttpError, *, has_started: bool) -> Verdict:
    """Judge an error that the proxy or the gateway has given in place of the engine's reply."""
    headers = error.headers or {}
    if has_started:
        is_transient = error.status >= 500 or error.status in NOT_STARTED
        return Interrupted(failure(str(error))) if is_transient else failure(str(error))
    if error.status not in NOT_STARTED or headers.get("X-Should-Retry") == "false":
        return failure(str(error))
    asked = headers.get("Retry-After", "")
    is_limit = error.status == 429 and asked.isdigit()
    return Refused(min(max(int(asked), 1), _LONGEST_LIMIT_PAUSE_S) if is_limit else 1)


def pause_after_failures_s(in_a_row: int) -> float:
    """Slow a lane down, so that a failed engine cannot use up the attempts of a whole backlog."""
    return min(_FIRST_FAILURE_PAUSE_S * 2.0 ** min(in_a_row - 1, 10), _LONGEST_FAILURE_PAUSE_S)

"""Waiting for a worker that was just started, and saying what it is waiting for."""

import json
import time
from collections.abc import Callable
from typing import Any

from scripts.cache import say
from workergate.errors import SetupError
from workergate.runtime.blocking_http import get

_POLL_S = 0.25
_CRASH_CHECK_S = 2


def wait_until_ready(status_url: str, key: Callable[[], str], crash: Callable[[], str]) -> None:
    """`key` returns the status key, once the status port answers.

    `crash` returns the last words of a service that cannot start, if there is one.

    There is no deadline here, because the worker fails by itself after LOADING_SECONDS.
    """
    said, checked_at = "", time.monotonic()
    while not (status := _status(status_url)).get("ready"):
        if status.get("state") == "failed":
            advice = "It keeps trying. `make logs` shows more, and `make down` stops it."
            error = _status(status_url, key()).get("error") or status["error"]
            raise SetupError(f"the worker has failed: {error}\n{advice}")
        if time.monotonic() - checked_at > _CRASH_CHECK_S:
            checked_at = time.monotonic()
            if last_words := crash():
                raise SetupError(f"the worker cannot start:\n{last_words}")
        waiting_for = status.get("waiting_for") or "the worker's first report"
        if waiting_for != said:
            say(f"Waiting for {waiting_for}")
            said = waiting_for
        time.sleep(_POLL_S)


def _status(status_url: str, key: str = "") -> dict[str, Any]:
    try:
        status: dict[str, Any] = json.loads(get(f"{status_url}/status", key, 5)[1])
    except (OSError, ValueError):
        return {}
    return status

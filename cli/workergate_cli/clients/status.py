"""Asking a running worker for its status."""

import msgspec

from workergate.bus.status import Status
from workergate.errors import SetupError
from workergate.runtime.blocking_http import get, no_answer
from workergate.settings import Settings, local_url


def status_url(settings: Settings) -> str:
    return local_url(settings.status_host, settings.status_port)


def fetch_status(url: str) -> Status:
    try:
        return msgspec.json.decode(get(f"{url}/status", "", timeout_s=5)[1], type=Status)
    except OSError as error:
        raise SetupError(
            f"{no_answer(url, error)}; start the worker, or set STATUS_PORT to its status port"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise SetupError(f"{url} is not a worker's status port; check STATUS_PORT") from None

"""This module asks a running worker for its status."""

import contextlib
import os
from collections.abc import Iterator
from urllib.parse import quote

import msgspec

from workergate.bus.status import Status
from workergate.errors import SetupError
from workergate.runtime.blocking_http import get, no_answer
from workergate.runtime.files import read_user_text
from workergate.settings import Settings, local_url
from workergate.settings.keys import STATUS_KEY_FILE, status_key_of


def status_url(settings: Settings) -> str:
    return local_url(settings.status_host, settings.status_port)


def page_link(url: str, key: str) -> str:
    return f"{url}/#key={quote(key, safe='')}" if key else f"{url}/"


def expects_worker(settings: Settings) -> bool:
    """Return whether these settings describe a worker, or one has run with this STATE_DIR."""
    has_run = os.path.exists(settings.state_dir / STATUS_KEY_FILE)  # noqa: PTH110 - never raises
    return has_run or bool(settings.backend or settings.engine_profile or settings.hosts_a_file)


def fetch_status(url: str, key: str = "") -> Status:
    try:
        return msgspec.json.decode(get(f"{url}/status", key, timeout_s=5)[1], type=Status)
    except OSError as error:
        raise SetupError(
            f"{no_answer(url, error)}; start the worker, or set STATUS_PORT to its status port"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise SetupError(f"{url} is not a worker's status port; check STATUS_PORT") from None


def fetch_complete_status(url: str, settings: Settings) -> tuple[Status, str]:
    """Return the status and the key that unlocked it.

    If no key fits, return the public part and "".
    """
    for key in _status_keys(settings):
        if (status := fetch_status(url, key)).is_complete:
            return status, key
    return fetch_status(url), ""


def _status_keys(settings: Settings) -> Iterator[str]:
    """Yield the keys to try. The one from MASTER_TOKEN also fits a worker that runs elsewhere."""
    if settings.master_token:
        yield status_key_of(settings.master_token)
    with contextlib.suppress(SetupError):
        yield read_user_text(settings.state_dir / STATUS_KEY_FILE).strip()

"""Telling the control plane why the worker cannot start, with whatever settings are usable."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from workergate.errors import SetupError
from workergate.settings import VAST_CONTROL_PLANE, read_settings, read_variable
from workergate.wire import WorkerStatus

log = logging.getLogger(__name__)


@contextlib.contextmanager
def reporting_boot_errors(environ: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        status = boot_error_status(environ, str(error))
        for address in boot_error_addresses(environ):
            _post(address, status)
        raise


def _usable(environ: Mapping[str, str], name: str) -> Any:
    with contextlib.suppress(SetupError):
        return read_variable(environ, name)


def boot_error_addresses(environ: Mapping[str, str]) -> list[str]:
    """Nothing for the bundled router: whoever started it is reading the error already."""
    if given := environ.get("REPORT_ADDR", "").strip():
        each = (_usable({"REPORT_ADDR": text}, "REPORT_ADDR") for text in given.split(","))
        return [addresses[0] for addresses in each if addresses]
    return [VAST_CONTROL_PLANE] if _usable(environ, "CONTAINER_ID") is not None else []


def boot_error_status(environ: Mapping[str, str], message: str) -> WorkerStatus:
    try:
        settings = read_settings(environ)
        worker_id, url = settings.container_id, settings.worker_url
    except SetupError:
        worker_id, url = _usable(environ, "CONTAINER_ID") or 0, ""
    return WorkerStatus(
        id=worker_id,
        mtoken=_usable(environ, "MASTER_TOKEN") or "",
        version=_usable(environ, "PROTOCOL_VERSION") or "1.1.0",
        url=url,
        error_msg=message,
    )


def _post(address: str, status: WorkerStatus) -> None:
    # Imported here: a worker that starts well should not carry these for its whole life.
    import http.client
    import urllib.request

    request = urllib.request.Request(
        f"{address}/worker_status/",
        data=msgspec.json.encode(status),
        headers={"Content-Type": "application/json"},
    )
    try:
        urllib.request.urlopen(request, timeout=5).close()
    except (OSError, http.client.HTTPException) as error:
        log.warning("could not report the boot error to %s: %s", address, error)

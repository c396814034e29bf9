"""This module tells the control plane why the worker cannot start.

It uses whichever settings can be read. The cause may be a missing package or an old Python, so it
needs only the standard library.
"""

from __future__ import annotations

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from workergate.errors import IdInUseError, SetupError
from workergate.vast.addresses import VAST_CONTROL_PLANE

log = logging.getLogger(__name__)

_RETRY_S = 10


@contextlib.contextmanager
def reporting_boot_errors(environ: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        if not isinstance(error, IdInUseError):
            report_boot_error(environ, str(error))
        raise


def wait_to_try_again(message: str) -> None:
    """Print the error and wait.

    If we exited, Vast's script would report its own error over ours.
    """
    print(f"workergate: {message}; trying again in {_RETRY_S} s", file=sys.stderr, flush=True)
    time.sleep(_RETRY_S)


def boot_error_addresses(environ: Mapping[str, str]) -> list[str]:
    """Return the control planes to report to.

    The bundled router is not among them, because whoever started it sees the error already.
    """
    if given := environ.get("REPORT_ADDR", "").strip():
        each = (text.strip().rstrip("/") for text in given.split(","))
        return [address for address in each if address.lower().startswith(("http://", "https://"))]
    return [VAST_CONTROL_PLANE] if environ.get("CONTAINER_ID", "").strip().isdecimal() else []


def boot_error_status(environ: Mapping[str, str], message: str) -> dict[str, Any]:
    """Return a status report with the few fields that Vast's own script sends."""
    given_id, version = environ.get("CONTAINER_ID", "").strip(), environ.get("PROTOCOL_VERSION", "")
    status = {
        "id": int(given_id) if given_id.isdecimal() else 0,
        "mtoken": environ.get("MASTER_TOKEN", "").strip(),
        "version": "0.2.0" if version.strip() == "0.2.0" else "1.1.0",
        "url": "",
        "error_msg": message,
    }
    # The settings, or the code that reads them, may be what failed.
    with contextlib.suppress(Exception):
        from workergate.settings import read_settings

        settings = read_settings(environ)
        status.update(id=settings.container_id, url=settings.worker_url)
    return status


def report_boot_error(environ: Mapping[str, str], message: str) -> None:
    # The imports are late, to save memory in a worker that starts well.
    import http.client
    import urllib.request

    body = json.dumps(boot_error_status(environ, message)).encode()
    # The report holds the token, so it bypasses any HTTP proxy.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for address in boot_error_addresses(environ):
        try:
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{address}/worker_status/", body, headers)
            direct.open(request, timeout=5).close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            log.warning("could not report the boot error to %s: %s", address, error)

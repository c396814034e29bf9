"""These rules limit access to the status port, which other users and web pages can reach."""

import contextlib
import ipaddress
import logging
import secrets

from msgspec.structs import replace

from workergate.bus.status import Status
from workergate.errors import SetupError
from workergate.runtime.files import read_user_text, replace_file
from workergate.settings import Settings
from workergate.settings.keys import STATUS_KEY_FILE, master_token, status_key_of

log = logging.getLogger(__name__)

_WITHHELD = "(shown with the status key: run `workergate status` where the worker runs)"
_PRIVATE_SUFFIXES = (".localhost", ".internal")  # No public site can have these suffixes.


def status_key(settings: Settings) -> str:
    """Return the key, and leave it in STATE_DIR for `workergate status`."""
    path, kept = settings.state_dir / STATUS_KEY_FILE, ""
    with contextlib.suppress(SetupError):
        kept = read_user_text(path).strip()
    token = master_token(settings)
    key = status_key_of(token) if token else kept or secrets.token_hex(16)
    try:
        if key != kept:
            replace_file(path, key.encode(), durable=False)
    except OSError as error:  # A full disk must not stop the reports.
        log.warning("cannot write %s: %s", path, error.strerror)
    return key


def is_foreign_host(host: str) -> bool:
    """Return whether a Host header holds a name that a web site could use for DNS rebinding."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return False
    name = name.lower().removesuffix(".")
    return "." in name and not name.endswith(_PRIVATE_SUFFIXES)


def without_quoted_text(status: Status) -> Status:
    """Withhold every field that can quote an engine, a hosted file or a client."""

    def withheld(text: str) -> str:
        return text and _WITHHELD

    report, jobs = status.last_report, status.jobs
    return replace(
        status,
        is_complete=False,
        error=withheld(status.error),
        warning=withheld(status.warning),
        last_report=report and replace(report, error_msg=withheld(report.error_msg)),
        jobs=jobs
        and replace(
            jobs,
            # A client writes the variable parts of a route.
            latest=tuple(replace(job, route="", error=withheld(job.error)) for job in jobs.latest),
        ),
    )

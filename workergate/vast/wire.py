"""These are the control plane's wire formats, odd spellings included.

They follow Vast's public sources: the `vastai` 1.9.1 package, the PyWorker and its start script.
"""

import json
from collections.abc import Mapping
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from workergate.vast.extensions import Offer, UsageReport

OLD_PROTOCOL = "0.2.0"
MAX_DELETIONS_PER_POST = 1000

_UNSIGNED_FIELDS = ("signature", "__request_id")


def url_message(url: str) -> bytes:
    """Return the bytes that a URL-signed ticket's signature covers. Vast issues this kind."""
    return full_message({"url": url})


def gateway_message(url: str) -> bytes:
    """Return the bytes that are signed for our gateway's own calls. No client gets this kind."""
    return full_message({"gateway": True, "url": url})


def full_message(ticket: Mapping[str, Any]) -> bytes:
    """Return the bytes that a fully signed ticket's signature covers."""
    signed = {name: value for name, value in ticket.items() if name not in _UNSIGNED_FIELDS}
    return json.dumps(signed, indent=4, sort_keys=True).encode()


class _HoldsToken(Struct):
    """This base class keeps the master token out of `repr`, and so out of the logs."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class WorkerStatus(_HoldsToken, kw_only=True):
    """This is the body of POST /worker_status/. A boot error omits the fields with defaults."""

    id: int
    mtoken: str
    version: str
    url: str
    error_msg: str
    loadtime: float = 0
    max_perf: float = 0
    cur_load: float = 0
    num_requests_working: int = 0
    working_request_idxs: list[int] = []
    disk_usage: float = 0
    new_load: float = 0
    rej_load: float = 0
    cur_perf: float = 0
    additional_disk_usage: float = 0
    num_requests_recieved: int = 0
    cur_capacity: float = 0
    max_capacity: float = 0
    # These two are never sent to Vast.
    serves: Offer | UnsetType = UNSET
    usage: UsageReport | UnsetType = UNSET


class Deletion(Struct, gc=False):
    """A deletion tells the control plane that a request has ended."""

    request_idx: int
    success: bool
    status: str
    entered_queue_at: float
    work_started_at: float
    work_completed_at: float


class DeleteRequests(_HoldsToken, kw_only=True, omit_defaults=True):
    """This is the body of POST /delete_requests/.

    It has `requests` or, under protocol 0.2.0, `request_idxs` and `success`.
    """

    worker_id: int
    mtoken: str
    requests: list[Deletion] | None = None
    request_idxs: list[int] | None = None
    success: bool | None = None

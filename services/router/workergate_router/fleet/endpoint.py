"""An `Endpoint` is what the router knows of a model's workers on Vast.

They report to Vast and not to the router, so it knows only those that tickets have named.
"""

import hashlib
import math
import ssl
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from workergate.runtime.reply_headers import may_be_forwarded
from workergate.vast.extensions import Offer
from workergate.vast.wire import WorkerStatus
from workergate_router.fleet.worker import Worker

_KEPT_S = 3600  # a stored response is continued on its worker for this long after the last ticket
_OFFER_LASTS_S = 30


class RentedWorker(Worker):
    __slots__ = ("offer_expires_at", "seen_at", "ticket", "tls")

    def __init__(self, url: str, tls: ssl.SSLContext | None, now: float) -> None:
        super().__init__(_status(url, None), url, now, needs_vast_tickets=True)
        self.tls = tls
        self.ticket: dict[str, Any] = {}  # the latest that named it
        self.offer_expires_at = -math.inf
        self.seen_at = now  # when Vast last named it, or it served a batch's line

    def record_offer(self, offer: Offer | None, now: float) -> None:
        """Record what it serves. None means that it does not say, as Vast's PyWorker does not."""
        url, self.offer_expires_at = self.inner_url, now + _OFFER_LASTS_S
        status = _status(url, _without_credentials(offer) if offer else None)
        self.record_status(status, url, now, needs_vast_tickets=True)

    def may_serve(self, path: str) -> bool:
        return not self.has_offer or any(route.path == path for route in self.offer.routes)

    def is_remembered(self, now: float) -> bool:
        return now - self.reported_at < _KEPT_S

    def takes_requests(self, now: float) -> bool:
        return not self.is_unreachable and self.slow_start.next_request_at <= now


class Endpoint:
    def __init__(self, name: str, model: str) -> None:
        self.name, self.model = name, model
        self.workers: dict[int, RentedWorker] = {}
        self.latest: RentedWorker | None = None  # its offer stands for that of the next worker
        self.status = ""  # why Vast last gave no ticket, unless it has given one since
        self.problem = ""  # why the last call to Vast failed, if it did

    def worker_at(self, url: str, tls: ssl.SSLContext | None, now: float) -> RentedWorker:
        worker = self.workers.get(_id_of(url))
        if not (worker and worker.is_remembered(now)):
            self.workers = {w.id: w for w in self.workers.values() if w.is_remembered(now)}
            worker = self.workers[_id_of(url)] = RentedWorker(url, tls, now)
        worker.seen_at = now
        return worker


def _id_of(url: str) -> int:
    """Return an id that all routers agree on, for a ticket does not have the worker's own."""
    return int.from_bytes(hashlib.blake2s(url.encode(), digest_size=6).digest(), "big")


def _without_credentials(offer: Offer) -> Offer:
    """Remove what no profile can ask for, because a stranger owns the machine that sent this."""
    routes = (
        replace(route, headers=tuple(filter(may_be_forwarded, route.headers)))
        for route in offer.routes
    )
    return replace(offer, routes=tuple(routes))


def _status(url: str, offer: Offer | None) -> WorkerStatus:
    return WorkerStatus(
        id=_id_of(url), mtoken="", version="", url=url, error_msg="", serves=offer or UNSET
    )

"""A `Worker` holds a worker's last status, and the load that it cannot have reported yet."""

import math

from workergate.http.errors import HttpError
from workergate.vast.extensions import Offer, OfferedRoute
from workergate.vast.wire import WorkerStatus
from workergate_router.fleet.slots import Slots
from workergate_router.fleet.slow_start import SlowStart

# A worker reports at least every 10 s, so this forgives one lost report and a late one.
SILENCE_S = 25.0

# Vast's PyWorker does not say what it serves, so it gets OpenAI's usual routes.
PYWORKER_OFFER = Offer(
    routes=(
        OfferedRoute("/v1/chat/completions", "always", ("messages", "tools"), stream_usage=True),
        OfferedRoute("/v1/completions", "always", ("prompt",), stream_usage=True),
        OfferedRoute("/v1/embeddings", "object", ("input",), answers=False),
    )
)


class Worker:
    __slots__ = (
        *("_ended", "_ended_before", "_gateway_load", "_last_move", "_other_load", "_rival_url"),
        *("demand_s", "id", "inner_url", "needs_vast_tickets", "is_unreachable", "last_picked"),
        *("last_refusal", "offer", "open_requests", "ready", "reported_at", "slots", "slow_start"),
        *("status", "trials"),
    )

    def __init__(
        self, status: WorkerStatus, inner_url: str, now: float, *, needs_vast_tickets: bool
    ) -> None:
        self.id = status.id
        self.open_requests: dict[int, float] = {}  # the load of each from the gateway, by index
        self.last_picked = 0
        self.slots = Slots()
        self.slow_start = SlowStart()
        self.trials: dict[int, int | None] = {}  # what `targets/continuations.py` has found out
        self.reported_at = now
        self.is_unreachable = False  # it reports, but does not answer the gateway
        self.last_refusal = 503, f"worker {self.id} has only just joined"
        self._ended: set[int] = set()  # the gateway's requests that ended since the last status
        self._ended_before: set[int] = set()
        self._last_move = "", -math.inf  # the URL that it left, and when
        self._rival_url: str | None = None
        self.demand_s = 0.0  # all the load that it has reported, in seconds of its own work
        self.record_status(status, inner_url, now, needs_vast_tickets=needs_vast_tickets)
        self.demand_s = 0.0

    def check_address(self, status: WorkerStatus, now: float) -> None:
        """Raise a 409 if two workers share an id, which shows as one that moves back at once."""
        if status.url == self.status.url or not (self.ready and status.max_perf > 0):
            return
        if status.url == self._rival_url:
            raise HttpError(
                409,
                f"the worker at {status.url} has the id {self.id}, as the one at "
                f"{self.status.url} does; give each its own CONTAINER_ID, or none",
            )
        left_url, left_at = self._last_move
        if status.url == left_url and now - left_at < SILENCE_S:
            self._rival_url = self.status.url
        self._last_move = self.status.url, now

    def record_status(
        self, status: WorkerStatus, inner_url: str, now: float, *, needs_vast_tickets: bool
    ) -> None:
        ended_per_s = len(self._ended) / max(now - self.reported_at, 1)
        self.status, self.reported_at = status, now
        self.inner_url = inner_url  # where the router itself reaches it
        self.needs_vast_tickets = needs_vast_tickets  # as the PyWorker does
        self.offer = status.serves or (PYWORKER_OFFER if needs_vast_tickets else Offer())
        self.ready = status.max_perf > 0 and not status.error_msg
        if not self.ready:  # its engine may come back with another template
            self.trials.clear()
        if status.max_perf > 0:
            self.demand_s += (status.new_load + status.rej_load) / status.max_perf
        # The gateway knows at once when its requests end, so their part of the load is kept apart.
        working = status.working_request_idxs
        share = status.cur_load / max(status.num_requests_working, len(working), 1)
        self._other_load, others = status.cur_load, status.num_requests_working
        for index in working:
            if index in self.open_requests:
                self.open_requests[index] = share
            elif index not in self._ended and index not in self._ended_before:
                continue
            self._other_load -= share
            others -= 1
        self.slots.resize(self.offer.concurrency, max(others, 0), ended_per_s)
        self._gateway_load = math.fsum(self.open_requests.values())
        self._ended_before, self._ended = self._ended, set()

    @property
    def has_offer(self) -> bool:
        """Return whether the worker says what it serves.

        Such a worker also gives its own refusals a `cause`, and reports only a final attempt's
        refusal as rejected load. Only Vast's PyWorker has none once it is ready.
        """
        return bool(self.status.serves)

    @property
    def wait_s(self) -> float:
        """Return the estimated wait: the reported load and the work sent since, over the score.

        Counting the new work spreads a burst before any worker has reported it.
        """
        return round((self._other_load + self._gateway_load) / self.status.max_perf, 6)

    def add_load_until_next_status(self, cost: float) -> None:
        """Count work whose end the gateway will not see, such as that of a ticket from /route/."""
        self._other_load += cost

    def begin_request(self, request_idx: int, cost: float) -> None:
        self.open_requests[request_idx] = cost
        self._gateway_load += cost
        self.slow_start.record_request()

    def end_request(self, request_idx: int) -> None:
        self._gateway_load -= self.open_requests.pop(request_idx)
        self._ended.add(request_idx)

    def route(self, path: str) -> OfferedRoute:
        return route_in(self.offer, path)


def route_in(offer: Offer, path: str) -> OfferedRoute:
    for route in offer.routes:
        if route.path == path:
            return route
    return OfferedRoute(path)


def error_of(worker: Worker, *, for_operator: bool) -> str:
    """Return why a worker failed. Only the operator is told, for it may quote a team's prompt."""
    cause = worker.status.error_msg
    return cause if for_operator or not cause else "the router's log has the cause"


def describe(worker: Worker, *, for_operator: bool) -> str:
    if error := error_of(worker, for_operator=for_operator):
        return f"worker {worker.id} failed: {error}"
    if worker.ready:
        return f"worker {worker.id} is ready at {worker.status.url}"
    return f"worker {worker.id} is loading, benchmarking or stopping"

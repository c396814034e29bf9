"""One worker: what it last said, and the load that it cannot have reported yet."""

import math

from workergate.vast.additions import Offer, OfferedRoute
from workergate.vast.wire import WorkerStatus
from workergate_router.fleet.pace import Pace
from workergate_router.inbound import RefusalError

# A worker reports at least every 10 s, so this forgives one lost report and a late one.
SILENCE_S = 25.0

# What a worker is taken to serve if it does not say.
PRESUMED_OFFER = Offer(
    routes=(
        OfferedRoute("/v1/chat/completions", "always", ("messages", "tools")),
        OfferedRoute("/v1/completions", "always", ("prompt",)),
        OfferedRoute("/v1/embeddings", "object", ("input",)),
    )
)


class Worker:
    __slots__ = (
        *("_calls_load", "_ended", "_ended_before", "_other_load", "away", "calls", "demand_s"),
        *("heard_at", "id", "inner_url", "last_turn", "offer", "pace", "ready", "refusal"),
        *("status", "takes_team_tickets", "_last_move", "_rival_url"),
    )

    def __init__(self, status: WorkerStatus, inner_url: str, now: float) -> None:
        self.id = status.id
        self.calls: dict[int, float] = {}  # the load of the gateway's open ones, by request_idx
        self.last_turn = 0
        self.pace = Pace()
        self.away = False  # it reports, but does not answer the gateway
        self.refusal = 503, f"worker {self.id} has only just joined"  # its last one
        self._ended: set[int] = set()  # since its last status
        self._ended_before: set[int] = set()
        self.takes_team_tickets = False  # workergate's workers do, and Vast's PyWorker does not
        self._last_move = "", -math.inf  # the URL that it left, and when
        self._rival_url: str | None = None
        self.demand_s = 0.0  # all the load that it has reported, in seconds of its own work
        self.hear(status, inner_url, now)
        self.demand_s = 0.0

    def check_address(self, status: WorkerStatus, now: float) -> None:
        """A worker may move. If it seems to move back at once, two workers have its id."""
        if status.url == self.status.url or not (self.ready and status.max_perf > 0):
            return
        if status.url == self._rival_url:
            raise RefusalError(
                409,
                f"the worker at {status.url} has the id {self.id}, as the one at "
                f"{self.status.url} does; give each its own CONTAINER_ID, or none",
            )
        left_url, left_at = self._last_move
        if status.url == left_url and now - left_at < SILENCE_S:
            self._rival_url = self.status.url
        self._last_move = self.status.url, now

    def hear(self, status: WorkerStatus, inner_url: str, now: float) -> None:
        self.status, self.heard_at = status, now
        self.inner_url = inner_url  # where the router itself reaches it
        self.offer = status.serves or PRESUMED_OFFER
        self.ready = status.max_perf > 0 and not status.error_msg
        if status.max_perf > 0:
            self.demand_s += (status.new_load + status.rej_load) / status.max_perf
        # The gateway knows at once when its calls end, so their part of the load is kept apart.
        working = status.working_request_idxs
        share = status.cur_load / max(status.num_requests_working, len(working), 1)
        self._other_load = status.cur_load
        for index in working:
            if index in self.calls:
                self.calls[index] = share
            elif index not in self._ended and index not in self._ended_before:
                continue
            self._other_load -= share
        self._calls_load = math.fsum(self.calls.values())
        self._ended_before, self._ended = self._ended, set()

    @property
    def says_what_it_serves(self) -> bool:
        return self.offer is not PRESUMED_OFFER

    @property
    def wait_s(self) -> float:
        return round((self._other_load + self._calls_load) / self.status.max_perf, 6)

    def note_ticket(self, cost: float) -> None:
        """Nobody says when that request ends, so it counts until the next status."""
        self._other_load += cost

    def begin_call(self, request_idx: int, cost: float) -> None:
        self.calls[request_idx] = cost
        self._calls_load += cost
        self.pace.note_call()

    def end_call(self, request_idx: int) -> None:
        self.drop_call(request_idx)
        self._ended.add(request_idx)

    def drop_call(self, request_idx: int) -> float:
        """Returns its load."""
        self._calls_load -= (load := self.calls.pop(request_idx))
        return load

    def route(self, path: str) -> OfferedRoute:
        for route in self.offer.routes:
            if route.path == path:
                return route
        return OfferedRoute(path)


def error_of(worker: Worker, *, for_operator: bool) -> str:
    """The cause of a failure may quote the engine's log, and so another team's prompt."""
    cause = worker.status.error_msg
    return cause if for_operator or not cause else "the router's log has the cause"


def describe(worker: Worker, *, for_operator: bool) -> str:
    if error := error_of(worker, for_operator=for_operator):
        return f"worker {worker.id} failed: {error}"
    if worker.ready:
        return f"worker {worker.id} is ready at {worker.status.url}"
    return f"worker {worker.id} is loading, benchmarking or stopping"

"""The fleet finds the worker with the least wait, at a cost that hardly grows with its size."""

import heapq
import itertools
import math
import random
from collections import OrderedDict
from collections.abc import Iterable

from msgspec.structs import replace

from workergate.profiles.routes import MAX_WORKLOAD
from workergate.vast.wire import WorkerStatus
from workergate_router.fleet.catalog import Catalog
from workergate_router.fleet.demand import Demand
from workergate_router.fleet.history import KEPT_S, FleetHistory
from workergate_router.fleet.pool import Availability, Capabilities, Pool
from workergate_router.fleet.worker import SILENCE_S, Worker, describe

_NOTHING = Capabilities((), frozenset())
_MOST_DESCRIBED = 10


class Fleet:
    def __init__(
        self, model_name: str = "", expected: tuple[str, ...] = (), now: float = 0
    ) -> None:
        """`expected` are models whose requests wait for a worker even if none has been seen."""
        self.history = FleetHistory()
        self.demand = Demand(now)
        self._expected = expected
        self._model_name = model_name
        self._workers: OrderedDict[int, Worker] = OrderedDict()  # the longest silent first
        self._pools: dict[Capabilities, Pool] = {}
        self._pool_of: dict[int, Pool] = {}
        self._catalog: Catalog | None = None
        self._wakes: list[tuple[float, int]] = []  # when workers in cooldown are available again
        self._picks = itertools.count(1)
        self._first_silent_at = math.inf

    def record_status(
        self, status: WorkerStatus, inner_url: str, now: float, *, needs_vast_tickets: bool
    ) -> Worker | None:
        """Record a status. Return the worker if it is new, or its readiness or error changed.

        Raise HttpError for a second worker that has the id of another.
        """
        self.advance(now)
        # Our worker sends its offer only once it knows that we are a router, in its next status.
        awaits_offer = not (status.serves or needs_vast_tickets)
        if awaits_offer:
            status = replace(status, max_perf=0)
        requests = ended = 0
        if worker := self._workers.get(status.id):
            worker.check_address(status, now)
            requests = max(status.num_requests_recieved - worker.status.num_requests_recieved, 0)
            ended = requests + worker.status.num_requests_working - status.num_requests_working
            before, had_load = (worker.ready, worker.status.error_msg), worker.status.cur_load > 0
            worker.is_unreachable &= inner_url == worker.inner_url
            worker.record_status(status, inner_url, now, needs_vast_tickets=needs_vast_tickets)
            is_news = before != (worker.ready, status.error_msg)
            if is_news or (had_load and not status.cur_load):
                worker.slow_start.cool_down(min(worker.slow_start.cooldown_ends_at, now))
            self._workers.move_to_end(worker.id)
        else:
            worker, is_news = (
                Worker(status, inner_url, now, needs_vast_tickets=needs_vast_tickets),
                True,
            )
            self._workers[worker.id] = worker
            self._first_silent_at = min(self._first_silent_at, now + SILENCE_S)
        self._join_pool(worker, self._capabilities_of(worker, now, awaits_offer=awaits_offer))
        self.update(worker, now)
        if status.max_perf > 0 and (requests or status.new_load or status.rej_load):
            work_s = (status.new_load + status.rej_load) / status.max_perf
            self.demand.record_work(self.model_of(worker), work_s, requests, now)
        if ended > 0:
            self.demand.record_ended(self.model_of(worker), ended, now)
        return worker if is_news else None

    def pools_of(self, worker_id: int) -> list[Pool]:
        """Return the worker's pool, or none if the worker has been forgotten."""
        return [pool] if (pool := self._pool_of.get(worker_id)) else []

    def model_of(self, worker: Worker) -> str:
        return next(iter(self.catalog.models_of(self._pool_of[worker.id])), "")

    def record_unserved(self, name: str, now: float, requests: int = 1) -> None:
        if name or not self.catalog.models:  # or it is not known which of them is wanted
            self.demand.record_unserved(self.catalog.base_model(name), now, requests)

    def advance(self, now: float) -> None:
        """Forget the workers that have fallen silent, and end the cooldowns that are over."""
        while now > self._first_silent_at:
            oldest = next(iter(self._workers.values()), None)
            self._first_silent_at = oldest.reported_at + SILENCE_S if oldest else math.inf
            if oldest and now > self._first_silent_at:
                del self._workers[oldest.id]
                self._leave_pool(oldest)
        while self._wakes and self._wakes[0][0] <= now:
            worker = self._workers.get(heapq.heappop(self._wakes)[1])
            if worker and worker.slow_start.next_request_at <= now:
                self.update(worker, now)

    def expire_history(self, now: float) -> None:
        if self.history.expire(now):
            self._catalog = None

    def forget_model(self, name: str) -> None:
        self.history.forget_model(name)
        self._catalog = None

    @property
    def next_wake_at(self) -> float:
        return self._wakes[0][0] if self._wakes else math.inf

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            known = {*self.history.by_worker.values(), *self.history.by_model.values()}
            gone = known - self._pools.keys()
            self._catalog = Catalog(self._pools.values(), gone, self._model_name, self._expected)
        return self._catalog

    def __len__(self) -> int:
        return len(self._workers)

    def workers(self, now: float) -> list[Worker]:
        self.advance(now)
        return sorted(self._workers.values(), key=lambda worker: worker.id)

    def find(self, worker_id: int, now: float) -> Worker | None:
        self.advance(now)
        return self._workers.get(worker_id)

    def has(self, worker: Worker) -> bool:
        """Return False once the worker has been forgotten, even if it has joined again since."""
        return self._workers.get(worker.id) is worker

    def count_ready(self, now: float) -> int:
        self.advance(now)
        return sum(worker.ready and not worker.is_unreachable for worker in self._workers.values())

    def best(self, pools: Iterable[Pool]) -> tuple[Worker | None, Availability]:
        """Return the most available worker with the least wait. Equals take turns."""
        best = None
        for pool in pools:
            rank = pool.best()
            if best is None or rank < best:
                best = rank
        return (self._workers[best[-1]], best[0]) if best else (None, Availability.NOT_READY)

    def best_except(
        self, pools: list[Pool], ids: tuple[int, ...]
    ) -> tuple[Worker | None, Availability]:
        """Return the best worker apart from `ids`. Unlike `best`, this looks at every worker."""
        ranks = (rank for pool in pools for rank in pool.ranks.values() if rank[-1] not in ids)
        best = min(ranks, default=None)
        return (self._workers[best[-1]], best[0]) if best else (None, Availability.NOT_READY)

    def member(self, worker_id: int, pools: list[Pool]) -> tuple[Worker | None, Availability]:
        """Return that worker, if it is in one of the pools."""
        if (pool := self._pool_of.get(worker_id)) in pools and pool:
            return self._workers[worker_id], pool.ranks[worker_id][0]
        return None, Availability.NOT_READY

    @property
    def has_a_ready_worker(self) -> bool:
        return self.best(self._pools.values())[1] < Availability.NOT_READY

    def route(
        self, cost: float, now: float, pools: list[Pool], *, any_model: bool = False
    ) -> Worker | None:
        """Pick a ticket's worker. Its client may reach one that is unreachable for the gateway."""
        if any_model:
            ready = [pool for pool in pools if pool.best()[0] < Availability.NOT_READY]
            pools = random.sample(ready, min(len(ready), 1))
        worker, availability = self.best(pools)
        if worker is None or availability is Availability.NOT_READY:
            return None
        worker.add_load_until_next_status(min(cost, MAX_WORKLOAD))
        worker.last_picked = next(self._picks)
        self.update(worker, now)
        return worker

    def begin_request(self, worker: Worker, request_idx: int, cost: float, now: float) -> None:
        worker.begin_request(request_idx, min(cost, MAX_WORKLOAD))
        worker.last_picked = next(self._picks)
        self.update(worker, now)

    def update(self, worker: Worker, now: float) -> None:
        """Rank a worker anew. Call this after any change to it."""
        if not self.has(worker):
            return
        availability = Availability.AVAILABLE
        if not worker.ready:
            availability = Availability.NOT_READY
        elif worker.is_unreachable:
            availability = Availability.UNREACHABLE
        elif (at := worker.slow_start.next_request_at) > now:
            availability = Availability.COOLING_DOWN
            heapq.heappush(self._wakes, (at, worker.id))
        elif worker.slots.are_full:
            availability = Availability.FULL
        self._pool_of[worker.id].rank(worker, availability)

    def why_not_ready(self, now: float, model: str = "", *, for_operator: bool) -> str:
        unready = [worker for worker in self.workers(now) if not worker.ready]
        described = unready[:_MOST_DESCRIBED]
        reasons = "; ".join(describe(each, for_operator=for_operator) for each in described)
        which = ""
        if len(unready) < len(self._workers):
            which = f"with the model {model} " if model else "with this route "
        silence = f"none has reported in the last {SILENCE_S:g} s"
        return f"no worker {which}is ready: {reasons or silence}"

    def _capabilities_of(self, worker: Worker, now: float, *, awaits_offer: bool) -> Capabilities:
        """Return what the worker serves. While it names no model, it keeps the one that it had."""
        offered = Capabilities(worker.offer.models, frozenset(r.path for r in worker.offer.routes))
        remembered = self.history.by_worker.get(worker.id)
        if remembered and remembered.models and (awaits_offer or offered.lacks_model_name):
            if not worker.ready:  # it may take longer to load than anything is remembered
                self.history.record(worker.id, remembered, now + KEPT_S)
            return remembered if awaits_offer else Capabilities(remembered.models, offered.paths)
        if worker.status.serves:
            self.history.record(worker.id, offered, now + KEPT_S)
            if (worker.ready and self.history.forget_unloaded(offered)) or offered != remembered:
                self._catalog = None
        # Until it is ready, its model is not known, and must not be guessed.
        return _NOTHING if offered.lacks_model_name and not worker.ready else offered

    def _join_pool(self, worker: Worker, capabilities: Capabilities) -> None:
        if worker.id in self._pool_of and self._pool_of[worker.id].capabilities == capabilities:
            return
        self._leave_pool(worker)
        if capabilities not in self._pools:
            self._pools[capabilities], self._catalog = Pool(capabilities), None
        self._pool_of[worker.id] = self._pools[capabilities]

    def _leave_pool(self, worker: Worker) -> None:
        if pool := self._pool_of.pop(worker.id, None):
            del pool.ranks[worker.id]
            if not pool.ranks:
                del self._pools[pool.capabilities]
                self._catalog = None

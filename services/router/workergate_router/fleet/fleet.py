"""Which worker would start a request soonest, at a cost that hardly grows with their number."""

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
from workergate_router.fleet.memory import KEPT_S, Memory
from workergate_router.fleet.pool import Obstacle, Pool, Service
from workergate_router.fleet.worker import SILENCE_S, Worker, describe

_NOTHING = Service((), frozenset())
_MOST_DESCRIBED = 10


class Fleet:
    def __init__(
        self, model_name: str = "", expected: tuple[str, ...] = (), now: float = 0
    ) -> None:
        """`expected` are models whose requests wait for a worker even if none has been seen."""
        self.memory = Memory()
        self.demand = Demand(now)
        self._expected = expected
        self._model_name = model_name
        self._workers: OrderedDict[int, Worker] = OrderedDict()  # the longest silent first
        self._pools: dict[Service, Pool] = {}
        self._pool_of: dict[int, Pool] = {}
        self._catalog: Catalog | None = None
        self._wakes: list[tuple[float, int]] = []  # when resting workers may be called again
        self._turns = itertools.count(1)
        self._first_silent_at = math.inf

    def hear(
        self, status: WorkerStatus, inner_url: str, now: float, *, is_ours: bool = False
    ) -> Worker | None:
        """Record a status. Returns the worker if it is new, or its readiness or error changed.

        Raises RefusalError for a second worker that has the id of another.
        """
        self.advance(now)
        if is_ours and not status.serves:  # its next report follows at once, and names its model
            status = replace(status, max_perf=0)
        requests = ended = 0
        if worker := self._workers.get(status.id):
            worker.check_address(status, now)
            requests = max(status.num_requests_recieved - worker.status.num_requests_recieved, 0)
            ended = requests + worker.status.num_requests_working - status.num_requests_working
            before, had_load = (worker.ready, worker.status.error_msg), worker.status.cur_load > 0
            worker.away &= inner_url == worker.inner_url
            worker.hear(status, inner_url, now)
            is_news = before != (worker.ready, status.error_msg)
            if is_news or (had_load and not status.cur_load):
                worker.pace.rest(min(worker.pace.rests_until, now))
            self._workers.move_to_end(worker.id)
        else:
            worker, is_news = Worker(status, inner_url, now), True
            self._workers[worker.id] = worker
            self._first_silent_at = min(self._first_silent_at, now + SILENCE_S)
        worker.takes_team_tickets = is_ours
        self._join(worker, self._service_of(worker, now))
        self.update(worker, now)
        if status.max_perf > 0 and (requests or status.new_load or status.rej_load):
            work_s = (status.new_load + status.rej_load) / status.max_perf
            self.demand.note_work(self.model_of(worker), work_s, requests, now)
        if ended > 0:
            self.demand.note_ended(self.model_of(worker), ended, now)
        return worker if is_news else None

    def model_of(self, worker: Worker) -> str:
        return next(iter(self.catalog.models_of(self._pool_of[worker.id])), "")

    def note_unserved(self, name: str, now: float, requests: int = 1) -> None:
        if name or not self.catalog.models:  # or it is not known which of them is wanted
            self.demand.note_unserved(self.catalog.own_name(name), now, requests)

    def advance(self, now: float) -> None:
        while now > self._first_silent_at:
            oldest = next(iter(self._workers.values()), None)
            self._first_silent_at = oldest.heard_at + SILENCE_S if oldest else math.inf
            if oldest and now > self._first_silent_at:
                del self._workers[oldest.id]
                self._leave(oldest)
        while self._wakes and self._wakes[0][0] <= now:
            worker = self._workers.get(heapq.heappop(self._wakes)[1])
            if worker and worker.pace.next_call_at <= now:
                self.update(worker, now)

    def forget_old_services(self, now: float) -> None:
        if self.memory.forget_old(now):
            self._catalog = None

    def forget_model(self, name: str) -> None:
        self.memory.forget_model(name)
        self._catalog = None

    @property
    def next_wake_at(self) -> float:
        return self._wakes[0][0] if self._wakes else math.inf

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            known = {*self.memory.services.values(), *self.memory.models.values()}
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

    def holders_of_jobs(self, worker_id: int, now: float) -> list[Worker]:
        """The workers that may hold a job whose id names `worker_id`."""
        current = self.find(worker_id, now)
        renamed = (each for each in self._workers.values() if worker_id in each.offer.former_ids)
        return [*filter(None, [current]), *renamed]

    def has(self, worker: Worker) -> bool:
        """False once it has been forgotten, even if it has joined again since."""
        return self._workers.get(worker.id) is worker

    def is_missing(self, worker_id: int) -> bool:
        """It has fallen silent, but is still remembered."""
        return worker_id in self.memory.services and worker_id not in self._workers

    def has_yet_to_offer(self, worker_id: int, path: str) -> bool:
        """One that has restarted may report before it knows its routes."""
        worker = self._workers.get(worker_id)
        if worker is None or (worker.ready and worker.says_what_it_serves):
            return False
        return path not in self._pool_of[worker_id].service.paths

    def count_ready(self, now: float) -> int:
        self.advance(now)
        return sum(worker.ready and not worker.away for worker in self._workers.values())

    def first(self, pools: Iterable[Pool]) -> tuple[Worker | None, Obstacle]:
        """The worker with the least obstacle, and then the least wait. Equals take turns."""
        best = None
        for pool in pools:
            rank = pool.first()
            if best is None or rank < best:
                best = rank
        return (self._workers[best[-1]], best[0]) if best else (None, Obstacle.NOT_READY)

    def first_but(self, pools: list[Pool], ids: tuple[int, ...]) -> tuple[Worker | None, Obstacle]:
        """Unlike `first`, it looks at every worker."""
        ranks = (rank for pool in pools for rank in pool.ranks.values() if rank[-1] not in ids)
        best = min(ranks, default=None)
        return (self._workers[best[-1]], best[0]) if best else (None, Obstacle.NOT_READY)

    def member(self, worker_id: int, pools: list[Pool]) -> tuple[Worker | None, Obstacle]:
        """That worker, if it is in one of the pools."""
        if (pool := self._pool_of.get(worker_id)) in pools and pool:
            return self._workers[worker_id], pool.ranks[worker_id][0]
        return None, Obstacle.NOT_READY

    @property
    def has_a_ready_worker(self) -> bool:
        return self.first(self._pools.values())[1] < Obstacle.NOT_READY

    def route(
        self, cost: float, now: float, model: str | None = None, *, is_retry: bool = False
    ) -> Worker | None:
        """For a ticket, whose holder may reach a worker that the gateway cannot."""
        self.advance(now)
        pools = self.catalog.choose(None, model).pools
        if is_retry and model is None:
            # Vast's client names no model, so its last worker may have had the wrong one.
            ready = [pool for pool in pools if pool.first()[0] < Obstacle.NOT_READY]
            pools = random.sample(ready, min(len(ready), 1))
        worker, obstacle = self.first(pools)
        if worker is None or obstacle is Obstacle.NOT_READY:
            return None
        worker.note_ticket(min(cost, MAX_WORKLOAD))
        worker.last_turn = next(self._turns)
        self.update(worker, now)
        return worker

    def begin_call(self, worker: Worker, request_idx: int, cost: float, now: float) -> None:
        worker.begin_call(request_idx, min(cost, MAX_WORKLOAD))
        worker.last_turn = next(self._turns)
        self.update(worker, now)

    def update(self, worker: Worker, now: float) -> None:
        """To be called after any change to a worker."""
        if not self.has(worker):
            return
        obstacle = Obstacle.NONE
        if not worker.ready:
            obstacle = Obstacle.NOT_READY
        elif worker.away:
            obstacle = Obstacle.AWAY
        elif (at := worker.pace.next_call_at) > now:
            obstacle = Obstacle.RESTING
            heapq.heappush(self._wakes, (at, worker.id))
        self._pool_of[worker.id].place(worker, obstacle)

    def why_not_ready(self, now: float, model: str = "", *, for_operator: bool) -> str:
        unready = [worker for worker in self.workers(now) if not worker.ready]
        described = unready[:_MOST_DESCRIBED]
        reasons = "; ".join(describe(each, for_operator=for_operator) for each in described)
        which = ""
        if len(unready) < len(self._workers):
            which = f"with the model {model} " if model else "with this route "
        silence = f"none has reported in the last {SILENCE_S:g} s"
        return f"no worker {which}is ready: {reasons or silence}"

    def _service_of(self, worker: Worker, now: float) -> Service:
        offered = Service(worker.offer.models, frozenset(r.path for r in worker.offer.routes))
        remembered = self.memory.services.get(worker.id)
        if remembered and remembered.models and offered.lacks_a_name:
            if not worker.ready:  # it may take longer to load than anything is remembered
                self.memory.note(worker.id, remembered, now + KEPT_S)
            return Service(remembered.models, offered.paths)
        if worker.says_what_it_serves:
            self.memory.note(worker.id, offered, now + KEPT_S)
            if (worker.ready and self.memory.forget_unloaded(offered)) or offered != remembered:
                self._catalog = None
        # Until it is ready, its model is not known, and must not be presumed.
        return _NOTHING if offered.lacks_a_name and not worker.ready else offered

    def _join(self, worker: Worker, service: Service) -> None:
        if worker.id in self._pool_of and self._pool_of[worker.id].service == service:
            return
        self._leave(worker)
        if service not in self._pools:
            self._pools[service], self._catalog = Pool(service), None
        self._pool_of[worker.id] = self._pools[service]

    def _leave(self, worker: Worker) -> None:
        if pool := self._pool_of.pop(worker.id, None):
            del pool.ranks[worker.id]
            if not pool.ranks:
                del self._pools[pool.service]
                self._catalog = None

"""These metrics tell an autoscaler how many workers each model has and needs."""

import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from workergate_router.fleet.demand import BatchNeed
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.worker import Worker
from workergate_router.queueing.queue import RequestQueue


class ScalingMetrics(Collector):
    def __init__(
        self,
        fleet: Fleet,
        queue: RequestQueue,
        queued_jobs: Callable[[], Iterable[tuple[str, int]]],
        batches: Callable[[], Iterable[BatchNeed]],
        target_utilisation: float,
    ) -> None:
        self._batches = batches
        self._queued_jobs = queued_jobs
        self._fleet = fleet
        self._queue = queue
        self._target = target_utilisation

    def collect(self) -> Iterator[Metric]:
        ready, busy, needed = (
            GaugeMetricFamily(f"workergate_gateway_{name}", meaning, labels=["model"])
            for name, meaning in (
                ("workers", "Workers that take the model's requests"),
                ("demand_workers", "Workers that its last minute's demand would keep fully busy"),
                ("workers_needed", "Workers that this demand needs at TARGET_UTILISATION"),
            )
        )
        fleet, now = self._fleet, time.monotonic()
        workers: dict[str, list[Worker]] = collections.defaultdict(list)
        working: collections.Counter[str] = collections.Counter()
        for worker in fleet.workers(now):
            working[fleet.model_of(worker)] += worker.status.num_requests_working
            if worker.ready and not worker.is_unreachable:
                workers[fleet.model_of(worker)].append(worker)
        waiting = collections.Counter(model for model, _ in self._queue.waiting())
        for model, count in self._queued_jobs():
            waiting[model] += count
        batches: dict[str, list[BatchNeed]] = collections.defaultdict(list)
        for need in self._batches():
            batches[need.model].append(need)
        wanted = fleet.demand.wanted_models(now) | waiting.keys() | batches.keys()
        if fleet.catalog.models:
            wanted.discard("")
        for model in sorted(wanted | workers.keys() | set(fleet.catalog.base_models.values())):
            backlogs_s = [each.status.cur_load / each.status.max_perf for each in workers[model]]
            demand = fleet.demand.busy_workers(model, waiting[model], backlogs_s, now)
            demand += sum(need.busy_workers for need in batches[model])
            # However long a request is, it can use only one worker.
            most = working[model] + waiting[model] + fleet.demand.past_requests(model, now)
            most += sum(need.lines for need in batches[model])
            at_target = min(math.ceil(demand / self._target), most)
            ready.add_metric([model], len(workers[model]))
            if demand or model not in wanted or fleet.demand.knows_cost_of(model):
                busy.add_metric([model], min(demand, most))
            needed.add_metric([model], max(at_target, int(model in wanted)))
        yield from (ready, busy, needed)

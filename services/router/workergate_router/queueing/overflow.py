"""A model with an endpoint on Vast sends there what its own workers cannot start soon."""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from workergate.http.errors import HttpError
from workergate.runtime.tasks import BackgroundTasks
from workergate.settings import RouterSettings
from workergate.vast.client import ControlPlaneClient, ControlPlaneConfig
from workergate.vast.extensions import OFFER_PATH, PROTOCOL_PATHS
from workergate.vast.patience import CLIENT_PATIENCE_S
from workergate_router.fleet.endpoint import Endpoint
from workergate_router.fleet.fleet import Fleet
from workergate_router.queueing.lease import Lease
from workergate_router.queueing.ticket_queue import TicketQueue
from workergate_router.request import GatewayRequest, Overflow
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.targets.vast import TicketSource
from workergate_router.targets.worker_clients import WorkerClients
from workergate_router.teams.registry import TeamRegistry

OWN_WORKERS_FIRST_S = 3

# A cold start takes minutes. The request fails shortly before its client would send it again.
_COLD_START_S = 0.9 * CLIENT_PATIENCE_S
# A path has been decoded, so with these a worker would read it as another path, or as more lines.
_NOT_IN_A_ROUTE = re.compile(r"[^!-~]|[%?#]")


class VastEndpoints:
    def __init__(
        self,
        settings: RouterSettings,
        fleet: Fleet,
        scheduler: Scheduler,
        workers: WorkerClients,
        teams: TeamRegistry,
    ) -> None:
        self.patience_s = max(settings.gateway_retry_seconds, _COLD_START_S)
        self._fleet = fleet
        self._scheduler = scheduler
        self._tasks = BackgroundTasks()
        self._client = ControlPlaneClient(
            ControlPlaneConfig(
                settings.vast_autoscaler_url, settings.vast_console_url, settings.vast_api_key
            )
        )
        self._by_model = {
            model: TicketQueue(
                TicketSource(Endpoint(name, model), self._client, workers, teams.shares),
                scheduler,
                self._tasks,
                settings.gateway_retry_seconds,
            )
            for model, name in settings.vast_endpoints
        }

    def queues(self) -> Iterable[TicketQueue]:
        return self._by_model.values()

    def queue_of(self, request: GatewayRequest) -> TicketQueue:
        assert request.overflow
        return self._by_model[request.overflow.endpoint.model]

    async def run(self) -> None:
        async with self._client:
            for queue in self.queues():
                self._tasks.start(queue.source.check())
            await self._tasks.watch()

    def attach(self, request: GatewayRequest) -> GatewayRequest:
        """Return the request with its model's endpoint, if it has one that may serve it.

        A PyWorker does not list its routes, so only a path that cannot be one raises a 404 here.
        """
        now, pinned = time.monotonic(), request.pinned_worker_id
        queue = self._by_model.get(self._scheduler.model_for(request))
        if queue is None or (pinned is not None and self._fleet.find(pinned, now)):
            return request
        path = request.path
        if path.startswith((*PROTOCOL_PATHS, OFFER_PATH)) or _NOT_IN_A_ROUTE.search(path):
            raise HttpError(404, f"no worker serves {path!r:.100}")
        overflow = Overflow(queue.source.endpoint)
        return replace(request, overflow=overflow, deadline=now + self.patience_s)

    @contextlib.contextmanager
    def asking(
        self, lease: Lease, woken: "asyncio.Future[None]", own_wait_s: float
    ) -> Iterator[None]:
        """Ask Vast for the lease during this block, once its own workers have had their time.

        `own_wait_s` is how long it is expected to wait for those.
        """
        overflow, now = lease.request.overflow, time.monotonic()
        assert overflow
        if own_wait_s > OWN_WORKERS_FIRST_S:
            overflow.due_at = now
        elif overflow.due_at is None:
            overflow.due_at = now + OWN_WORKERS_FIRST_S
        queue = self.queue_of(lease.request)
        timer = woken.get_loop().call_later(overflow.due_at - now, queue.add, lease, woken)
        try:
            yield
        finally:
            timer.cancel()
            queue.discard(lease)

"""This module wires the router's parts together, runs them, and drains them at a stop."""

import asyncio
import gc
import logging
import time

from workergate.http.bodies import BodyBudget
from workergate.http.listener import Listeners
from workergate.http.tracing import Tracing
from workergate.runtime.service import poll_until, run_until_first_ends, stop_requested
from workergate.settings import HttpLimits, RouterSettings, http_url
from workergate.settings.keys import router_master_token
from workergate_router.control_plane.certificate_service import CertificateService
from workergate_router.control_plane.routes import ControlPlane
from workergate_router.control_plane.snapshot import FleetSnapshot
from workergate_router.control_plane.tickets import TicketIssuer
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.handler import Gateway
from workergate_router.gateway.models import ModelRoutes
from workergate_router.gateway.monitoring import MonitoringRoutes
from workergate_router.gateway.parsing import RequestParser
from workergate_router.gateway.scaling import ScalingMetrics
from workergate_router.queueing.queue import RequestQueue
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.server.dispatch import Dispatcher
from workergate_router.targets.local_workers import LocalWorkers
from workergate_router.targets.worker_clients import WorkerClients
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.usage import Usage

log = logging.getLogger(__name__)

_LARGEST_REPORT_MB = 2  # ten times a full post of deletions
_ALL_REPORTS_MB = 32
_QUIET_S = 1  # a reply that began before the stop leaves its connection open for one more request


async def serve(settings: RouterSettings) -> None:
    stop, router = stop_requested(), Router(settings)
    router.listen()
    # What exists by now lives for good, and need not be walked by every collection.
    gc.freeze()
    gc.set_threshold(10_000)
    await router.run(stop)


class Router:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._listeners = Listeners(settings)
        self._tracing = Tracing("router")
        self._keys = keys = KeyRegistry(settings)
        master_token = router_master_token(settings)
        fleet = Fleet(settings.model_name, settings.router_models, time.monotonic())
        issuer = TicketIssuer(settings.state_dir)
        self._snapshot = FleetSnapshot(settings.state_dir, fleet)
        scheduler = Scheduler(fleet)
        self._queue = queue = RequestQueue(fleet, scheduler)
        # Reports have their own budget, so that a router full of uploads still takes them.
        report_limits = HttpLimits(
            max_body_mb=_LARGEST_REPORT_MB,
            max_buffered_mb=_ALL_REPORTS_MB,
            body_seconds=settings.body_seconds,
        )
        reports = BodyBudget(report_limits, limit_name="the limit in MB")
        certificates = CertificateService(settings, master_token, fleet, reports)
        self._clients = WorkerClients(
            settings, fleet, lambda: certificates.client_context, queue.dispatch
        )
        usage = Usage(
            {
                "ready_workers": ("Workers that take requests", lambda: _ready(fleet)),
                "waiting_requests": ("Requests in the queue", queue.__len__),
            },
            ScalingMetrics(fleet, queue, settings.target_utilisation),
        )
        control_plane = ControlPlane(
            fleet=fleet,
            issuer=issuer,
            keys=keys,
            master_token=master_token,
            body_budget=reports,
            on_status=queue.dispatch,
        )
        gateway = Gateway(
            settings=settings,
            keys=keys,
            body_budget=BodyBudget(settings, authenticates_first=True),
            parser=RequestParser(issuer.new_request_idx, settings.gateway_retry_seconds),
            fleet=fleet,
            queue=queue,
            scheduler=scheduler,
            workers=LocalWorkers(issuer, self._clients, scheduler.record_response),
            usage=usage,
        )
        self._monitoring = monitoring = MonitoringRoutes(fleet, keys, usage)
        self._dispatcher = Dispatcher(
            control=control_plane.routes() | certificates.routes() | monitoring.routes(),
            listing=ModelRoutes(fleet, keys).routes(),
            forward=gateway.serve,
            is_forwarded=gateway.handles,
            served_paths=lambda: fleet.catalog.paths,
            tracing=self._tracing,
            origins=settings.router_cors_origins,
        )

    def listen(self) -> None:
        host, port = self._settings.router_host, self._settings.router_port
        self._listeners.listen("ROUTER_PORT", host, port, self._dispatcher)
        log.info("listening on %s", http_url(host, port))

    async def run(self, stop: asyncio.Event) -> None:
        await run_until_first_ends(
            self._drain_when_asked(stop),
            self._listeners.enforce_deadlines(),
            self._clients.watch(),
            self._keys.watch_file(),
            self._snapshot.keep_current(),
        )
        await self._snapshot.save()
        await self._tracing.flush()

    async def _drain_when_asked(self, stop: asyncio.Event) -> None:
        await stop.wait()
        dispatcher, connections = self._dispatcher, self._listeners.connections
        ends_at = time.monotonic() + self._settings.drain_seconds
        if self._settings.handover_seconds:
            await self._hand_over()
        self._listeners.stop_listening()
        dispatcher.stopping = True
        self._queue.close()
        await poll_until(lambda: not dispatcher.open_requests, ends_at - time.monotonic())
        if dispatcher.open_requests:
            log.warning("the grace period is over; cutting %d requests", dispatcher.open_requests)
        for connection in list(connections):
            connection.finish_or_cut()
        await poll_until(lambda: not connections, max(ends_at - time.monotonic(), 0.25))

    async def _hand_over(self) -> None:
        """Go on serving, but have each client connect anew, which takes it to another router."""
        dispatcher = self._dispatcher
        not_before = time.monotonic() + self._settings.handover_seconds
        dispatcher.handing_over = True
        self._monitoring.mark_unready()

        def all_have_left() -> bool:
            quiet_at = max(not_before, dispatcher.last_client_request_at + _QUIET_S)
            return not dispatcher.open_client_requests and time.monotonic() >= quiet_at

        await poll_until(all_have_left, self._settings.drain_seconds)


def _ready(fleet: Fleet) -> int:
    return fleet.count_ready(time.monotonic())

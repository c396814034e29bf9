"""This module wires the router's parts together, runs them, and drains them at a stop."""

import asyncio
import logging
import time

from workergate.http.bodies import BodyBudget
from workergate.http.dispatch import Dispatcher
from workergate.http.drain import Drain
from workergate.http.listener import Listeners
from workergate.http.tracing import Tracing
from workergate.jobs.places import fleet_config
from workergate.runtime.service import freeze_startup_objects, run_until_first_ends, stop_requested
from workergate.runtime.tls import CertificateFiles
from workergate.settings import HttpLimits, RouterSettings, http_url
from workergate.settings.keys import router_master_token
from workergate_router.control_plane.certificate_service import CertificateService
from workergate_router.control_plane.routes import ControlPlane
from workergate_router.control_plane.snapshot import FleetSnapshot
from workergate_router.control_plane.ticket_desk import TicketDesk
from workergate_router.control_plane.tickets import TicketIssuer
from workergate_router.dashboard import page
from workergate_router.errors import render_error
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.access_log import AccessLog
from workergate_router.gateway.fleet_route import FleetRoute
from workergate_router.gateway.handler import Gateway
from workergate_router.gateway.models import ModelRoutes
from workergate_router.gateway.monitoring import MonitoringRoutes
from workergate_router.gateway.parsing import RequestParser
from workergate_router.gateway.record import Books
from workergate_router.gateway.scaling import ScalingMetrics
from workergate_router.gateway.usage_route import UsageRoute
from workergate_router.jobs.batch_routes import BatchRoutes
from workergate_router.jobs.routes import JobRoutes
from workergate_router.jobs.runs import STOP_STEP_S, JobRuns
from workergate_router.queueing.queue import RequestQueue
from workergate_router.queueing.spare import SpareQueue
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.scheduling.stored_responses import StoredResponses
from workergate_router.server.routing import Routes
from workergate_router.state.shared import SharedState
from workergate_router.targets.sender import Sender
from workergate_router.targets.worker_clients import WorkerClients
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.limiter import Limiter
from workergate_router.teams.metrics import Metrics
from workergate_router.teams.registry import TeamRegistry
from workergate_router.teams.usage import Usage

log = logging.getLogger(__name__)

_LARGEST_REPORT_MB = 2  # ten times a full post of deletions
_ALL_REPORTS_MB = 32
_SHORTEST_LINGER_S = 0.25
_QUIET_S = 1  # a reply that began before the stop leaves its connection open for one more request


async def serve(settings: RouterSettings) -> None:
    stop, router = stop_requested(), Router(settings)
    router.listen()
    freeze_startup_objects()
    await router.run(stop)


class Router:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._listeners = Listeners(settings)
        self._tracing = Tracing("router")
        self._keys = keys = KeyRegistry(settings)
        self._teams = teams = TeamRegistry(settings, keys)
        master_token = router_master_token(settings)
        expected = (*settings.router_models, *dict(settings.vast_endpoints))
        fleet = Fleet(settings.model_name, expected, time.monotonic())
        issuer = TicketIssuer(settings.state_dir)
        self._snapshot = FleetSnapshot(settings.state_dir, fleet)
        scheduler = Scheduler(fleet)
        self._shared = shared = SharedState(settings)
        usage, limiter = (
            Usage(shared, settings.state_dir),
            Limiter(shared, teams, settings.state_dir),
        )
        responses = StoredResponses(shared)
        # Usage comes first, so that the limiter reads the month's totals with it added.
        shared.participants += [usage, limiter, responses]
        # Reports have their own budget, so that a router full of uploads still takes them.
        report_limits = HttpLimits(
            max_body_mb=_LARGEST_REPORT_MB,
            max_buffered_mb=_ALL_REPORTS_MB,
            body_seconds=settings.body_seconds,
        )
        reports = BodyBudget(report_limits, limit_name="the limit in MB")
        certificates = CertificateService(settings, master_token, fleet, reports)
        self._clients = WorkerClients(settings, fleet, lambda: certificates.client_context)
        self._vast = vast = None
        if settings.vast_endpoints:
            from workergate_router.queueing.overflow import VastEndpoints

            self._vast = vast = VastEndpoints(settings, fleet, scheduler, self._clients, teams)
        self._queue = queue = RequestQueue(
            settings, fleet, scheduler, lambda: len(keys.team_names) > 1, vast
        )
        metrics = Metrics(
            {
                "ready_workers": ("Workers that take requests", lambda: _ready(fleet)),
                "waiting_requests": ("Requests in the queue", queue.__len__),
            },
            ScalingMetrics(
                fleet,
                queue,
                lambda: self._jobs.queued_jobs(),
                lambda: self._jobs.demand.batches(),
                settings.target_utilisation,
            ),
        )
        self._books = Books(
            fleet=fleet,
            limiter=limiter,
            usage=usage,
            metrics=metrics,
            access_log=AccessLog(settings.log_format),
        )
        control_plane = ControlPlane(
            fleet=fleet,
            issuer=issuer,
            desk=TicketDesk(fleet, issuer, teams, limiter, usage, dict(settings.vast_endpoints)),
            keys=keys,
            teams=teams,
            usage=usage,
            master_token=master_token,
            body_budget=reports,
            on_status=queue.dispatch,
        )
        body_budget = BodyBudget(settings, authenticates_first=True)
        parser = RequestParser(issuer.new_request_idx, settings.gateway_retry_seconds)
        sender = Sender(issuer, self._clients, responses.record)
        gateway = Gateway(
            settings=settings,
            keys=keys,
            teams=teams,
            body_budget=body_budget,
            parser=parser,
            fleet=fleet,
            queue=queue,
            scheduler=scheduler,
            workers=sender,
            responses=responses,
            books=self._books,
            vast=vast,
        )
        self._jobs: JobRuns = JobRuns(
            config=fleet_config(settings, shared.url, shared.prefix, shared.fleet_name),
            shared=shared,
            keys=keys,
            teams=teams,
            fleet=fleet,
            body_budget=body_budget,
            parser=parser,
            gateway=gateway,
            queue=queue,
            spare_queue=SpareQueue(fleet, scheduler, vast),
            sender=sender,
            tracing=self._tracing,
        )
        job_routes = JobRoutes(
            runs=self._jobs,
            keys=keys,
            teams=teams,
            fleet=fleet,
            body_budget=body_budget,
            parser=parser,
            gateway=gateway,
            scheduler=scheduler,
            limiter=limiter,
        )
        self._monitoring = monitoring = MonitoringRoutes(fleet, keys, metrics)
        overview = FleetRoute(
            fleet=fleet,
            queue=queue,
            keys=keys,
            teams=teams,
            usage=usage,
            shared=shared,
            jobs=self._jobs.link,
            vast=vast,
        )
        self._routes = Routes(
            control=control_plane.routes()
            | certificates.routes()
            | monitoring.routes()
            | overview.routes()
            | page.routes(),
            listing=ModelRoutes(fleet, keys, teams).routes()
            | UsageRoute(keys, usage).routes()
            | job_routes.routes()
            | BatchRoutes(self._jobs.link, keys, fleet, gateway, settings.body_seconds).routes(),
            forward=gateway.serve,
            is_forwarded=gateway.handles,
            served_paths=lambda: fleet.catalog.paths,
            tracing=self._tracing,
            origins=settings.router_cors_origins,
        )
        self._dispatcher = Dispatcher("router", self._routes.handle, render_error)

    def listen(self) -> None:
        host, port = self._settings.router_host, self._settings.router_port
        certificate, key = self._settings.tls_cert_file, self._settings.tls_key_file
        tls = CertificateFiles(certificate, key).context if certificate else None
        self._listeners.listen("ROUTER_PORT", host, port, self._dispatcher, tls)
        url = http_url(host, port, tls=bool(tls))
        log.info("listening on %s, for the fleet %s", url, self._shared.fleet_name)

    async def run(self, stop: asyncio.Event) -> None:
        await run_until_first_ends(
            self._drain_when_asked(stop),
            self._listeners.enforce_deadlines(),
            self._clients.watch(self._queue.dispatch),
            *([self._vast.run()] if self._vast else []),
            self._keys.watch_file(self._teams.retry),
            self._teams.watch_file(),
            self._snapshot.keep_current(),
            self._shared.run(),
            self._jobs.run(),
        )
        self._books.access_log.flush()
        await self._shared.close()
        self._books.usage.spool()
        self._books.limiter.save_budgets()
        await self._snapshot.save()
        await self._tracing.flush()

    async def _drain_when_asked(self, stop: asyncio.Event) -> None:
        await stop.wait()
        settings, dispatcher = self._settings, self._dispatcher
        drain = Drain(
            self._listeners, grace_s=settings.drain_seconds, handover_s=settings.handover_seconds
        )
        jobs = self._jobs.link
        await jobs.stop_starting(STOP_STEP_S)
        if settings.handover_seconds:
            # Go on serving, but have each client connect anew, which takes it to another router.
            self._routes.handing_over = True
            self._monitoring.mark_unready()
            await drain.wait_until(self._clients_have_left)
        self._listeners.stop_listening()
        self._routes.stopping = True
        self._queue.close()
        await drain.wait_until(lambda: not (dispatcher.open_requests or jobs.open_runs))
        await self._jobs.stop(drain)
        linger_s = max(drain.seconds_left, _SHORTEST_LINGER_S)
        await drain.close_connections(dispatcher.open_requests, linger_s=linger_s)

    def _clients_have_left(self) -> bool:
        quiet_s = time.monotonic() - self._routes.last_client_request_at
        return not self._routes.open_client_requests and quiet_s >= _QUIET_S


def _ready(fleet: Fleet) -> int:
    return fleet.count_ready(time.monotonic())

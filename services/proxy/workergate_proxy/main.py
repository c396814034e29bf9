"""This module wires the proxy's parts together, and runs them until the proxy has drained."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial

from workergate.bus.redis_bus import RedisBus
from workergate.http.bodies import BodyBudget
from workergate.http.tracing import Tracing
from workergate.profiles.loader import load_profile
from workergate.profiles.schema import Route
from workergate.runtime.service import run_until_first_ends, stop_requested
from workergate.runtime.tasks import BackgroundTasks
from workergate.settings import Settings
from workergate.vast.extensions import Offer
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.accounting.outbox import Outbox
from workergate_proxy.admission.circuit_breaker import CircuitBreaker
from workergate_proxy.admission.probe_slot import ProbeSlot
from workergate_proxy.admission.queue import Queues
from workergate_proxy.admission.readiness import CERTIFICATE, PUBLIC_KEY, Readiness
from workergate_proxy.admission.rules import Admission
from workergate_proxy.admitter import Admitter
from workergate_proxy.authenticator import Authenticator
from workergate_proxy.backends.engine import EngineBackend
from workergate_proxy.backends.hosted import HostedBackend
from workergate_proxy.bus_listener import BusListener
from workergate_proxy.drain import drain_when_stopped
from workergate_proxy.errors import ErrorReplies
from workergate_proxy.handler import RequestHandler
from workergate_proxy.heartbeat import Heartbeat
from workergate_proxy.jobs.accounts import JobAccounts
from workergate_proxy.jobs.handoff import JobHandoff
from workergate_proxy.jobs.health_check import HealthCheck
from workergate_proxy.jobs.routes import JobRoutes
from workergate_proxy.jobs.runs import JobRuns
from workergate_proxy.metering.billing import Billing
from workergate_proxy.metering.concurrency import ConcurrencyEstimator, configured_limit
from workergate_proxy.metering.learned import LearnedFile
from workergate_proxy.metering.meter import Meter
from workergate_proxy.metering.score_updater import ScoreUpdater
from workergate_proxy.metering.tracking import Tracker
from workergate_proxy.offer import build_offer, offered_routes, serve_offer
from workergate_proxy.routing import worker_routes
from workergate_proxy.server import Server
from workergate_proxy.sessions.registry import Sessions
from workergate_proxy.sessions.routes import SessionRoutes
from workergate_proxy.sessions.webhooks import SessionWebhooks
from workergate_proxy.tickets.permissions import Permissions
from workergate_proxy.tickets.replay import ReplayCache
from workergate_proxy.tickets.response_owners import ResponseOwners
from workergate_proxy.tickets.verifier import Verifier


async def serve(settings: Settings) -> None:
    profile = load_profile(settings)
    bus, tasks, tracing, errors = (
        RedisBus(settings),
        BackgroundTasks(),
        Tracing("proxy"),
        ErrorReplies(),
    )
    body_budget = BodyBudget(settings)
    readiness = Readiness(CERTIFICATE) if settings.unsecured else Readiness(CERTIFICATE, PUBLIC_KEY)

    # Accounting, and the state that is kept in Redis with it
    journal = Journal(time.time_ns())
    sessions, replay_cache, response_owners = Sessions(journal), ReplayCache(), ResponseOwners()

    def on_outbox_change() -> None:
        readiness.restored, readiness.outbox_full = outbox.restored, outbox.is_full
        readiness.update()

    outbox = Outbox(
        bus, settings, journal, (replay_cache, response_owners), sessions, on_outbox_change
    )

    # Metering
    learned_file = LearnedFile(settings.state_dir)
    meter = Meter(
        journal, settings.slo_ttft_seconds, profile.benchmark_concurrency, learned_file.load()
    )
    concurrency = ConcurrencyEstimator(configured_limit(profile))
    tracker, score = Tracker(meter, journal), ScoreUpdater(meter, readiness, learned_file)

    # Admission
    def shares() -> Mapping[str, float]:
        return verifier.public_key.bulletin.shares

    verifier = Verifier(settings, readiness, replay_cache)
    admission = Admission(settings.target_waiting, settings.kv_ceiling)
    queues = Queues(profile.max_concurrency, shares)
    room = settings.max_connections, body_budget.max_kept
    admitter = Admitter(
        readiness, admission, meter, journal, shares, queues.stop_a_spare_request, *room
    )
    probed_route = profile.routes.get(profile.benchmark_route or "", Route())
    probe_slot = ProbeSlot(queues.for_route(probed_route), readiness.changed)
    breaker = CircuitBreaker(readiness, queues)

    backend = (
        HostedBackend(settings, profile, breaker.open, readiness, body_budget)
        if settings.hosts_a_file
        else EngineBackend(settings, profile, breaker.open)
    )

    # Tickets and sessions
    permissions = Permissions(readiness, response_owners, verifier.public_key)
    billing = Billing(
        readiness, meter, queues, concurrency, lambda: verifier.public_key.is_vast_key
    )
    webhooks = SessionWebhooks(settings, profile, backend.control, tasks, lambda: jobs.link.want())
    session_routes = SessionRoutes(
        profile, sessions, body_budget, verifier, readiness, journal, webhooks
    )
    authenticator = Authenticator(verifier, sessions, session_routes)

    # Jobs
    job_accounts = JobAccounts(journal, tracker)
    health_check = HealthCheck(backend.control, profile.health.route)
    job_runs = JobRuns(
        accounts=job_accounts,
        body_budget=body_budget,
        backend=backend,
        readiness=readiness,
        queues=queues,
        journal=journal,
        tracker=tracker,
        billing=billing,
        permissions=permissions,
        health_check=health_check,
        hosts_a_file=settings.hosts_a_file,
    )
    jobs: JobHandoff = JobHandoff(
        settings, job_accounts, job_runs, backend.jobs, readiness, journal
    )
    job_routes = JobRoutes(
        settings=settings,
        link=jobs.link,
        accounts=job_accounts,
        runs=job_runs,
        body_budget=body_budget,
        verifier=verifier,
        authenticator=authenticator,
        permissions=permissions,
        backend=backend,
        admitter=admitter,
        sessions=sessions,
        readiness=readiness,
        journal=journal,
        tasks=tasks,
    )

    # Serving
    offered = offered_routes(backend.routes.values(), settings.slo_ttft_seconds)

    def offer() -> Offer:
        return build_offer(
            offered,
            readiness.engine,
            meter.learned,
            concurrency.value(time.monotonic()),
            decides_turns=journal.teams.past_gateway > 0,
            spare_slots=concurrency.for_spare_work(time.monotonic()).offered,
        )

    handler = RequestHandler(
        body_budget=body_budget,
        authenticator=authenticator,
        permissions=permissions,
        backend=backend,
        admitter=admitter,
        tracker=tracker,
        billing=billing,
        sessions=sessions,
        queues=queues,
    )
    routes = worker_routes(
        settings=settings,
        profile=profile,
        tracing=tracing,
        backend=backend,
        serve=handler.serve,
        serve_offer=partial(serve_offer, offer, verifier, readiness, body_budget),
        sessions=session_routes,
        jobs=job_routes,
    )
    server = Server(
        settings=settings,
        profile=profile,
        readiness=readiness,
        tracing=tracing,
        errors=errors,
        routes=routes,
        sessions=session_routes,
    )

    # Talking to the reporter and the bencher
    heartbeat = Heartbeat(
        bus=bus,
        readiness=readiness,
        queues=queues,
        probe_slot=probe_slot,
        backend=backend,
        offer=offer,
        outbox=outbox,
        errors=errors,
        jobs=jobs.link,
    )
    listener = BusListener(
        readiness=readiness,
        admission=admission,
        queues=queues,
        probe_slot=probe_slot,
        backend=backend,
        meter=meter,
        concurrency=concurrency,
        score=score,
        sessions=session_routes,
    )

    stop, subscribed = stop_requested(), asyncio.Event()
    try:
        await run_until_first_ends(
            drain_when_stopped(
                stop,
                settings=settings,
                listeners=server.listeners,
                readiness=readiness,
                backend=backend,
                journal=journal,
                outbox=outbox,
                jobs=jobs,
                tasks=tasks,
            ),
            server.run(),
            server.listeners.enforce_deadlines(),
            verifier.fetch_public_key(),
            verifier.public_key.follow_bulletins(),
            breaker.run(),
            outbox.run(),
            heartbeat.run(subscribed),
            bus.listen(listener.on_signal, subscribed),
            listener.end_stale_holds(),
            session_routes.expire_sessions(),
            score.run(),
            jobs.run(),
            health_check.run(),
            tasks.watch(),
            probe_slot.run(),
            *backend.background_tasks(),
        )
    finally:
        backend.exchanges.wait_for_abandoned(False)
    await tracing.flush()

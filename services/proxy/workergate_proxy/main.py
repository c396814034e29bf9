"""The proxy's life: wiring, its heartbeat, and the drain."""

import asyncio
import functools
import gc
import logging
import math
import re
import signal
import time
from collections.abc import Iterator
from typing import NoReturn

from msgspec.structs import replace

from workergate.bus.redis_bus import RETRY_S, RedisBus
from workergate.bus.signals import (
    BootState,
    EngineMetrics,
    EngineState,
    Phase,
    ProxyState,
    Signal,
    TokenCounts,
)
from workergate.http.bodies import BodyBudget
from workergate.http.listener import Listeners
from workergate.http.tracing import Tracing
from workergate.http.upstream import Upstream
from workergate.profiles.loader import load_profile
from workergate.profiles.manifest import FileRoute
from workergate.profiles.routes import LoadedRoute, load_routes
from workergate.profiles.schema import Profile, Route
from workergate.runtime.service import (
    poll_until,
    run_until_first_ends,
    stop_requested,
    wait_for_event,
)
from workergate.runtime.tasks import Tasks
from workergate.settings import LOOPBACK, Settings
from workergate.vast.extensions import worker_of_job
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.accounting.outbox import Outbox
from workergate_proxy.admission.absence import Absence
from workergate_proxy.admission.bencher_turn import BencherTurn
from workergate_proxy.admission.queue import Queues
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.admission.rules import Admission
from workergate_proxy.engine.control import EngineControlClient
from workergate_proxy.engine.exchange import Exchanges
from workergate_proxy.engine.hook_threads import HUNG_AFTER_S, MOST_HUNG, HookThreads
from workergate_proxy.engine.hosted_file import HostedWorker
from workergate_proxy.gate import Gate
from workergate_proxy.jobs.attempt import Means
from workergate_proxy.jobs.doubt import Doubt
from workergate_proxy.jobs.routes import JobRoutes
from workergate_proxy.jobs.runner import Runner
from workergate_proxy.jobs.shelf import Shelf
from workergate_proxy.jobs.submission import Submissions
from workergate_proxy.metering.learned import LearnedFile
from workergate_proxy.metering.meter import Meter
from workergate_proxy.offer import offer_of
from workergate_proxy.refusals import Refusals
from workergate_proxy.server.dispatch import Handler, Pattern, dispatcher
from workergate_proxy.sessions.registry import Sessions
from workergate_proxy.sessions.routes import SessionRoutes
from workergate_proxy.sessions.webhooks import SessionWebhooks
from workergate_proxy.small_routes import flag_update, ping, relay_health
from workergate_proxy.steps import Steps
from workergate_proxy.tickets.permissions import Permissions
from workergate_proxy.tickets.replay import ReplayCache
from workergate_proxy.tickets.response_owners import ResponseOwners
from workergate_proxy.tickets.verifier import Verifier

log = logging.getLogger(__name__)

_PUBLIC_KEY = "the control plane's public key"
_LISTENER = "the proxy's certificate"
_LONGEST_HOLD_S = 5
_LONGEST_FLUSH_S = 10
_LAST_HEARTBEAT_S = 0.5
_HASTY_HEARTBEAT_S = 0.05  # so that the bencher takes its load away as soon as a request comes


async def serve(settings: Settings) -> None:
    await Proxy(settings, load_profile(settings)).run()


class Proxy:
    def __init__(self, settings: Settings, profile: Profile) -> None:
        self._settings = settings
        self._profile = profile
        self._started_at = time.time()
        self._stopped = False
        self._bus = RedisBus(settings)
        self._readiness = Readiness()
        self._refusals = Refusals()
        self._tracing = Tracing("proxy")
        self._listeners = Listeners(settings)
        self._queues = Queues(profile.max_concurrency)
        self._hooks = HookThreads()
        tested = profile.routes.get(profile.benchmark_route or "", Route())
        self._turn = BencherTurn(self._queues.of[tested.parallel], self._readiness.changed)
        self._journal = journal = Journal(time.time_ns())
        sessions, used, body_budget = Sessions(journal), ReplayCache(), BodyBudget(settings)
        owners = ResponseOwners()
        self._outbox = Outbox(
            self._bus, settings, journal, (used, owners), sessions, self._note_outbox
        )
        self._admission = Admission(settings.target_waiting, settings.kv_ceiling)
        self._learned_file = LearnedFile(settings.state_dir)
        self._meter = Meter(
            journal,
            settings.slo_ttft_seconds,
            profile.benchmark_concurrency,
            self._learned_file.load(),
        )
        url = profile.engine_url
        self._engine, self._side_engine = (
            Upstream(url, settings.engine_api_key) if url else None for _ in range(2)
        )
        manifest = profile.manifest
        self._file = file = (
            HostedWorker(manifest, settings.state_dir, body_budget, profile.stall_seconds)
            if manifest
            else None
        )
        self._working = [each for each in (self._engine, file.relay if file else None) if each]
        self._engine_control = EngineControlClient(self._side_engine)
        self._absence = absence = Absence(self._readiness, self._queues)
        self._exchanges = Exchanges(self._engine, self._engine_control, self._hooks, absence.begin)
        self._verifier = Verifier(settings, self._readiness, used)
        permissions = Permissions(self._readiness, owners, self._verifier.public_key)
        self._tasks = Tasks()
        self._sessions = SessionRoutes(
            profile,
            sessions,
            body_budget,
            self._verifier,
            self._readiness,
            journal,
            SessionWebhooks(settings, profile, self._engine_control, self._tasks),
        )
        steps = Steps(
            hooks=self._hooks,
            file=file,
            meter=self._meter,
            readiness=self._readiness,
            admission=self._admission,
            exchanges=self._exchanges,
            journal=journal,
        )
        self._gate = Gate(
            body_budget=body_budget,
            verifier=self._verifier,
            permissions=permissions,
            sessions=sessions,
            session_routes=self._sessions,
            meter=self._meter,
            queues=self._queues,
            steps=steps,
            engine_url=url or "",
        )
        # Without an engine, a ticketed ping is the one request that can be served.
        only_ping = {} if settings.hosts_a_file else {"/ping": Route()}
        served = replace(profile, routes=profile.routes or only_ping)
        self._routes = load_routes(served, replace(settings, workload_mode="requested"))
        self._shelf = shelf = Shelf(settings)
        self._former_ids: tuple[int, ...] = ()
        means = Means(
            shelf,
            body_budget,
            steps,
            self._meter,
            journal,
            self._engine_control,
            self._tasks,
            permissions,
        )
        doubt = Doubt(self._engine_control, profile.health.route)
        self._jobs = Runner(means, self._routes, self._queues, self._readiness, doubt, settings)
        self._job_routes = JobRoutes(means, self._jobs, self._verifier, self._readiness)
        self._submissions = Submissions(
            means, self._jobs, self._verifier, sessions, self._sessions, self._find_route, settings
        )

    async def run(self) -> None:
        stop, subscribed = stop_requested(), asyncio.Event()
        self._readiness.missing = {_LISTENER: ""}
        if not self._settings.unsecured:
            self._readiness.missing[_PUBLIC_KEY] = ""
        self._readiness.update()
        self._jobs.restore()
        ids = filter(None, map(worker_of_job, self._shelf.by_id))
        self._former_ids = tuple(set(ids) - {self._settings.container_id})
        calls = self._file.calls if self._file else None
        engines = filter(None, (*self._working, self._side_engine, calls))
        try:
            await run_until_first_ends(
                self._drain_when_asked(stop),
                self._listen(),
                self._fetch_public_key(),
                self._verifier.public_key.follow_bulletins(),
                self._absence.run(self._jobs.move),
                self._outbox.run(),
                self._beat(subscribed),
                self._bus.listen(self._hear, subscribed),
                self._listeners.enforce_deadlines(),
                self._sessions.expire_sessions(),
                self._follow_the_meter(),
                self._jobs.run(),
                self._tasks.watch(),
                self._turn.run(),
                *([self._file.watch()] if self._file else []),
                *(engine.close_idle_connections() for engine in engines),
            )
        finally:
            self._exchanges.wait_for_abandoned(False)
        await self._tracing.flush()

    def _route_table(self) -> dict[tuple[str, str], Handler]:
        table: dict[tuple[str, str], Handler] = {
            ("GET", "/ping"): ping,
            ("POST", "/pyworker/update"): functools.partial(flag_update, self._settings),
            ("POST", "/session/create"): self._sessions.create,
            ("POST", "/session/get"): self._sessions.get,
            ("POST", "/session/health"): self._sessions.health,
            ("POST", "/session/end"): self._sessions.end,
        }
        for path, route in self._routes.items():
            table.setdefault(("POST", path), functools.partial(self._gate.serve, route))
        # Until a hosted file has given its routes, a submission gets the 503 that a request does.
        submit = self._submissions.routes() if self._routes else {}
        for path, handler in (submit | self._job_routes.routes()).items():
            if not self._find_file_route(path):  # the user's own routes come first
                table.setdefault(("POST", path), handler)
        if self._profile.health.relay and (health := self._profile.health.route):
            table["GET", health] = functools.partial(relay_health, self._engine_control, health)
        return table

    def _find_route(self, path: str) -> LoadedRoute | None:
        """The one that takes a POST with a ticket."""
        if path not in self._routes and (own := self._find_file_route(path)):
            path = own.path
        return self._routes.get(path)

    def _find_file_route(self, path: str) -> FileRoute | None:
        for route in self._profile.manifest.routes if self._profile.manifest else ():
            if route.method in ("POST", "*") and route.paths.fullmatch(path):
                return route
        return None

    def _file_patterns(self) -> Iterator[Pattern]:
        """What a hosted file serves beside POST on plain paths."""
        manifest = self._profile.manifest
        if self._settings.hosts_a_file and not manifest:
            yield "*", re.compile(".*"), self._refuse_as_not_ready
        for route in manifest.routes if manifest else ():
            assert self._file
            handler: Handler = self._file.pass_on
            if route.kind != "open":
                handler = functools.partial(self._gate.serve, self._routes[route.path])
            yield route.method, route.paths, handler

    async def _refuse_as_not_ready(self, _: object) -> NoReturn:
        raise self._readiness.refusal()

    async def _listen(self) -> None:
        settings, listen = self._settings, self._listeners.listen
        certificate = None
        if settings.use_ssl:
            from workergate_proxy.server.certificate import (
                Certificate,  # x509 is large, and needed only here
            )

            certificate = Certificate(settings, functools.partial(self._note, _LISTENER))
            await certificate.obtain()
        serving = functools.partial(dispatcher, refusals=self._refusals, tracing=self._tracing)
        only_end = serving({("POST", "/session/end"): self._sessions.end})
        listen("WORKER_HTTP_PORT", settings.worker_host, settings.worker_http_port, only_end)
        if port := self._profile.release_port:
            release = serving({("POST", "/release"): self._sessions.release})
            listen("NULL_CONTROL_PORT", LOOPBACK, port, release)
        everything = serving(self._route_table(), patterns=list(self._file_patterns()))
        tls = (lambda: certificate.context) if certificate else None
        listen("WORKER_PORT", settings.worker_host, settings.worker_port, everything, tls)
        log.info("listening for %s as %s", self._profile.name, settings.worker_url)
        # What exists by now lives for good, and need not be walked by every collection.
        gc.freeze()
        gc.set_threshold(10_000)
        if certificate:
            await certificate.keep_fresh()
        self._note(_LISTENER, "")
        await asyncio.Future()

    async def _fetch_public_key(self) -> None:
        if _PUBLIC_KEY in self._readiness.missing:
            await self._verifier.fetch_public_key(functools.partial(self._note, _PUBLIC_KEY))
            self._note(_PUBLIC_KEY, "")
        await asyncio.Future()

    def _note(self, what: str, error: str) -> None:
        """Why it cannot be had or, with no error, that it is there."""
        if not error:
            self._readiness.missing.pop(what, None)
        elif error != self._readiness.missing.get(what):
            log.error("%s", error)
            self._readiness.missing[what] = error
        self._readiness.update()

    def _note_outbox(self) -> None:
        self._readiness.restored = self._outbox.restored
        self._readiness.backlog_full = self._outbox.is_full
        self._readiness.update()

    def _hear(self, heard: Signal) -> None:
        if isinstance(heard, EngineMetrics):
            self._admission.note_sample(heard, self._queues.at_engine, time.monotonic())
            self._meter.note_sample(heard, time.monotonic())
        elif isinstance(heard, TokenCounts):
            self._meter.note_counts(heard)
        elif isinstance(heard, BootState):
            self._sessions.boot_began_at = heard.began_at
        elif isinstance(heard, EngineState):
            self._admission.calibrate(heard.limits)
            self._meter.calibrate(heard, time.monotonic())
            self._readiness.engine = heard
            self._turn.hear(heard.wanted_turn)
            self._queues.hold(heard.measures_further)
            self._correct_score()
            for route in self._routes.values():
                route.model = heard.model or route.model
                route.set_workload_mode("measured" if heard.costs else "requested")
            is_up = heard.phase in (Phase.READY, Phase.BENCHMARKING)
            if not is_up:
                self._queues.refuse_all(self._readiness.refusal)
            self._exchanges.wait_for_abandoned(is_up)
            self._jobs.move()

    async def _follow_the_meter(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self._queues.longest_wait_s() > _LONGEST_HOLD_S:  # the bencher or Redis is away
                self._queues.hold(False)
            self._meter.tick(time.monotonic())
            self._correct_score()
            self._learned_file.save_soon(self._meter.learned)

    def _correct_score(self) -> None:
        engine, score = self._readiness.engine, self._meter.score
        is_corrected = engine and not math.isclose(score, engine.score)
        # It is rounded, because each change costs a report.
        self._readiness.corrected_score = float(f"{score:.3g}") if is_corrected else 0
        self._readiness.update()

    async def _beat(self, subscribed: asyncio.Event) -> None:
        """Ends, and the proxy with it, once it has said that it has stopped."""
        await subscribed.wait()  # the bencher answers a new proxy's first heartbeat at once
        while True:
            state = self._state()
            heard = await self._bus.publish(state)
            if heard and state.stopped:
                return
            engine = self._readiness.engine
            pause_s = _HASTY_HEARTBEAT_S if engine and engine.measures_further else 1
            await wait_for_event(self._readiness.changed, pause_s if heard else RETRY_S)

    def _state(self) -> ProxyState:
        hung, served_at = self._hooks.hung(), self._exchanges.served_at
        warning = f"{hung} calls of the profile's hooks have run for over {HUNG_AFTER_S} s"
        self._readiness.own_error = f"{MOST_HUNG} hooks hang" if hung >= MOST_HUNG else ""
        if file := self._file:
            engine = self._readiness.engine
            serving = engine is not None and engine.phase is Phase.READY
            file.check(serving=serving, is_tested=bool(self._turn.given))
            self._readiness.own_error = file.hang  # a hosted file has no hooks
        self._readiness.update()
        return ProxyState(
            started_at=self._started_at,
            score=self._readiness.score,
            waiting_for=self._readiness.waiting_for,
            error=self._readiness.error,
            warning=warning if hung else "",
            draining=self._readiness.draining,
            stopped=self._stopped,
            at_engine=self._queues.at_engine,
            waiting=self._queues.waiting,
            longest_wait_s=self._queues.longest_wait_s(),
            last_byte_at=max([self._queues.busy_since, *(each.heard_at for each in self._working)]),
            served_ago_s=time.monotonic() - served_at if served_at else None,
            held_requests=self._outbox.held_requests,
            backlog_requests=self._outbox.backlog_requests,
            refusals=dict(self._refusals.counts),
            offer=offer_of(
                self._routes.values(), self._readiness.engine, self._meter, self._former_ids
            ),
            jobs=self._jobs.counts(),
            given_turn=self._turn.given,
            file_hangs=bool(file and file.hang),
        )

    async def _drain_when_asked(self, stop: asyncio.Event) -> None:
        await stop.wait()
        journal, connections = self._journal, self._listeners.connections
        # The end of the grace period is left for the last events and the last reports.
        reserve_s = min(self._settings.drain_seconds / 4, 10)
        cut_at = time.monotonic() + self._settings.drain_seconds - reserve_s
        flush_by = cut_at + reserve_s / 2
        self._readiness.draining = True
        self._readiness.update()
        cut = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, cut.set)
        # Until the routers have heard, a request could meet a connection that is just closing.
        not_before = time.monotonic() + self._settings.handover_seconds
        while not cut.is_set() and (now := time.monotonic()) < cut_at:
            self._jobs.prepare_to_stop(cut_at - now)
            if self._has_drained() and now >= not_before:
                break
            await asyncio.sleep(0.05)
        self._listeners.stop_listening()
        if count := self._awaited():
            log.warning("the grace period is over; cutting %d requests", count)
        self._jobs.stop()
        for connection in list(connections):
            connection.finish_or_cut()
        await poll_until(lambda: not connections and not journal.in_flight, 0.25)
        self._exchanges.wait_for_abandoned(False)
        await poll_until(lambda: not self._tasks.running, reserve_s / 4)
        await poll_until(lambda: not journal.in_flight, 0.1)
        await self._outbox.flush(min(flush_by - time.monotonic(), _LONGEST_FLUSH_S))
        self._stopped = True
        self._readiness.changed.set()
        await asyncio.sleep(_LAST_HEARTBEAT_S)

    def _has_drained(self) -> bool:
        return not (self._awaited() or self._engine_control.pending or self._job_routes.are_wanted)

    def _awaited(self) -> int:
        """The open requests that still have a client, and the jobs that can run."""
        return self._journal.in_flight - len(self._exchanges.abandoned) - self._jobs.held_up

"""The proxy's life: wiring, its heartbeat, and the drain."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import time

from msgspec.structs import replace

from workergate import store
from workergate.profile import Profile, Route
from workergate.profile_loader import load_profile
from workergate.routes import load_routes
from workergate.service import poll_until, run_until_first_ends, stop_requested, wait_for_event
from workergate.settings import LOOPBACK, Settings
from workergate.signals import EngineState, Pressure, ProxyState, Signal
from workergate_proxy.admission import Admission
from workergate_proxy.dispatch import dispatcher, flag_update, ping
from workergate_proxy.engine_client import EngineClient
from workergate_proxy.forwarding import Forwarder
from workergate_proxy.gate import Gate
from workergate_proxy.listener import Handler, Listeners
from workergate_proxy.outbox import Outbox
from workergate_proxy.readiness import Readiness
from workergate_proxy.refusals import Refusals
from workergate_proxy.session_routes import SessionRoutes
from workergate_proxy.tls import server_context
from workergate_proxy.turns import Turns

log = logging.getLogger(__name__)

_PUBLIC_KEY = "the control plane's public key"
_LISTENER = "the proxy's certificate"


async def serve(settings: Settings) -> None:
    await Proxy(settings, load_profile(settings)).run()


class Proxy:
    def __init__(self, settings: Settings, profile: Profile) -> None:
        self._settings = settings
        self._profile = profile
        self._started_at = time.time()
        self._last_byte_at = 0.0
        self._stopped = False
        self._redis = store.connect(settings)
        self._readiness = Readiness()
        self._refusals = Refusals()
        self._listeners = Listeners(settings)
        self._turns = Turns(profile.max_concurrency)
        self._outbox = Outbox(self._redis, settings, self._note_books)
        self._admission = Admission(
            profile.max_queue_time, settings.target_waiting, settings.kv_ceiling
        )
        url = profile.engine_url
        self._engine = EngineClient(url, settings.engine_api_key) if url else None
        self._forwarder = Forwarder(self._engine, self._turns, self._outbox.journal)
        self._gate = Gate(settings, self._readiness, self._admission, self._outbox, self._forwarder)
        self._sessions = SessionRoutes(
            self._outbox.sessions,
            profile.max_sessions,
            self._gate,
            self._readiness,
            self._forwarder,
        )
        self._routes = self._route_table()

    async def run(self) -> None:
        stop, subscribed = stop_requested(), asyncio.Event()
        self._readiness.missing = {_LISTENER: ""}
        if not self._settings.unsecured:
            self._readiness.missing[_PUBLIC_KEY] = ""
        self._readiness.update()
        await run_until_first_ends(
            self._drain_when_asked(stop),
            self._start(),
            self._outbox.run(),
            self._beat(subscribed),
            store.listen(self._redis, self._hear, subscribed),
            self._listeners.enforce_deadlines(),
            self._sessions.expire_idle_sessions(),
            *([self._engine.close_idle_connections()] if self._engine else []),
        )

    def _route_table(self) -> dict[tuple[str, str], Handler]:
        table: dict[tuple[str, str], Handler] = {
            ("GET", "/ping"): ping,
            ("POST", "/pyworker/update"): functools.partial(flag_update, self._settings),
            ("POST", "/session/create"): self._sessions.create,
            ("POST", "/session/get"): self._sessions.get,
            ("POST", "/session/health"): self._sessions.health,
            ("POST", "/session/end"): self._sessions.end,
        }
        # Without an engine, a ticketed ping is the one request that can be served.
        served = replace(self._profile, routes=self._profile.routes or {"/ping": Route()})
        for path, route in load_routes(served, self._settings).items():
            table["POST", path] = functools.partial(self._gate.serve, route)
        if self._profile.health.relay and (health := self._profile.health.route):
            table["GET", health] = lambda _: self._forwarder.fetch("GET", health)
        return table

    async def _start(self) -> None:
        await asyncio.gather(self._listen(), self._fetch_public_key())
        # What exists by now lives for good, and need not be walked by every collection.
        gc.freeze()
        gc.set_threshold(10_000)
        await asyncio.Future()

    async def _listen(self) -> None:
        settings, listen = self._settings, self._listeners.listen
        tls = None
        if settings.use_ssl:
            tls = await server_context(settings, functools.partial(self._note_error, _LISTENER))
        only_end = dispatcher({("POST", "/session/end"): self._sessions.end}, self._refusals)
        await listen("WORKER_HTTP_PORT", settings.worker_host, settings.worker_http_port, only_end)
        if port := self._profile.release_port:
            release = dispatcher({("POST", "/release"): self._sessions.release}, self._refusals)
            await listen("NULL_CONTROL_PORT", LOOPBACK, port, release)
        everything = dispatcher(self._routes, self._refusals)
        await listen("WORKER_PORT", settings.worker_host, settings.worker_port, everything, tls)
        log.info("listening for %s as %s", self._profile.name, settings.worker_url)
        self._note_obtained(_LISTENER)

    async def _fetch_public_key(self) -> None:
        if _PUBLIC_KEY in self._readiness.missing:
            note_error = functools.partial(self._note_error, _PUBLIC_KEY)
            await self._gate.public_key.fetch_until_it_works(note_error)
            self._note_obtained(_PUBLIC_KEY)

    def _note_error(self, what: str, error: str) -> None:
        if error != self._readiness.missing[what]:
            log.error("%s", error)
        self._readiness.missing[what] = error
        self._readiness.update()

    def _note_obtained(self, what: str) -> None:
        del self._readiness.missing[what]
        self._readiness.update()

    def _note_books(self) -> None:
        self._readiness.restored = self._outbox.restored
        self._readiness.books_full = self._outbox.is_full
        self._readiness.update()

    def _hear(self, heard: Signal) -> None:
        if isinstance(heard, Pressure):
            self._admission.note_sample(heard, self._turns.at_engine, time.monotonic())
        elif isinstance(heard, EngineState):
            self._admission.calibrate(heard.limits)
            self._readiness.engine = heard
            self._readiness.update()

    async def _beat(self, subscribed: asyncio.Event) -> None:
        """Ends, and the proxy with it, once it has said that it has stopped."""
        await subscribed.wait()  # the bencher answers a new proxy's first heartbeat at once
        while True:
            state = self._state()
            heard = await store.publish(self._redis, state)
            if heard and state.stopped:
                return
            await wait_for_event(self._readiness.changed, 1 if heard else store.RETRY_S)

    def _state(self) -> ProxyState:
        if self._engine and self._engine.heard:
            self._engine.heard, self._last_byte_at = False, time.time()
        return ProxyState(
            started_at=self._started_at,
            score=self._readiness.score,
            waiting_for=self._readiness.waiting_for,
            error=self._readiness.error,
            draining=self._readiness.draining,
            stopped=self._stopped,
            at_engine=self._turns.at_engine,
            waiting=self._turns.waiting,
            longest_wait_s=self._turns.longest_wait_s(),
            last_byte_at=max(self._last_byte_at, self._forwarder.busy_since),
            held_requests=self._outbox.held_requests,
            backlog_requests=self._outbox.backlog_requests,
            refusals=dict(self._refusals.counts),
        )

    async def _drain_when_asked(self, stop: asyncio.Event) -> None:
        await stop.wait()
        journal, connections = self._outbox.journal, self._listeners.connections
        # The end of the grace period is left for the last events and the last reports.
        reserve_s = min(self._settings.drain_seconds / 4, 10)
        flush_by = time.monotonic() + self._settings.drain_seconds - reserve_s / 2
        self._readiness.draining = True
        self._readiness.update()
        cut = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, cut.set)
        await poll_until(
            lambda: cut.is_set() or not (journal.in_flight or self._forwarder.side_calls),
            self._settings.drain_seconds - reserve_s,
        )
        self._listeners.stop_listening()
        if journal.in_flight:
            log.warning("the grace period is over; cutting %d requests", journal.in_flight)
        for connection in list(connections):
            connection.finish_or_cut()
        await poll_until(lambda: not connections and not journal.in_flight, 0.25)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._say_goodbye(), min(flush_by - time.monotonic(), 10))
        if self._outbox.held_requests:
            log.error("Redis is away: %d requests go unreported", self._outbox.held_requests)

    async def _say_goodbye(self) -> None:
        await self._outbox.flush()
        self._stopped = True
        self._readiness.changed.set()
        await asyncio.Future()

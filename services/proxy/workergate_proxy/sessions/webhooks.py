"""This module calls a session's `on_close_route` when the session ends.

The call is stored when the session opens, because the session may end while no proxy runs. The
job service makes a stored call like a webhook. A proxy that ends a session calls the engine itself,
so that the client's /session/end can wait for the answer.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection

from workergate.hooks import EngineCall, encode_json
from workergate.jobs.addresses import check_url
from workergate.jobs.delivery import Delivery, Target
from workergate.jobs.session_calls import SessionCalls
from workergate.profiles.schema import Profile
from workergate.runtime.tasks import BackgroundTasks
from workergate.settings import Settings
from workergate_proxy.backends.control import EngineControlClient
from workergate_proxy.sessions.close_routes import close_path, is_elsewhere
from workergate_proxy.sessions.registry import Session

log = logging.getLogger(__name__)


class SessionWebhooks:
    def __init__(
        self,
        settings: Settings,
        profile: Profile,
        engine_control: EngineControlClient,
        tasks: BackgroundTasks,
        want_job_service: Callable[[], None],
    ) -> None:
        self._allowed_hosts = settings.job_allowed_hosts
        self._calls = SessionCalls(settings.state_dir)
        self._want_job_service = want_job_service
        self._profile = profile
        self._engine_control = engine_control
        self._tasks = tasks
        self._disk_lock = asyncio.Lock()

    async def check(self, route: str) -> None:
        """Raise ValueError unless a session may have this `on_close_route`."""
        if is_elsewhere(route, self._profile):
            await check_url(route, self._allowed_hosts)
        else:
            close_path(route, self._profile)

    def register(self, session: Session) -> None:
        """Store the call of a session that has just opened."""
        if delivery := self._delivery_for(session):
            # This is set before the write ends, so that Redis stores it with the session.
            session.notice_is_stored = True
            self._tasks.start(self._store(session, delivery))

    def send(self, session: Session, *, engine_is_up: bool) -> "asyncio.Task[None]":
        """Return the task that calls the engine, or that leaves the call to the job service."""
        return self._tasks.start(self._send(session, engine_is_up))

    async def send_left_over(self, open_sessions: Collection[str]) -> None:
        """Let the job service make the stored calls of all sessions that are not open any more."""
        await self._change_on_disk(self._calls.release_all, open_sessions)
        if await asyncio.to_thread(self._calls.released):
            self._want_job_service()

    async def _store(self, session: Session, delivery: Delivery) -> None:
        session.notice_is_stored = await self._change_on_disk(
            self._calls.hold, session.id, delivery
        )

    async def _send(self, session: Session, engine_is_up: bool) -> None:
        if not (route := session.terms.on_close_route):
            return
        delivery = self._delivery_for(session)
        with contextlib.suppress(OSError):
            async with self._disk_lock:
                is_held = await asyncio.to_thread(self._calls.holds, session.id)
            # The call was released when the worker last stopped.
            if session.notice_is_stored and not is_held:
                return
        if delivery and not (delivery.to_engine and engine_is_up):
            # The call may not be stored yet, if the disk was full or an earlier release opened the
            # session.
            await self._store(session, delivery)
            await self._release(session)
            return
        if not (delivery or self._profile.engine_url):  # a hosted file has not named its engine yet
            await self._release(session)
            return
        if delivery:
            call = EngineCall(close_path(route, self._profile), session.on_close_body())
            await self._engine_control.notify(call, session.entry.request_idx)
        await self._change_on_disk(self._calls.drop, session.id)

    async def _release(self, session: Session) -> None:
        await self._change_on_disk(self._calls.release, session.id)
        self._want_job_service()

    def _delivery_for(self, session: Session) -> Delivery | None:
        if not (route := session.terms.on_close_route):
            return None
        body, engine_url = encode_json(session.on_close_body()).decode(), self._profile.engine_url
        try:
            if is_elsewhere(route, self._profile):
                return Delivery(webhook=Target(route), notice=body)
            if engine_url:
                url = engine_url + close_path(route, self._profile)
                return Delivery(webhook=Target(url), notice=body, to_engine=True)
        except ValueError as error:  # it was stored under another profile or release
            log.warning("not calling a session's on_close_route: %s", error)
        return None

    async def _change_on_disk(self, change: Callable[..., None], *arguments: object) -> bool:
        """Run a change to the folder in a thread, in order, and return whether it succeeded."""
        try:
            async with self._disk_lock:
                await asyncio.to_thread(change, *arguments)
        except OSError as error:
            log.warning("cannot store the call to a session's on_close_route: %s", error)
            return False
        return True

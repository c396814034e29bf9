"""Telling a client's own server that its session has ended. The reporter makes the call."""

import asyncio
import logging

from workergate.hooks import encode_json
from workergate.jobs.addresses import check_url
from workergate.jobs.folder import JobFolder
from workergate.jobs.records import Delivery, Target
from workergate.runtime.tasks import Tasks
from workergate.settings import Settings
from workergate_proxy.sessions.registry import Session

log = logging.getLogger(__name__)


class Notices:
    def __init__(self, settings: Settings, tasks: Tasks) -> None:
        self._allowed_hosts = settings.job_allowed_hosts
        self._folder = JobFolder(settings.state_dir)
        self._tasks = tasks

    async def check(self, url: str) -> None:
        """Raises ValueError."""
        await check_url(url, self._allowed_hosts)

    def leave(self, session: Session, url: str) -> "asyncio.Task[None]":
        body = encode_json(session.on_close_body()).decode()
        return self._tasks.start(self._store(session.id, Delivery(None, Target(url), body)))

    async def _store(self, name: str, delivery: Delivery) -> None:
        try:
            await asyncio.to_thread(self._folder.owe, name, delivery)
        except OSError as error:
            log.warning("not calling a session's on_close_route: %s", error)

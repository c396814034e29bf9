"""Only the reporter can tell that the whole worker is stopping, which ends its sessions."""

import asyncio
import logging

from msgspec.structs import replace

from workergate.jobs.places import worker_config
from workergate.jobs.process import job_service_process
from workergate.jobs.session_calls import SessionCalls
from workergate.runtime.service import poll_until
from workergate.settings import Settings

log = logging.getLogger(__name__)


async def make_session_calls(settings: Settings, seconds: float) -> None:
    """Have the job service call the `on_close_route` of every session, which ends now."""
    calls = SessionCalls(settings.state_dir)
    try:
        await asyncio.to_thread(calls.release_all)
        if not await asyncio.to_thread(calls.released):
            return
    except OSError as error:
        log.warning("the next start calls the sessions' on_close_route: %s", error)
        return
    service = job_service_process(replace(worker_config(settings), only_deliver_s=seconds))
    service.keep_running()
    await poll_until(lambda: not service.running, seconds)
    service.kill()

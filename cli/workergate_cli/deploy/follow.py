"""This module follows an endpoint's workers after a deploy, until one of them serves."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable

from workergate.errors import SetupError
from workergate.vast.client import ControlPlaneError
from workergate_cli.deploy.account import Worker
from workergate_cli.deploy.api import Vast
from workergate_cli.deploy.release import Fields

_LONGEST_PAUSE_S = 5
_AT_REST = ("ready", "error", "stopping", "stopped", "created", "destroying")
_RESTARTING = re.compile(r"update|reboot|starting")
_ADVICE = "Vast keeps trying at your cost, so deploy a mended or an earlier file, or undeploy"


class Rollout:
    """This tells the workers of a new version from those that were there before it.

    Vast does not list a worker's version, so an earlier worker counts once it has restarted.
    """

    def __init__(self, earlier: list[Worker]) -> None:
        self._earlier = {worker.id: worker for worker in earlier}

    def renewed(self, workers: list[Worker]) -> list[Worker]:
        for worker in workers:
            if (was := self._earlier.get(worker.id)) and (
                (worker.state != was.state and _RESTARTING.match(worker.state))
                or (was.started_at and worker.started_at and worker.started_at > was.started_at)
            ):
                del self._earlier[worker.id]
        return [worker for worker in workers if worker.id not in self._earlier]


async def follow(
    vast: Vast, endpoint: Fields, rollout: Rollout | None, wait_s: float, say: Callable[[str], None]
) -> None:
    """Return when a worker is ready, or raise SetupError. Only a rollout wakes an idle endpoint."""
    deadline, pause_s, request_idx = time.monotonic() + wait_s, 0.1, 0
    states: dict[int, str] = {}
    while True:
        workers = await vast.workers(endpoint["id"])
        for worker in workers:
            if states.get(worker.id) != worker.state:
                states[worker.id] = worker.state
                say(f"Worker {worker.id}: {worker.state}")
                if worker.state == "error":
                    for line in await _errors_of(vast, endpoint, worker):
                        say(f"  {line}")
        counted = {worker.state for worker in (rollout.renewed(workers) if rollout else workers)}
        if "ready" in counted:
            return say(f"The endpoint {endpoint['endpoint_name']} is serving.")
        if counted.issubset(_AT_REST):
            if "error" in counted:
                raise SetupError(f"no worker has started. {_ADVICE}")
            if not rollout:
                return say("No worker is running. The next request starts one.")
        if time.monotonic() > deadline:
            late = f"no new worker is ready after {wait_s:g} s; check that offers match `gpus`"
            raise SetupError(f"{late}. {_ADVICE}")
        if rollout and all(worker.state != "ready" for worker in workers):
            # An idle endpoint rents nothing. The autoscaler may not know a new one's key at once.
            with contextlib.suppress(ControlPlaneError):
                request_idx = await vast.ask_for_worker(endpoint, request_idx)
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 1.5, _LONGEST_PAUSE_S)


async def _errors_of(vast: Vast, endpoint: Fields, worker: Worker) -> list[str]:
    lines: list[str] = []
    with contextlib.suppress(ControlPlaneError):
        lines = [line for line in await vast.log(endpoint) if re.search(rf"\b{worker.id}\b", line)]
    return list(dict.fromkeys(lines))[-5:] or [
        "Its log is on the endpoint's page in Vast's console."
    ]

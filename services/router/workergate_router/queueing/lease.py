"""A lease is a request's claim on a worker."""

from typing import Protocol

from workergate_router.attempt import Attempt, Result
from workergate_router.queueing.fair_share import Flow
from workergate_router.request import GatewayRequest


class Lessor(Protocol):
    def try_acquire(self, lease: "Lease") -> bool: ...

    async def wait(self, lease: "Lease") -> None: ...

    def release(self, lease: "Lease", attempt: Attempt) -> None: ...


class Lease:
    """It is released when its `with` block ends.

    The block includes the wait, because a client may leave just after its worker was acquired.
    """

    __slots__ = ("_queue", "attempt", "charge", "engine_s", "flow", "request", "result")
    flow: Flow
    charge: float  # what its team was charged in advance

    def __init__(self, queue: Lessor, request: GatewayRequest) -> None:
        self._queue = queue
        self.request = request
        self.attempt: Attempt | None = None
        # The holder sets these two before the block ends. A refusal starts the worker's cooldown,
        # and the engine time counts against the team's share.
        self.result: Result | None = None
        self.engine_s = 0.0

    def __enter__(self) -> "Lease":
        return self

    async def wait(self) -> Attempt:
        """Wait for a worker. Raise HttpError if none takes the request."""
        if not self._queue.try_acquire(self):
            await self._queue.wait(self)
        assert self.attempt
        return self.attempt

    def grant(self, attempt: Attempt, flow: Flow) -> None:
        flow.arrive()
        self.attempt, self.flow, self.charge = attempt, flow, flow.start(self.request.team.share)

    def __exit__(self, *_: object) -> None:
        if self.attempt:
            self._queue.release(self, self.attempt)

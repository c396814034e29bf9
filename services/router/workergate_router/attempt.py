"""An attempt is one try of a request at one worker. It ends in one of three results."""

import enum
from typing import Any

from msgspec import Struct

from workergate.http.errors import HttpError
from workergate.payloads.reply_stats import ReplyStats
from workergate.vast.extensions import OfferedRoute
from workergate_router.fleet.worker import Worker


class Attempt(Struct, frozen=True):
    worker: Worker
    model: str  # as the fleet names it
    route: OfferedRoute
    # No retry follows a final attempt. If it is refused, the worker reports it as rejected load.
    is_final: bool
    workload: float = 0  # as estimated, until the worker reports its own estimate
    slots: int = 0  # that it takes at the engine
    engine_s_per_slot: float = 0  # the worker's running total when it began
    ticket: dict[str, Any] | None = None  # Vast's, if the worker is rented there


class Completed(Struct, frozen=True):
    """The worker has answered. Either its reply was relayed, or `error` is still to be sent."""

    status: int
    reply_stats: ReplyStats | None = None  # present if tokens are to be counted
    error: HttpError | None = None


class Reason(enum.Enum):
    UNREACHABLE = enum.auto()
    BUSY = enum.auto()  # a 429 or 503 that is about the worker
    ENGINE_REFUSED = enum.auto()  # a 429 or 503 that the request itself may have caused
    DECLINED = enum.auto()  # the worker takes requests, but not this continuation


class NotStarted(Struct, frozen=True):
    """The worker has certainly not started the request, so it is safe to send it again."""

    reason: Reason
    error: HttpError | None = None  # the worker's answer, unless it was unreachable
    cooldown_s: float = 0  # the length of the worker's cooldown, which `SlowStart` explains

    @property
    def is_refusal(self) -> bool:
        return self.reason in (Reason.BUSY, Reason.ENGINE_REFUSED)


class Interrupted(Struct, frozen=True):
    """The worker may have started the request, but the client has no whole reply."""

    error: HttpError | None  # None if the client has left
    reply_stats: ReplyStats | None = None  # present if tokens are to be counted
    may_move: bool = False  # another attempt can still give the client one right answer


Result = Completed | NotStarted | Interrupted

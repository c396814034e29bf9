"""The proxy appends these accounting events to a stream, and the reporter adds them up.

They are stored as MessagePack arrays: add fields only at the end and with a default, or raise
`redis_bus.FORMAT_VERSION` and migrate.
"""

import enum
from contextlib import suppress

from msgspec import Raw, Struct, msgpack


class Kind(enum.IntEnum):
    REQUEST = 0
    SESSION = 1
    IN_SESSION = 2
    JOB = 3
    SPARE = 4  # it fills the engine's spare time, and so is no demand


class Outcome(enum.IntEnum):
    SERVED = 0
    CALLER_ERROR = 1  # the engine answered 3xx or 4xx, other than 429
    ERROR = 2
    CANCELLED = 3  # the client left, or an admitted request was refused and the gateway retries it
    REJECTED = 4


class ActualWork(Struct, array_like=True, gc=False):
    """This is the work that the engine really did for a request."""

    workload: float
    prompt_tokens: int = 0
    answer_tokens: int = 0
    prompt_is_estimate: bool = False
    answer_is_estimate: bool = False


class Bill(Struct, array_like=True, gc=False):
    """This is what a team has used in a request or job that the gateway does not count."""

    team: str
    model: str  # "" if the engine lists none
    engine_seconds: float  # of an engine that is full
    input_tokens: int = 0  # this includes the cached tokens
    cached_tokens: int = 0
    output_tokens: int = 0


class Opened(Struct, array_like=True, gc=False):
    """A request, session or job was admitted.

    The event is sent again, with the new workload, when a request outgrows its estimate.
    """

    id: int  # The proxy assigns this id, because clients may repeat a `request_idx`.
    kind: Kind
    # This is None for a request that UNSECURED let in without a ticket.
    request_idx: int | None
    workload: float
    entered_at: float

    def closed(
        self, outcome: Outcome, started_at: float, first_byte_at: float, completed_at: float
    ) -> "Closed":
        return Closed(
            self.id,
            self.kind,
            self.request_idx,
            self.workload,
            self.entered_at,
            outcome,
            started_at,
            first_byte_at,
            completed_at,
        )


class Closed(Opened, array_like=True, omit_defaults=True, gc=False):
    """A request, session or job has ended.

    The event repeats the fields of its `Opened`, which is left out if both fall in one batch.
    """

    outcome: Outcome
    # These times are epoch seconds, or 0 for a step that never happened.
    started_at: float
    first_byte_at: float
    completed_at: float
    # If the cost was not measured, this is None and `workload` counts.
    actual_work: ActualWork | None = None
    bill: Bill | None = None


class Batch(Struct, array_like=True, gc=False):
    """A batch is one entry of the stream. Its `closed` events apply before its `opened` ones."""

    opened: list[Opened] = []
    closed: list[Closed] = []
    # If this is true, `opened` lists everything that the proxy has open, and the ledger closes any
    # other entry.
    complete: bool = False
    lacks_jobs: bool = False  # a new proxy has yet to learn of its stored jobs, so those stay open
    # These jobs have ended, but their proxy may have died before it said so. A complete batch
    # closes those that are still open with this outcome, and not as errors.
    job_outcomes: dict[int, Outcome] = {}


class _RawBatch(Struct, array_like=True):
    opened: list[Raw] = []
    closed: list[Raw] = []
    complete: bool = False
    lacks_jobs: bool = False


_decode_batch = msgpack.Decoder(Batch).decode


def decode_batch(encoded: bytes) -> tuple[Batch | None, bool]:
    """Return the readable part of a batch, and whether all of it was readable.

    A `Closed` event with an unknown outcome is read as an error.
    """
    with suppress(ValueError):
        return _decode_batch(encoded), True
    try:
        raw_batch = msgpack.decode(encoded, type=_RawBatch)
    except (ValueError, RecursionError):
        return None, False
    batch = Batch(complete=raw_batch.complete, lacks_jobs=raw_batch.lacks_jobs)
    for raw in raw_batch.opened:
        with suppress(ValueError):
            batch.opened.append(msgpack.decode(raw, type=Opened))
    for raw in raw_batch.closed:
        try:
            batch.closed.append(msgpack.decode(raw, type=Closed))
        except ValueError:
            with suppress(ValueError):
                entry = msgpack.decode(raw, type=Opened)
                batch.closed.append(entry.closed(Outcome.ERROR, 0.0, 0.0, entry.entered_at))
    return batch, False

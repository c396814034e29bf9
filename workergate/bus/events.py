"""The accounting events that the proxy appends to the stream and the reporter folds.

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


class Outcome(enum.IntEnum):
    SERVED = 0
    CALLER_ERROR = 1  # the engine answered 4xx
    ERROR = 2
    CANCELLED = 3
    REJECTED = 4


class ActualCost(Struct, array_like=True, gc=False):
    """What the engine really did for a request."""

    workload: float
    prompt_tokens: int = 0
    answer_tokens: int = 0
    prompt_is_estimate: bool = False
    answer_is_estimate: bool = False


class Opened(Struct, array_like=True, gc=False):
    """It is sent again, with its new workload, when a request outgrows its estimate."""

    id: int  # ours, because clients repeat theirs
    kind: Kind
    request_idx: int | None  # None: let in without a ticket, under UNSECURED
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
    """Repeats its `Opened`, which is left out when both would fall in one batch."""

    outcome: Outcome
    # Epoch seconds; 0 if it never happened.
    started_at: float
    first_byte_at: float
    completed_at: float
    actual_cost: ActualCost | None = None  # None: it was not measured, and `workload` stands


class Batch(Struct, array_like=True, gc=False):
    """One stream entry. `closed` applies first."""

    opened: list[Opened] = []
    closed: list[Closed] = []
    # True: `opened` is all that the proxy has open, and whatever else the ledger holds is dead.
    complete: bool = False


class _UnreadBatch(Struct, array_like=True):
    opened: list[Raw] = []
    closed: list[Raw] = []
    complete: bool = False


_decode_batch = msgpack.Decoder(Batch).decode


def decode_batch(encoded: bytes) -> tuple[Batch | None, bool]:
    """What can be read of it, and whether that is all. An unknown outcome becomes an error."""
    with suppress(ValueError):
        return _decode_batch(encoded), True
    try:
        unread = msgpack.decode(encoded, type=_UnreadBatch)
    except (ValueError, RecursionError):
        return None, False
    batch = Batch(complete=unread.complete)
    for raw in unread.opened:
        with suppress(ValueError):
            batch.opened.append(msgpack.decode(raw, type=Opened))
    for raw in unread.closed:
        try:
            batch.closed.append(msgpack.decode(raw, type=Closed))
        except ValueError:
            with suppress(ValueError):
                entry = msgpack.decode(raw, type=Opened)
                batch.closed.append(entry.closed(Outcome.ERROR, 0.0, 0.0, entry.entered_at))
    return batch, False

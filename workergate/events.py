"""The accounting events that the proxy appends to the stream and the reporter folds.

They are stored as MessagePack arrays: add fields only at the end and with a default, or raise
`store.FORMAT_VERSION` and migrate.
"""

import enum

from msgspec import Struct


class Kind(enum.IntEnum):
    REQUEST = 0
    SESSION = 1
    IN_SESSION = 2


class Outcome(enum.IntEnum):
    SERVED = 0
    CALLER_ERROR = 1  # the engine answered 4xx
    ERROR = 2
    CANCELLED = 3
    REJECTED = 4


class Opened(Struct, array_like=True, gc=False):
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


class Closed(Opened, array_like=True, gc=False):
    """Repeats its `Opened`, which is left out when both would fall in one batch."""

    outcome: Outcome
    # Epoch seconds; 0 if it never happened.
    started_at: float
    first_byte_at: float
    completed_at: float


class Batch(Struct, array_like=True, gc=False):
    """One stream entry. `closed` applies first."""

    opened: list[Opened] = []
    closed: list[Closed] = []
    # True: `opened` is all that the proxy has open, and whatever else the ledger holds is dead.
    complete: bool = False

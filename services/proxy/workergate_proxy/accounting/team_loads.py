"""This module divides the open requests among the teams, so that each is admitted by its own."""

from msgspec import Struct

from workergate.bus.events import Kind, Opened
from workergate.http.errors import Cause, HttpError


class Sender(Struct, frozen=True, gc=False):
    """A team's requests from the gateway count apart, as they do not wait behind its others."""

    team: str
    from_gateway: bool = False


class _Load(Struct, gc=False):
    share: float = 0.0
    in_flight: int = 0
    workload: float = 0.0
    connections: int = 0
    body_bytes: int = 0


class TeamLoads:
    """The journal's entries are listed here only if the worker's router has several teams."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[Sender, int]] = {}  # each one's sender and body's size
        self.past_gateway = 0  # the jobs and requests that have not waited in the gateway
        self._by_sender: dict[Sender, _Load] = {}
        self._all = _Load()

    def open(self, entry: Opened, sender: Sender, share: float, body_bytes: int) -> None:
        self.entries[entry.id] = sender, body_bytes
        own = self._by_sender.setdefault(sender, _Load())
        self._all.share += share - own.share
        own.share = share
        self._count(entry, 1)

    def update_workload(self, entry: Opened, workload: float) -> None:
        self._by_sender[self.entries[entry.id][0]].workload += workload - entry.workload

    def close(self, entry: Opened) -> None:
        self._count(entry, -1)
        sender, _ = self.entries.pop(entry.id)
        if not self._by_sender[sender].in_flight:
            share = self._by_sender.pop(sender).share
            self._all.share = self._all.share - share if self.entries else 0.0

    def ahead(self, sender: Sender, share: float, in_flight: int, load: float) -> tuple[int, float]:
        """Return how much of the worker's `in_flight` and `load` comes before a new request.

        That is the sender's own, what the others get for their shares meanwhile, and one more
        request of each. Some sender always has all of the load ahead, which keeps that bounded.
        """
        own = self._by_sender.get(sender) or _Load()
        if in_flight == own.in_flight:
            return in_flight, load
        # Entries without a sender, such as the jobs of an earlier proxy, count as one more team.
        unknown = in_flight > len(self.entries)
        others = len(self._by_sender) - bool(own.in_flight) + unknown
        stretch = 1 + (max(self._all.share - own.share, 0) + unknown) / share
        others_mean = (load - own.workload) / (in_flight - own.in_flight)
        return (
            min(round(own.in_flight * stretch) + others, in_flight),
            min(own.workload * stretch + others * others_mean, load),
        )

    def refusal(
        self, sender: Sender, body_bytes: int, max_connections: int, max_bytes: int
    ) -> HttpError | None:
        """Refuse a sender that has half of the connections or memory that the others have left."""
        own = self._by_sender.get(sender)
        if not (own and own.connections):
            return None
        if (
            own.connections < max_connections - self._all.connections
            and own.body_bytes + 2 * body_bytes <= max_bytes - self._all.body_bytes
        ):
            return None
        message = f"the team {sender.team} has {own.connections:,} requests open, and no more room"
        return HttpError(Cause.TEAM_QUEUE_FULL, message)

    def _count(self, entry: Opened, change: int) -> None:
        sender, body_bytes = self.entries[entry.id]
        own = self._by_sender[sender]
        own.in_flight += change
        own.workload += change * entry.workload
        self.past_gateway += 0 if sender.from_gateway else change
        if entry.kind is not Kind.JOB:  # a job waits on disk
            for load in (own, self._all):
                load.connections += change
                load.body_bytes += change * body_bytes

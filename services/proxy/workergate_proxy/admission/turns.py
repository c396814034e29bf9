"""These pure rules say whose turn it is when a slot at the engine becomes free.

It is that of the waiting team that has held slots for the least time for its share. Only the time
since the queue was last empty counts, because nobody else wanted the slots before that.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

from workergate.runtime.ranking import Ranking

T = TypeVar("T", bound=Hashable)
# This returns each team's share, or nothing if the worker's router does not have several teams.
Shares = Callable[[], Mapping[str, float]]

# A slot that is held counts for this much more time. Otherwise a team that is just behind would
# take all the slots at once, and the others would wait for a whole round of its requests.
_LOOKAHEAD_S = 10


class _Flow(Generic[T]):
    """A flow holds one team's waiting requests, and its service: its slots' time over its share.

    Requests from the gateway take every other one of the team's turns. Behind its backlog of
    tickets, they would use up the gateway's slots, for which other teams wait.
    """

    __slots__ = ("counted_at", "from_gateway", "gateway_is_next", "others", "service")

    def __init__(self, counted_at: float) -> None:
        self.service, self.counted_at = 0.0, counted_at
        self.from_gateway: OrderedDict[T, float] = OrderedDict()
        self.others: OrderedDict[T, float] = OrderedDict()
        self.gateway_is_next = True

    @property
    def next_in_turn(self) -> OrderedDict[T, float]:
        if self.gateway_is_next:
            return self.from_gateway or self.others
        return self.others or self.from_gateway


class Turns(Generic[T]):
    def __init__(self, shares: Shares) -> None:
        self.waiting_since: dict[T, float] = {}
        self._shares = shares
        self._held: defaultdict[str, int] = defaultdict(int)
        self._flows: dict[str, _Flow[T]] = {}
        self._ranking: Ranking[str, tuple[float, float, str]] = Ranking()
        self._by_service: Ranking[str, tuple[float, str]] = Ranking()  # without the lookahead
        self._queued_since = 0.0

    def count_slots(self, team: str, change: int, now: float) -> None:
        """Record that a team has taken a slot, or has given one back."""
        flow = self._flow(team, now) if self.waiting_since else None
        self._held[team] += change
        if flow:
            self._rank(team, flow)

    def add(self, waiter: T, team: str, since: float, now: float, *, from_gateway: bool) -> None:
        """Queue a request behind those of its team that arrived before `since`."""
        if not self.waiting_since:
            self._flows, self._queued_since = {}, now
        flow = self._flow(team, now)
        if self.waiting_since and team not in self._ranking.ranks:  # idleness earns no credit
            flow.service = max(flow.service, self._least_service(now))
        waiters = flow.from_gateway if from_gateway else flow.others
        waiters[waiter] = self.waiting_since[waiter] = since
        if since < now:
            for later in [each for each, at in waiters.items() if at > since]:
                waiters.move_to_end(later)
        self._rank(team, flow)

    def discard(self, waiter: T, team: str) -> None:
        if self.waiting_since.pop(waiter, None) is not None:
            flow = self._flows[team]
            del (flow.others if waiter in flow.others else flow.from_gateway)[waiter]
            self._rank(team, flow)

    def pop(self, now: float) -> tuple[T, str]:
        """Remove the request whose turn it is, and return it with its team."""
        flow = self._flows[team := self._next_team(now)]
        waiters = flow.next_in_turn
        flow.gateway_is_next = waiters is flow.others
        self.discard(waiter := next(iter(waiters)), team)
        return waiter, team

    def _next_team(self, now: float) -> str:
        """Only the leader's service is brought up to date, so that many teams cost no more."""
        leader = self._ranking.best()[-1]
        self._rank(leader, self._flow(leader, now))
        return self._ranking.best()[-1]

    def _least_service(self, now: float) -> float:
        """The next team may be far ahead of this, if it holds no slot and the others do."""
        last = self._by_service.best()[-1]
        self._rank(last, self._flow(last, now))
        return self._by_service.best()[0]

    def _flow(self, team: str, now: float) -> _Flow[T]:
        """Return the team's flow, with its service counted until now."""
        if (flow := self._flows.get(team)) is None:
            flow = self._flows[team] = _Flow(self._queued_since)
        flow.service += self._slots_for_share(team) * (now - flow.counted_at)
        flow.counted_at = now
        return flow

    def _rank(self, team: str, flow: _Flow[T]) -> None:
        if waiters := flow.next_in_turn:
            service = flow.service + self._slots_for_share(team) * _LOOKAHEAD_S
            self._ranking.put((service, next(iter(waiters.values())), team))
            self._by_service.put((flow.service, team))
        else:
            self._ranking.ranks.pop(team, None)
            self._by_service.ranks.pop(team, None)

    def _slots_for_share(self, team: str) -> float:
        return self._held[team] / self._shares().get(team, 1)

"""Of the teams that wait, the one that has had the least engine time for its share goes next.

This is start-time fair queueing, with a virtual clock for each model. It does no I/O.
"""

import bisect
from typing import Any, Generic, TypeVar

from workergate.runtime.ranking import Ranking

T = TypeVar("T")

_FIRST_COST_S = 0.1  # until a model has served a request
_NEWEST_WEIGHT = 0.2

Rank = tuple[float, int, str]  # the team's service, its oldest request's index, and its name


class Clock:
    """This is a model's virtual time: the service of the teams whose turn it is.

    A team's service is its engine time divided by its share. A team that was idle starts from here.
    """

    def __init__(self) -> None:
        self.service = 0.0
        self.mean_s = 0.0  # the engine time of its latest requests, for a team that is new
        self.waiting: Ranking[str, tuple[float, str]] = Ranking()  # teams, by settled service

    def advance(self, service: float) -> None:
        """Move on to a team's service, but never past a team that waits."""
        if self.waiting.ranks:
            service = min(service, self.waiting.best()[0])
        if service > self.service:
            self.service = service


class Flow:
    """A flow is one team's traffic to one model."""

    __slots__ = ("_clock", "_mean_s", "_pending", "_settled", "lanes", "running", "team", "waiting")

    def __init__(self, team: str, clock: Clock) -> None:
        self.team = team
        self.waiting = self.running = 0
        self.lanes: set[Lane[Any]] = set()  # those in which it waits
        self._clock = clock
        self._mean_s = 0.0
        # Estimates are kept apart, so that a wrong one never moves the clock.
        self._settled = self._pending = 0.0

    @property
    def service(self) -> float:
        return self._settled + self._pending

    @property
    def backlog_s(self) -> float:
        """Return the engine time that its waiting requests are likely to take."""
        return self.waiting * (self._mean_s or self._clock.mean_s)

    def arrive(self) -> None:
        """Bring a team that was not waiting up to the clock, so that idleness earns no credit."""
        if not self.waiting and self._settled < self._clock.service:
            self._settled = self._clock.service

    def start(self, share: float) -> float:
        """Charge a request in advance what the team's requests usually cost. Return that charge."""
        self._clock.advance(self._settled)
        charge = (self._mean_s or self._clock.mean_s or _FIRST_COST_S) / share
        self._pending += charge
        self.running += 1
        self._rank_anew()
        return charge

    def settle(self, charge: float, engine_s: float, share: float) -> None:
        """Replace a request's charge with the engine time that it took."""
        self.running -= 1
        self._pending = self._pending - charge if self.running else 0.0
        self._settled += engine_s / share
        if engine_s:
            self._mean_s = _averaged(self._mean_s, engine_s)
            self._clock.mean_s = _averaged(self._clock.mean_s, engine_s)
        if self.waiting:
            self._clock.waiting.put((self._settled, self.team))
        self._clock.advance(self._settled)  # so time that nobody else wanted leaves no debt
        self._rank_anew()

    def count_waiting(self, change: int) -> None:
        self.waiting += change
        if not self.waiting:
            del self._clock.waiting.ranks[self.team]
        elif self.waiting == change:
            self._clock.waiting.put((self._settled, self.team))

    def _rank_anew(self) -> None:
        for lane in self.lanes:
            lane.rank(self)


def _averaged(mean: float, sample: float) -> float:
    return mean + _NEWEST_WEIGHT * (sample - mean) if mean else sample


class Lane(Generic[T]):
    """A lane holds requests that can go to the same workers, so only its first need be tried."""

    def __init__(self) -> None:
        self._ranking: Ranking[str, Rank] = Ranking()
        self._by_team: dict[str, list[tuple[int, T]]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_team)

    def first_rank(self) -> Rank:
        return self._ranking.best()

    def first(self) -> T:
        return self._by_team[self._ranking.best()[-1]][0][1]

    def add(self, flow: Flow, request_idx: int, item: T) -> None:
        bisect.insort(self._by_team.setdefault(flow.team, []), (request_idx, item))
        flow.arrive()
        flow.count_waiting(1)
        flow.lanes.add(self)
        self.rank(flow)

    def remove(self, flow: Flow, request_idx: int) -> None:
        waiting = self._by_team[flow.team]
        del waiting[bisect.bisect_left(waiting, (request_idx,))]
        flow.count_waiting(-1)
        if waiting:
            self.rank(flow)
        else:
            del self._by_team[flow.team], self._ranking.ranks[flow.team]
            flow.lanes.remove(self)

    def rank(self, flow: Flow) -> None:
        self._ranking.put((flow.service, self._by_team[flow.team][0][0], flow.team))

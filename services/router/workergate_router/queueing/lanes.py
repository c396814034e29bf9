"""Waiting requests are sorted into lanes, by the workers that they can go to.

A free slot is offered only to its pool's lanes, so other teams and models add nothing to its cost.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from workergate.http.errors import HttpError
from workergate_router.fleet.catalog import Catalog, Choice
from workergate_router.fleet.pool import Pool
from workergate_router.queueing.fair_share import Clock, Flow, Lane
from workergate_router.request import GatewayRequest
from workergate_router.teams.model_access import choose_for

T = TypeVar("T")


class _LaneKey(NamedTuple):
    """Requests with the same key can go to the same workers. It holds no text of a client's."""

    model: str  # the base model
    pools: tuple[Pool, ...] = ()
    path: str = ""
    pinned_worker_id: int | None = None
    excluded: tuple[int, ...] = ()
    avoided: int | None = None


class Lanes(Generic[T]):
    def __init__(self, catalog: Catalog) -> None:
        self.flows: dict[tuple[str, str], Flow] = {}  # by base model and team
        self._catalog = catalog
        self._clocks: dict[str, Clock] = collections.defaultdict(Clock)  # by base model
        self._places: dict[T, tuple[GatewayRequest, _LaneKey]] = {}  # the oldest first
        self._lanes: dict[_LaneKey, Lane[T]] = {}
        self._by_pool: dict[Pool, set[Lane[T]]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def items(self) -> Iterator[tuple[T, str]]:
        """Yield what waits, the oldest first, each with its base model."""
        return ((item, key.model) for item, (_, key) in self._places.items())

    def of(self, pools: Iterable[Pool] | None) -> set[Lane[T]]:
        """Return the lanes that can use these pools, or any pool."""
        pools = self._by_pool if pools is None else pools
        return {lane for pool in pools for lane in self._by_pool.get(pool, ())}

    def all(self) -> set[Lane[T]]:
        return set(self._lanes.values())

    def flow(self, model: str, team: str) -> Flow:
        if (flow := self.flows.get((model, team))) is None:
            flow = self.flows[model, team] = Flow(team, self._clocks[model])
        return flow

    def flow_of(self, item: T) -> Flow:
        request, key = self._places[item]
        return self.flows[key.model, request.team.name]

    def follow(self, catalog: Catalog) -> bool:
        """Choose every lane anew if a pool has come or gone. Return whether one has."""
        if catalog is self._catalog:
            return False
        self._catalog = catalog
        for item, (request, _) in list(self._places.items()):
            self.discard(item)
            self.add(item, request)
        return True

    def add(self, item: T, request: GatewayRequest) -> tuple[Pool, ...]:
        """Put a request into its lane, and return the pools that it waits for."""
        key = self._key_of(request)
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = Lane()
            for pool in key.pools:
                self._by_pool.setdefault(pool, set()).add(lane)
        self._places[item] = request, key
        lane.add(self.flow(key.model, request.team.name), request.request_idx, item)
        return key.pools

    def discard(self, item: T) -> None:
        if (place := self._places.pop(item, None)) is None:
            return
        request, key = place
        lane = self._lanes[key]
        lane.remove(self.flows[key.model, request.team.name], request.request_idx)
        if not lane:
            del self._lanes[key]
            for pool in key.pools:
                self._by_pool[pool].remove(lane)
                if not self._by_pool[pool]:
                    del self._by_pool[pool]

    def _key_of(self, request: GatewayRequest) -> _LaneKey:
        try:
            choice = choose_for(request.team, self._catalog, request.path, request.payload.model)
        except HttpError:  # a worker with its model may still join
            choice = Choice("", [])
        model = self._catalog.base_model(choice.model)
        if not choice.pools:
            return _LaneKey(model)
        retries = request.retries
        workers = request.pinned_worker_id, retries.excluded, retries.avoided
        return _LaneKey(model, tuple(choice.pools), request.path, *workers)

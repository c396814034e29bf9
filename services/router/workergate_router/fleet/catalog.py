"""The catalog says which pools a request may go to, by its route and its model."""

from collections.abc import Iterable
from typing import NamedTuple

from workergate.http.errors import HttpError
from workergate_router.fleet.pool import Capabilities, Pool
from workergate_router.identity import ENDPOINT_NAME


class Choice(NamedTuple):
    model: str  # as the fleet names it; empty if the workers name none
    pools: list[Pool]  # none: the workers that had it are gone, and may come back


class Catalog:
    """The fleet makes a new catalog whenever a pool comes or goes."""

    def __init__(
        self,
        pools: Iterable[Pool],
        gone: Iterable[Capabilities],
        given_name: str,
        expected: Iterable[str],
    ) -> None:
        self._pools, self._gone = list(pools), list(gone)
        named = [pool.capabilities.models for pool in self._pools if pool.capabilities.models]
        base_models = {models[0] for models in named}
        only = next(iter(base_models)) if len(base_models) == 1 else ""
        self._default_name = given_name or only or ENDPOINT_NAME
        served = [self.models_of(pool) for pool in self._pools]
        present = {name for models in served for name in models}
        # These models are expected, such as those in ROUTER_MODELS, but no worker serves them now.
        self.awaited_models = sorted(set(expected) - present)
        served += [(name,) for name in self.awaited_models]
        self._is_one_model = len({models[0] for models in served if models}) <= 1
        self.models = sorted({*present, *self.awaited_models})
        self.paths = {path for pool in self._pools for path in pool.capabilities.paths}
        self.paths.update(*(gone.paths for gone in self._gone))
        # Each known name maps to its base model: itself, or the model that it is an adapter of.
        everyone = (*(gone.models for gone in self._gone), *served)
        self.base_models = {name: models[0] for models in everyone for name in models}
        # Those that are served come first, because many clients take the first.
        self.listed = sorted(self.base_models, key=lambda name: (name not in present, name))
        self.listed = self.listed or [self._default_name]
        self._choices: dict[tuple[str | None, str | None], Choice] = {}

    def base_model(self, name: str) -> str:
        return self.base_models.get(name, name)

    def choose(self, path: str | None, name: str | None) -> Choice:
        """Find the model and its pools, or raise HttpError. `path` is None for a ticket."""
        if self._is_one_model and name not in self.base_models:
            name = None
        if (choice := self._choices.get((path, name))) is None:
            choice = self._choose(path, name)
            # Unknown names are not cached, because clients could invent any number of them.
            if choice.pools and (name is None or name in self.base_models):
                self._choices[path, name] = choice
        return choice

    def _choose(self, path: str | None, name: str | None) -> Choice:
        pools = [pool for pool in self._pools if path is None or path in pool.capabilities.paths]
        if name is not None:
            if named := [pool for pool in pools if name in self.models_of(pool)]:
                return Choice(name, named)
            was_served = (
                name in gone.models and path in (None, *gone.paths) for gone in self._gone
            )
            if name in self.awaited_models or any(was_served):
                return Choice(name, [])
        base_models = {models[0] for pool in pools if (models := self.models_of(pool))}
        listed = {name for pool in pools for name in self.models_of(pool)}.union(
            self.awaited_models
        )
        # While no worker offers the route, it may belong to any model that has yet to join.
        if not any(pool.capabilities.paths for pool in pools):
            base_models.update(self.awaited_models)
        if not base_models or (name is None and (len(base_models) == 1 or path is None)):
            return Choice(base_models.pop() if len(base_models) == 1 else "", pools)
        names = ", ".join(sorted(listed))
        if name is None:
            raise HttpError(400, f"give `model`; the models are: {names}")
        where = f" at {path}" if name in self.base_models else ""
        message = f"no worker serves the model {name!r:.200}{where}; the models are: {names}"
        raise HttpError(404, message, code="model_not_found")

    def models_of(self, pool: Pool) -> tuple[str, ...]:
        return (
            (self._default_name,)
            if pool.capabilities.lacks_model_name
            else pool.capabilities.models
        )

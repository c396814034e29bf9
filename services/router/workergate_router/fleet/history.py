"""The history holds what workers have served, so that no other model answers for an absent one.

A worker's capabilities are kept for an hour. A model's name is kept until the operator removes it.
"""

from workergate_router.fleet.pool import Capabilities

KEPT_S = 3600.0


class FleetHistory:
    def __init__(self) -> None:
        self.by_worker: dict[int, Capabilities] = {}
        # Each name that a worker has listed maps to its base model, itself and its routes.
        self.by_model: dict[str, Capabilities] = {}
        self._forget_at: dict[int, float] = {}

    def record(self, worker_id: int, offered: Capabilities, forget_at: float) -> None:
        if offered != self.by_worker.get(worker_id):
            for name in offered.models:
                self.by_model[name] = Capabilities((offered.models[0], name), offered.paths)
        self.by_worker[worker_id], self._forget_at[worker_id] = offered, forget_at

    def forget_unloaded(self, offered: Capabilities) -> bool:
        """Forget the adapters of a served model that no worker has. Return whether any went."""
        unloaded = [
            name
            for name, known in self.by_model.items()
            if known.models[:1] == offered.models[:1]
            and name not in offered.models
            and not any(name in other.models for other in self.by_worker.values())
        ]
        for name in unloaded:
            del self.by_model[name]
        return bool(unloaded)

    def expire(self, now: float) -> bool:
        """Forget the workers whose time has passed. Return whether any went."""
        old = [worker_id for worker_id, at in self._forget_at.items() if at < now]
        for worker_id in old:
            del self.by_worker[worker_id], self._forget_at[worker_id]
        return bool(old)

    def forget_model(self, name: str) -> None:
        """Forget a model with its adapters and other names, or one of those alone."""
        self.by_model = {each: c for each, c in self.by_model.items() if name not in c.models}
        for worker_id in [each for each, c in self.by_worker.items() if name in c.models]:
            del self.by_worker[worker_id], self._forget_at[worker_id]

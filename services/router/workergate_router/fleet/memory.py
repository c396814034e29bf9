"""What the workers have served, so that a request never goes to the one model that is left.

A worker's last services are kept for an hour. A model's name is kept until the operator removes it.
"""

from workergate_router.fleet.pool import Service

KEPT_S = 3600.0


class Memory:
    def __init__(self) -> None:
        self.services: dict[int, Service] = {}  # by worker
        # By each name that a worker has listed: the model that it belongs to, and its routes.
        self.models: dict[str, Service] = {}
        self._forget_at: dict[int, float] = {}

    def note(self, worker_id: int, service: Service, forget_at: float) -> None:
        if service != self.services.get(worker_id):
            for name in service.models:
                self.models[name] = Service((service.models[0], name), service.paths)
        self.services[worker_id], self._forget_at[worker_id] = service, forget_at

    def forget_unloaded(self, offered: Service) -> bool:
        """Forget the adapters of a served model that no worker has. True if there was any."""
        unloaded = [
            name
            for name, known in self.models.items()
            if known.models[:1] == offered.models[:1]
            and name not in offered.models
            and not any(name in service.models for service in self.services.values())
        ]
        for name in unloaded:
            del self.models[name]
        return bool(unloaded)

    def forget_old(self, now: float) -> bool:
        """True if there was any."""
        old = [worker_id for worker_id, at in self._forget_at.items() if at < now]
        for worker_id in old:
            del self.services[worker_id], self._forget_at[worker_id]
        return bool(old)

    def forget_model(self, name: str) -> None:
        """Forget a model with its adapters and other names, or one of those alone."""
        self.models = {each: s for each, s in self.models.items() if name not in s.models}
        for worker_id in [each for each, s in self.services.items() if name in s.models]:
            del self.services[worker_id], self._forget_at[worker_id]

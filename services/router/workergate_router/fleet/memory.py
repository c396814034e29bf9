"""What each worker served when it last said so.

Without it, a request for a model whose worker is restarting would go to the one model left.
"""

from workergate_router.fleet.pool import Service

KEPT_S = 3600.0


class Memory:
    def __init__(self) -> None:
        self.services: dict[int, Service] = {}
        self._forget_at: dict[int, float] = {}

    def note(self, worker_id: int, service: Service, forget_at: float) -> None:
        self.services[worker_id], self._forget_at[worker_id] = service, forget_at

    def forget_old(self, now: float) -> bool:
        """True if there was any."""
        old = [worker_id for worker_id, at in self._forget_at.items() if at < now]
        for worker_id in old:
            del self.services[worker_id], self._forget_at[worker_id]
        return bool(old)

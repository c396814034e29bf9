"""A job's request, from this worker's job service or from a router's, is followed here.

Its progress can be asked for, it can be cut, and its reply says whether the engine may have worked.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from workergate.http.context import RequestContext
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.vast.extensions import STARTED_HEADER
from workergate_proxy.backends.control import EngineControlClient
from workergate_proxy.backends.exchange import Forwarding
from workergate_proxy.backends.progress import Progress

_NOT_STARTED = (429, 503)


class JobRequests:
    def __init__(
        self, control: EngineControlClient, is_relayed: Callable[[EngineRequest], bool]
    ) -> None:
        self._is_relayed = is_relayed
        self._control = control
        self._progress: dict[str, Progress] = {}  # by the run's id
        self.at_engine: set[RequestContext] = set()

    @contextlib.contextmanager
    def following(
        self,
        run_id: str,
        route: LoadedRoute,
        request: EngineRequest,
        forwarding: Forwarding,
        context: RequestContext,
    ) -> Iterator[None]:
        # A hook may refuse after the engine has worked. When a hosted file answers, its own
        # refusal cannot be told from the engine's.
        may_refuse_late = route.rewrites_replies or self._is_relayed(request)

        def on_status(status: int) -> None:
            if status not in _NOT_STARTED or self._is_relayed(request):
                context.own_headers[STARTED_HEADER] = "1"

        forwarding.on_status = on_status if may_refuse_late else None
        if route.spec.progress:
            self._progress[run_id] = Progress(route, request, self._control)
        self.at_engine.add(context)
        try:
            yield
        finally:
            self.at_engine.remove(context)
            self._progress.pop(run_id, None)

    def cut_all(self) -> None:
        for context in list(self.at_engine):
            context.break_stream()

    async def progress(self, run_id: str) -> dict[str, Any] | None:
        progress = self._progress.get(run_id)
        return await progress.get() if progress else None

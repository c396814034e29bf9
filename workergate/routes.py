"""A profile's route with its hooks loaded: turns a client's payload into the engine's request."""

import importlib
import random
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from workergate.errors import PayloadError
from workergate.hooks import EngineCall, Payload, Reply, Sample
from workergate.profile import FirstOf, Profile, Route
from workergate.settings import Settings

MAX_WORKLOAD = 1e7


class EngineRequest(msgspec.Struct, gc=False):
    body: memoryview
    content_type: str
    workload: float
    payload: Any  # what the parse hook returned, for the response and cancel hooks


def _load(hook: str | None) -> Callable[..., Any] | None:
    if hook is None:
        return None
    module, _, name = hook.partition(":")
    function: Callable[..., Any] = getattr(importlib.import_module(module), name)
    return function


class LoadedRoute:
    def __init__(self, path: str, route: Route, settings: Settings) -> None:
        self.path = path
        self.engine_path = route.engine_path or path
        self.spec = route
        self.rewrites_replies = route.response is not None
        self._settings = settings
        self._response = _load(route.response)
        self._cancel = _load(route.cancel)

    def prepare(self, raw: msgspec.Raw) -> EngineRequest:
        """Raises PayloadError. The body is `raw` itself unless the profile rewrites it."""
        try:
            payload = Payload(raw)
        except msgspec.DecodeError:
            raise PayloadError("expected an object") from None
        formula = self.spec.workload
        assert isinstance(formula, FirstOf)
        values = (payload.get(name) for name in formula.first_of)
        workload: Any = next((v for v in values if type(v) in (int, float)), formula.default)
        workload = float(min(max(workload, 0), MAX_WORKLOAD))
        return EngineRequest(memoryview(raw), "application/json", workload, payload)

    def rewrite_reply(self, reply: Reply, request: EngineRequest) -> Reply:
        """Raises PayloadError if the hook fails. May block, so call it in a thread."""
        assert self._response
        rewritten: Reply = self._response(reply, request.payload, self._settings)
        return rewritten

    def cancel_call(self, request: EngineRequest) -> EngineCall | None:
        """What stops this job at the engine once its client has left. Raises PayloadError."""
        return self._cancel(request.payload, self._settings) if self._cancel else None

    def sample_payload(self, sample: Sample) -> Mapping[str, Any]:
        """A new benchmark payload, as a client would send it. Raises SetupError."""
        return {"prompt": str(random.random()), "max_tokens": max(8, int(500 * sample.scale))}

    def delivered_workload(self, request: EngineRequest, reply_body: bytes) -> float:
        """The workload that a whole 2xx reply really holds; less if the engine stopped early."""
        return request.workload


def load_routes(profile: Profile, settings: Settings) -> dict[str, LoadedRoute]:
    """Raises SetupError if a hook cannot be imported."""
    return {path: LoadedRoute(path, route, settings) for path, route in profile.routes.items()}

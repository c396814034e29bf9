"""What the other services last said, and what that means for the reports. Pure."""

from typing import NamedTuple

from workergate.bus.signals import EngineMetrics, EngineState, ProxyState, Signal
from workergate.vast.extensions import Offer

# Long enough for a restart. After it the control plane should replace a worker that still costs.
_MISSING_IS_AN_ERROR_S = 60


class Verdict(NamedTuple):
    score: float = 0.0
    error: str = ""


class Presence:
    def __init__(self, proxy_silence_s: float) -> None:
        self.proxy: ProxyState | None = None
        self.engine: EngineState | None = None
        self.engine_metrics: EngineMetrics | None = None
        self.offer: Offer | None = None  # outlives the proxy
        self.proxy_has_stopped = False  # by its last heartbeat, however long ago that was
        self.heard_at: dict[str, float] = {}
        self._proxy_silence_s = proxy_silence_s
        # They count only while Redis answers, so that no outage is taken for the proxy's death.
        self._no_heartbeat_s = self._no_event_s = 0.0
        self._last_entry = (0, 0)
        self._redis_never_answered = False

    def hear(self, signal: Signal, now: float) -> None:
        if isinstance(signal, ProxyState):
            self.proxy, self.heard_at["proxy"], self._no_heartbeat_s = signal, now, 0.0
            self.offer, self.proxy_has_stopped = signal.offer, signal.stopped
        elif isinstance(signal, EngineState):
            self.engine, self.heard_at["bencher"] = signal, now
        elif isinstance(signal, EngineMetrics):
            self.engine_metrics, self.heard_at["metrics"] = signal, now

    def note_stream_read(self, last_entry: tuple[int, int], took_s: float, now: float) -> None:
        self.heard_at["redis"], self._redis_never_answered = now, False
        self._no_heartbeat_s += took_s
        self._no_event_s = self._no_event_s + took_s if last_entry == self._last_entry else 0.0
        self._last_entry = last_entry
        if self._no_heartbeat_s >= self._proxy_silence_s:
            self.proxy = None

    def note_redis_away(self, running_for_s: float) -> None:
        never = "redis" not in self.heard_at
        self._redis_never_answered = never and running_for_s >= _MISSING_IS_AN_ERROR_S
        self._no_event_s = 0.0
        if self._no_heartbeat_s < self._proxy_silence_s:
            self._no_heartbeat_s = 0.0

    @property
    def proxy_is_gone(self) -> bool:
        """Events are a sign of life too: after a cut they may return before the heartbeat."""
        return min(self._no_heartbeat_s, self._no_event_s) >= self._proxy_silence_s

    @property
    def starts(self) -> list[float]:
        return [state.started_at for state in (self.proxy, self.engine) if state]

    @property
    def verdict(self) -> Verdict:
        # The proxy repeats the engine's error, in case we start while the bencher is away.
        error = next(
            (state.error for state in (self.engine, self.proxy) if state and state.error), ""
        )
        if not error and self._no_heartbeat_s >= _MISSING_IS_AN_ERROR_S:
            error = "the proxy is not running"
        if self._redis_never_answered:
            error = "Redis has not answered since the worker started"
        return Verdict(self.proxy.score if self.proxy and not error else 0.0, error)

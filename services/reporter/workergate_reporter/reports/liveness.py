"""These pure rules track the other services' signals, and derive the worker's readiness."""

from typing import NamedTuple

from workergate.bus.signals import EngineMetrics, EngineState, ProxyState, Signal
from workergate.vast.extensions import Offer

# This is long enough for a service to restart. After it, the worker reports an error, so that the
# control plane replaces a worker that costs money and serves nothing.
_MISSING_IS_AN_ERROR_S = 60


class Readiness(NamedTuple):
    """This is what the control plane is told. The score is 0 unless the worker is ready."""

    score: float = 0.0
    error: str = ""


class Liveness:
    def __init__(self, proxy_silence_s: float) -> None:
        self.proxy: ProxyState | None = None
        self.engine: EngineState | None = None
        self.engine_metrics: EngineMetrics | None = None
        self.offer: Offer | None = None  # The offer is kept when the proxy is gone.
        # This comes from the proxy's last heartbeat, however old that is.
        self.proxy_has_stopped = False
        self.last_seen_at: dict[str, float] = {}
        self._proxy_silence_s = proxy_silence_s
        # These timers advance only while Redis answers, so that an outage of Redis is not mistaken
        # for the proxy's death.
        self._no_heartbeat_s = self._no_event_s = 0.0
        self._last_entry = (0, 0)
        self._redis_never_answered = False

    def on_signal(self, signal: Signal, now: float) -> None:
        if isinstance(signal, ProxyState):
            self.proxy, self.last_seen_at["proxy"], self._no_heartbeat_s = signal, now, 0.0
            self.offer, self.proxy_has_stopped = signal.offer, signal.stopped
        elif isinstance(signal, EngineState):
            self.engine, self.last_seen_at["bencher"] = signal, now
        elif isinstance(signal, EngineMetrics):
            self.engine_metrics, self.last_seen_at["metrics"] = signal, now

    def on_stream_read(self, last_entry: tuple[int, int], took_s: float, now: float) -> None:
        self.last_seen_at["redis"], self._redis_never_answered = now, False
        self._no_heartbeat_s += took_s
        self._no_event_s = self._no_event_s + took_s if last_entry == self._last_entry else 0.0
        self._last_entry = last_entry
        if self._no_heartbeat_s >= self._proxy_silence_s:
            self.proxy = None

    def on_redis_error(self, running_for_s: float) -> None:
        never = "redis" not in self.last_seen_at
        self._redis_never_answered = never and running_for_s >= _MISSING_IS_AN_ERROR_S
        self._no_event_s = 0.0
        if self._no_heartbeat_s < self._proxy_silence_s:
            self._no_heartbeat_s = 0.0

    @property
    def proxy_is_gone(self) -> bool:
        """Return whether both the proxy's heartbeats and its events have stopped.

        After a network cut, events may arrive again before the heartbeat does.
        """
        return min(self._no_heartbeat_s, self._no_event_s) >= self._proxy_silence_s

    @property
    def start_times(self) -> list[float]:
        return [state.started_at for state in (self.proxy, self.engine) if state]

    @property
    def readiness(self) -> Readiness:
        # The proxy repeats the engine's error, in case the reporter starts while the bencher is
        # down.
        error = next(
            (state.error for state in (self.engine, self.proxy) if state and state.error), ""
        )
        if not error and self._no_heartbeat_s >= _MISSING_IS_AN_ERROR_S:
            error = "the proxy is not running"
        if self._redis_never_answered:
            error = "Redis has not answered since the worker started"
        return Readiness(self.proxy.score if self.proxy and not error else 0.0, error)

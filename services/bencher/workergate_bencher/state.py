"""This module holds what the bencher knows about the engine, and publishes it."""

import asyncio
import logging
import math
import time
from typing import NoReturn

from workergate.bus.redis_bus import RETRY_S, RedisBus
from workergate.bus.signals import BenchmarkRun, EngineState, Limits, Phase, ProxyState, Signal
from workergate.profiles.schema import Profile
from workergate.runtime.service import wait_for_event
from workergate.settings import Settings
from workergate_bencher.engine.lifecycle import Fault, Lifecycle
from workergate_bencher.engine.models import ListedModel, offered_models
from workergate_bencher.engine.setup import Setup
from workergate_bencher.engine.stall import StallWatch, stall_limit_s
from workergate_bencher.measure.report import Report
from workergate_bencher.score.files import report_for_model, report_for_setup

log = logging.getLogger(__name__)

_HEARTBEAT_S = 1
_LATE_S = 2.5 * _HEARTBEAT_S
_RECONNECT_GRACE_S = 5  # The wait is needed because a container's networks come back one at a time.
_RESULT_SHOWN_S = 15
_KV_NEARLY_FULL = 0.95
_UNREACHABLE = "engine_unreachable"


class State:
    """The bencher's tasks share this state. A task calls `changed` after it has changed it."""

    def __init__(self, settings: Settings, profile: Profile, report: Report | None) -> None:
        self.settings = settings
        self.profile = profile
        self.report = report
        # This maps each model name that the worker offers to its context length. The main one is
        # first.
        self.models = offered_models([], settings.model_name) if settings.model_name else {}
        self.setup: Setup = {}
        self.probe_now = False
        self.metrics_problem = ""
        self._benchmark: BenchmarkRun | None = None
        self._benchmark_recorded_at = 0.0
        self.lifecycle = Lifecycle(profile, time.monotonic())
        self.lifecycle.score_wanted = report is None
        self.stall = StallWatch(stall_limit_s(profile), time.monotonic())
        self.proxy: ProxyState | None = None
        self._last_signal_at = self._proxy_silent_since = time.monotonic()
        self.benchmark_activity = ""
        self.wanted_turn = 0.0
        self.measures_further = False
        self.own_load_until = 0.0  # Until then, the engine's metrics may show a benchmark's load.
        self._proxy_seen_at = self._proxy_busy_at = time.monotonic()
        self._warnings: dict[str, str] = {}
        self._started_at = time.time()
        self._due = asyncio.Event()
        self._signal: EngineState | None = None

    @property
    def model(self) -> str:
        return next(iter(self.models), "")

    def warn(self, subject: str, message: str) -> None:
        """Show one warning about the subject. An empty message clears it."""
        if message and message != self._warnings.get(subject):
            log.warning("%s", message)
        self._warnings[subject] = message

    def record_benchmark(self, run: BenchmarkRun) -> None:
        self._benchmark, self._benchmark_recorded_at = run, time.monotonic()

    def record_models(self, listing: list[ListedModel]) -> None:
        if given := self.settings.model_name:
            self.models = offered_models(listing, given)
            return
        # Ollama lists its newest download first, so a worker keeps its model while that is listed.
        stored = self.report and self.report.fingerprint
        known = self.model or (stored.model if stored else "")
        name = known if any(model.id == known for model in listing) else listing[0].id
        self.models = offered_models(listing, name)
        has_others = any(model.id not in self.models for model in listing)
        choice = f"the engine lists several models; set MODEL_NAME to offer another than {name!r}"
        self.warn("models", choice if has_others else "")
        if self.report:
            self.report = report_for_model(self.report, name, self.settings.state_dir)
            self.lifecycle.score_wanted |= self.report is None

    def record_setup(self, setup: Setup) -> None:
        self.setup = {**self.setup, **setup}
        if self.report:
            self.report = report_for_setup(self.report, setup, self.profile, self.settings)
            self.lifecycle.score_wanted |= self.report is None

    def on_signal(self, signal: Signal) -> None:
        now = time.monotonic()
        if now - self._last_signal_at > 2 * _HEARTBEAT_S:
            # Redis was unreachable, so the proxy's silence until now means nothing.
            self._proxy_silent_since = now
        self._last_signal_at = now
        if not isinstance(signal, ProxyState):
            return
        before, self.proxy, self._proxy_silent_since = self.proxy, signal, now
        missed_heartbeats, self._proxy_seen_at = now - self._proxy_seen_at > _LATE_S, now
        moved = before is None or before.last_byte_at != signal.last_byte_at
        if missed_heartbeats or moved or signal.at_engine or signal.waiting or not signal.score:
            self._proxy_busy_at = now
        if before is None or before.started_at != signal.started_at:
            self._due.set()
        elif signal.at_engine and signal.last_byte_at != before.last_byte_at:
            self.lifecycle.faults.pop(Fault.STALL, None)
        if signal.served_ago_s is not None and (
            not before or signal.last_byte_at != before.last_byte_at
        ):
            self.lifecycle.on_progress(now - signal.served_ago_s)
        if before and signal.refusals.get(_UNREACHABLE) != before.refusals.get(_UNREACHABLE):
            self.probe_now = True
        if self.lifecycle.phase is Phase.FAILED:
            # An engine that recovers gets the whole stall limit again.
            self.stall.moved_at = now
        self.stall.on_heartbeat(signal, now)
        if error := self.stall.error():
            self.lifecycle.faults[Fault.STALL] = error
        self.changed()

    def changed(self) -> None:
        self.lifecycle.update_phase(time.monotonic())
        before, now = self._signal, self._as_signal()
        if now == before:
            return
        self._signal = now
        self._due.set()
        if now.error and (before is None or now.error != before.error):
            log.error("%s", now.error)
        elif before is None or now.phase is not before.phase:
            detail = f"waiting for {now.waiting_for}" if now.waiting_for else f"score {now.score:g}"
            log.info("the engine is %s: %s", now.phase.value, detail)

    async def publish_forever(self, bus: RedisBus) -> NoReturn:
        published, cut_off_at, repeating_since = None, -math.inf, math.inf
        while True:
            self.changed()
            assert self._signal
            self._due.clear()
            # A bencher that has lost Redis may have lost its route to a healthy engine too. So it
            # repeats its last signal for a while before it publishes a health fault.
            failing, now = Fault.HEALTH in self.lifecycle.faults, time.monotonic()
            hold_back = failing and now - min(cut_off_at, repeating_since) < _RECONNECT_GRACE_S
            signal: EngineState = published if published and hold_back else self._signal
            if is_published := await bus.publish(signal):
                published, repeating_since = (
                    signal,
                    min(repeating_since, now) if failing else math.inf,
                )
            else:
                cut_off_at = time.monotonic()
            await wait_for_event(self._due, _HEARTBEAT_S if is_published else RETRY_S)

    def why_not_idle(self) -> str:
        """Describe what a benchmark must wait for, or return an empty string if nothing is busy."""
        proxy = self.proxy
        if proxy and not (proxy.score or proxy.at_engine or proxy.waiting):
            return ""
        if self._proxy_is_gone:
            return ""
        if proxy is None:
            return "word from the proxy, through Redis, that the engine is idle"
        return f"an idle worker to benchmark (open requests: {proxy.at_engine + proxy.waiting})"

    @property
    def idle_s(self) -> float:
        """Return how long the worker is known to have been ready without getting any request."""
        is_current = time.monotonic() - self._proxy_seen_at <= _LATE_S
        return self._proxy_seen_at - self._proxy_busy_at if is_current else 0

    @property
    def has_turn(self) -> bool:
        """Return whether a test request would stay within the engine's concurrency limit."""
        given = self.proxy is not None and self.proxy.given_turn == self.wanted_turn
        return given or self._proxy_is_gone

    @property
    def _proxy_is_gone(self) -> bool:
        # The bencher receives its own signals too, which shows that the channel works while the
        # proxy is silent.
        patience_s = self.settings.proxy_silence_seconds if self.proxy else 1.5 * _HEARTBEAT_S
        return self._last_signal_at - self._proxy_silent_since > patience_s

    @property
    def admission_reads_metrics(self) -> bool:
        limits, settings = self._limits(), self.settings
        given = (settings.target_waiting, settings.kv_ceiling, limits.waiting, limits.kv_usage)
        return any(limit is not None for limit in given)

    def _limits(self) -> Limits:
        """Return the limits to enforce. The measured ones apply only with a latency target."""
        measured = self.report.limits if self.report else Limits()
        if not self.settings.slo_ttft_seconds:
            return Limits(slots=measured.slots)
        if self.report and self.report.costs and self.report.costs.prompt_token is not None:
            # The measured limits hold only for requests like the benchmark's. With token costs, the
            # proxy predicts each request's own wait instead.
            return Limits(slots=measured.slots, kv_usage=_KV_NEARLY_FULL)
        return measured

    def _as_signal(self) -> EngineState:
        phase, run = self.lifecycle.phase, self._benchmark
        is_old = (
            run and run.ended and time.monotonic() - self._benchmark_recorded_at > _RESULT_SHOWN_S
        )
        waiting_for = self.lifecycle.waiting_for or self.benchmark_activity or "the benchmark"
        score, costs = (self.report.score, self.report.costs) if self.report else (0, None)
        # Earlier releases stored the rate of answer tokens as the score, so that is no edit either.
        is_edited = costs and score not in (costs.first_score, costs.score)
        return EngineState(
            started_at=self._started_at,
            phase=phase,
            waiting_for="" if phase is Phase.READY else waiting_for,
            error=self.lifecycle.error,
            warning="; ".join(filter(None, self._warnings.values())),
            model=self.model,
            models=tuple(self.models),
            context_lengths={name: length for name, length in self.models.items() if length},
            score=score,
            score_is_given=bool(self.profile.score or is_edited),
            score_is_first=bool(self.report and self.report.is_first and not is_edited),
            costs=costs,
            measurable=self.lifecycle.measurable,
            metrics_problem=self.metrics_problem,
            benchmark=None if is_old else run,
            measures_further=self.measures_further,
            wanted_turn=self.wanted_turn,
            limits=self._limits(),
            curve=self.report.curve() if self.report else (),
        )

"""All that the bencher knows about the engine, and its publication."""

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
_SECOND_LOOK_S = 5  # a container's networks come back one at a time
_RESULT_SHOWN_S = 15
_KV_NEARLY_FULL = 0.95
_UNREACHABLE = "engine_unreachable"


class State:
    """The bencher's tasks change it, then call `changed`."""

    def __init__(self, settings: Settings, profile: Profile, report: Report | None) -> None:
        self.settings = settings
        self.profile = profile
        self.report = report
        # The names that the worker offers, its own first, with their context lengths.
        self.models = offered_models([], settings.model_name) if settings.model_name else {}
        self.setup: Setup = {}
        self.probe_now = False
        self.metrics_problem = ""
        self._benchmark: BenchmarkRun | None = None
        self._benchmark_noted_at = 0.0
        self.lifecycle = Lifecycle(profile, time.monotonic())
        self.lifecycle.score_wanted = report is None
        self.stall = StallWatch(stall_limit_s(profile), time.monotonic())
        self.proxy: ProxyState | None = None
        self._heard_at = self._proxy_silent_since = time.monotonic()
        self.benchmark_activity = ""
        self.wanted_turn = 0.0
        self.measures_further = False
        self._proxy_heard_at = self._proxy_busy_at = time.monotonic()
        self._warnings: dict[str, str] = {}
        self._started_at = time.time()
        self._due = asyncio.Event()
        self._signal: EngineState | None = None

    @property
    def model(self) -> str:
        return next(iter(self.models), "")

    def warn(self, subject: str, message: str) -> None:
        """Show one warning about the subject, until an empty message takes it back."""
        if message and message != self._warnings.get(subject):
            log.warning("%s", message)
        self._warnings[subject] = message

    def note_benchmark(self, run: BenchmarkRun) -> None:
        self._benchmark, self._benchmark_noted_at = run, time.monotonic()

    def note_models(self, listing: list[ListedModel]) -> None:
        if given := self.settings.model_name:
            self.models = offered_models(listing, given)
            return
        # Ollama lists its newest download first, so a worker keeps its model while that is listed.
        marks = self.report and self.report.fingerprint
        known = self.model or (marks.model if marks else "")
        name = known if any(model.id == known for model in listing) else listing[0].id
        self.models = offered_models(listing, name)
        has_others = any(model.id not in self.models for model in listing)
        choice = f"the engine lists several models; set MODEL_NAME to offer another than {name!r}"
        self.warn("models", choice if has_others else "")
        if self.report:
            self.report = report_for_model(self.report, name, self.settings.state_dir)
            self.lifecycle.score_wanted |= self.report is None

    def note_setup(self, setup: Setup) -> None:
        self.setup = {**self.setup, **setup}
        if self.report:
            self.report = report_for_setup(self.report, setup, self.profile, self.settings)
            self.lifecycle.score_wanted |= self.report is None

    def hear(self, signal: Signal) -> None:
        now = time.monotonic()
        if now - self._heard_at > 2 * _HEARTBEAT_S:
            self._proxy_silent_since = now  # Redis was away, so its silence until now says nothing
        self._heard_at = now
        if not isinstance(signal, ProxyState):
            return
        before, self.proxy, self._proxy_silent_since = self.proxy, signal, now
        was_deaf, self._proxy_heard_at = now - self._proxy_heard_at > _LATE_S, now
        moved = before is None or before.last_byte_at != signal.last_byte_at
        if was_deaf or moved or signal.at_engine or signal.waiting or not signal.score:
            self._proxy_busy_at = now
        if before is None or before.started_at != signal.started_at:
            self._due.set()
        elif signal.at_engine and signal.last_byte_at != before.last_byte_at:
            self.lifecycle.faults.pop(Fault.STALL, None)
        if signal.served_ago_s is not None and (
            not before or signal.last_byte_at != before.last_byte_at
        ):
            self.lifecycle.saw_work(now - signal.served_ago_s)
        if before and signal.refusals.get(_UNREACHABLE) != before.refusals.get(_UNREACHABLE):
            self.probe_now = True
        if self.lifecycle.phase is Phase.FAILED:
            self.stall.moved_at = now  # one that recovers gets the whole limit
        self.stall.heard_proxy(signal, now)
        if verdict := self.stall.verdict():
            self.lifecycle.faults[Fault.STALL] = verdict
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
        said, cut_off_at, repeating_since = None, -math.inf, math.inf
        while True:
            self.changed()
            assert self._signal
            self._due.clear()
            # A bencher that has lost Redis may have lost its way to a healthy engine too.
            failing, now = Fault.HEALTH in self.lifecycle.faults, time.monotonic()
            in_doubt = failing and now - min(cut_off_at, repeating_since) < _SECOND_LOOK_S
            signal: EngineState = said if said and in_doubt else self._signal
            if heard := await bus.publish(signal):
                said, repeating_since = signal, min(repeating_since, now) if failing else math.inf
            else:
                cut_off_at = time.monotonic()
            await wait_for_event(self._due, _HEARTBEAT_S if heard else RETRY_S)

    def why_not_idle(self) -> str:
        """What a benchmark has to wait for, so that it measures the engine with no other load."""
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
        """For how long the worker is known to have been open to requests, and to have had none."""
        is_heard = time.monotonic() - self._proxy_heard_at <= _LATE_S
        return self._proxy_heard_at - self._proxy_busy_at if is_heard else 0

    @property
    def has_turn(self) -> bool:
        """Whether a test request would stay within the number that the engine may get at once."""
        given = self.proxy is not None and self.proxy.given_turn == self.wanted_turn
        return given or self._proxy_is_gone

    @property
    def _proxy_is_gone(self) -> bool:
        # We hear our own signals too, so the channel is known to work while the proxy is silent.
        patience_s = self.settings.proxy_silence_seconds if self.proxy else 1.5 * _HEARTBEAT_S
        return self._heard_at - self._proxy_silent_since > patience_s

    @property
    def admission_reads_metrics(self) -> bool:
        limits, settings = self._limits(), self.settings
        given = (settings.target_waiting, settings.kv_ceiling, limits.waiting, limits.kv_usage)
        return any(limit is not None for limit in given)

    def _limits(self) -> Limits:
        """Without a latency target the measured limits are only suggestions."""
        measured = self.report.limits if self.report else Limits()
        if not self.settings.slo_ttft_seconds:
            return Limits(slots=measured.slots)
        if self.report and self.report.costs and self.report.costs.prompt_token is not None:
            # They hold for requests like the benchmark's. The proxy foresees each one's own wait.
            return Limits(slots=measured.slots, kv_usage=_KV_NEARLY_FULL)
        return measured

    def _as_signal(self) -> EngineState:
        phase, run = self.lifecycle.phase, self._benchmark
        is_old = run and run.ended and time.monotonic() - self._benchmark_noted_at > _RESULT_SHOWN_S
        waiting_for = self.lifecycle.waiting_for or self.benchmark_activity or "the benchmark"
        score, costs = (self.report.score, self.report.costs) if self.report else (0, None)
        # Earlier releases stored the rate of answer tokens as the score.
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
            costs=costs,
            measurable=self.lifecycle.measurable,
            metrics_problem=self.metrics_problem,
            benchmark=None if is_old else run,
            measures_further=self.measures_further,
            wanted_turn=self.wanted_turn,
            limits=self._limits(),
            curve=self.report.curve() if self.report else (),
        )

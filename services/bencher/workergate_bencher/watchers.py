"""These tasks watch the engine's health route, log and metrics, and a hosted file."""

import asyncio
import logging
import math
import os
import time
from pathlib import Path
from typing import NoReturn

from workergate.bus.redis_bus import RedisBus
from workergate.bus.signals import EngineMetrics, Phase, TokenCounts
from workergate.errors import PayloadError
from workergate.profiles.manifest import read_file_state
from workergate.profiles.routes import load_ready_check
from workergate.runtime.blocking_http import get
from workergate.runtime.logs import LogLimiter
from workergate.runtime.restart_pipe import ask_for_restart, engine_pipe, file_pipe
from workergate.runtime.service import wait_for_event
from workergate.runtime.threads import in_thread
from workergate_bencher.engine.about import fetch_about
from workergate_bencher.engine.lifecycle import Fault
from workergate_bencher.engine.log_reader import LogLine, LogMarker
from workergate_bencher.engine.metrics import MetricsError, read_metrics
from workergate_bencher.engine.model_log import ModelLog
from workergate_bencher.engine.probe import Probe, ProbeStatus, list_models, probe_engine
from workergate_bencher.engine.restarts import RestartWatch
from workergate_bencher.engine.setup import read_setup
from workergate_bencher.measure.report import Report
from workergate_bencher.score.files import score_in
from workergate_bencher.state import State

log = logging.getLogger(__name__)

_TICK_S = 0.25
_IDLE_METRICS_S = 2  # The proxy ignores a reading that is older than 3 s.
_UNREADABLE_METRICS_S = 5
_SHORTEST_PROBE_TIMEOUT_S = 3
_INFO_LINE_EVERY_S = 1


class Watchers:
    def __init__(self, state: State) -> None:
        self._state = state
        self._lifecycle = state.lifecycle
        path = state.profile.model_log
        self._log = ModelLog(Path(path), state.profile, state.settings) if path else None
        self._ready_check = load_ready_check(state.profile, state.settings)
        self._log_limiter = LogLimiter(log)
        self._info_logged_at = 0.0
        self._probe_wanted = asyncio.Event()
        self._sampled_at = -math.inf
        self._may_have_restarted = (
            True  # The engine may have restarted since its setup was last read.
        )
        self._about_pending = False

    async def initialize(self) -> None:
        """Derive the state at startup, so that a ready engine is never published as loading."""
        await self._check_file()
        probe = await self._probe()
        if self._log is None:
            self._lifecycle.on_probe(probe, time.monotonic())
            return
        history = await self._log.catch_up(engine_absent=probe.status is ProbeStatus.REFUSED)
        self._lifecycle.ready_line_seen = history.ready_line_seen
        self._lifecycle.on_probe(await self._probe(), time.monotonic())
        certain = any(line.marker is LogMarker.CERTAIN for line in history.error_lines)
        # An engine that looks loaded has recovered from any uncertain error in its log.
        if certain or not self._lifecycle.looks_loaded:
            # A hosted file may list as fatal a line that any bad request causes, so such a line is
            # treated as a client's and the engine is tested.
            is_up = probe.status is ProbeStatus.PASSED and not certain
            needs_test = is_up and history.was_ready and self._state.settings.hosts_a_file
            self._lifecycle.ready_line_seen |= needs_test
            self._lifecycle.clients_can_write = history.was_serving or needs_test
            for line in history.error_lines:
                self._lifecycle.on_log_line(line, time.monotonic())
        self._log.save(self._lifecycle.ready_line_seen, urgent=True)

    async def watch_health(self) -> NoReturn:
        state, probed_at = self._state, time.monotonic()
        while True:
            await wait_for_event(self._probe_wanted, min(_TICK_S, state.settings.probe_seconds))
            serving = self._lifecycle.phase in (Phase.READY, Phase.BENCHMARKING)
            urgent = not serving or self._lifecycle.needs_probe or state.probe_now
            if urgent or time.monotonic() - probed_at >= state.settings.probe_seconds:
                probed_at, state.probe_now = time.monotonic(), False
                self._lifecycle.on_probe(await self._probe(), time.monotonic())
                state.changed()

    async def watch_log(self) -> None:
        while self._log:
            marked, needed_probe = False, self._lifecycle.needs_probe
            async for line in self._log.new_lines():
                marked |= line.marker is not LogMarker.INFO
                self._on_log_line(line)
            self._log.save(self._lifecycle.ready_line_seen, urgent=marked)
            self._state.warn("log", self._log.problem)
            if self._lifecycle.needs_probe and not needed_probe:
                self._probe_wanted.set()
            if marked:
                self._state.changed()
            await asyncio.sleep(_TICK_S)
        # The profile has no log, but the bencher stops if any task ends.
        await asyncio.Event().wait()

    async def watch_file(self) -> None:
        while self._state.settings.hosts_a_file:
            await asyncio.sleep(_TICK_S)
            await self._check_file()
            self._state.changed()
        await asyncio.Event().wait()

    async def _check_file(self) -> None:
        state, manifest = self._state, self._state.profile.manifest
        if not state.settings.hosts_a_file:
            return
        file = read_file_state(state.settings.state_dir)
        outdated = "" if file.manifest == manifest else "the worker to take up the file's routes"
        if file.waiting_for or outdated:
            self._may_have_restarted = True
        else:
            await self._check_setup()
        self._lifecycle.on_file_state(file.waiting_for or outdated, file.error)
        if manifest:
            state.warn("file", "; ".join(manifest.warnings))
            if score := score_in(Path(manifest.folder), state.settings.state_dir):
                state.report, self._lifecycle.score_wanted = Report(score=score), False

    async def _check_setup(self) -> None:
        """Read the setup once for each run of the engine, because later edits are not running."""
        state, profile, settings = self._state, self._state.profile, self._state.settings
        if self._may_have_restarted and not profile.score:
            self._may_have_restarted, self._about_pending = False, True
            state.record_setup(await in_thread(lambda: read_setup(profile, settings, os.environ)))

    async def _fetch_about(self, timeout_s: float) -> None:
        profile, settings = self._state.profile, self._state.settings
        if self._about_pending and (about := profile.about) and (url := profile.engine_url):
            parts, problem = await in_thread(lambda: fetch_about(about, url, settings, timeout_s))
            if problem:
                self._log_limiter.warn(
                    "about", f"the score cannot follow the engine's `about`: {problem}"
                )
            if parts is not None:
                self._about_pending = False
                self._state.record_setup(parts)

    async def restart_when_due(self) -> NoReturn:
        state, settings = self._state, self._state.settings
        watch = RestartWatch(state.profile, settings.restart_seconds, time.monotonic())
        while True:
            await asyncio.sleep(_TICK_S)
            hangs, now = bool(state.proxy and state.proxy.file_hangs), time.monotonic()
            busy = state.stall.open_requests
            if watch.is_due(self._lifecycle, now, open_requests=busy, file_hangs=hangs):
                watch.record_restart(now)
                self._restart(only_the_file=hangs or bool(self._lifecycle.file_awaited))

    def _restart(self, *, only_the_file: bool) -> None:
        """Ask for a restart of the engine or else of the hosted file.

        An engine that our wrapper does not run may belong to the hosted file, and restarts with it.
        """
        settings = self._state.settings
        model_log = settings.model_log if settings.hosts_a_file else self._state.profile.model_log
        if model_log and not only_the_file and ask_for_restart(engine_pipe(model_log)):
            log.warning("the failure lasts, so the engine is restarted")
        elif settings.hosts_a_file and ask_for_restart(file_pipe(settings.state_dir)):
            log.warning("the failure lasts, so the worker's file is restarted")

    async def watch_metrics(self, bus: RedisBus) -> NoReturn:
        state, read_at, failures = self._state, -math.inf, 0
        while True:
            wanted = self._lifecycle.phase is Phase.READY or Fault.STALL in self._lifecycle.faults
            # One failure does not slow the readings, because a slow answer is likeliest under
            # overload, when admission needs them most.
            pause_s = _UNREADABLE_METRICS_S if failures > 1 else self._metrics_pause_s()
            if wanted and state.profile.metrics and time.monotonic() - read_at >= pause_s:
                read_at = time.monotonic()
                failures = 0 if await self._sample(bus) else failures + 1
            await asyncio.sleep(_TICK_S)

    async def _probe(self) -> Probe:
        profile, settings = self._state.profile, self._state.settings
        timeout_s = max(2 * settings.probe_seconds, _SHORTEST_PROBE_TIMEOUT_S)
        probe = await in_thread(lambda: probe_engine(profile, settings, timeout_s))
        unproven = probe.status is ProbeStatus.PASSED and not self._lifecycle.ready_line_seen
        if unproven and self._ready_check and await in_thread(lambda: self._is_ready(timeout_s)):
            self._lifecycle.ready_line_seen = True
        # The engine may restart with another model between two probes, so each probe asks.
        can_ask = probe.status is ProbeStatus.PASSED and profile.models_route
        if can_ask and (
            names := await in_thread(lambda: list_models(profile, settings, timeout_s))
        ):
            self._state.record_models(names)
        self._may_have_restarted |= probe.status is ProbeStatus.REFUSED
        if probe.status is ProbeStatus.PASSED and not self._lifecycle.file_awaited:
            await self._check_setup()
            await self._fetch_about(timeout_s)
        return probe

    def _is_ready(self, timeout_s: float) -> bool:
        """Run the profile's ready check, for an engine that may never log a ready line.

        The call blocks.
        """
        profile, key = self._state.profile, self._state.settings.engine_api_key
        assert self._ready_check
        assert profile.health.ready_check
        try:
            url = f"{profile.engine_url}{profile.health.ready_check.route}"
            status, body = get(url, key, timeout_s)
            return status == 200 and self._ready_check(body)
        except (OSError, PayloadError) as error:
            self._log_limiter.warn("ready check", f"the profile's ready check failed: {error}")
            return False

    def _on_log_line(self, line: LogLine) -> None:
        now = time.monotonic()
        self._lifecycle.on_log_line(line, now)
        self._may_have_restarted |= line.marker in (LogMarker.START, LogMarker.READY)
        if line.marker is LogMarker.INFO and now - self._info_logged_at > _INFO_LINE_EVERY_S:
            self._info_logged_at = now
            log.info("the model log says: %s", line.text)

    def _metrics_pause_s(self) -> float:
        """Return how long to pause. Idle readings are rare, because some engines log each one."""
        proxy = self._state.proxy
        served_lately = proxy and (proxy.served_ago_s or math.inf) < _IDLE_METRICS_S
        busy = proxy and (proxy.at_engine or served_lately)
        return 0 if busy and self._state.admission_reads_metrics else _IDLE_METRICS_S - 2 * _TICK_S

    async def _sample(self, bus: RedisBus) -> bool:
        state = self._state
        try:
            reading = await in_thread(lambda: read_metrics(state.profile, state.settings))
        except MetricsError as error:
            state.metrics_problem = str(error)
            state.warn("metrics", f"admission uses the wait estimate alone, because {error}")
            return False
        state.metrics_problem = ""
        state.warn("metrics", "")
        before, self._sampled_at = self._sampled_at, time.monotonic()
        if state.stall.on_metrics(reading, self._sampled_at):
            self._lifecycle.faults.pop(Fault.STALL, None)
            # The work happened no earlier than the previous reading.
            self._lifecycle.on_progress(before)
        if self._sampled_at < state.own_load_until:
            # The benchmark's load must not cause a refusal, or count as a client's tokens.
            await bus.publish(TokenCounts())
            return True
        engine_metrics = EngineMetrics(
            waiting=reading.waiting, running=reading.running, kv_usage=reading.kv_usage
        )
        await bus.publish(engine_metrics)
        if reading.tokens and state.report and state.report.costs:
            await bus.publish(reading.tokens)
        return True

"""The three things that the bencher watches: the engine's health route, its log and its metrics."""

import asyncio
import logging
import math
import time
from pathlib import Path
from typing import NoReturn

from redis.asyncio import Redis

from workergate.engine_metrics import MetricsError, read_metrics
from workergate.engine_probe import Answer, Probe, get, probe_engine
from workergate.errors import PayloadError
from workergate.logs import Throttle
from workergate.routes import load_ready_check
from workergate.signals import Phase, Pressure
from workergate.store import publish
from workergate_bencher.lifecycle import Fault
from workergate_bencher.log_reader import Line, Mark
from workergate_bencher.messages import METRICS_UNREADABLE
from workergate_bencher.model_log import ModelLog
from workergate_bencher.state import State
from workergate_bencher.threads import in_thread

log = logging.getLogger(__name__)

_TICK_S = 0.25
_IDLE_METRICS_S = 2  # the proxy ignores a reading older than 3 s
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
        self._throttle = Throttle(log)
        self._info_logged_at = 0.0

    async def look_first(self) -> None:
        """Derive the state afresh, so that a new bencher never calls a ready engine loading."""
        probe = await self._probe()
        if self._log is None:
            self._lifecycle.saw_probe(probe)
            return
        history = await self._log.catch_up(engine_absent=probe.answer is Answer.REFUSED)
        self._lifecycle.ready_line_seen = history.ready_line_seen
        self._lifecycle.saw_probe(await self._probe())
        # An engine that has loaded has got over whatever was not fatal.
        if history.error and (history.fatal or not self._lifecycle.looks_loaded):
            self._lifecycle.saw_line(history.error, time.monotonic())
        self._log.save(self._lifecycle.ready_line_seen, urgent=True)

    async def watch_health(self) -> NoReturn:
        probed_at = time.monotonic()
        while True:
            await asyncio.sleep(min(_TICK_S, self._state.settings.probe_seconds))
            serving = self._lifecycle.phase in (Phase.READY, Phase.BENCHMARKING)
            if not serving or time.monotonic() - probed_at >= self._state.settings.probe_seconds:
                probed_at = time.monotonic()
                self._lifecycle.saw_probe(await self._probe())
                self._state.changed()

    async def watch_log(self) -> None:
        while self._log:
            marked = False
            async for line in self._log.new_lines():
                marked |= line.mark is not Mark.INFO
                self._take(line)
            self._log.save(self._lifecycle.ready_line_seen, urgent=marked)
            self._state.warn("log", self._log.problem)
            if marked:
                self._state.changed()
            await asyncio.sleep(_TICK_S)
        await asyncio.Event().wait()  # a profile without a log: this task must not end

    async def watch_metrics(self, redis: Redis) -> NoReturn:
        state, read_at, failures = self._state, -math.inf, 0
        while True:
            wanted = self._lifecycle.phase is Phase.READY or Fault.STALL in self._lifecycle.faults
            # One slow answer is likeliest under overload, just when admission needs the next one.
            pause_s = _UNREADABLE_METRICS_S if failures > 1 else self._metrics_pause_s()
            if wanted and state.profile.metrics and time.monotonic() - read_at >= pause_s:
                read_at = time.monotonic()
                failures = 0 if await self._sample(redis) else failures + 1
            await asyncio.sleep(_TICK_S)

    async def _probe(self) -> Probe:
        profile, settings = self._state.profile, self._state.settings
        timeout_s = max(2 * settings.probe_seconds, _SHORTEST_PROBE_TIMEOUT_S)
        probe = await in_thread(lambda: probe_engine(profile, settings, timeout_s))
        unproven = probe.answer is Answer.PASSED and not self._lifecycle.ready_line_seen
        if unproven and self._ready_check and await in_thread(lambda: self._is_ready(timeout_s)):
            self._lifecycle.ready_line_seen = True
        return probe

    def _is_ready(self, timeout_s: float) -> bool:
        """For an engine that may never log a ready line: the profile's own question. Blocks."""
        profile, key = self._state.profile, self._state.settings.engine_api_key
        assert self._ready_check
        assert profile.health.ready_check
        try:
            url = f"{profile.engine_url}{profile.health.ready_check.route}"
            status, body = get(url, key, timeout_s)
            return status == 200 and self._ready_check(body)
        except (OSError, PayloadError) as error:
            self._throttle.warn("ready check", f"the profile's ready check failed: {error}")
            return False

    def _take(self, line: Line) -> None:
        now = time.monotonic()
        self._lifecycle.saw_line(line, now)
        if line.mark is Mark.INFO and now - self._info_logged_at > _INFO_LINE_EVERY_S:
            self._info_logged_at = now
            log.info("the model log says: %s", line.text)

    def _metrics_pause_s(self) -> float:
        proxy = self._state.proxy
        busy = proxy and (proxy.at_engine or time.time() - proxy.last_byte_at < _IDLE_METRICS_S)
        return 0 if busy else _IDLE_METRICS_S - 2 * _TICK_S

    async def _sample(self, redis: Redis) -> bool:
        state = self._state
        try:
            reading = await in_thread(lambda: read_metrics(state.profile, state.settings))
        except MetricsError as error:
            state.warn("metrics", f"{METRICS_UNREADABLE}, because {error}")
            return False
        state.warn("metrics", "")
        if state.stall.read_metrics(reading, time.monotonic()):
            self._lifecycle.faults.pop(Fault.STALL, None)
        pressure = Pressure(
            waiting=reading.waiting, running=reading.running, kv_usage=reading.kv_usage
        )
        await publish(redis, pressure)
        return True

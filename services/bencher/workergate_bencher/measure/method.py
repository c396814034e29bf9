"""The two ways to measure, `sweep` and `fixed`, within a time budget. See `docs/capacity.md`."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from workergate_bencher.measure.calibration import calibrate, choose_step
from workergate_bencher.measure.context import (
    RequestSize,
    TooSlowError,
    fits,
    is_streamed,
    time_full_length,
)
from workergate_bencher.measure.pool import Pool, at_once, now
from workergate_bencher.measure.prompts import costs_at, costs_of, time_prompts
from workergate_bencher.measure.report import FURTHER_BUDGETS, OUT_OF_TIME, FullLength, Report, Step
from workergate_bencher.measure.search import (
    MOST_CONCURRENCY,
    Search,
    Trial,
    filling_step,
    knee,
    known_slots,
    last_on_target,
    still_growing,
)
from workergate_bencher.measure.steps import BenchmarkError, Call, Readings, summarize

SMALLEST_SCALE = 1 / 64
_NO_HURRY_S = 1e6
_STEADY_SHARE = 1 / 8  # of the budget: the least time for which the score is timed
_REQUESTS_A_SWEEP = 40  # the budget, in lone requests: enough to pass 256 slots and look beyond
_NEARLY_FULL = 0.7  # not worth shortening
_WARM_UP_TRIES = 3
_PROMPTS_SHARE = 0.12  # of the budget
_FULL_LENGTH_SHARE = 0.4  # of the budget, even if less is left
_NO_PROMPTS = "the engine refused the prompts that were to be timed, so tokens are not weighed"


class Sender(Protocol):
    full_workload: float

    async def send(self, scale: float) -> Call:
        """One new request, to its end. Raises BenchmarkError if going on is pointless."""

    @property
    def can_vary_prompts(self) -> bool: ...

    @property
    def full_size(self) -> RequestSize | None:
        """That of a request of full length, if it is one prompt that `send_prompt` can vary."""

    async def send_prompt(self, words: int, tokens: int = 1) -> Call:
        """A new prompt of that length, with an answer of that length."""

    async def honest_scale(self, scale: float) -> float:
        """The least scale, from this one up, at which the workload shrinks with the request."""


class Plan(Struct, frozen=True, kw_only=True):
    seconds: float
    budgets: int = 1  # it may take this many times as long, with requests that are no longer
    hurries: bool = True  # if not, `seconds` only says for how long a quick model is timed
    sweep: bool = True
    costs: bool = False  # whether to measure for WORKLOAD_MODE=measured
    concurrency: int = 1  # and runs: of the fixed method
    runs: int = 3
    warm_up: bool = True
    max_concurrency: int | None = None
    slo_ttft_s: float | None = None


class _Found(NamedTuple):
    steps: list[Step]
    confirmation: Step | None
    full_length: FullLength | None


class Measurement:
    def __init__(
        self, plan: Plan, sender: Sender, readings: Readings, tell: Callable[[str], None]
    ) -> None:
        self._steady_s = _STEADY_SHARE * plan.seconds
        self._plan = plan = plan if plan.hurries else replace(plan, seconds=_NO_HURRY_S)
        self._sender = sender
        self._readings = readings
        self._tell = tell
        self._most = plan.max_concurrency or MOST_CONCURRENCY
        self._sweeps = plan.sweep and self._most > 1
        self._lacked_time = False  # for the long prompts
        self._deadline = now() + plan.seconds * plan.budgets

    async def run(self) -> Report:
        """Raises BenchmarkError. The first timed request or run is awaited whatever the budget."""
        plan = self._plan
        if plan.warm_up:
            await self._warm_up()
        prompts, has_prompts = None, plan.costs and self._sender.can_vary_prompts
        if has_prompts:
            self._tell("timing prompts")
            seconds = _PROMPTS_SHARE * plan.seconds
            prompts = await time_prompts(self._sender.send_prompt, self._most, seconds)
        if self._sweeps:
            scale, _ = await self._fit_scale(1, plan.seconds / _REQUESTS_A_SWEEP)
            steps, confirmation, full = await self._sweep(scale)
        else:
            steps, confirmation, full = await self._fixed(min(plan.concurrency, self._most))
        top = max(steps, key=lambda step: step.throughput)
        top = confirmation if confirmation and confirmation.throughput else top
        if top.throughput <= 0:
            raise BenchmarkError(f"no timed request succeeded: {steps[0].first_failure}")
        # Noise can put the knee beyond the point where the engine only queues.
        saturating = min(knee(steps).concurrency, known_slots(steps) or self._most)
        if full:
            costs = costs_at(full, self._sender.full_workload, saturating, prompts)
        else:
            costs = costs_of(top, saturating, prompts)
        notes = self._notes(steps) + ((_NO_PROMPTS,) if has_prompts and not prompts else ())
        return Report(
            score=costs.first_score,
            seconds=plan.seconds * plan.budgets - self._left_s(),
            steps=tuple(steps),
            confirmation=confirmation,
            full_length=full,
            chosen=choose_step(steps, plan.slo_ttft_s).concurrency,
            limits=calibrate(steps, plan.slo_ttft_s, self._sender.full_workload),
            costs=costs if plan.costs else None,
            notes=notes + self._length_notes(top, full),
        )

    def _left_s(self) -> float:
        return self._deadline - now()

    async def _warm_up(self) -> None:
        self._tell("warming up")
        for tries_left in reversed(range(_WARM_UP_TRIES)):
            call = await self._sender.send(await self._sender.honest_scale(SMALLEST_SCALE))
            if not call.failure:
                return
            if not tries_left or self._left_s() <= 0:
                raise BenchmarkError(f"no request succeeded: {call.failure}")
            await asyncio.sleep(min(1, self._plan.seconds / 20))

    async def _fit_scale(self, concurrency: int, target_s: float) -> tuple[float, Step | None]:
        """How long requests may be for a batch to take `target_s`, and the last batch tried."""
        smallest = scale = await self._sender.honest_scale(SMALLEST_SCALE)
        tried = None
        while scale < 1:  # from below, which is cheap
            calls, took_s = await self._batch(concurrency, scale)
            delivered = sum(call.delivered for call in calls)
            tried = summarize(
                calls,
                self._readings,
                concurrency=concurrency,
                scale=scale,
                throughput=delivered / took_s,
                seconds=took_s,
            )
            if delivered:  # had none stopped early:
                took_s *= sum(call.workload for call in calls if not call.failure) / delivered
            fitting = scale * target_s / took_s
            if fitting >= 1 or took_s > target_s / 5:
                scale = max(fitting, smallest)
                break
            scale = await self._sender.honest_scale(fitting / 3)
        return 1.0 if scale >= _NEARLY_FULL else await self._sender.honest_scale(scale), tried

    async def _batch(self, concurrency: int, scale: float) -> tuple[list[Call], float]:
        return await at_once(lambda: self._sender.send(scale), concurrency)

    async def _fixed(self, concurrency: int) -> _Found:
        runs = self._plan.runs
        scale, tried = await self._fit_scale(concurrency, self._left_s() / (runs + 1))
        seconds = _FULL_LENGTH_SHARE * self._plan.seconds * self._plan.budgets
        if goes_on := scale < 1 and tried and self._can_time_full_length(tried, seconds):
            # Leave time to see what the shortening hides.
            scale = await self._sender.honest_scale(scale * (1 - _FULL_LENGTH_SHARE))
        steps = [await self._best_run(concurrency, scale)]
        return _Found(steps, None, await self._time_full_length(steps) if goes_on else None)

    async def _best_run(self, concurrency: int, scale: float) -> Step:
        calls: list[Call] = []
        best = took_s = 0.0
        began_at = now()
        self._readings.restart()
        for run in range(1, self._plan.runs + 1):
            if run > 1 and took_s > self._left_s():
                break
            self._tell(f"run {run} of {self._plan.runs}, {concurrency} at once")
            batches, took_s = await self._run(concurrency, scale)
            calls += batches
            best = max(best, sum(call.delivered for call in batches) / took_s)
        return summarize(
            calls,
            self._readings,
            concurrency=concurrency,
            scale=scale,
            throughput=best,
            seconds=now() - began_at,
        )

    async def _run(self, concurrency: int, scale: float) -> tuple[list[Call], float]:
        """One batch, or as many as fill the run's share of a steady timing."""
        calls: list[Call] = []
        began_at, shortest_s = now(), self._steady_s / self._plan.runs
        while True:
            batch, _ = await self._batch(concurrency, scale)
            calls += batch
            took_s = now() - began_at
            if took_s >= shortest_s or all(call.failure for call in batch):
                return calls, max(took_s, 1e-3)

    async def _sweep(self, scale: float) -> _Found:
        plan, full = self._plan, None
        pool = Pool(self._sender.send, self._readings)
        search = Search(plan.seconds, self._steady_s, scale, self._most, plan.slo_ttft_s)

        async def follow(next_trial: Callable[[float], Trial | None]) -> None:
            # Once the budget is spent, half a step says nothing.
            with contextlib.suppress(asyncio.TimeoutError):
                while trial := next_trial(self._left_s()):
                    steps = search.steps
                    so_far = f", best {search.best.throughput:,.1f} a second" if steps else ""
                    self._tell(f"{trial.concurrency} at once, {trial.scale:.0%} length{so_far}")
                    step = pool.step(*trial)
                    search.add(await asyncio.wait_for(step, self._left_s() if steps else None))

        try:
            await follow(search.next_trial)
            is_short = search.closing_scale(self._left_s()) < 1
            top = filling_step(search.steps)
            if is_short and self._can_time_full_length(top, self._full_length_s()):
                await pool.stop()
                full = await self._time_full_length(search.steps)
            if not full and self._left_s() > 0:
                await follow(search.closing_trial)
        finally:
            await pool.stop()
        return _Found(search.steps, search.confirmation, full)

    def _full_length_s(self) -> float:
        return max(self._left_s(), _FULL_LENGTH_SHARE * self._plan.seconds)

    def _can_time_full_length(self, step: Step, seconds: float) -> bool:
        if not (self._sender.full_size and is_streamed(step)):
            return False
        self._lacked_time = not fits(step, seconds)
        return not self._lacked_time

    async def _time_full_length(self, steps: list[Step]) -> FullLength | None:
        size, top = self._sender.full_size, filling_step(steps)
        if size is None or not top.throughput:
            return None
        count = min(top.concurrency, known_slots(steps) or top.concurrency)
        self._tell(f"{count} at once, with long prompts")
        send, seconds = self._sender.send_prompt, self._full_length_s()
        try:
            return await time_full_length(send, count, top.throughput, size, seconds)
        except TooSlowError:
            self._lacked_time = True
            return None

    def _remedy(self) -> str:
        goes_on = self._plan.budgets < FURTHER_BUDGETS[-1]
        return "a worker measures further when idle" if goes_on else "raise BENCHMARK_SECONDS"

    def _length_notes(self, top: Step, full: FullLength | None) -> tuple[str, ...]:
        """Shortened requests flatter only an engine that writes tokens."""
        is_whole = not full.is_cut_off if full else top.scale >= _NEARLY_FULL
        if is_whole or not self._sender.can_vary_prompts:
            return ()
        doubt = "so the score may be too high for requests of full length"
        if full or self._lacked_time:
            return (f"{OUT_OF_TIME} before a long context was timed, {doubt}; {self._remedy()}",)
        return (f"only shortened requests could be timed, {doubt}; raise BENCHMARK_SECONDS",)

    def _notes(self, steps: list[Step]) -> tuple[str, ...]:
        slo_ttft_s, last = self._plan.slo_ttft_s, steps[-1]
        notes = []
        if self._sweeps and still_growing(steps) and last.concurrency < self._most:
            notes.append(
                f"{OUT_OF_TIME} at {last.concurrency} at once while throughput was still "
                f"growing, so the score may be low; {self._remedy()}"
            )
        if slo_ttft_s and last_on_target(steps, slo_ttft_s) is None:
            notes.append(
                f"no step met SLO_TTFT_SECONDS={slo_ttft_s:g}, so the limits are those of "
                f"{steps[0].concurrency} at once; raise the target"
            )
        return tuple(notes)

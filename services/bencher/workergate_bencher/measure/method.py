"""This module measures an engine within a time budget, by a sweep or by the fixed method.

A sweep has five stages:

1. Warm up, and shorten the requests if the budget would not hold about 40 of them.
2. Time new prompts with answers of one token, which gives the cost of a prompt token.
3. Raise the concurrency until throughput stops growing and the latency target, if there is one, is
   missed.
4. Go back to the highest concurrency that meets the target or, without a target, to the lowest that
   has nearly the best throughput.
5. Confirm the best step with longer requests or a longer timing. If requests of full length do not
   fit in the time, `context.py` estimates their rate.

The fixed method is the PyWorker's: it sends `runs` batches of `concurrency` requests and takes the
best. An engine that serves one request at a time is always measured that way.

A first score takes the same stages within a few seconds, and leaves out `context.py`. It takes
longer only while its throughput is still far from the top. If the engine streams token by token,
`stream_timer.py` times the steps, which is several times quicker.

In both methods only successful requests count, and only for the tokens that they delivered. Each
prompt is new, so that the engine's cache does not help.
"""

import asyncio
import contextlib
import math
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
from workergate_bencher.measure.load_generator import LoadGenerator, now, send_batch
from workergate_bencher.measure.prompts import PrefillTiming, costs_at, costs_of, time_prompts
from workergate_bencher.measure.report import FURTHER_BUDGETS, OUT_OF_TIME, FullLength, Report, Step
from workergate_bencher.measure.search import (
    MAX_CONCURRENCY,
    Search,
    Trial,
    filling_step,
    is_far_from_top,
    knee,
    known_slots,
    last_on_target,
    next_stream_count,
    still_growing,
    with_full_slots,
)
from workergate_bencher.measure.steps import BenchmarkError, Call, OnEvents, Readings, summarize
from workergate_bencher.measure.stream_timer import open_stream_timer

MIN_SCALE = 1 / 64
_FIRST_SCORE_S = 7
_STREAM_STEP_S, _STREAM_CONFIRMATION_S = 0.3, 1
_PREFILL_SHARE = 0.6  # of the time that is left for confirming a stream timer's steps
# An engine cannot stop within a batch of prompt tokens. This is llama.cpp's usual size of one.
_PREFILL_BATCH_TOKENS = 2048
_LONGEST_YIELD_S = 1.5
_NO_DEADLINE_S = 1e6
_STEADY_SHARE = 1 / 8  # The score is timed for at least this share of the budget.
# The budget should hold this many requests in a row, which is enough to sweep past 256 slots.
_REQUESTS_PER_SWEEP = 40
_NEARLY_FULL = 0.7  # Requests at this scale or above are not worth shortening.
_WARM_UP_TRIES = 3
_PROMPTS_SHARE = 0.12  # of the budget
_FULL_LENGTH_SHARE = 0.4  # It gets this share of the budget even if less is left.
_NO_PROMPTS = "the engine refused the prompts that were to be timed, so tokens are not metered"
# A restart alone would keep the stored score.
_GIVE_MORE_TIME = "raise BENCHMARK_SECONDS and run `workergate bench`"


class Sender(Protocol):
    full_workload: float
    can_stop: bool  # whether the engine stops work on a request that is cancelled

    async def send(self, scale: float) -> Call:
        """Send one new request and await its end. Raise BenchmarkError to end the benchmark."""

    @property
    def can_vary_prompts(self) -> bool: ...

    @property
    def full_size(self) -> RequestSize | None:
        """Return the size of a full request, if it is one prompt that `send_prompt` can vary."""

    async def send_prompt(
        self, words: int, tokens: int = 1, on_events: OnEvents | None = None
    ) -> Call:
        """Send a new prompt of `words` words, and ask for an answer of `tokens` tokens."""

    async def proportional_scale(self, scale: float) -> float:
        """Return the least scale, from this one up, at which the workload shrinks in proportion."""


class Plan(Struct, frozen=True, kw_only=True):
    seconds: float
    # The benchmark may take this many times `seconds`, but its requests get no longer.
    budgets: int = 1
    # Without a deadline, `seconds` only sets how long a fast model is timed.
    has_deadline: bool = True
    first: bool = False  # whether to stop at a first score, with `seconds` only as a limit
    sweep: bool = True
    costs: bool = False  # whether to measure for WORKLOAD_MODE=measured
    concurrency: int = 1  # This and `runs` apply to the fixed method.
    runs: int = 3
    warm_up: bool = True
    repeatable: bool = True  # Requests have no effects, which clients in service could notice.
    max_concurrency: int | None = None
    slo_ttft_s: float | None = None


class _Results(NamedTuple):
    steps: list[Step]
    confirmation: Step | None
    full_length: FullLength | None


class Measurement:
    def __init__(
        self, plan: Plan, sender: Sender, readings: Readings, on_stage: Callable[[str], None]
    ) -> None:
        self._full_plan = plan
        if plan.first:
            plan = replace(plan, seconds=min(plan.seconds, _FIRST_SCORE_S))
        self._steady_s = _STEADY_SHARE * plan.seconds
        self._plan = plan = plan if plan.has_deadline else replace(plan, seconds=_NO_DEADLINE_S)
        self._sender = sender
        self._readings = readings
        self._on_stage = on_stage
        self._max_concurrency = plan.max_concurrency or MAX_CONCURRENCY
        self._sweeps = plan.sweep and self._max_concurrency > 1
        self._lacked_time = False  # There was no time for the long prompts.
        self._began_at = now()
        self._deadline = self._began_at + plan.seconds * plan.budgets

    async def run(self) -> Report:
        """Measure the engine, or raise BenchmarkError.

        The first timed request or run is awaited even if it exceeds the budget.
        """
        plan = self._plan
        if plan.warm_up:
            await self._warm_up()
            if plan.first and self._sender.can_vary_prompts:
                # That request was tiny. If it took long, the engine was loading or compiling.
                self._deadline = now() + plan.seconds
        prompts, has_prompts = None, plan.costs and self._sender.can_vary_prompts
        if has_prompts:
            self._on_stage("timing prompts")
            seconds = _PROMPTS_SHARE * plan.seconds
            prompts = await time_prompts(self._sender.send_prompt, self._max_concurrency, seconds)
        if by_streams := await self._sweep_streams(prompts):
            steps, confirmation, full = by_streams
        elif self._sweeps:
            scale, _ = await self._fit_scale(1, plan.seconds / _REQUESTS_PER_SWEEP)
            steps, confirmation, full = await self._sweep(scale)
        else:
            steps, confirmation, full = await self._fixed(
                min(plan.concurrency, self._max_concurrency)
            )
        top = max(steps, key=lambda step: step.throughput)
        top = confirmation if confirmation and confirmation.throughput else top
        if top.throughput <= 0:
            raise BenchmarkError(f"no timed request succeeded: {steps[0].first_failure}")
        # Noise can put the knee beyond the point where the engine only queues.
        saturating = min(knee(steps).concurrency, known_slots(steps) or self._max_concurrency)
        if full:
            costs = costs_at(full, self._sender.full_workload, saturating, prompts)
        else:
            costs = costs_of(top, saturating, prompts)
        can_yield = self._can_yield(prompts, steps[-1])
        remedy = self._remedy(can_yield=can_yield)
        notes = self._notes(steps, remedy)
        notes += (_NO_PROMPTS,) if has_prompts and not prompts else ()
        is_first = plan.first and not self._equals_full_benchmark(top)
        return Report(
            score=costs.first_score,
            seconds=now() - self._began_at,
            steps=tuple(steps),
            confirmation=confirmation,
            full_length=full,
            chosen=choose_step(steps, plan.slo_ttft_s).concurrency,
            limits=calibrate(steps, plan.slo_ttft_s, self._sender.full_workload),
            costs=costs if plan.costs else None,
            notes=notes if is_first else notes + self._length_notes(top, full, remedy),
            is_first=is_first,
            can_yield=can_yield,
        )

    def _can_yield(self, prompts: PrefillTiming | None, busiest: Step) -> bool:
        if prompts:
            stop_s = _PREFILL_BATCH_TOKENS * prompts.token_s
        else:
            # Nothing shows how soon the engine can stop, so it may finish all that it has.
            stop_s = busiest.duration_s.p95 / busiest.scale if busiest.duration_s else math.inf
        return self._plan.repeatable and self._sender.can_stop and stop_s <= _LONGEST_YIELD_S

    def _equals_full_benchmark(self, top: Step) -> bool:
        """Return whether more time would add nothing, as for one long video at a time."""
        plan = self._full_plan
        has_runs = top.successes >= plan.runs or 2 * top.seconds > plan.seconds
        is_steady = top.seconds >= _STEADY_SHARE * plan.seconds
        return not self._sweeps and top.scale >= 1 and has_runs and is_steady

    def _left_s(self) -> float:
        return self._deadline - now()

    def _overtime_s(self, steps: list[Step]) -> float:
        """Return how far past its deadline a first score may go after these steps."""
        is_due = self._plan.first and is_far_from_top(steps)
        return self._full_plan.seconds - self._plan.seconds if is_due else 0

    async def _warm_up(self) -> None:
        self._on_stage("warming up")
        plan = self._full_plan  # A failure is reported, so a first score is no less patient.
        until = now() + plan.seconds * plan.budgets if plan.has_deadline else math.inf
        for tries_left in reversed(range(_WARM_UP_TRIES)):
            call = await self._sender.send(await self._sender.proportional_scale(MIN_SCALE))
            if not call.failure:
                return
            if not tries_left or now() >= until:
                raise BenchmarkError(f"no request succeeded: {call.failure}")
            await asyncio.sleep(min(1, plan.seconds / 20) if plan.has_deadline else 1)

    async def _fit_scale(self, concurrency: int, target_s: float) -> tuple[float, Step | None]:
        """Return the scale at which a batch takes `target_s`, and the last batch that was tried."""
        smallest = scale = await self._sender.proportional_scale(MIN_SCALE)
        tried = None
        while scale < 1:  # Starting with short requests wastes the least time.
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
            # Estimate the time that the batch would have taken if no answer had stopped early.
            if delivered:
                took_s *= sum(call.workload for call in calls if not call.failure) / delivered
            fitting = scale * target_s / took_s
            if fitting >= 1 or took_s > target_s / 5:
                scale = max(fitting, smallest)
                break
            scale = await self._sender.proportional_scale(fitting / 3)
        return 1.0 if scale >= _NEARLY_FULL else await self._sender.proportional_scale(scale), tried

    async def _batch(self, concurrency: int, scale: float) -> tuple[list[Call], float]:
        return await send_batch(lambda: self._sender.send(scale), concurrency)

    async def _fixed(self, concurrency: int) -> _Results:
        runs = self._plan.runs
        scale, tried = await self._fit_scale(concurrency, self._left_s() / (runs + 1))
        seconds = _FULL_LENGTH_SHARE * self._plan.seconds * self._plan.budgets
        if continues := scale < 1 and tried and self._can_time_full_length(tried, seconds):
            # Leave time for long prompts, whose cost the shortened requests do not show.
            scale = await self._sender.proportional_scale(scale * (1 - _FULL_LENGTH_SHARE))
        steps = [await self._best_run(concurrency, scale)]
        return _Results(steps, None, await self._time_full_length(steps) if continues else None)

    async def _best_run(self, concurrency: int, scale: float) -> Step:
        calls: list[Call] = []
        best = took_s = 0.0
        began_at = now()
        self._readings.restart()
        for run in range(1, self._plan.runs + 1):
            if run > 1 and took_s > self._left_s():
                break
            self._on_stage(f"run {run} of {self._plan.runs}, {concurrency} at once")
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
        """Send one batch, or as many as fill this run's share of the minimum timing."""
        calls: list[Call] = []
        began_at, shortest_s = now(), self._steady_s / self._plan.runs
        while True:
            batch, _ = await self._batch(concurrency, scale)
            calls += batch
            took_s = now() - began_at
            if took_s >= shortest_s or all(call.failure for call in batch):
                return calls, max(took_s, 1e-3)

    async def _step(self, generator: LoadGenerator, trial: Trial, steps: list[Step]) -> Step:
        """Time one more step. Raise TimeoutError at the deadline, unless it is the first."""
        best = max((step.throughput for step in steps), default=None)
        so_far = "" if best is None else f", best {best:,.1f} a second"
        self._on_stage(f"{trial.concurrency} at once, {trial.scale:.0%} length{so_far}")
        limit_s = self._left_s() + self._overtime_s(steps) if steps else None
        return await asyncio.wait_for(generator.step(*trial), limit_s)

    async def _sweep_streams(self, prompts: PrefillTiming | None) -> _Results | None:
        """Time a first score by open streams. Return None if whole requests must be timed."""
        sender = self._sender
        if not (self._plan.first and sender.full_size and sender.can_stop):
            return None
        timer = await open_stream_timer(sender.send_prompt, sender.full_size, self._readings)
        if timer is None:
            return None
        steps: list[Step] = []
        confirmation = None
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                while count := next_stream_count(steps, self._max_concurrency):
                    trial = Trial(count, timer.least_scale, _STREAM_STEP_S)
                    steps.append(await self._step(timer, trial, steps))
                if not steps[0].throughput:  # Answers of full length may not fit in the context.
                    return None
                steps = with_full_slots(steps)
                # Tokens are slower in a long context, so the prompts get as long as time allows.
                count = filling_step(steps).concurrency
                prefill_s = _PREFILL_SHARE * (self._left_s() - _STREAM_CONFIRMATION_S)
                if prompts and prefill_s > 0:
                    tokens = prefill_s / max(prompts.token_s, 1e-9) / count
                    scale = min(max(tokens / timer.context, timer.least_scale), 1)
                    trial = Trial(count, scale, _STREAM_CONFIRMATION_S)
                    confirmation = await self._step(timer, trial, steps)
        finally:
            await timer.stop()
        return _Results(steps, confirmation, None)

    async def _sweep(self, scale: float) -> _Results:
        plan, full = self._plan, None
        generator = LoadGenerator(self._sender.send, self._readings)
        search = Search(plan.seconds, self._steady_s, scale, self._max_concurrency, plan.slo_ttft_s)

        async def follow(next_trial: Callable[[float], Trial | None]) -> None:
            # A step that the deadline cuts short is discarded.
            with contextlib.suppress(asyncio.TimeoutError):
                while trial := next_trial(self._left_s()):
                    search.add(await self._step(generator, trial, search.steps))

        def in_overtime(left_s: float) -> Trial | None:
            overtime_s = self._overtime_s(search.steps)
            return search.overtime_trial(left_s + overtime_s) if overtime_s else None

        try:
            await follow(lambda left_s: search.next_trial(left_s) or in_overtime(left_s))
            is_short = search.closing_scale(self._left_s()) < 1
            top = filling_step(search.steps)
            if is_short and self._can_time_full_length(top, self._full_length_s()):
                await generator.stop()
                full = await self._time_full_length(search.steps)
            if not full and self._left_s() > 0:
                await follow(search.closing_trial)
        finally:
            await generator.stop()
        return _Results(search.steps, search.confirmation, full)

    def _full_length_s(self) -> float:
        return max(self._left_s(), _FULL_LENGTH_SHARE * self._plan.seconds)

    def _can_time_full_length(self, step: Step, seconds: float) -> bool:
        if self._plan.first or not (self._sender.full_size and is_streamed(step)):
            return False
        self._lacked_time = not fits(step, seconds)
        return not self._lacked_time

    async def _time_full_length(self, steps: list[Step]) -> FullLength | None:
        size, top = self._sender.full_size, filling_step(steps)
        if size is None or not top.throughput:
            return None
        count = min(top.concurrency, known_slots(steps) or top.concurrency)
        self._on_stage(f"{count} at once, with long prompts")
        send, seconds = self._sender.send_prompt, self._full_length_s()
        try:
            return await time_full_length(send, count, top.throughput, size, seconds)
        except TooSlowError:
            self._lacked_time = True
            return None

    def _remedy(self, *, can_yield: bool) -> str:
        if can_yield and self._plan.budgets < FURTHER_BUDGETS[-1]:
            return "a worker measures further when idle"
        return "run `workergate bench`" if self._plan.first else _GIVE_MORE_TIME

    def _length_notes(self, top: Step, full: FullLength | None, remedy: str) -> tuple[str, ...]:
        """Return a warning if shortened requests may have inflated the score.

        That can happen only on an engine that generates tokens.
        """
        is_whole = not full.is_cut_off if full else top.scale >= _NEARLY_FULL
        if is_whole or not self._sender.can_vary_prompts:
            return ()
        warning = "so the score may be too high for requests of full length"
        if full or self._lacked_time:
            return (f"{OUT_OF_TIME} before a long context was timed, {warning}; {remedy}",)
        return (f"only shortened requests could be timed, {warning}; {_GIVE_MORE_TIME}",)

    def _notes(self, steps: list[Step], remedy: str) -> tuple[str, ...]:
        slo_ttft_s, last = self._plan.slo_ttft_s, steps[-1]
        notes = []
        is_low = is_far_from_top(steps) if self._plan.first else still_growing(steps)
        if self._sweeps and is_low and last.concurrency < self._max_concurrency:
            notes.append(
                f"{OUT_OF_TIME} at {last.concurrency} at once while throughput was still "
                f"growing, so the score may be low; {remedy}"
            )
        if slo_ttft_s and last_on_target(steps, slo_ttft_s) is None:
            notes.append(
                f"no step met SLO_TTFT_SECONDS={slo_ttft_s:g}, so the limits are those of "
                f"{steps[0].concurrency} at once; raise the target"
            )
        return tuple(notes)

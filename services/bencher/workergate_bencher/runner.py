"""The runner decides when the engine is benchmarked or tested, and stores the result."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from workergate.bus.redis_bus import REDIS_ERRORS, RedisBus
from workergate.bus.signals import BenchmarkRun, Phase
from workergate.runtime.children import python_command, tie_to_this_process
from workergate.runtime.service import poll_until, run_until_first_ends
from workergate_bencher.engine.lifecycle import Fault
from workergate_bencher.engine.setup import Setup, changes
from workergate_bencher.measure.report import Report
from workergate_bencher.score.files import is_edited, save_report
from workergate_bencher.score.messages import Outcome, Stage, new_job_id, queue_key
from workergate_bencher.score.sharing import exchange_score
from workergate_bencher.state import State

log = logging.getLogger(__name__)

_JOB_COMMAND = python_command("workergate_bencher.score.job")
_TICK_S = 0.1
_QUEUE_POLL_S = 1
_MAX_RETRY_S = 300
_JOB_EXIT_S = 2
_SHARE_S = 8
_IDLE_ENOUGH_S, _IDLE_ENOUGH_FOR_FIRST_S = 20, 5
_YIELD_S = 0.01  # This is how often a benchmark in service looks whether a request has come.
# The engine gets this long to drop the requests of a cancelled benchmark, and its metrics get this
# long to show that.
_DROPPING_S, _SETTLING_S = 0.05, 1
_MAX_MESSAGE_BYTES = 2**22

_decode_message = msgspec.json.Decoder(Stage | Outcome).decode


class _InService(msgspec.Struct):
    """This describes the benchmarks that have run in service since the engine needed a score."""

    budgets_used: int = 0
    interruptions: int = 0
    has_failed: bool = False


class Runner:
    def __init__(self, state: State, bus: RedisBus) -> None:
        self._state = state
        self._lifecycle = state.lifecycle
        self._redis = bus.redis
        self._retry_at = 0.0
        self._retry_s = state.settings.probe_seconds
        self._unsaved = False
        self._in_service = _InService()

    async def run_forever(self) -> NoReturn:
        while True:
            faults = self._lifecycle.faults.keys()
            retry_due = time.monotonic() >= self._retry_at
            test_due = self._lifecycle.needs_test_request and retry_due
            if test_due and self._lifecycle.phase is Phase.READY:
                await self._test_through_queue()
            elif test_due and faults and not self._state.stall.open_requests:
                await self._test_engine()
            elif self._state.report is None:
                if self._lifecycle.measurable and (
                    not faults or retry_due or await self._queued_job()
                ):
                    await self._get_score()
            elif self._lifecycle.phase is Phase.READY and retry_due and await self._queued_job():
                await self._measure("queued")
            elif budgets := self._further_budgets(self._state.report):
                await self._measure_further(self._state.report, budgets)
            self._save()
            await asyncio.sleep(_QUEUE_POLL_S if self._state.report else _TICK_S)

    async def share_forever(self) -> NoReturn:
        """Send the score to the routers repeatedly, because a router forgets it at a restart."""
        while True:
            if self._state.report and self._lifecycle.phase is Phase.READY:
                shared = await self._exchange_score()
                if shared and self._has_first_score():
                    self._take_shared(shared)
                await asyncio.sleep(_SHARE_S)
            await asyncio.sleep(_QUEUE_POLL_S)

    async def _exchange_score(self) -> Report | None:
        state = self._state
        if not state.settings.score_group:
            return None
        return await exchange_score(
            state.report, state.model, state.setup, state.profile, state.settings
        )

    def _has_first_score(self) -> bool:
        report, state_dir = self._state.report, self._state.settings.state_dir
        return bool(report and report.is_first and not is_edited(report, state_dir))

    def _take_shared(self, report: Report) -> None:
        log.info("taking the score that a worker like this one has measured")
        self._record_outcome(Outcome(report=report))

    async def _get_score(self) -> None:
        self._in_service = _InService()
        # If a benchmark has failed here, this engine differs from the others, so their score is not
        # used.
        if not self._lifecycle.faults and (report := await self._exchange_score()):
            self._take_shared(report)
            self._lifecycle.score_wanted = False
            self._set_activity("")
        else:
            is_first = self._state.settings.serves_on_first_score and not await self._queued_job()
            await self._measure("first" if is_first else "full")
            await self._exchange_score()  # at once, for a worker that is starting just now

    async def _queued_job(self) -> str:
        """Return the id of the queued benchmark job, or an empty string if there is none."""
        with contextlib.suppress(*REDIS_ERRORS):
            job_id: Any = await self._redis.lindex(queue_key(self._state.settings), 0)
            return str((job_id or b"").decode())
        return ""

    async def _measure(self, task_name: str) -> None:
        state = self._state
        self._lifecycle.score_wanted = True
        if await self._wait_until_idle(cancellable=task_name == "queued"):
            if task_name == "first":  # It is not announced, or `workergate bench` would follow it.
                await self._run_benchmark([task_name])
            else:
                await self._run_announced(task_name)
        self._lifecycle.score_wanted = state.report is None
        self._set_activity(
            "the next try of the benchmark" if Fault.BENCHMARK in self._lifecycle.faults else ""
        )

    async def _run_announced(self, task_name: str) -> None:
        state = self._state
        job_id = await self._queued_job() or new_job_id(state.settings)
        state.record_benchmark(BenchmarkRun(job_id=job_id))
        outcome = await self._run_benchmark([task_name, job_id])
        report = msgspec.json.encode(outcome.report) if outcome.report else b""
        state.record_benchmark(
            BenchmarkRun(job_id=job_id, ended=True, report=report, error=outcome.error)
        )

    async def _run_benchmark(self, arguments: list[str]) -> Outcome:
        self._set_activity("the benchmark")
        outcome = await self._run_job(arguments, lambda: self._lifecycle.measurable)
        self._record_outcome(outcome)
        return outcome

    def _further_budgets(self, report: Report) -> int:
        """Return how many budgets a benchmark in service should get now, or 0 if none is due."""
        settings = self._state.settings
        if self._in_service.has_failed or not self._is_undisturbed(report):
            return 0
        budgets = report.further_budgets(settings.benchmark_budget_s, self._in_service.budgets_used)
        return budgets if budgets and not is_edited(report, settings.state_dir) else 0

    def _is_undisturbed(self, report: Report) -> bool:
        idle_enough_s = _IDLE_ENOUGH_FOR_FIRST_S if report.is_first else _IDLE_ENOUGH_S
        is_idle: bool = self._state.idle_s >= idle_enough_s * 2**self._in_service.interruptions
        return is_idle and self._lifecycle.phase is Phase.READY and self._state.report is not None

    async def _measure_further(self, report: Report, budgets: int) -> None:
        """Run a longer benchmark than the report's, while the worker stays ready.

        The first request, or `workergate bench`, cancels it.
        """
        state, outcome = self._state, Outcome()

        async def measure() -> None:
            nonlocal outcome
            outcome = await self._run_job(
                ["further", str(budgets)], lambda: self._is_undisturbed(report), _YIELD_S
            )

        async def until_queued() -> None:
            while not await self._queued_job():  # noqa: ASYNC110 - RQ announces nothing
                await asyncio.sleep(_QUEUE_POLL_S)

        seconds = budgets * state.settings.benchmark_budget_s
        log.info("measuring further for up to %g s, while no request comes", seconds)
        state.measures_further, state.own_load_until = True, math.inf
        state.changed()
        await run_until_first_ends(measure(), until_queued())
        if is_edited(report, state.settings.state_dir):
            log.info("a score has been written by hand meanwhile, and counts after a restart")
        elif outcome.report or outcome.error:
            self._record_outcome(outcome)
        # The load may have been too much for the engine.
        if outcome.error or self._lifecycle.faults:
            self._in_service.has_failed = True
        elif outcome.report:
            self._in_service.budgets_used = budgets
        else:
            self._in_service.interruptions += 1
        await asyncio.sleep(_DROPPING_S)
        state.measures_further, state.own_load_until = False, time.monotonic() + _SETTLING_S
        self._set_activity("")

    async def _wait_until_idle(self, *, cancellable: bool) -> bool:
        while busy_with := self._state.why_not_idle():
            self._set_activity(busy_with)
            await asyncio.sleep(_TICK_S)
            if not self._lifecycle.measurable or (cancellable and not await self._queued_job()):
                return False
        return True

    def _record_outcome(self, outcome: Outcome) -> None:
        state = self._state
        if outcome.report:
            state.report, self._unsaved = outcome.report, True
            state.warn("benchmark", "; ".join(outcome.report.notes))
            self._lifecycle.faults.pop(Fault.BENCHMARK, None)
            self._lifecycle.on_test_result("", time.monotonic())
            self._retry_s = state.settings.probe_seconds
            self._save()
        elif outcome.error and state.report:
            state.warn(
                "benchmark", f"the last benchmark failed, so the score stays: {outcome.error}"
            )
        elif outcome.error:
            self._lifecycle.faults[Fault.BENCHMARK] = f"the benchmark failed: {outcome.error}"
            self._back_off()
        elif state.report:
            # Otherwise a job that Redis cannot hand over would keep the worker from serving.
            self._back_off()

    async def _test_engine(self) -> None:
        """Send a test request, because no client may send one that shows if the engine works."""
        state, lifecycle = self._state, self._lifecycle
        failure = ""
        if state.profile.benchmark_route:
            failure = (await self._run_job(["check"], lambda: lifecycle.needs_test_request)).error
        if lifecycle.needs_test_request:
            lifecycle.on_test_result(failure, time.monotonic())
        if failure:
            self._back_off()
        else:
            self._retry_s = state.settings.probe_seconds
        state.changed()

    async def _test_through_queue(self) -> None:
        """Test the engine through the proxy's queue, while the worker goes on serving.

        The test is dropped if a client's request succeeds first.
        """
        state, lifecycle = self._state, self._lifecycle

        def is_needed() -> bool:
            return lifecycle.needs_test_request and lifecycle.phase is Phase.READY

        state.wanted_turn = time.time()
        state.changed()
        await poll_until(lambda: state.has_turn or not is_needed(), math.inf)
        if is_needed():
            lifecycle.on_test_start(time.monotonic())
            await self._test_engine()
        state.wanted_turn = 0
        state.changed()

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, _MAX_RETRY_S)

    def _save(self) -> None:
        if not (self._unsaved and self._state.report):
            return
        state_dir = self._state.settings.state_dir
        try:
            save_report(state_dir, self._state.report)
        except OSError as error:
            self._state.warn("disk", f"cannot keep the score in {state_dir}: {error.strerror}")
        else:
            self._unsaved = False
            self._state.warn("disk", "")

    def _set_activity(self, activity: str) -> None:
        self._state.benchmark_activity = activity
        self._state.changed()

    async def _run_job(
        self, arguments: list[str], still_wanted: Callable[[], bool], tick_s: float = _TICK_S
    ) -> Outcome:
        """Run the job process, and return its outcome.

        An outcome with neither a report nor an error means that there was no job or it was
        cancelled.
        """
        setup = self._state.setup
        child = await asyncio.create_subprocess_exec(
            *_JOB_COMMAND,
            *arguments,
            env={**os.environ, "MODEL_NAME": self._state.model},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            preexec_fn=tie_to_this_process(),
            limit=_MAX_MESSAGE_BYTES,
        )
        answer = asyncio.create_task(self._read_outcome(child))
        try:
            while still_wanted() and not changes(setup, self._state.setup):
                if (await asyncio.wait([answer], timeout=tick_s))[0]:
                    return _with_setup(answer.result(), self._state.setup)
            return Outcome()
        finally:
            # A process that has answered only has RQ's bookkeeping left, so it is not interrupted.
            await _stop_child(child, interrupt=not answer.done())
            answer.cancel()

    async def _read_outcome(self, child: asyncio.subprocess.Process) -> Outcome:
        assert child.stdout
        async for line in child.stdout:
            message = _decode_message(line)
            if isinstance(message, Outcome):
                return message
            log.info("benchmark: %s", message.text)
            self._set_activity(f"the benchmark ({message.text})")
        status = await child.wait()
        return Outcome(error=f"its process ended with status {status}" if status else "")


def _with_setup(outcome: Outcome, setup: Setup) -> Outcome:
    """Add the engine's setup to the report's fingerprint.

    The job cannot read the setup itself, because files may have changed since the engine started.
    """
    if not (outcome.report and outcome.report.fingerprint):
        return outcome
    fingerprint = replace(outcome.report.fingerprint, engine=dict(setup))
    return replace(outcome, report=replace(outcome.report, fingerprint=fingerprint))


async def _stop_child(child: asyncio.subprocess.Process, *, interrupt: bool) -> None:
    with contextlib.suppress(ProcessLookupError):
        if interrupt:
            child.terminate()
        try:
            await asyncio.wait_for(child.wait(), _JOB_EXIT_S)
        except asyncio.TimeoutError:
            child.kill()
            await child.wait()

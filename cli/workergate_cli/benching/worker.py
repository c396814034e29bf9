"""Asking a running worker for a benchmark, and following it through the bencher's signals."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace
from rq.exceptions import InvalidJobOperation, NoSuchJobError
from rq.job import Job, JobStatus

from workergate.settings import Settings
from workergate.signals import EngineState, Phase, Signal
from workergate.store import REDIS_ERRORS, Keys, Store
from workergate_bencher.job_queue import enqueue, open_queue
from workergate_bencher.measure.benchmark import NO_METRICS_ADVICE, MetricsUse
from workergate_bencher.measure.steps import BenchmarkError
from workergate_bencher.messages import BENCHMARK_FAILED, METRICS_UNREADABLE, Outcome
from workergate_bencher.report import Report

_SILENCE_S = 10
_JOB_ERRORS = (*REDIS_ERRORS, InvalidJobOperation, NoSuchJobError)
_INTERRUPTED = "the worker keeps its score; see its log"


class NoWorkerError(Exception):
    pass


async def benchmark_worker(
    settings: Settings, seconds: float | None, metrics: MetricsUse, tell: Callable[[str], None]
) -> Report:
    """Returns once the worker is ready with the new score. Raises BenchmarkError."""
    states: asyncio.Queue[EngineState] = asyncio.Queue()

    def hear(signal: Signal) -> None:
        if isinstance(signal, EngineState):
            states.put_nowait(signal)

    try:
        settings = await _of_the_running_worker(settings)
    except REDIS_ERRORS as error:
        raise NoWorkerError(f"no worker's Redis answers ({str(error).rstrip('.')})") from None
    store = Store(settings)
    async with store.redis:
        listener = asyncio.create_task(store.listen(hear))
        try:
            first = await _next(states, "Redis answers, but no bencher is running")
            job = _queue_job(settings, first, seconds, metrics)
            try:
                return await _follow(job, first, states, tell)
            finally:
                _withdraw_if_waiting(job)
        except _JOB_ERRORS as error:
            raise BenchmarkError(f"Redis lost or refused the benchmark job: {error}") from None
        finally:
            listener.cancel()


async def _of_the_running_worker(settings: Settings) -> Settings:
    """REDIS_URL alone is enough to name a worker, if no other uses that Redis."""
    async with Store(settings).redis as redis:
        channels: Any = await redis.pubsub_channels(Keys("*").signals)
    if len(channels) != 1 or "@" not in settings.redis_namespace:  # CONTAINER_ID names one
        return settings
    before, after = Keys("*").signals.split("*")
    namespace = channels[0].decode().removeprefix(before).removesuffix(after)
    return replace(settings, redis_namespace=namespace)


async def _next(states: asyncio.Queue[EngineState], silence_means: str) -> EngineState:
    try:
        return await asyncio.wait_for(states.get(), _SILENCE_S)
    except asyncio.TimeoutError:
        raise BenchmarkError(silence_means) from None


def _queue_job(
    settings: Settings, state: EngineState, seconds: float | None, metrics: MetricsUse
) -> Job:
    if state.error and not state.error.startswith(BENCHMARK_FAILED):
        raise BenchmarkError(f"the worker has failed: {state.error}")
    if metrics == "required" and METRICS_UNREADABLE in state.warning:
        # The job would refuse too, but only after the worker had turned its clients away.
        raise BenchmarkError(f"{state.warning}. {NO_METRICS_ADVICE}")
    queue = open_queue(settings)
    running = queue.fetch_job(queue.name) if state.phase is not Phase.READY else None
    if running and running.get_status() is JobStatus.STARTED:
        return running
    return enqueue(queue, seconds=seconds, metrics=metrics)


async def _follow(
    job: Job, first: EngineState, states: asyncio.Queue[EngineState], tell: Callable[[str], None]
) -> Report:
    told = ""
    while True:
        state = await _next(states, f"the bencher has gone silent; {_INTERRUPTED}")
        status = job.get_status()
        if status is JobStatus.FINISHED:
            outcome = msgspec.convert(job.return_value(), Outcome)
            if outcome.report is None:
                raise BenchmarkError(outcome.error or state.error or f"called off; {_INTERRUPTED}")
            if state.phase is Phase.READY and state.score == outcome.report.score:
                return outcome.report
        if state.error and not state.error.startswith(BENCHMARK_FAILED):
            raise BenchmarkError(f"the worker has failed: {state.error}")
        if status is JobStatus.FAILED or state.started_at != first.started_at:
            raise BenchmarkError(f"the benchmark was interrupted; {_INTERRUPTED}")
        if status is JobStatus.STARTED and state.phase is Phase.READY and states.empty():
            raise BenchmarkError(state.warning or f"the benchmark was interrupted; {_INTERRUPTED}")
        if state.waiting_for not in ("", told):
            tell(f"waiting for {(told := state.waiting_for)}")


def _withdraw_if_waiting(job: Job) -> None:
    """After Ctrl-C the worker should not stop serving for a result that nobody will read."""
    with contextlib.suppress(*_JOB_ERRORS):
        if job.get_status() is JobStatus.QUEUED:
            job.delete()

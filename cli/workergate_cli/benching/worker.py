"""This module asks a running worker for a benchmark, and follows it by the bencher's signals."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace
from rq import Queue
from rq.exceptions import InvalidJobOperation, NoSuchJobError

from workergate.bus.redis_bus import REDIS_ERRORS, Keys, RedisBus
from workergate.bus.signals import EngineState, Signal
from workergate.runtime.service import cancel_until_ended
from workergate.settings import Settings
from workergate_bencher.measure.benchmark import NO_METRICS_ADVICE, MetricsUse
from workergate_bencher.measure.report import Report
from workergate_bencher.measure.steps import BenchmarkError
from workergate_bencher.score.job_queue import enqueue, open_queue
from workergate_bencher.score.messages import new_job_id

_SILENCE_S = 10
_JOB_ERRORS = (*REDIS_ERRORS, InvalidJobOperation, NoSuchJobError)
_INTERRUPTED = "the worker keeps its score; see its log"


class NoWorkerError(Exception):
    pass


async def benchmark_worker(
    settings: Settings,
    seconds: float | None,
    metrics: MetricsUse,
    on_stage: Callable[[str], None],
) -> Report:
    """Return the report once the worker is ready with the new score, or raise BenchmarkError."""
    states: asyncio.Queue[EngineState] = asyncio.Queue()

    def on_signal(signal: Signal) -> None:
        if isinstance(signal, EngineState):
            states.put_nowait(signal)

    try:
        settings = await _with_running_namespace(settings)
    except REDIS_ERRORS as error:
        raise NoWorkerError(f"no worker's Redis answers ({str(error).rstrip('.')})") from None
    bus = RedisBus(settings)
    async with bus.redis:
        listener = asyncio.create_task(bus.listen(on_signal))
        try:
            first = await _next(states, "Redis answers, but no bencher is running")
            queue = open_queue(settings)
            job_id = _queue_job(queue, new_job_id(settings), first, seconds, metrics)
            try:
                return await _follow(queue, job_id, first, states, on_stage)
            finally:
                _delete_if_queued(queue, job_id)
        except _JOB_ERRORS as error:
            raise BenchmarkError(f"Redis lost or refused the benchmark job: {error}") from None
        finally:
            await cancel_until_ended([listener])


async def _with_running_namespace(settings: Settings) -> Settings:
    """Return the settings with the namespace of the only worker in this Redis, if there is one.

    REDIS_URL alone is then enough to name the worker.
    """
    async with RedisBus(settings).redis as redis:
        channels: Any = await redis.pubsub_channels(Keys("*").signals)
    # A namespace without "@" comes from CONTAINER_ID, which already names a worker.
    if len(channels) != 1 or "@" not in settings.redis_namespace:
        return settings
    before, after = Keys("*").signals.split("*")
    namespace = channels[0].decode().removeprefix(before).removesuffix(after)
    return replace(settings, redis_namespace=namespace)


async def _next(states: asyncio.Queue[EngineState], timeout_message: str) -> EngineState:
    try:
        return await asyncio.wait_for(states.get(), _SILENCE_S)
    except asyncio.TimeoutError:
        raise BenchmarkError(timeout_message) from None


def _queue_job(
    queue: Queue, new_id: str, state: EngineState, seconds: float | None, metrics: MetricsUse
) -> str:
    """Queue a benchmark and return its job's id, or the id of one that is already running."""
    _check_engine(state)
    if metrics == "required" and state.metrics_problem:
        # The job would fail too, but only after the worker had stopped serving its clients.
        raise BenchmarkError(f"{state.metrics_problem}. {NO_METRICS_ADVICE}")
    if state.benchmark and not state.benchmark.ended:
        return state.benchmark.job_id
    return enqueue(queue, new_id, seconds=seconds, metrics=metrics)


def _check_engine(state: EngineState) -> None:
    if state.error and not state.measurable:
        raise BenchmarkError(f"the worker has failed: {state.error}")


async def _follow(
    queue: Queue,
    job_id: str,
    first: EngineState,
    states: asyncio.Queue[EngineState],
    on_stage: Callable[[str], None],
) -> Report:
    last_shown, deadline = "", time.monotonic() + _SILENCE_S
    while True:
        state = await _next(states, f"the bencher has gone silent; {_INTERRUPTED}")
        run = state.benchmark if state.benchmark and state.benchmark.job_id == job_id else None
        if run and run.report:
            return msgspec.json.decode(run.report, type=Report)
        _check_engine(state)
        if run and run.ended:
            raise BenchmarkError(run.error or f"the benchmark was called off; {_INTERRUPTED}")
        if run or job_id in queue.job_ids:
            deadline = time.monotonic() + _SILENCE_S
        if state.started_at != first.started_at or time.monotonic() > deadline:
            raise BenchmarkError(f"the benchmark was interrupted; {_INTERRUPTED}")
        if state.waiting_for not in ("", last_shown):
            on_stage(f"waiting for {(last_shown := state.waiting_for)}")


def _delete_if_queued(queue: Queue, job_id: str) -> None:
    """Delete a job that has not started, so that after Ctrl-C the worker does not stop serving."""
    with contextlib.suppress(*_JOB_ERRORS):
        if job_id in queue.job_ids and (job := queue.fetch_job(job_id)):
            job.delete()

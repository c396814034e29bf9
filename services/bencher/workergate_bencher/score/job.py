"""This short-lived process runs the benchmark, so that the resident bencher stays small.

It answers its parent on a pipe and not through Redis, so that neither an outage nor a full disk can
lose a finished measurement. The bencher then publishes the result for `workergate bench`.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Any, BinaryIO

import msgspec
import uvloop
from rq import SimpleWorker
from rq.serializers import JSONSerializer

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.errors import SetupError
from workergate.profiles.loader import load_profile
from workergate.runtime.logs import configure_logging
from workergate.settings import read_settings
from workergate_bencher.measure.benchmark import MetricsUse, check_engine, run_benchmark
from workergate_bencher.measure.report import Report
from workergate_bencher.measure.steps import BenchmarkError
from workergate_bencher.score.job_queue import enqueue, open_queue
from workergate_bencher.score.messages import Outcome, Stage

log = logging.getLogger(__name__)


class _Parent:
    """This holds the pipe to the bencher, because RQ can pass a job only JSON arguments."""

    pipe: BinaryIO
    answered = False

    @classmethod
    def send(cls, message: Stage | Outcome) -> None:
        cls.answered |= isinstance(message, Outcome)
        cls.pipe.write(msgspec.json.encode(message) + b"\n")
        cls.pipe.flush()


def benchmark(
    seconds: float | None = None,
    metrics: MetricsUse = "optional",
    budgets: int = 1,
    *,
    first: bool = False,
) -> None:
    """Run one benchmark. This is the function that RQ calls."""
    settings = read_settings(os.environ)
    measuring = run_benchmark(
        load_profile(settings),
        settings,
        seconds=seconds,
        metrics=metrics,
        budgets=budgets,
        first=first,
        on_stage=lambda text: _Parent.send(Stage(text)),
    )
    uvloop.run(_run_and_reply(measuring))


def main() -> None:
    """Run the task in the arguments: `first`, `full JOB_ID`, `queued`, `further BUDGETS`, `check`.

    `first` finds a first score. `full` queues a job and runs it, and `queued` runs a job that is
    already in the queue.
    """
    _Parent.pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # A hook may print, which must not reach the pipe.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    settings = read_settings(os.environ)
    configure_logging("bencher", settings.log_level, settings.log_format)
    task_name = sys.argv[1]
    if task_name == "check":
        uvloop.run(_run_and_reply(check_engine(load_profile(settings), settings)))
        return
    if task_name == "first":
        benchmark(first=True)
        return
    if task_name == "further":
        benchmark(budgets=int(sys.argv[2]))
        return
    with contextlib.suppress(*REDIS_ERRORS):
        queue = open_queue(settings)
        if task_name == "full":
            enqueue(queue, sys.argv[2])
        worker = SimpleWorker([queue], connection=queue.connection, serializer=JSONSerializer)
        worker.work(burst=True, max_jobs=1, logging_level="CRITICAL")
    if task_name == "full" and not _Parent.answered:
        log.warning("Redis does not take the benchmark job, so it runs without the queue")
        benchmark()


async def _run_and_reply(work: Coroutine[Any, Any, Report | None]) -> None:
    task = asyncio.create_task(work)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        outcome = Outcome(report=await task)
    except (BenchmarkError, SetupError) as error:
        outcome = Outcome(error=str(error))
    except asyncio.CancelledError:
        outcome = Outcome()
    except Exception as error:
        log.exception("the benchmark crashed")
        outcome = Outcome(error=f"it crashed ({type(error).__name__}); see the worker's log")
    _Parent.send(outcome)

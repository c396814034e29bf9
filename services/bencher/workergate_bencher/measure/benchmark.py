"""This module runs one benchmark of a real engine, with a client and a metrics sampler."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Literal, NoReturn

from msgspec.structs import replace

from workergate.profiles.schema import Profile
from workergate.runtime.sockets import raise_descriptor_limit
from workergate.runtime.threads import in_thread
from workergate.settings import Settings
from workergate_bencher.engine.metrics import MetricsError, read_metrics
from workergate_bencher.engine.probe import list_models
from workergate_bencher.measure.client import engine_client
from workergate_bencher.measure.file_client import file_client
from workergate_bencher.measure.fingerprint import fingerprint
from workergate_bencher.measure.method import MIN_SCALE, Measurement, Plan, Sender
from workergate_bencher.measure.report import Report
from workergate_bencher.measure.search import MAX_CONCURRENCY
from workergate_bencher.measure.steps import BenchmarkError, Readings

MetricsUse = Literal["required", "optional", "off"]
NO_METRICS_ADVICE = "To measure without metrics, add --no-metrics"

_MODEL_NAME_S = 10
_SPARE_DESCRIPTORS = 64
_MAX_SAMPLING_PAUSE_S, _FIRST_SAMPLING_PAUSE_S = 0.25, 0.1
_READINGS_PER_BENCHMARK = 200


async def run_benchmark(
    profile: Profile,
    settings: Settings,
    *,
    seconds: float | None,
    metrics: MetricsUse,
    on_stage: Callable[[str], None],
    budgets: int = 1,
    first: bool = False,
) -> Report:
    """Benchmark the engine, or raise BenchmarkError or SetupError.

    `on_stage` is called with a description of each stage as it begins.
    """
    if profile.score:
        raise BenchmarkError(f"the {profile.name} profile has a fixed score ({profile.score:g})")
    settings = await _with_model_name(profile, settings)
    seconds = seconds or settings.benchmark_budget_s
    sampled = metrics != "off" and profile.metrics is not None
    if sampled and metrics == "required":
        try:
            await in_thread(lambda: read_metrics(profile, settings))
        except MetricsError as error:
            raise BenchmarkError(f"{error}. {NO_METRICS_ADVICE}") from None
    unsampled = "--no-metrics was given" if metrics == "off" else "the profile names no metrics"
    readings = Readings() if sampled else Readings(unsampled)
    longest_pause_s = _FIRST_SAMPLING_PAUSE_S if first else _MAX_SAMPLING_PAUSE_S
    pause_s = min(seconds / _READINGS_PER_BENCHMARK, longest_pause_s)
    async with _sender(profile, settings) as client:
        route = profile.routes[profile.benchmark_route or ""]
        method = route.benchmark
        assert method
        max_concurrency = profile.benchmark_concurrency or MAX_CONCURRENCY
        plan = Plan(
            seconds=seconds,
            budgets=budgets,
            first=first,
            has_deadline=not profile.manifest,  # A hosted file gets all the runs that it asks for.
            sweep=settings.benchmark_mode == "sweep",
            costs=settings.workload_mode == "measured",
            concurrency=method.concurrency,
            runs=method.runs,
            warm_up=method.warm_up,
            repeatable=route.repeatable,
            max_concurrency=min(max_concurrency, _max_connections()),
            slo_ttft_s=settings.slo_ttft_seconds,
        )
        sampler = sampled and asyncio.create_task(_sample(profile, settings, readings, pause_s))
        try:
            report = await Measurement(plan, client, readings, on_stage).run()
        finally:
            if sampler:
                sampler.cancel()
    return replace(
        report,
        fingerprint=fingerprint(profile, settings),
        route=profile.benchmark_route or "",
        measured_at=time.time(),
    )


async def check_engine(profile: Profile, settings: Settings) -> None:
    """Send the shortest request that the profile can make. Raise BenchmarkError if it fails."""
    async with _sender(profile, await _with_model_name(profile, settings)) as client:
        if failure := (await client.send(MIN_SCALE)).failure:
            raise BenchmarkError(failure)


def _sender(profile: Profile, settings: Settings) -> AbstractAsyncContextManager[Sender]:
    return (file_client if profile.manifest else engine_client)(profile, settings)


async def _with_model_name(profile: Profile, settings: Settings) -> Settings:
    if settings.model_name:
        return settings
    models = await in_thread(lambda: list_models(profile, settings, _MODEL_NAME_S))
    return replace(settings, model_name=models[0].id if models else "")


async def _sample(
    profile: Profile, settings: Settings, readings: Readings, pause_s: float
) -> NoReturn:
    while True:
        try:
            reading = await in_thread(lambda: read_metrics(profile, settings))
        except MetricsError as error:
            readings.missing = str(error)
        else:
            readings.taken.append(reading)
        await asyncio.sleep(pause_s)


def _max_connections() -> int:
    return max(raise_descriptor_limit() - _SPARE_DESCRIPTORS, 1)

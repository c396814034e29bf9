"""One benchmark of a real engine: the method, with a client and a metrics sampler around it."""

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
from workergate_bencher.engine.probe import ask_models
from workergate_bencher.measure.client import engine_client
from workergate_bencher.measure.file_client import file_client
from workergate_bencher.measure.fingerprint import fingerprint
from workergate_bencher.measure.method import SMALLEST_SCALE, Measurement, Plan, Sender
from workergate_bencher.measure.report import Report
from workergate_bencher.measure.search import MOST_CONCURRENCY
from workergate_bencher.measure.steps import BenchmarkError, Readings

MetricsUse = Literal["required", "optional", "off"]
NO_METRICS_ADVICE = "To measure without metrics, add --no-metrics"

_MODEL_NAME_S = 10
_SPARE_DESCRIPTORS = 64
_LONGEST_SAMPLING_PAUSE_S = 0.25
_READINGS_A_BENCHMARK = 200


async def run_benchmark(
    profile: Profile,
    settings: Settings,
    *,
    seconds: float | None,
    metrics: MetricsUse,
    tell: Callable[[str], None],
    budgets: int = 1,
) -> Report:
    """Raises BenchmarkError or SetupError. `tell` is given each stage as it begins."""
    if profile.score:
        raise BenchmarkError(f"the {profile.name} profile has a fixed score ({profile.score:g})")
    settings = await _with_model_name(profile, settings)
    seconds = seconds or settings.benchmark_seconds
    sampled = metrics != "off" and profile.metrics is not None
    if sampled and metrics == "required":
        try:
            await in_thread(lambda: read_metrics(profile, settings))
        except MetricsError as error:
            raise BenchmarkError(f"{error}. {NO_METRICS_ADVICE}") from None
    unsampled = "--no-metrics was given" if metrics == "off" else "the profile names no metrics"
    readings = Readings() if sampled else Readings(unsampled)
    pause_s = min(seconds / _READINGS_A_BENCHMARK, _LONGEST_SAMPLING_PAUSE_S)
    async with _sender(profile, settings) as client:
        method = profile.routes[profile.benchmark_route or ""].benchmark
        assert method
        most = profile.benchmark_concurrency or MOST_CONCURRENCY
        plan = Plan(
            seconds=seconds,
            budgets=budgets,
            hurries=not profile.manifest,  # a hosted file gets all the runs that it asks for
            sweep=settings.benchmark_mode == "sweep",
            costs=settings.workload_mode == "measured",
            concurrency=method.concurrency,
            runs=method.runs,
            warm_up=method.warm_up,
            max_concurrency=min(most, _most_connections()),
            slo_ttft_s=settings.slo_ttft_seconds,
        )
        sampler = sampled and asyncio.create_task(_sample(profile, settings, readings, pause_s))
        try:
            report = await Measurement(plan, client, readings, tell).run()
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
    """The shortest request that the profile can make. Raises BenchmarkError if it fails."""
    async with _sender(profile, await _with_model_name(profile, settings)) as client:
        if failure := (await client.send(SMALLEST_SCALE)).failure:
            raise BenchmarkError(failure)


def _sender(profile: Profile, settings: Settings) -> AbstractAsyncContextManager[Sender]:
    return (file_client if profile.manifest else engine_client)(profile, settings)


async def _with_model_name(profile: Profile, settings: Settings) -> Settings:
    if settings.model_name:
        return settings
    models = await in_thread(lambda: ask_models(profile, settings, _MODEL_NAME_S))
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


def _most_connections() -> int:
    return max(raise_descriptor_limit() - _SPARE_DESCRIPTORS, 1)

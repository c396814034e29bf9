"""This module runs `workergate bench`: it picks the target, shows progress and saves results."""

import asyncio
import importlib.util
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import click
import msgspec
import uvloop
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from workergate.errors import SetupError
from workergate.profiles.loader import load_profile
from workergate.runtime.logs import printable
from workergate.settings import Settings, read_settings, read_variable
from workergate.settings import variables as var
from workergate_bencher.engine.probe import probe_engine
from workergate_bencher.measure.benchmark import MetricsUse, run_benchmark
from workergate_bencher.measure.report import Report
from workergate_bencher.measure.steps import BenchmarkError
from workergate_cli.benching.table import print_report
from workergate_cli.benching.worker import NoWorkerError, benchmark_worker
from workergate_cli.loadtest.output import check_writable, write_new
from workergate_cli.profile_option import profile_variables

_PROBE_TIMEOUT_S = 10


def run_bench(
    environ: Mapping[str, str],
    url: str | None,
    profile: str | None,
    seconds: float | None,
    metrics: MetricsUse,
    output: Path,
) -> None:
    engine_url = read_variable({"URL": url or ""}, "URL", var.url)
    chosen = {"MODEL_SERVER_URL": engine_url} if engine_url else {}
    settings = read_settings({**environ, **profile_variables(profile), **chosen})
    check_writable(output)
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        line = progress.add_task("starting")

        def on_stage(stage: str) -> None:
            progress.update(line, description=printable(stage))
            if not console.is_terminal:
                console.print(printable(stage))

        try:
            report, applied = uvloop.run(
                _measure(settings, bool(engine_url), seconds, metrics, on_stage)
            )
        except BenchmarkError as error:
            raise click.ClickException(printable(str(error))) from None
    print_report(report, applied=applied)
    _write_files(report, output)


async def _measure(
    settings: Settings,
    engine_only: bool,
    seconds: float | None,
    metrics: MetricsUse,
    on_stage: Callable[[str], None],
) -> tuple[Report, bool]:
    """Run the benchmark. Return its report, and whether a running worker has applied it."""
    if not engine_only:
        try:
            return await benchmark_worker(settings, seconds, metrics, on_stage), True
        except NoWorkerError as error:
            if not settings.model_server_url:
                raise SetupError(
                    f"{error}. Give this command an engine's URL, or the worker's STATE_DIR or "
                    "REDIS_URL (under Compose: docker compose exec bencher workergate bench)"
                ) from None
            on_stage(f"no worker is running, so measuring {settings.model_server_url} itself")
    profile = load_profile(settings)
    probe = await asyncio.to_thread(probe_engine, profile, settings, _PROBE_TIMEOUT_S)
    if probe.detail:
        raise BenchmarkError(f"the engine is not ready: {probe.detail}")
    report = await run_benchmark(
        profile, settings, seconds=seconds, metrics=metrics, on_stage=on_stage
    )
    return report, False


def _write_files(report: Report, output: Path) -> None:
    name = time.strftime("bench-%Y%m%d-%H%M%S.json", time.gmtime(report.measured_at))
    json_path = write_new(output / name, msgspec.json.format(msgspec.json.encode(report)))
    click.echo(f"\nResults: {json_path}")
    if importlib.util.find_spec("matplotlib") is None:
        click.echo("For a chart too, install the extra `charts` first: pip install matplotlib")
        return
    from workergate_cli.benching.chart import draw

    click.echo(f"Chart: {write_new(json_path.with_suffix('.png'), draw(report))}")

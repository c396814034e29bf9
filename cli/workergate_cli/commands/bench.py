"""`workergate bench` measures an engine. The work is in `benching/`."""

import os
from pathlib import Path

import click

from workergate_cli.commands.options import POSITIVE

_EXAMPLES = """\b
Examples:
  workergate bench                       # the running worker, which takes the new score
  docker compose exec bencher workergate bench --output /tmp
  workergate bench http://127.0.0.1:8000 --profile llama
  SLO_TTFT_SECONDS=2 MODEL_NAME=my-model workergate bench http://127.0.0.1:8000 \\
    --profile vllm --seconds 300
"""


@click.command(epilog=_EXAMPLES)
@click.argument("url", required=False)
@click.option(
    "--profile",
    metavar="NAME|FILE",
    help="The profile of the engine at URL.  [default: BACKEND or ENGINE_PROFILE]",
)
@click.option("--seconds", type=POSITIVE, help="The time budget.  [default: BENCHMARK_SECONDS]")
@click.option(
    "--no-metrics", is_flag=True, help="Measure even if the engine's metrics are unreadable."
)
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    default=".",
    show_default=True,
    help="The folder for the JSON and the chart.",
)
def bench(
    *, url: str | None, profile: str | None, seconds: float | None, no_metrics: bool, output: Path
) -> None:
    """Measure an engine's capacity, and suggest admission settings.

    With URL, it measures that engine and changes nothing. Without, it asks the running worker,
    which finishes its requests, answers 503 while it measures, and then reports the new score.
    If no worker is running, MODEL_SERVER_URL stands in for URL.
    """
    from workergate_cli.benching.command import run_bench

    run_bench(os.environ, url, profile, seconds, "off" if no_metrics else "required", output)

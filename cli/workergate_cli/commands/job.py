"""`workergate job` submits, follows and manages jobs through the router's gateway."""

import os
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import click

from workergate.jobs.durations import parse_duration
from workergate.settings import read_router_settings
from workergate_cli.commands.options import ROUTE

_EXAMPLES = """\b
Examples:
  workergate job run /generate/sync workflow.json --output reply.json
  echo '{"prompt": "Hello", "max_tokens": 500}' | workergate job run /v1/completions -
  job=$(workergate job run --detach /generate/sync workflow.json)
  workergate job follow "$job"
  workergate job list --state failed
"""
_OUTPUT = click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Save the result here.  [default: print it]",
)


@click.group(epilog=_EXAMPLES)
def job() -> None:
    """Run a request as a job, which goes on if you leave."""


@job.command()
@click.argument("route", type=ROUTE)
@click.argument("payload", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@click.option("--key", help="A second run with the same key gets the first one's job.")
@click.option(
    "--attempts",
    type=click.IntRange(1),
    help="How often it may be started.  [default: 3 on a repeatable route, otherwise 1]",
)
@click.option(
    "--deadline",
    type=parse_duration,
    metavar="TIME",
    help="Give it up if it still waits after this time, such as 90s, 15m or 2h.  [default: 24h]",
)
@click.option("--detach", is_flag=True, help="Print the job's name and leave.")
@_OUTPUT
def run(
    route: str,
    payload: Path,
    key: str | None,
    attempts: int | None,
    deadline: float | None,
    detach: bool,
    output: Path | None,
) -> None:
    """Submit the JSON in the file PAYLOAD (- reads it in), show progress, and fetch the result."""
    from workergate_cli.clients.jobs import read_payload, run_job

    if detach and output:
        raise click.UsageError("--detach fetches nothing; give --output to `workergate job follow`")
    job_request: dict[str, Any] = {"route": route, "payload": read_payload(payload), "key": key}
    job_request |= {"attempts": attempts, "deadline_seconds": deadline}
    run_async(run_job(read_router_settings(os.environ), job_request, output, detach=detach))


@job.command()
@click.argument("name")
@_OUTPUT
def follow(name: str, output: Path | None) -> None:
    """Show the progress of the job that `run` named, and fetch its result."""
    from workergate_cli.clients.jobs import follow_job

    run_async(follow_job(read_router_settings(os.environ), name, output))


@job.command()
@click.argument("name")
def cancel(name: str) -> None:
    """Stop the job that `run` named."""
    from workergate_cli.clients.jobs import cancel_job

    run_async(cancel_job(read_router_settings(os.environ), name))


@job.command("list")
@click.option(
    "--state",
    type=click.Choice(["queued", "running", "succeeded", "failed", "cancelled"], False),
    help="List only the jobs in this state.",
)
@click.option(
    "-n", "--limit", type=click.IntRange(1), default=20, show_default=True, help="List so many."
)
@click.option("--json", "as_json", is_flag=True, help="Print each job as a line of JSON.")
def list_(state: str | None, limit: int, as_json: bool) -> None:
    """List your team's jobs, the newest first."""
    from workergate_cli.clients.jobs import list_jobs

    run_async(list_jobs(read_router_settings(os.environ), state, limit, as_json=as_json))


@job.command()
@click.argument("name")
def delete(name: str) -> None:
    """Remove a job and its result. One that has not ended is cancelled first."""
    from workergate_cli.clients.jobs import delete_job

    run_async(delete_job(read_router_settings(os.environ), name))


def run_async(work: Coroutine[Any, Any, None]) -> None:
    import asyncio

    asyncio.run(work)

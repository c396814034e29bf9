"""`workergate job` submits, follows and cancels jobs through the router's gateway."""

import os
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import click

from workergate.settings import read_router_settings
from workergate_cli.commands.options import ROUTE

_EXAMPLES = """\b
Examples:
  workergate job run /generate/sync workflow.json --output reply.json
  echo '{"prompt": "Hello", "max_tokens": 500}' | workergate job run /v1/completions -
  job=$(workergate job run --detach /generate/sync workflow.json)
  workergate job follow "$job"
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
@click.option("--detach", is_flag=True, help="Print the job's name and leave.")
@_OUTPUT
def run(route: str, payload: Path, key: str | None, detach: bool, output: Path | None) -> None:
    """Submit the JSON in the file PAYLOAD (- reads it in), show progress, and fetch the result."""
    from workergate_cli.clients.jobs import read_payload, run_job

    if detach and output:
        raise click.UsageError("--detach fetches nothing; give --output to `workergate job follow`")
    job_request = {"route": route, "payload": read_payload(payload), "key": key}
    _run(run_job(read_router_settings(os.environ), job_request, output, detach=detach))


@job.command()
@click.argument("name")
@_OUTPUT
def follow(name: str, output: Path | None) -> None:
    """Show the progress of the job that `run` named, and fetch its result."""
    from workergate_cli.clients.jobs import follow_job

    _run(follow_job(read_router_settings(os.environ), name, output))


@job.command()
@click.argument("name")
def cancel(name: str) -> None:
    """Stop the job that `run` named."""
    from workergate_cli.clients.jobs import cancel_job

    _run(cancel_job(read_router_settings(os.environ), name))


def _run(work: Coroutine[Any, Any, None]) -> None:
    import asyncio

    asyncio.run(work)

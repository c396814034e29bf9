"""`workergate doctor` runs the checks in `diagnosis/` and prints what they find."""

import os

import click

from workergate.runtime.logs import printable
from workergate_cli.clients.container import hand_over_to_container

_EXAMPLES = """\b
Examples:
  BACKEND=vllm MODEL_SERVER_URL=http://127.0.0.1:8000 workergate doctor
  docker compose exec bencher workergate doctor
"""
_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


@click.command(epilog=_EXAMPLES)
def doctor() -> None:
    """Check settings, profile, engine, log, metrics, Redis and control plane.

    Run it where the worker runs, with the same settings, before or after the start. It sends no
    report and starts no job. Exits with 1 if a check fails.
    """
    hand_over_to_container("doctor")  # `make up` publishes no engine or Redis

    from workergate_cli.diagnosis.checks import Grade, run_checks

    failed = False
    for subject, finding in run_checks(os.environ):
        grade = click.style(f"{finding.grade.value:5}", fg=_COLOURS[finding.grade.value])
        click.echo(f"{grade} {subject:14} {printable(finding.text)}")
        failed |= finding.grade is Grade.FAIL
    raise SystemExit(int(failed))

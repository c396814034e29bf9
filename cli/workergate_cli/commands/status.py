"""`workergate status` prints a worker's /status for a terminal."""

import os
import time

import click
import msgspec

from workergate.bus.status import Heartbeat, Status
from workergate.runtime.logs import printable
from workergate.settings import read_settings
from workergate.settings import variables as var
from workergate_cli.clients.status import fetch_complete_status, page_link, status_url

_EXAMPLES = """\b
Examples:
  workergate status
  workergate status --json | jq .load
  until workergate status >/dev/null; do sleep 1; done
"""
_COLOURS = {"ready": "green", "failed": "red", "unavailable": "red"}


@click.command(epilog=_EXAMPLES)
@click.option("--url", type=var.url, metavar="URL", help="[default: from STATUS_PORT]")
@click.option("--json", "as_json", is_flag=True, help="Print /status as it is.")
def status(url: str | None, as_json: bool) -> None:
    """Show a running worker's state, load and services. Exits with 1 unless it is ready."""
    settings = read_settings(os.environ)
    url = url or status_url(settings)
    current, key = fetch_complete_status(url, settings)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(current)))
    else:
        state = click.style(current.state, fg=_COLOURS.get(current.state, "yellow"), bold=True)
        click.echo(f"{'State':13}{state}")
        for name, text in describe(current, time.time()).items():
            if text:
                click.echo(f"{name:13}{printable(text)}")
        if key:
            click.echo(f"{'Page':13}{page_link(url, key)}")
    raise SystemExit(0 if current.ready else 1)


def describe(status: Status, now: float) -> dict[str, str]:
    report, work_s = status.last_report, status.load / status.score if status.score else 0
    oldest = f", the longest for {status.longest_wait_s:.1f} s" if status.waiting else ""
    share, mean, jobs = status.utilisation, status.mean_workload, status.jobs
    return {
        "Waiting for": status.waiting_for,
        "Error": status.error,
        "Warning": status.warning,
        "Address": status.url,
        "Score": f"{status.score:,.1f} a second" if status.score else "none yet",
        "Load": f"{status.load:,.0f} ({work_s:.1f} s of work)",
        "Utilisation": "" if share is None else f"{share:.0%} in the last minute",
        "Workload": "" if mean is None else f"{mean:,.1f} for a request, on average",
        "Tokens": _readings(msgspec.structs.asdict(status.tokens)) if status.tokens else "",
        "Note": status.workload_note,
        "Requests": f"{status.working} open, {status.waiting} waiting{oldest}",
        "Sessions": str(status.sessions or ""),
        "Jobs": f"{jobs.running:,} running, {jobs.queued:,} queued, {jobs.ended:,} ended"
        if jobs
        else "",
        "Deliveries": f"{status.deliveries:,} still owed" if status.deliveries else "",
        "Engine": _readings(msgspec.structs.asdict(status.engine))
        if status.engine
        else "no metrics",
        "Outcomes": _readings({name: n or None for name, n in status.outcomes.items()}),
        "Refusals": _readings(dict(status.refusals)),
        "Backlog": f"{status.backlog:,} ended and not yet reported",
        "Last report": f"{now - report.at:.0f} s ago, to {report.address}" if report else "none",
        "Not reported": status.report_problem,
        "Services": ", ".join(
            f"{name} {_liveness(beat)}" for name, beat in status.services.items()
        ),
    }


def _readings(values: dict[str, float | None]) -> str:
    known = ((name, value) for name, value in values.items() if value is not None)
    return ", ".join(f"{name.replace('_', ' ')} {round(value, 2):,.12g}" for name, value in known)


def _liveness(heartbeat: Heartbeat) -> str:
    if heartbeat.silent_s is None:
        return "NEVER HEARD"
    return "alive" if heartbeat.alive else f"SILENT for {heartbeat.silent_s:.0f} s"

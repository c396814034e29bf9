"""`workergate status` prints a worker's /status and its router's /fleet for a terminal."""

import os
import sys
import time
from typing import NoReturn

import click
import msgspec

from workergate.bus.status import Heartbeat, Status
from workergate.errors import SetupError
from workergate.runtime.logs import printable
from workergate.settings import RouterSettings, read_settings
from workergate.settings import variables as var
from workergate.settings.keys import existing_router_api_key
from workergate.vast.fleet_status import FleetStatus
from workergate_cli.clients.status import (
    expects_worker,
    fetch_complete_status,
    page_link,
    status_url,
)

_EXAMPLES = """\b
Examples:
  workergate status
  workergate status --endpoint chat
  workergate status --json | jq .load
  until workergate status >/dev/null; do sleep 1; done
"""
_COLOURS = {"ready": "green", "failed": "red", "unavailable": "red"}


@click.command(epilog=_EXAMPLES)
@click.option("--url", type=var.url, metavar="URL", help="[default: from STATUS_PORT]")
@click.option("--json", "as_json", is_flag=True, help="Print /status, or a lone router's /fleet.")
@click.option("--endpoint", metavar="NAME", help="List the workers of this endpoint on Vast.")
def status(url: str | None, as_json: bool, endpoint: str | None) -> None:
    """Show a running worker's state, load and services. Exits with 1 unless it is ready.

    The fleet of its own router follows. Where only a router runs, this shows the fleet alone, and
    exits with 1 unless one of its workers is ready, or it has endpoints on Vast and no problem.
    """
    if endpoint is not None:
        _show_endpoint(endpoint.strip(), as_json)
    settings = read_settings(os.environ)
    router = None if url else settings.bundled_router
    url = url or status_url(settings)
    try:
        current, key = fetch_complete_status(url, settings)
    except SetupError as no_worker:
        _show_fleet_alone(router, no_worker, expects_worker(settings), as_json)
    if as_json:
        _print_json(current)
    else:
        _print_worker(current, key and page_link(url, key))
        try:
            if router and (fleet := _fetch_fleet(router)):
                click.echo(f"\n{_fleet_text(fleet, router)}")
        except SetupError as error:
            click.echo(f"\n{'Fleet':13}{printable(str(error))}")
    raise SystemExit(0 if current.ready else 1)


def _show_endpoint(name: str, as_json: bool) -> NoReturn:
    from workergate_cli.deploy.api import with_vast
    from workergate_cli.deploy.status import fetch_endpoint_status

    current = with_vast(lambda vast: fetch_endpoint_status(vast, name))
    if as_json:
        _print_json(current)
    else:
        click.echo(current.describe())
    raise SystemExit(0 if any(worker.state == "ready" for worker in current.workers) else 1)


def _show_fleet_alone(
    router: RouterSettings | None, no_worker: SetupError, has_worker: bool, as_json: bool
) -> NoReturn:
    """Show the fleet. If this machine should have a worker, its silence is still an error."""
    if router is None or (has_worker and as_json):
        raise no_worker
    try:
        fleet = _fetch_fleet(router)
    except SetupError as error:
        raise no_worker if has_worker else SetupError(f"{no_worker}. Router: {error}") from None
    if fleet is None:
        raise no_worker
    if as_json:
        _print_json(fleet)
    else:
        click.echo(_fleet_text(fleet, router))
    if has_worker:
        raise no_worker
    has_ready_worker = any(worker.state == "ready" for worker in fleet.workers)
    raise SystemExit(0 if has_ready_worker or (fleet.endpoints and not fleet.problems) else 1)


def _fetch_fleet(router: RouterSettings) -> FleetStatus | None:
    """Return None if there is no router's key, as on a machine where no router has run."""
    if not existing_router_api_key(router):
        return None
    from workergate_cli.clients.router import fetch_fleet

    return fetch_fleet(router)


def _fleet_text(fleet: FleetStatus, router: RouterSettings) -> str:
    from workergate_cli.teams.fleet import describe_fleet

    # This key opens everything, so it stays out of files and the logs of health checks.
    key = existing_router_api_key(router) if sys.stdout.isatty() else ""
    return describe_fleet(fleet, page_link(router.router_url, key))


def _print_json(value: msgspec.Struct) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def _print_worker(current: Status, link: str) -> None:
    state = click.style(current.state, fg=_COLOURS.get(current.state, "yellow"), bold=True)
    click.echo(f"{'State':13}{state}")
    for name, text in (describe(current, time.time()) | {"Page": link}).items():
        if text:
            click.echo(f"{name:13}{printable(text)}")


def describe(status: Status, now: float) -> dict[str, str]:
    first = " (a first estimate)" if status.score_is_first else ""
    report, work_s = status.last_report, status.load / status.score if status.score else 0
    oldest = f", the longest for {status.longest_wait_s:.1f} s" if status.waiting else ""
    share, mean, jobs = status.utilisation, status.mean_workload, status.jobs
    return {
        "Waiting for": status.waiting_for,
        "Error": status.error,
        "Warning": status.warning,
        "Address": status.url,
        "Version": status.version,
        "Score": f"{status.score:,.1f} a second{first}" if status.score else "none yet",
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

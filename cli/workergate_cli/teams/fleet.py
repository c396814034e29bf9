"""This module renders the router's GET /fleet for a terminal."""

from workergate.runtime.logs import printable
from workergate.vast.fleet_status import (
    EndpointState,
    FleetStatus,
    JobTotals,
    ModelState,
    TeamState,
    WorkerState,
)
from workergate_cli.teams.table import table

_WORKERS = ("Worker", "State", "Model", "Open", "Load", "Score", "Address")
_MODELS = ("Model", "Ready workers", "Waiting", "Longest wait")
_ENDPOINTS = ("Endpoint on Vast", "Model", "Running", "Waiting", "Status")
_TEAMS = ("Team", "Share", "Running", "Waiting", "Limits")


def describe_fleet(fleet: FleetStatus, link: str) -> str:
    ready = sum(worker.state == "ready" for worker in fleet.workers)
    workers = f"{ready} of {len(fleet.workers)} workers ready"
    errors = [f"worker {worker.id}: {worker.error}" for worker in fleet.workers if worker.error]
    none = "its workers are on Vast" if fleet.endpoints else "no worker has joined"
    lines = [
        ("Fleet", workers if fleet.workers else none),
        *(("Problem", problem) for problem in (*fleet.problems, *errors)),
        *([("Fleet's jobs", _jobs(fleet.jobs))] if fleet.jobs else []),
        ("Fleet's page", link),
    ]
    tables = (
        (_WORKERS, list(map(_worker, fleet.workers)), range(3, 6)),
        (_MODELS, list(map(_model, fleet.models)), range(1, 4)),
        (_ENDPOINTS, list(map(_endpoint, fleet.endpoints)), range(2, 4)),
        (_TEAMS, list(map(_team, fleet.teams)), range(1, 4)),
    )
    summary = "\n".join(f"{name:13}{printable(text)}" for name, text in lines)
    return "\n\n".join([summary, *(table(*each) for each in tables if each[1])])


def _jobs(jobs: JobTotals) -> str:
    pending = f", {jobs.deliveries:,} deliveries pending" if jobs.deliveries else ""
    if jobs.batches:
        pending += f"; batches in progress: {jobs.batches:,}, with {jobs.batch_lines:,} lines left"
    return f"{jobs.running:,} running, {jobs.queued:,} queued, {jobs.ended:,} ended{pending}"


def _worker(worker: WorkerState) -> tuple[str, ...]:
    slots = "" if worker.concurrency is None else f" of {worker.concurrency:,}"
    return (
        str(worker.id),
        worker.state,
        worker.model or "-",
        f"{worker.open_requests:,}{slots}",
        f"{worker.load:,.0f}",
        f"{worker.score:,.1f}" if worker.score else "-",
        worker.url,
    )


def _model(model: ModelState) -> tuple[str, ...]:
    wait = f"{model.longest_wait_s:.1f} s" if model.waiting else "-"
    return model.name or "-", f"{model.ready_workers:,}", f"{model.waiting:,}", wait


def _endpoint(endpoint: EndpointState) -> tuple[str, ...]:
    counts = f"{endpoint.running:,}", f"{endpoint.waiting:,}"
    return endpoint.name, endpoint.model, *counts, endpoint.status or "-"


def _team(team: TeamState) -> tuple[str, ...]:
    amounts = {
        "requests a minute": team.requests_per_minute,
        "tokens a minute": team.tokens_per_minute,
        "tokens a month": team.tokens_per_month,
    }
    limits = [f"{amount:,} {unit}" for unit, amount in amounts.items() if amount is not None]
    if team.models is not None:
        limits.append(f"only {', '.join(team.models)}" if team.models else "no model")
    counts = f"{team.share:g}", f"{team.running:,}", f"{team.waiting:,}"
    return team.name, *counts, "; ".join(limits) or "none"

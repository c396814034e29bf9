"""The router's GET /fleet answers with this, for the fleet's page and `workergate status`."""

from msgspec import Struct


class WorkerState(Struct, kw_only=True):
    id: int
    url: str
    model: str  # its base model, or "" if it names none
    state: str  # "ready", "unreachable", "loading" or "failed"
    error: str
    score: float
    load: float
    open_requests: int  # from every caller, with its queued jobs
    concurrency: int | None  # requests that its engine can start at once, if that is known


class ModelState(Struct, kw_only=True):
    name: str
    ready_workers: int
    waiting: int  # requests in this router's queue
    longest_wait_s: float


class EndpointState(Struct, kw_only=True):
    """This is a model's endpoint on Vast, as this router sees it."""

    name: str
    model: str
    waiting: int  # requests for which it asks Vast for a ticket
    running: int
    status: str  # Vast's last word if that was not a ticket, and otherwise ""


class TeamState(Struct, kw_only=True):
    name: str
    share: float
    # Each limit is None if the team does not have it.
    requests_per_minute: int | None
    tokens_per_minute: int | None
    tokens_per_month: int | None
    models: list[str] | None
    waiting: int  # requests in this router's queue
    running: int  # requests that this router has at a worker
    queued_jobs: int = 0  # these two count the jobs of all routers
    running_jobs: int = 0
    # These two are totals since this router started, so their growth is the team's present use.
    requests: int
    engine_seconds: float


class JobTotals(Struct, kw_only=True):
    queued: int
    running: int
    ended: int  # those that have not expired
    stored_bytes: int
    deliveries: int  # uploads and webhooks that are still pending
    batches: int = 0  # those in progress
    batch_lines: int = 0  # that they have left


class FleetStatus(Struct, kw_only=True):
    workers: list[WorkerState]
    models: list[ModelState]
    endpoints: list[EndpointState] = []
    teams: list[TeamState]
    jobs: JobTotals | None = None  # None if the fleet holds none
    problems: list[str]  # such as a mistake in teams.yaml, or a Redis that does not answer

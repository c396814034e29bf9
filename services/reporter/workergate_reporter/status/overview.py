"""These pure functions build the operator's view of the worker from the reporter's state."""

from workergate.bus.events import Kind
from workergate.bus.signals import Limits, Phase, ProxyState
from workergate.bus.status import Heartbeat, Report, Status
from workergate_reporter.accounting.ledger import Ledger
from workergate_reporter.reports.liveness import Liveness
from workergate_reporter.status.stats import Stats

_ALIVE_S = 3.5  # Each service sends a signal every second.
_OLD_SCORE = (
    "the stored score does not say what requests cost, so they count for what they ask for; "
    "run `workergate bench` to measure again"
)


def build_status(
    *,
    url: str,
    version: str,
    wanted_mode: str,
    liveness: Liveness,
    ledger: Ledger,
    undeleted: int,
    dead_letter_count: int,
    dead_letters_key: str,
    stats: Stats,
    last_report: Report | None,
    report_problem: str,
    now: float,
) -> Status:
    """Build the body of GET /status. `now` must come from the clock that `liveness` was given."""
    services = {name: _heartbeat(liveness, name, now) for name in ("proxy", "bencher", "redis")}
    state, waiting_for = _state(liveness, services)
    acknowledged = bool(last_report and last_report.max_perf)
    if state == "ready" and not acknowledged:
        waiting_for = "the control plane to acknowledge that it is ready"
    proxy, engine = liveness.proxy or ProxyState(started_at=0), liveness.engine
    unusable = (
        f"{dead_letter_count} items could not be used, "
        f"and are set aside in Redis ({dead_letters_key})"
    )
    warnings = (engine and engine.warning, proxy.warning, dead_letter_count and unusable)
    mode = wanted_mode if not engine or not engine.score or engine.costs else "requested"
    return Status(
        ready=state == "ready" and acknowledged,
        state=state,
        waiting_for=waiting_for,
        error=liveness.readiness.error,
        warning="; ".join(warning for warning in warnings if warning),
        url=url,
        version=version,
        score=proxy.score or (engine.score if engine else 0),
        load=ledger.load,
        working=sum(entry.kind is not Kind.SESSION for entry in ledger.open.values()),
        sessions=sum(entry.kind is Kind.SESSION for entry in ledger.open.values()),
        waiting=proxy.waiting,
        longest_wait_s=proxy.longest_wait_s,
        backlog=undeleted + proxy.held_requests,
        last_report=last_report,
        report_problem=report_problem,
        services=services | {"reporter": Heartbeat(alive=True, silent_s=0)},
        engine=liveness.engine_metrics if _heartbeat(liveness, "metrics", now).alive else None,
        limits=engine.limits if engine else Limits(),
        curve=engine.curve if engine else (),
        outcomes=stats.outcomes,
        refusals=proxy.refusals,
        set_aside=dead_letter_count,
        workload_mode=mode,
        workload_note=_OLD_SCORE if engine and engine.score and mode != wanted_mode else "",
        measured_score=engine.costs.first_score if engine and engine.costs else None,
        score_is_first=bool(engine and engine.score_is_first),
        utilisation=stats.utilisation,
        mean_workload=stats.mean_workload,
        tokens=stats.tokens,
        estimated_tokens=stats.estimated_tokens,
        jobs=proxy.jobs,
        deliveries=proxy.deliveries,
        has_tokens=_has_tokens(liveness, stats),
    )


def _has_tokens(liveness: Liveness, stats: Stats) -> bool:
    if liveness.offer is None or (stats.tokens and stats.tokens.answer):
        return True
    return any(route.prompt for route in liveness.offer.routes)


def _heartbeat(liveness: Liveness, name: str, now: float) -> Heartbeat:
    if name not in liveness.last_seen_at:
        return Heartbeat(alive=False, silent_s=None)
    silent_s = now - liveness.last_seen_at[name]
    return Heartbeat(alive=silent_s < _ALIVE_S, silent_s=round(silent_s, 1))


def _state(liveness: Liveness, services: dict[str, Heartbeat]) -> tuple[str, str]:
    proxy, engine = liveness.proxy, liveness.engine
    if liveness.readiness.score:
        return "ready", ""
    if proxy and proxy.draining:
        return "draining", proxy.waiting_for
    if engine and engine.phase is not Phase.READY:
        return engine.phase.value, engine.waiting_for
    absent = "the proxy" if services["redis"].alive else "Redis"
    waiting_for = proxy.waiting_for if proxy else absent
    if liveness.readiness.error:
        return "failed", waiting_for
    return "unavailable" if engine else "loading", waiting_for

"""The worker's status for an operator, put together from all that the reporter knows. Pure."""

from workergate.bus.events import Kind
from workergate.bus.signals import Limits, Phase, ProxyState
from workergate.bus.status import Heartbeat, Report, Status
from workergate_reporter.accounting.ledger import Ledger
from workergate_reporter.reports.presence import Presence
from workergate_reporter.status.stats import Stats

_ALIVE_S = 3.5  # each is heard every second
_OLD_SCORE = (
    "the stored score does not say what requests cost, so they count for what they ask for; "
    "run `workergate bench` to measure again"
)


def overview(
    *,
    url: str,
    wanted_mode: str,
    presence: Presence,
    ledger: Ledger,
    undeleted: int,
    set_aside: int,
    set_aside_key: str,
    stats: Stats,
    deliveries: int,
    last_report: Report | None,
    report_problem: str,
    now: float,
) -> Status:
    """`now` is on the clock that `presence` was given."""
    services = {name: _heartbeat(presence, name, now) for name in ("proxy", "bencher", "redis")}
    state, waiting_for = _state(presence, services)
    acknowledged = bool(last_report and last_report.max_perf)
    if state == "ready" and not acknowledged:
        waiting_for = "the control plane to acknowledge that it is ready"
    proxy, engine = presence.proxy or ProxyState(started_at=0), presence.engine
    unusable = f"{set_aside} items could not be used, and are set aside in Redis ({set_aside_key})"
    warnings = (engine and engine.warning, proxy.warning, set_aside and unusable)
    mode = wanted_mode if not engine or not engine.score or engine.costs else "requested"
    return Status(
        ready=state == "ready" and acknowledged,
        state=state,
        waiting_for=waiting_for,
        error=presence.verdict.error,
        warning="; ".join(warning for warning in warnings if warning),
        url=url,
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
        engine=presence.engine_metrics if _heartbeat(presence, "metrics", now).alive else None,
        limits=engine.limits if engine else Limits(),
        curve=engine.curve if engine else (),
        outcomes=stats.outcomes,
        refusals=proxy.refusals,
        set_aside=set_aside,
        workload_mode=mode,
        workload_note=_OLD_SCORE if engine and engine.score and mode != wanted_mode else "",
        measured_score=engine.costs.first_score if engine and engine.costs else None,
        utilisation=stats.utilisation,
        mean_workload=stats.mean_workload,
        tokens=stats.tokens,
        estimated_tokens=stats.estimated_tokens,
        jobs=proxy.jobs,
        deliveries=deliveries,
        has_tokens=_has_tokens(presence, stats),
    )


def _has_tokens(presence: Presence, stats: Stats) -> bool:
    if presence.offer is None or (stats.tokens and stats.tokens.answer):
        return True
    return any(route.prompt for route in presence.offer.routes)


def _heartbeat(presence: Presence, name: str, now: float) -> Heartbeat:
    if name not in presence.heard_at:
        return Heartbeat(alive=False, silent_s=None)
    silent_s = now - presence.heard_at[name]
    return Heartbeat(alive=silent_s < _ALIVE_S, silent_s=round(silent_s, 1))


def _state(presence: Presence, services: dict[str, Heartbeat]) -> tuple[str, str]:
    proxy, engine = presence.proxy, presence.engine
    if presence.verdict.score:
        return "ready", ""
    if proxy and proxy.draining:
        return "draining", proxy.waiting_for
    if engine and engine.phase is not Phase.READY:
        return engine.phase.value, engine.waiting_for
    absent = "the proxy" if services["redis"].alive else "Redis"
    waiting_for = proxy.waiting_for if proxy else absent
    if presence.verdict.error:
        return "failed", waiting_for
    return "unavailable" if engine else "loading", waiting_for

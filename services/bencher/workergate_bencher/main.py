"""The bencher's entry point starts the tasks that watch, publish and benchmark the engine."""

from workergate.bus.redis_bus import RedisBus
from workergate.bus.signals import Costs
from workergate.profiles.loader import load_profile
from workergate.profiles.schema import Profile
from workergate.runtime.service import run_until_first_ends, stop_requested
from workergate.settings import Settings
from workergate_bencher.measure.report import Report
from workergate_bencher.runner import Runner
from workergate_bencher.score.files import load_report
from workergate_bencher.state import State
from workergate_bencher.watchers import Watchers


async def serve(settings: Settings) -> None:
    await run_until_first_ends(stop_requested().wait(), _run(settings))


def _given_report(score: float, profile: Profile, settings: Settings) -> Report:
    costs = Costs(score=score, saturating=profile.benchmark_concurrency or 1)
    return Report(score=score, costs=costs if settings.workload_mode == "measured" else None)


async def _run(settings: Settings) -> None:
    profile = load_profile(settings)
    if profile.score:
        report: Report | None = _given_report(profile.score, profile, settings)
    else:  # A hosted file has no route to measure until it has called `run`.
        report = load_report(profile, settings) if profile.benchmark_route else None
    state = State(settings, profile, report)
    watchers = Watchers(state)
    bus = RedisBus(settings)
    runner = Runner(state, bus)
    await watchers.initialize()
    await run_until_first_ends(
        state.publish_forever(bus),
        bus.listen(state.on_signal),
        watchers.watch_health(),
        watchers.watch_log(),
        watchers.watch_file(),
        watchers.watch_metrics(bus),
        watchers.restart_when_due(),
        runner.run_forever(),
        runner.share_forever(),
    )

"""This module turns the manifest of a hosted worker.py into a profile."""

from workergate.profiles.manifest import FileBenchmark, FileRoute, Manifest
from workergate.profiles.schema import Benchmark, Health, LogMarkers, Profile, Route


def profile_of(manifest: Manifest | None) -> Profile:
    """Return a hosted file's profile, which has no routes until the file has called `run`."""
    if manifest is None:
        return Profile(name="the worker's file")
    return Profile(
        name=manifest.name,
        manifest=manifest,
        engine_url=manifest.engine_url,
        model_log=manifest.model_log,
        max_sessions=manifest.max_sessions,
        health=Health(route=manifest.health, needs_ready_line=True),
        log=LogMarkers(ready=manifest.on_load, fatal=manifest.on_error, info=manifest.on_info),
        routes={
            route.path: _route(route, manifest.benchmark)
            for route in manifest.routes
            if route.kind != "open"
        },
        benchmark_route=manifest.benchmark.route,
    )


def _route(route: FileRoute, method: FileBenchmark) -> Route:
    # The payload is empty, because the hosted file makes its own.
    benchmark = Benchmark(
        payload={}, concurrency=method.concurrency, runs=method.runs, warm_up=method.warm_up
    )
    return Route(
        parallel=route.parallel,
        max_queue_time=route.max_queue_time,
        benchmark=benchmark if route.path == method.route else None,
    )

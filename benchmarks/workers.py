"""A worker beside Vast's PyWorker and a bare nginx. They take turns at each load."""

import asyncio
import subprocess
import tempfile
from pathlib import Path

from benchmarks import loads
from benchmarks.engine import WritingEngine
from benchmarks.figures import Figures, Measure
from benchmarks.subjects import INSTANT_ENGINE, PYWORKER, all_of, not_started, running, start
from tests.support.engine import READY_LINE
from tests.support.nginx import nginx
from tests.support.waiting import until

WORKERS = ("workergate", PYWORKER, "nginx")
REQUEST = Measure("CPU per small request, 64 connections", "µs")
LATENCY = Measure("Added latency, median", "µs")
CHUNK = Measure("CPU per stream chunk, 100 streams", "µs")
LARGE_REQUEST = Measure("CPU per 20 MB request", "ms")
MEMORY = Measure("Memory at rest", "MB")
LISTENING = Measure("Time from start to listening", "s")
SERVING = Measure("Time from a ready engine to serving, with no stored score", "s")
_ENGINE_LOADS_S = 2


async def compare_workers(names, rounds):
    figures = Figures("Worker")
    async with nginx(INSTANT_ENGINE) as engine, all_of(running, names, engine) as subjects:
        for name, it in [*subjects.items()] * rounds:
            figures.add(REQUEST, name, 1e6 * await loads.small_requests(it, seconds=3))
            figures.add(LATENCY, name, 1e6 * await loads.added_latency_s(it, engine.url))
    async with WritingEngine() as engine, all_of(running, names, engine) as subjects:
        for name, it in [*subjects.items()] * rounds:
            figures.add(CHUNK, name, 1e6 * await loads.stream_chunks(it, engine, 100, 150, 3))
            figures.add(LARGE_REQUEST, name, 1e3 * await loads.large_requests(it, engine, 20, 5))
    return figures


async def compare_starts(names, rounds):
    """Each runs alone here, so that no other delays its start."""
    figures, names = Figures("Start"), [name for name in names if name != "nginx"]
    async with nginx(INSTANT_ENGINE) as engine:
        for name in names * (2 * rounds + 1):
            async with running(name, engine) as it:
                await asyncio.sleep(0.5)
                figures.add(MEMORY, name, it.memory_mb())
                figures.add(LISTENING, name, it.listening_after_s)
    # The engine's pace sets this time, so once is enough, and each can have its engine at once.
    times_s = await asyncio.gather(*map(_new_worker_serves_after_s, names))
    for name, seconds in zip(names, times_s, strict=True):
        figures.add(SERVING, name, seconds)
    return figures


async def _new_worker_serves_after_s(name):
    """The engine has 64 slots, and writes 67 tokens a second in each."""
    async with (
        WritingEngine(slots=64, token_s=0.015) as engine,
        not_started(engine, score=None) as worker,
    ):
        engine.healthy = False
        await start(name, worker)
        await asyncio.sleep(_ENGINE_LOADS_S)
        engine.healthy = True
        worker.log(READY_LINE)
        await until(worker.control_plane.is_ready, 180)
        # The PyWorker may hold this report back for up to 10 s, which is not counted.
        seconds = max(each["loadtime"] for each in worker.control_plane.statuses) - _ENGINE_LOADS_S
        if (status := await worker.call(model=engine.model)) != 200:
            raise RuntimeError(f"{name} has reported that it is ready, but answers {status}")
        return seconds


async def compare_details(names, rounds):
    figures = Figures("Worker")
    for name in [*names] * rounds:
        for group in (_idle_and_crowded, _other_ways_in):
            async for measure, unit, value in group(name):
                figures.add(Measure(measure, unit), name, value)
    return figures


async def _idle_and_crowded(name):
    async with nginx(INSTANT_ENGINE) as engine, running(name, engine) as it:
        await asyncio.sleep(1)
        yield "CPU at rest, of one core", "%", 100 * await loads.idle_cpu_share(it)
        cost = await loads.small_requests(it, 640)
        yield "CPU per small request, 640 connections", "µs", 1e6 * cost
    async with WritingEngine() as engine, running(name, engine) as it:
        cost = await loads.stream_chunks(it, engine, streams=1000, chunks=30, seconds=6)
        yield "CPU per stream chunk, 1,000 streams", "µs", 1e6 * cost


async def _other_ways_in(name):
    if name != "workergate":
        return
    async with nginx(INSTANT_ENGINE) as engine:
        async with running(name, engine) as it:
            cost = await loads.fully_signed_requests(it)
            yield "CPU per small request with a single-use ticket", "µs", 1e6 * cost
            share = await loads.share_left_by_forgeries(it)
            yield "Valid requests that pass beside forged ones", "%", 100 * share
        with tempfile.TemporaryDirectory() as directory:
            async with running(name, engine, **_self_signed(Path(directory))) as it:
                yield "CPU per small request over TLS", "µs", 1e6 * await loads.small_requests(it)
        async with running(name, engine, **loads.WITH_ROUTER) as it:
            gateway = {"url": it.worker.router_url, "body": loads.PAYLOAD}
            yield "Memory at rest with the router", "MB", it.memory_mb()
            added_s = await loads.added_latency_s(it, engine.url, **gateway)
            yield "Added latency through the gateway", "µs", 1e6 * added_s
            cost = await loads.small_requests(it, **gateway)
            yield "CPU per small request through the gateway", "µs", 1e6 * cost


def _self_signed(directory):
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bench"]
    subprocess.run([*request, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return {"USE_SSL": "true", "TLS_CERT_FILE": certificate, "TLS_KEY_FILE": key}

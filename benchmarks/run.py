"""`make bench`: what workergate costs, beside Vast's worker and a bare nginx, on loopback.

CPU is summed over all of a subject's processes, with tickets checked and accounting on.
"""

import argparse
import asyncio
import collections
import contextlib
import os
import platform
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from redis.asyncio import Redis

from benchmarks import loads, routing
from benchmarks.conversations import compare_conversations
from benchmarks.jobs import measure_jobs
from benchmarks.subjects import INSTANT_ENGINE, PEER, Subject, running
from tests.support.engine import StandInEngine
from tests.support.nginx import nginx
from tests.support.waiting import until
from workergate.runtime.sockets import raise_descriptor_limit

SUBJECTS = ("workergate", "peer", "nginx")


async def main_costs(name):
    async with nginx(INSTANT_ENGINE) as engine, running(name, engine) as subject:
        await asyncio.sleep(1)
        yield "memory at rest, MB", subject.memory_mb()
        yield "CPU at rest, % of a core", 100 * await loads.idle_cpu_share(subject)
        if name != "nginx":
            yield "start to listening, s", subject.listening_after_s
        yield "added latency, median, µs", 1e6 * await loads.added_latency_s(subject, engine.url)
        yield "CPU per request, 64 connections, µs", 1e6 * await loads.small_requests(subject)
        yield "CPU per request, 640 connections, µs", 1e6 * await loads.small_requests(subject, 640)
    async with StandInEngine() as engine, running(name, engine) as subject:
        for streams in (100, 1000):
            cost = await loads.stream_chunks(subject, engine, streams, 30_000 // streams, seconds=6)
            yield f"CPU per stream chunk, {streams} streams, µs", 1e6 * cost
        for megabytes, count in ((2, 100), (20, 20)):
            cost = await loads.large_requests(subject, engine, megabytes, count)
            yield f"CPU per {megabytes} MB request, ms", 1e3 * cost


async def other_ways_in(name):
    if name != "workergate":
        return
    async with nginx(INSTANT_ENGINE) as engine:
        async with running(name, engine) as subject:
            yield (
                "CPU per fully signed request, µs",
                1e6 * await loads.fully_signed_requests(subject),
            )
            share = await loads.share_left_by_forgeries(subject)
            yield "valid requests beside forged ones, %", 100 * share
        with tempfile.TemporaryDirectory() as directory:
            async with running(name, engine, **_self_signed(Path(directory))) as subject:
                yield "CPU per request over TLS, µs", 1e6 * await loads.small_requests(subject)
        async with running(name, engine, REPORT_ADDR=None, ROUTER_API_KEY="bench") as subject:
            gateway = {"url": subject.worker.router_url, "body": loads.PAYLOAD}
            yield "memory at rest with the router, MB", subject.memory_mb()
            added_s = await loads.added_latency_s(subject, engine.url, **gateway)
            yield "added latency through the gateway, µs", 1e6 * added_s
            cost = await loads.small_requests(subject, **gateway)
            yield "CPU per request through the gateway, µs", 1e6 * cost


async def compare_gateway(rounds):
    """In many short turns, because the host's speed changes by more than the ways differ."""
    print(f"{'':26}{'gateway':>12}{'worker':>12}   quartiles of the ratio")
    settings = {"ROUTER_API_KEY": "bench", "REPORT_ADDR": None}
    async with (
        nginx(INSTANT_ENGINE) as engine,
        running("workergate", engine, **settings) as both,
        running("workergate", engine) as alone,
    ):
        load = partial(loads.small_requests, seconds=2)
        gateway = {"url": both.worker.router_url, "body": loads.PAYLOAD}
        pairs = [(await load(both, **gateway), await load(alone)) for _ in range(rounds)]
    _print_pairs("CPU per request, µs", pairs)
    print(f"{'':26}{'1,000':>12}{'10 workers':>12}")
    for measure, choice_s in (
        ("choosing for a call, µs", routing.gateway_choice_s),
        ("choosing for a ticket, µs", routing.ticket_choice_s),
    ):
        _print_pairs(measure, [(choice_s(1000), choice_s(10)) for _ in range(rounds)])


async def router_capacity(rounds):
    """The router's own process, which can use one core."""

    @contextlib.asynccontextmanager
    async def router(engine):
        async with running("workergate", engine, ROUTER_API_KEY="bench", REPORT_ADDR=None) as both:
            yield Subject(both.worker.router_url, both.worker.service("router"), both.worker)

    def show(unit, costs):
        cost = statistics.median(costs)
        spread = f"{1e6 * min(costs):.0f} to {1e6 * max(costs):.0f}"
        print(f"{unit}: {1e6 * cost:.0f} µs ({spread}), so {1 / cost:,.0f} a second", flush=True)

    async with nginx(INSTANT_ENGINE) as engine, router(engine) as it:
        load = partial(loads.small_requests, it, body=loads.PAYLOAD)
        show("a request", [await load() for _ in range(rounds)])
    async with StandInEngine() as engine, router(engine) as it:
        load = partial(loads.stream_chunks, it, engine, streams=1000, chunks=100, seconds=20)
        show("a chunk, with 1,000 streams", [await load() for _ in range(rounds)])
        print(f"memory after that: {it.memory_mb():.0f} MB")


async def compare_hosted(rounds):
    """One worker.py, hosted and as Vast's own worker, in many short turns."""
    hosted = {"WORKER_FILE": PEER[-1], "BACKEND": None}
    load = partial(loads.small_requests, seconds=2)
    for measure, callbacks, other in (
        ("no callbacks, µs", "", "requested"),
        ("parser and calculator, µs", "request_parser workload_calculator", "peer"),
    ):
        print(f"{'CPU per request':26}{'hosted':>12}{other:>12}   quartiles of the ratio")
        async with (
            nginx(INSTANT_ENGINE) as engine,
            running("hosted", engine, CALLBACKS=callbacks, **hosted) as ours,
            running(other, engine, CALLBACKS=callbacks) as theirs,
        ):
            _print_pairs(measure, [(await load(ours), await load(theirs)) for _ in range(rounds)])


def _print_pairs(measure, pairs):
    costs = (1e6 * statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = statistics.quantiles([first / second for first, second in pairs], n=4)
    cells = "".join(f"{cost:12.1f}" for cost in costs) + "".join(f"{r:7.2f}" for r in ratios)
    print(f"{measure:26}{cells}", flush=True)


def _self_signed(directory):
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bench"]
    subprocess.run([*request, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return {"USE_SSL": "true", "TLS_CERT_FILE": certificate, "TLS_KEY_FILE": key}


async def compare_modes(rounds):
    """At the same time on one core, because the host's speed changes by more than they differ."""

    async def side_by_side(measure, engine, load):
        pairs = []
        for order in (1, -1):  # whichever is started first costs a little more
            first, second = (running(name, engine) for name in ("workergate", "requested")[::order])
            async with first as one, second as other:
                for process in (*one.processes(), *other.processes()):
                    process.cpu_affinity(process.cpu_affinity()[:1])
                for _ in range(rounds // 2):
                    pairs.append((await asyncio.gather(load(one), load(other)))[::order])
        _print_pairs(measure, pairs)

    print(f"{'':26}{'measured':>12}{'requested':>12}   quartiles of the ratio")
    async with nginx(INSTANT_ENGINE) as engine:
        await side_by_side("CPU per request, µs", engine, loads.small_requests)
    async with StandInEngine() as engine:
        chunks = partial(loads.stream_chunks, engine=engine, streams=100, chunks=100, seconds=2)
        await side_by_side("CPU per stream chunk, µs", engine, chunks)


async def compare(subjects, rounds):
    figures = collections.defaultdict(lambda: collections.defaultdict(list))
    for number in range(1, rounds + 1):
        for name in subjects:
            print(f"round {number} of {rounds}: {name}", flush=True)
            for group in (main_costs, other_ways_in):
                async for measure, value in group(name):
                    figures[measure][name].append(value)
    print(f"\n{os.cpu_count()} cores, Python {platform.python_version()}, medians of {rounds}")
    print(f"{'':44}" + "".join(f"{name:>12}" for name in subjects))
    for measure, by_subject in figures.items():
        cells = (
            f"{statistics.median(by_subject[n]):.1f}" if n in by_subject else "" for n in subjects
        )
        print(f"{measure:44}" + "".join(f"{cell:>12}" for cell in cells))


async def soak(total):
    """Memory, Redis and its file must not grow with the number of requests served."""
    async with nginx(INSTANT_ENGINE) as engine, running("workergate", engine) as subject:
        worker, sent = subject.worker, 0
        print(f"{'requests':>10}{'deleted':>10}{'memory, MB':>12}{'Redis, MB':>12}{'AOF, MB':>10}")
        async with Redis(unix_socket_path=str(worker.directory / "redis.sock")) as redis:
            while True:
                stored = (await redis.info("memory"))["used_memory"] / 1e6
                on_disk = (await redis.info("persistence"))["aof_current_size"] / 1e6
                counts = f"{sent:10}{worker.control_plane.deleted:10}"
                print(
                    f"{counts}{subject.memory_mb():12.1f}{stored:12.1f}{on_disk:10.1f}", flush=True
                )
                if sent >= total:
                    return
                sent += (
                    await loads.wrk(subject, subject.url, [loads.envelope(subject)], 64, 20)
                ).requests
                await until(lambda sent=sent: worker.control_plane.deleted >= sent)
                await asyncio.sleep(loads.SETTLE_S)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=SUBJECTS, help="measure this one alone")
    parser.add_argument("--soak", action="store_true", help="watch sizes over a million requests")
    parser.add_argument("--modes", action="store_true", help="compare the two WORKLOAD_MODEs")
    parser.add_argument("--gateway", action="store_true", help="compare it with a worker alone")
    parser.add_argument("--router", action="store_true", help="measure what one router carries")
    parser.add_argument("--hosted", action="store_true", help="measure only a hosted worker.py")
    parser.add_argument("--cache", action="store_true", help="time conversations on llama.cpp")
    parser.add_argument("--jobs", action="store_true", help="measure a backlog of 100,000 jobs")
    options = parser.parse_args()
    raise_descriptor_limit()
    subjects = (options.only,) if options.only else SUBJECTS
    if options.modes:
        asyncio.run(compare_modes(4 * options.rounds))
    elif options.gateway:
        asyncio.run(compare_gateway(4 * options.rounds))
    elif options.router:
        asyncio.run(router_capacity(options.rounds))
    elif options.cache:
        asyncio.run(compare_conversations(options.rounds))
    elif options.jobs:
        asyncio.run(measure_jobs())
    elif options.soak:
        asyncio.run(soak(1_000_000))
    else:
        if not options.hosted:
            asyncio.run(compare(subjects, options.rounds))
        if not options.only:
            asyncio.run(compare_hosted(3 * options.rounds))


if __name__ == "__main__":
    main()

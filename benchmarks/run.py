"""`make bench`: what workergate costs beside its peers, on loopback. It draws the README's chart.

CPU is summed over all of a subject's processes, with tickets checked and accounting on.
"""

import argparse
import asyncio
import contextlib
import os
import platform
import statistics
from functools import partial

from redis.asyncio import Redis

from benchmarks import gateways, loads, routing, workers
from benchmarks.chart import Panel, draw
from benchmarks.conversations import compare_conversations
from benchmarks.engine import WritingEngine
from benchmarks.jobs import measure_jobs
from benchmarks.subjects import INSTANT_ENGINE, PEER, PYWORKER, Subject, running
from scripts.cache import CHECKOUT
from tests.support.nginx import nginx
from tests.support.waiting import until
from workergate.runtime.sockets import raise_descriptor_limit

CHART = CHECKOUT / "docs/overhead.svg"


async def compare_with_peers(rounds):
    print(_method(rounds), flush=True)
    worker = _shown(await workers.compare_workers(workers.WORKERS, rounds))
    start = _shown(await workers.compare_starts(workers.WORKERS, rounds))
    gateway = _shown(await gateways.compare_gateways(rounds))
    headlines = (
        ("Worker: CPU per request", worker, workers.REQUEST),
        ("Worker: CPU per stream chunk", worker, workers.CHUNK),
        ("Worker: added latency", worker, workers.LATENCY),
        ("Worker: start to listening", start, workers.LISTENING),
        ("New worker: ready engine to serving", start, workers.SERVING),
        ("Worker: memory at rest", start, workers.MEMORY),
        ("Gateway: CPU per request", gateway, gateways.REQUEST),
        ("Gateway: CPU per stream chunk", gateway, gateways.CHUNK),
        ("Gateway: memory at rest", gateway, gateways.MEMORY),
    )
    panels = [
        Panel(title, measure.unit, {n: v for n, v in of.medians(measure).items() if n != "nginx"})
        for title, of, measure in headlines
    ]
    CHART.write_text(draw(panels, f"Shorter is better. {_method(rounds)}"))
    print(f"\nThe chart is in {CHART.relative_to(CHECKOUT)}.")


async def compare_in_detail(rounds):
    print(_method(rounds), flush=True)
    _shown(await workers.compare_details(workers.WORKERS, rounds))


def _method(rounds):
    return f"{rounds} rounds on {os.cpu_count()} cores, with Python {platform.python_version()}."


def _shown(figures):
    print(f"\n{figures.table()}", flush=True)
    return figures


async def compare_gateway(rounds):
    """In many short turns, because the host's speed changes by more than the ways differ."""
    print(f"{'':26}{'gateway':>12}{'worker':>12}   quartiles of the ratio")
    async with (
        nginx(INSTANT_ENGINE) as engine,
        running("workergate", engine, **loads.WITH_ROUTER) as both,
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
        async with running("workergate", engine, **loads.WITH_ROUTER) as both:
            yield Subject(both.worker.router_url, both.worker.service("router"), both.worker)

    def show(unit, costs):
        cost = statistics.median(costs)
        spread = f"{1e6 * min(costs):.0f} to {1e6 * max(costs):.0f}"
        print(f"{unit}: {1e6 * cost:.0f} µs ({spread}), so {1 / cost:,.0f} a second", flush=True)

    async with nginx(INSTANT_ENGINE) as engine, router(engine) as it:
        load = partial(loads.small_requests, it, body=loads.PAYLOAD)
        show("a request", [await load() for _ in range(rounds)])
    async with WritingEngine() as engine, router(engine) as it:
        load = partial(loads.stream_chunks, it, engine, streams=1000, chunks=100, seconds=20)
        show("a chunk, with 1,000 streams", [await load() for _ in range(rounds)])
        print(f"memory after that: {it.memory_mb():.0f} MB")


async def compare_hosted(rounds):
    """One worker.py, hosted and as Vast's own worker, in many short turns."""
    hosted = {"WORKER_FILE": PEER[-1], "BACKEND": None}
    load = partial(loads.small_requests, seconds=2)
    for measure, callbacks, other in (
        ("no callbacks, µs", "", "requested"),
        ("parser and calculator, µs", "request_parser workload_calculator", PYWORKER),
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
    async with WritingEngine() as engine:
        chunks = partial(loads.stream_chunks, engine=engine, streams=100, chunks=100, seconds=2)
        await side_by_side("CPU per stream chunk, µs", engine, chunks)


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
    parser.add_argument("--details", action="store_true", help="measure crowds, TLS and idling")
    parser.add_argument("--soak", action="store_true", help="watch sizes over a million requests")
    parser.add_argument("--modes", action="store_true", help="compare the two WORKLOAD_MODEs")
    parser.add_argument("--gateway", action="store_true", help="compare it with a worker alone")
    parser.add_argument("--router", action="store_true", help="measure what one router carries")
    parser.add_argument("--hosted", action="store_true", help="measure a hosted worker.py")
    parser.add_argument("--cache", action="store_true", help="time conversations on llama.cpp")
    parser.add_argument("--jobs", action="store_true", help="measure a backlog of 100,000 jobs")
    options = parser.parse_args()
    raise_descriptor_limit()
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
    elif options.hosted:
        asyncio.run(compare_hosted(3 * options.rounds))
    elif options.details:
        asyncio.run(compare_in_detail(options.rounds))
    else:
        asyncio.run(compare_with_peers(options.rounds))


if __name__ == "__main__":
    main()

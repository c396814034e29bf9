"""A load test from beginning to end: connect, run, print, store."""

import asyncio
import gc
import shlex
import time
from pathlib import Path

import click
import msgspec

from workergate.runtime.service import stop_requested
from workergate.runtime.sockets import raise_descriptor_limit
from workergate_cli.clients.tickets import Plane, connect
from workergate_cli.loadtest import output
from workergate_cli.loadtest.payloads import Traffic
from workergate_cli.loadtest.results import Plan, Results
from workergate_cli.loadtest.runner import LoadTest
from workergate_cli.loadtest.terminal import print_summary, show_progress

_LOOK_UP_ATTEMPTS = 4


async def run_test(
    plane: Plane, plan: Plan, traffic: Traffic, *, by_id: bool, wait_s: float, timeout_s: float
) -> Results:
    # Each open request holds a socket, and an open loop does not limit how many there are.
    raise_descriptor_limit()
    # By default the collector takes a quarter of the CPU, walking modules and open requests.
    gc.freeze()
    gc.set_threshold(50_000)
    async with connect(plane, timeout_s) as client:
        await client.find_endpoint(plan.endpoint, by_id=by_id, attempts=_LOOK_UP_ATTEMPTS)
        test = LoadTest(client, plan, traffic, wait_s)
        progress = asyncio.create_task(show_progress(test, plan.requests))
        try:
            return await test.run(stop_requested())
        finally:
            progress.cancel()


def report(results: Results, directory: Path) -> None:
    print_summary(results)
    name = time.strftime("load-%Y%m%d-%H%M%S.json", time.localtime(results.started_at))
    json_path = output.write_new(directory / name, msgspec.json.encode(results))
    click.echo(f"Wrote {json_path}")
    report_picture(results, json_path)


def report_picture(results: Results, json_path: Path) -> bool:
    picture = output.write_picture(results, json_path)
    click.echo(
        f"Wrote {picture}"
        if picture
        else "The picture needs matplotlib (workergate's extra `charts`). Run `pip install "
        f"matplotlib`, then `workergate load --draw {shlex.quote(str(json_path))}`."
    )
    return picture is not None

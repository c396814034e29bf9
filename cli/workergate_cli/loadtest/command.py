"""This module runs a load test: it connects, sends the requests, and reports the results."""

import asyncio
import gc
import shlex
import time
from pathlib import Path
from typing import NamedTuple

import click
import msgspec
from msgspec.structs import replace

from workergate.runtime.service import stop_requested
from workergate.runtime.sockets import raise_descriptor_limit
from workergate.vast.client import ControlPlaneConfig
from workergate_cli.clients.tickets import connect
from workergate_cli.loadtest import output
from workergate_cli.loadtest.payloads import Traffic
from workergate_cli.loadtest.results import Plan, Results, Utilisation
from workergate_cli.loadtest.runner import LoadTest
from workergate_cli.loadtest.terminal import print_summary, show_progress
from workergate_cli.loadtest.utilisation import demand_s, reported_utilisation, saturating_rate
from workergate_reporter.accounting.ledger import CREDIT_LASTS_S

_LOOK_UP_ATTEMPTS = 4


class Saturation(NamedTuple):
    """These options say how to find the saturating rate, and what share of that rate to send."""

    share: float
    concurrency: int
    seconds: float


async def run_test(
    control_plane: ControlPlaneConfig,
    plan: Plan,
    traffic: Traffic,
    saturation: Saturation | None,
    *,
    by_id: bool,
    wait_s: float,
    timeout_s: float,
) -> Results:
    # Each open request holds a socket, and an open loop does not limit how many there are.
    raise_descriptor_limit()
    # By default the garbage collector takes a quarter of the CPU, scanning modules and requests.
    gc.freeze()
    gc.set_threshold(50_000)
    async with connect(control_plane, timeout_s) as client:
        await client.find_endpoint(plan.endpoint, by_id=by_id, attempts=_LOOK_UP_ATTEMPTS)
        if saturation is None:
            return await _send(LoadTest(client, plan, traffic, wait_s), plan)
        share, concurrency, seconds = saturation
        click.echo(
            f"Finding the rate that saturates, with {concurrency} requests at once", err=True
        )
        most_rps = await saturating_rate(client, traffic, concurrency, seconds, wait_s)
        plan = replace(plan, rps=share * most_rps)
        # Workers deduct overestimated work from later load. Wait until that credit has expired.
        click.echo(f"Pausing for {CREDIT_LASTS_S} s", err=True)
        await asyncio.sleep(CREDIT_LASTS_S)
        before = await demand_s(client)
        results = await _send(LoadTest(client, plan, traffic, wait_s), plan)
        summary = results.summary
        rps = summary.sent_per_s or plan.rps
        reported = reported_utilisation(before, await demand_s(client), summary.sent / rps)
        found = Utilisation(saturating_rps=most_rps, measured=rps / most_rps, reported=reported)
        return replace(results, utilisation=found)


async def _send(test: LoadTest, plan: Plan) -> Results:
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
    report_chart(results, json_path)


def report_chart(results: Results, json_path: Path) -> bool:
    chart = output.write_chart(results, json_path)
    click.echo(
        f"Wrote {chart}"
        if chart
        else "The chart needs matplotlib (workergate's extra `charts`). Run `pip install "
        f"matplotlib`, then `workergate load --draw {shlex.quote(str(json_path))}`."
    )
    return chart is not None

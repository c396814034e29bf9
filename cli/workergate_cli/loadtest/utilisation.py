"""This module finds the rate that saturates an endpoint, and the load that its workers report."""

import asyncio

import aiohttp

from workergate.vast.client import ControlPlaneError, describe_error, error_excerpt
from workergate_bencher.measure.load_generator import LoadGenerator, now
from workergate_bencher.measure.steps import Call, Readings
from workergate_cli.clients.tickets import TicketClient
from workergate_cli.loadtest.payloads import Traffic

_LAST_REPORT_S = 3


async def saturating_rate(
    client: TicketClient, traffic: Traffic, concurrency: int, seconds: float, wait_s: float
) -> float:
    """Return the requests served per second while `concurrency` of them are kept open.

    Raise ControlPlaneError if none succeeds.
    """
    open_calls: set[asyncio.Task[Call]] = set()

    async def call() -> Call:
        began_at, (payload, cost) = now(), next(traffic.payloads)
        ticket = await client.ticket(cost, wait_s)
        try:
            async with await client.send(ticket, traffic.route, payload) as reply:
                body = await reply.read()
                failure = "" if reply.ok else f"{reply.status}: {error_excerpt(body)}"
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            failure = describe_error(error)
        return Call(
            began_at=began_at, ended_at=now(), workload=1, delivered=not failure, failure=failure
        )

    async def send(_scale: float) -> Call:
        # Let open requests finish. A worker deducts a cancelled one's work from later load.
        open_calls.add(task := asyncio.create_task(call()))
        task.add_done_callback(open_calls.discard)
        return await asyncio.shield(task)

    generator = LoadGenerator(send, Readings())
    try:
        step = await generator.step(concurrency, 1.0, seconds)
    finally:
        await generator.stop()
    await asyncio.gather(*open_calls)
    if not step.throughput:
        raise ControlPlaneError(f"no request succeeded: {step.first_failure}")
    return step.throughput


async def demand_s(client: TicketClient) -> list[float] | None:
    """Wait for the workers' last reports, and return each one's total demand, if known."""
    await asyncio.sleep(_LAST_REPORT_S)
    try:
        found = [worker.demand_s for worker in await client.ready_workers()]
    except ControlPlaneError:
        return None
    return [each for each in found if each is not None] or None


def reported_utilisation(
    before: list[float] | None, after: list[float] | None, seconds: float
) -> float | None:
    """Return the workers' mean utilisation between two readings, or None if the workers changed."""
    if not (before and after and seconds) or len(before) != len(after) or sum(after) < sum(before):
        return None
    return (sum(after) - sum(before)) / len(after) / seconds

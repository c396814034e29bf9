"""Teams share a real worker fairly, also where their requests pass no gateway."""

import asyncio
import collections

import pytest

from tests.support.engine import StandInEngine
from tests.support.jobs import order
from tests.support.router import API_KEY, key_of, until_ready, write_teams
from tests.support.waiting import until

COMPLETIONS = "/v1/completions"


class Fleet:
    """A router and its worker. Each request has its team's name as its prompt."""

    def __init__(self, worker):
        self.worker, self.tasks = worker, []

    async def post(self, url, body, team):
        async with self.worker.http.post(url, json=body, headers=key_of(team)) as reply:
            return reply.status, await reply.json()

    async def with_ticket(self, team, **payload):
        _, ticket = await self.post(f"{self.worker.router_url}/route/", {"endpoint": "local"}, team)
        envelope = {"auth_data": ticket, "payload": {"prompt": team, "max_tokens": 10} | payload}
        return (await self.post(ticket["url"] + COMPLETIONS, envelope, team))[0]

    async def as_job(self, team, **payload):
        _, ticket = await self.post(f"{self.worker.router_url}/route/", {"endpoint": "local"}, team)
        envelope = {"auth_data": ticket, "payload": order(prompt=team, **payload)}
        return (await self.post(f"{ticket['url']}/jobs/submit", envelope, team))[0]

    async def by_gateway(self, team):
        payload = {"prompt": team, "max_tokens": 10}
        return (await self.post(self.worker.router_url + COMPLETIONS, payload, team))[0]

    def start(self, call):
        self.tasks.append(task := asyncio.create_task(call))
        return task

    def flood(self, send, team, clients):
        async def repeat():
            while True:
                assert await send(team) == 200

        return [self.start(repeat()) for _ in range(clients)]

    async def listed(self):
        url = f"{self.worker.router_url}/get_endpoint_workers/"
        return (await self.post(url, {"id": 1}, "red"))[1][0]

    async def until_open(self, count):
        async def are_open():
            return (await self.listed())["reqs_working"] == count

        await until(are_open, 15)


@pytest.fixture
async def start_fleet(make_worker, http):
    fleets = []

    async def start(teams="", **options):
        worker = make_worker(REPORT_ADDR=None, MASTER_TOKEN=None, ROUTER_API_KEY=API_KEY, **options)
        write_teams(worker.directory, teams)
        worker.spawn()
        await until_ready(http, worker.router_url, workers=1)
        fleets.append(Fleet(worker))
        return fleets[-1]

    yield start
    for fleet in fleets:
        for task in fleet.tasks:
            task.cancel()


@pytest.mark.parametrize("send", [Fleet.with_ticket, Fleet.as_job])
async def test_a_backlog_neither_refuses_nor_delays_another_team(start_fleet, engine, send):
    # A request is a second of work, so the worker admits six of a team that is alone.
    fleet = await start_fleet(score=10, MAX_CONCURRENCY=1, MAX_QUEUE_TIME=5.5)
    for _ in range(6):
        fleet.start(send(fleet, "red", hold="red"))
    await fleet.until_open(6)
    await until(lambda: engine.calls)

    blue = fleet.start(fleet.with_ticket("blue"))
    await asyncio.wait([blue, fleet.start(fleet.until_open(7))], return_when="FIRST_COMPLETED")
    assert await send(fleet, "red") == 429
    engine.release("red")

    assert await blue == 200
    assert engine.prompts()[:2] == ["red", "blue"]


async def test_a_teams_jobs_leave_room_for_another_teams(start_fleet):
    fleet = await start_fleet(MAX_JOBS=6)

    assert [await fleet.as_job("red") for _ in range(6)] == [202] * 3 + [429] * 3
    assert await fleet.as_job("blue") == 202


async def test_a_teams_queued_jobs_leave_memory_for_another_teams_request(start_fleet, engine):
    limits = {"MAX_BODY_MB": 2, "MAX_UNVERIFIED_MB": 8, "MAX_BUFFERED_MB": 10.5}
    fleet, megabyte = await start_fleet(MAX_CONCURRENCY=4, **limits), "a" * 10**6
    for _ in range(4):
        fleet.start(fleet.with_ticket("red", hold="first"))
    await until(lambda: len(engine.calls) == 4)
    assert {await fleet.as_job("red", hold="red", image=megabyte) for _ in range(12)} == {202}
    engine.release("first")
    await until(lambda: len(engine.calls) == 8)
    await fleet.until_open(12)

    blue = fleet.start(fleet.with_ticket("blue", image=megabyte))
    await asyncio.wait([blue, fleet.start(fleet.until_open(13))], return_when="FIRST_COMPLETED")
    engine.release("red")

    assert await blue == 200
    await fleet.until_open(0)
    assert engine.prompts().count("red") == 16


async def test_a_gateway_team_gets_its_share_of_an_engine_that_has_its_own_queue(start_fleet):
    async with StandInEngine(slots=4, token_s=0.02) as engine:
        fleet = await start_fleet("blue: {share: 3}", engine=engine)
        clients = fleet.flood(fleet.with_ticket, "red", 30)
        clients += fleet.flood(fleet.by_gateway, "blue", 30)
        await until(lambda: len(engine.calls) > 140, 30)  # the worker finds the engine's slots

        before, engine.most_open = len(engine.calls), 0
        await until(lambda: len(engine.calls) > before + 80, 30)

        served = collections.Counter(engine.prompts()[before:])
        print(served, "most at the engine:", engine.most_open)
        assert not any(each.done() for each in clients)
        assert served["blue"] / served.total() == pytest.approx(0.75, abs=0.1)
        assert engine.most_open < 10
        for each in clients:
            each.cancel()


async def test_several_keys_do_not_throttle_work_that_the_gauges_miss(start_fleet, engine):
    # An engine's gauges count no request while it fetches images, for example.
    engine.gauges = {"vllm:num_requests_running": 0, "vllm:num_requests_waiting": 0}
    fleet = await start_fleet()

    for _ in range(20):
        fleet.start(fleet.with_ticket("red", hold="red"))

    await until(lambda: engine.open == 20, 10)

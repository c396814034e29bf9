"""What it costs the gateway to choose a worker for a request, by the size of the fleet."""

import collections
import itertools
import json
import random
import time

from workergate.vast.extensions import Offer, OfferedRoute
from workergate.vast.wire import WorkerStatus
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.parsing import RequestParser
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.teams.key_file import Key
from workergate_router.teams.team import Team

_PATH = "/v1/completions"
_OPEN_PER_WORKER = 4


def _fleet_of(workers, rng):
    fleet, serves = Fleet(), Offer(models=("m",), routes=(OfferedRoute(_PATH, prompt=("prompt",)),))
    for number in range(workers):
        url, score = f"http://worker-{number}.invalid", rng.uniform(500, 2000)
        common = {"mtoken": "", "version": "1.1.0", "error_msg": "", "serves": serves}
        status = WorkerStatus(id=number, url=url, max_perf=score, **common)
        fleet.record_status(status, url, now=0, needs_vast_tickets=False)
    return fleet


def gateway_choice_s(workers, requests=30_000):
    """Time how long it takes to acquire a worker for a new prompt, and to release it later."""
    rng = random.Random(1)
    scheduler = Scheduler(_fleet_of(workers, rng))
    payloads = ({"model": "m", "prompt": rng.randbytes(600).hex()} for _ in range(requests))
    key, parser = Key("default", ""), RequestParser(itertools.count().__next__, max_wait_s=1)
    parsed = [
        parser.request(key, Team(key.name), _PATH, json.dumps(each).encode()) for each in payloads
    ]
    still_open = collections.deque()
    began = time.process_time()
    for request in parsed:
        still_open.append((request, scheduler.acquire(request, now=0)))
        if len(still_open) > _OPEN_PER_WORKER * workers:
            scheduler.release(*still_open.popleft(), result=None, now=0)
    return (time.process_time() - began) / requests


def ticket_choice_s(workers, requests=100_000):
    fleet = _fleet_of(workers, random.Random(1))
    began = time.process_time()
    for _ in range(requests):
        fleet.route(100, 0, fleet.catalog.choose(None, None).pools)
    return (time.process_time() - began) / requests

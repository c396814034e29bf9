"""What it costs the gateway to choose a worker for a request, by the size of the fleet."""

import json
import random
import time

from workergate.vast.additions import Offer, OfferedRoute
from workergate.vast.wire import WorkerStatus
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.call import Call
from workergate_router.gateway.placement import Placement
from workergate_router.keys.file import Key

_PATH = "/v1/completions"
_OPEN_PER_WORKER = 4


def _fleet_of(workers, rng):
    fleet, serves = Fleet(), Offer(models=("m",), routes=(OfferedRoute(_PATH, prompt=("prompt",)),))
    for number in range(workers):
        url, score = f"http://worker-{number}.invalid", rng.uniform(500, 2000)
        common = {"mtoken": "", "version": "1.1.0", "error_msg": "", "serves": serves}
        fleet.hear(WorkerStatus(id=number, url=url, max_perf=score, **common), url, now=0)
    return fleet


def gateway_choice_s(workers, requests=30_000):
    """To choose a worker for a new prompt, charge it, and later take the charge off again."""
    rng = random.Random(1)
    placement = Placement(_fleet_of(workers, rng))
    payloads = ({"model": "m", "prompt": rng.randbytes(600).hex()} for _ in range(requests))
    key = Key("default", "")
    calls = [Call(_PATH, json.dumps(each).encode(), key, n, 0) for n, each in enumerate(payloads)]
    began = time.process_time()
    for number, call in enumerate(calls):
        placement.charge(call, placement.best(call)[0], now=0)
        if number >= _OPEN_PER_WORKER * workers:
            placement.discharge(calls[number - _OPEN_PER_WORKER * workers], now=0)
    return (time.process_time() - began) / requests


def ticket_choice_s(workers, requests=100_000):
    fleet = _fleet_of(workers, random.Random(1))
    began = time.process_time()
    for _ in range(requests):
        fleet.route(100, now=0)
    return (time.process_time() - began) / requests

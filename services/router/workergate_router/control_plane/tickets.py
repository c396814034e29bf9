"""The issuer signs tickets. Its key and its highest possible `reqnum` outlive the process."""

import functools
import itertools
import logging
import random
import re
import time
from pathlib import Path
from typing import Any

import msgspec

from workergate.profiles.routes import MAX_WORKLOAD
from workergate.runtime.files import replace_file
from workergate.settings.keys import damaged, kept_secret
from workergate.vast import wire
from workergate.vast.signatures import new_private_pem, parse_key, sign
from workergate_router.fleet.worker import Worker
from workergate_router.identity import ENDPOINT_NAME
from workergate_router.teams.key_file import Key
from workergate_router.teams.team import Team

log = logging.getLogger(__name__)

RESERVED_REQNUMS = 60_000_000

_FIRST_URL_ONLY_VERSION = (1, 1)
_MOST_MODEL_BYTES = 4000  # half of what a worker allows a ticket


class Reqnums:
    """The numbers rise, and stay above both the stored reservation and the clock in microseconds.

    The file covers a clock that is set back, and the clock covers a lost file or a full disk. The
    clock also keeps several routers' numbers close, for a worker remembers only the highest.
    """

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "router-reqnum.v1"
        try:
            stored = int(self._path.read_text())
        except (OSError, ValueError):
            stored = 0
        self._last = self._reserved = stored

    def latest(self, now: float) -> int:
        return max(self._last, int(now * 1e6))

    def take(self, now: float) -> int:
        self._last = self.latest(now) + 1
        if self._last > self._reserved:
            self._reserved = self._last + RESERVED_REQNUMS
            try:
                replace_file(self._path, b"%d\n" % self._reserved)
            except OSError as error:
                log.warning("cannot write %s: %s", self._path, error.strerror)
        return self._last


@functools.lru_cache(maxsize=16)
def signs_url_alone(version: str) -> bool:
    numbers = tuple(map(int, re.findall(r"[0-9]{1,9}", version)))
    return numbers >= _FIRST_URL_ONLY_VERSION


class TicketIssuer:
    def __init__(self, state_dir: Path) -> None:
        path = state_dir / "router-signing-key.pem"
        key = parse_key(kept_secret(path, new_private_pem).encode())
        if key is None or not key.has_private():
            raise damaged(path)
        self._sign = functools.partial(sign, key)
        self.public_key_pem = key.public_key().export_key() + b"\n"
        self.reqnums = Reqnums(state_dir)
        # A random start keeps routers apart, or each would take the other's requests for its own.
        self._request_idxs = itertools.count(random.randrange(10**6) * 10**6 + 1)
        self._sign_url = functools.lru_cache(maxsize=4096)(
            lambda message_of, url: self._sign(message_of(url))
        )

    def new_request_idx(self) -> int:
        return next(self._request_idxs)

    def for_client(
        self, worker: Worker, cost: float, request_idx: int, key: Key, team: Team, models: list[str]
    ) -> dict[str, Any]:
        """Sign a ticket that works once, and names its team and the fleet's `models`."""
        ticket = _unsigned(worker, cost, request_idx, self.reqnums.take(time.time()))
        if worker.needs_vast_tickets:
            return self._as_vast_signs(ticket, worker)
        if len(msgspec.json.encode(models)) > _MOST_MODEL_BYTES:
            models = []  # the worker's bulletin has them too, a few seconds later
        # JavaScript would give 100.0 back as 100, which is another text to the signature.
        cost = min(cost, MAX_WORKLOAD)
        ticket["cost"] = int(cost) if cost == int(cost) else cost
        ticket |= {"team": key.name, "key_id": team.ticket_key_id(key.id), "models": models}
        if team.has_limit:
            ticket["limited"] = True  # it opens no session, whose requests no limit would count
        return ticket | {"signature": self._sign(wire.full_message(ticket))}

    def for_gateway(
        self, worker: Worker, cost: float, request_idx: int, key: Key
    ) -> dict[str, Any]:
        """Return the ticket for a request that the gateway sends itself.

        Its signature covers only the worker's URL and the `gateway` mark, so it is reused. That is
        safe because no client ever sees this kind of ticket.
        """
        if worker.needs_vast_tickets:
            ticket = _unsigned(worker, cost, request_idx, self.reqnums.take(time.time()))
            return self._as_vast_signs(ticket, worker)
        # A `reqnum` is a serial number against replays, which a gateway ticket is not checked for.
        ticket = _unsigned(worker, cost, request_idx, reqnum=request_idx)
        ticket["gateway"], ticket["team"] = True, key.name
        ticket["signature"] = self._sign_url(wire.gateway_message, worker.status.url)
        return ticket

    def _as_vast_signs(self, ticket: dict[str, Any], worker: Worker) -> dict[str, Any]:
        if signs_url_alone(worker.status.version):
            return ticket | {"signature": self._sign_url(wire.url_message, worker.status.url)}
        return ticket | {"signature": self._sign(wire.full_message(ticket))}


def _unsigned(worker: Worker, cost: float, request_idx: int, reqnum: int) -> dict[str, Any]:
    return {
        "cost": cost,
        "endpoint": ENDPOINT_NAME,
        "reqnum": reqnum,
        "request_idx": request_idx,
        "url": worker.status.url,
        "__request_id": f"{reqnum:x}",
    }

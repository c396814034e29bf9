"""Signing tickets. The key and the highest `reqnum` that may have been used outlive the process."""

import functools
import itertools
import logging
import random
import re
import time
from pathlib import Path
from typing import Any

from workergate.runtime.files import replace_file
from workergate.settings.keys import damaged, kept_secret
from workergate.vast import wire
from workergate.vast.signatures import new_private_pem, parse_key, sign
from workergate_router.identity import ENDPOINT_NAME

log = logging.getLogger(__name__)

RESERVED_REQNUMS = 1_000_000

_FIRST_URL_ONLY_VERSION = (1, 1)


class Reqnums:
    """Rising numbers that begin above both the stored reservation and the clock in microseconds.

    Either alone is enough: the file covers a clock set back, the clock a lost file or a full disk.
    """

    def __init__(self, state_dir: Path, now: float) -> None:
        self._path = state_dir / "router-reqnum.v1"
        try:
            stored = int(self._path.read_text())
        except (OSError, ValueError):
            stored = 0
        self._last = self._reserved = max(stored, int(now * 1e6))

    def take(self) -> int:
        self._last += 1
        if self._last > self._reserved:
            self._reserved += RESERVED_REQNUMS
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
        self._reqnums = Reqnums(state_dir, time.time())
        # Apart from those of another router, or each would take the other's requests for its own.
        self._request_idxs = itertools.count(random.randrange(10**6) * 10**6 + 1)
        self._sign_url = functools.lru_cache(maxsize=1024)(
            lambda url: self._sign(wire.url_message(url))
        )

    def new_request_idx(self) -> int:
        return next(self._request_idxs)

    def issue(self, worker: wire.WorkerStatus, cost: float, request_idx: int) -> dict[str, Any]:
        reqnum = self._reqnums.take()
        ticket: dict[str, Any] = {
            "cost": cost,
            "endpoint": ENDPOINT_NAME,
            "reqnum": reqnum,
            "request_idx": request_idx,
            "url": worker.url,
            "__request_id": f"{reqnum:x}",
        }
        if signs_url_alone(worker.version):
            ticket["signature"] = self._sign_url(worker.url)
        else:
            ticket["signature"] = self._sign(wire.full_message(ticket))
        return ticket

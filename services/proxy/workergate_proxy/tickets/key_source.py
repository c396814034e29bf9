"""Fetching the control plane's public key: at start, and again when signatures fail.

Our own router is also asked which of its API keys are still valid, every few seconds.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from typing import NoReturn

import aiohttp
import msgspec

from workergate.runtime.http_client import describe_failure, read_at_most
from workergate.settings import MB, Settings
from workergate.settings.keys import master_token
from workergate.vast.additions import ROUTER_HEADER, ValidKeys
from workergate.vast.signatures import RsaKey, parse_key

_ERROR_AFTER_S = 15
_REFETCH_INTERVAL_S = 5
_TIMEOUT_S = 3
_MAX_KEY_BYTES = 16_384
_MAX_VALID_KEYS_BYTES = 10 * MB


def _http() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S), raise_for_status=True)


class PublicKeySource:
    def __init__(self, settings: Settings, use: Callable[[RsaKey, bool], None]) -> None:
        """`use` is given the key, and whether it is our own router's."""
        self.is_routers = False
        self.valid_keys = ValidKeys(ids=frozenset(), reqnum=-1)  # none is known to be removed
        self._settings = settings
        self._addresses = settings.report_addr
        self._use = use
        self._refetch: asyncio.Task[str] | None = None
        self._next_refetch_at = 0.0

    async def fetch_until_it_works(self, report_error: Callable[[str], None]) -> None:
        began = time.monotonic()
        for attempt in itertools.count():
            problem = await self._fetch()
            if not problem:
                return
            if time.monotonic() - began > _ERROR_AFTER_S:
                report_error(f"cannot fetch the control plane's public key: {problem}")
            await asyncio.sleep(min(0.1 * (attempt + 1), 2))

    async def refetch(self) -> None:
        """Bad signatures cannot make it happen often."""
        if self._refetch is None or self._refetch.done():
            if time.monotonic() < self._next_refetch_at:
                return
            self._refetch = asyncio.create_task(self._fetch())
            self._refetch.add_done_callback(self._rest)
        await asyncio.wait([self._refetch], timeout=_TIMEOUT_S)

    async def follow_valid_keys(self) -> NoReturn:
        while True:
            await asyncio.sleep(_REFETCH_INTERVAL_S)
            if self.is_routers:
                async with _http() as http:
                    await self._fetch_valid_keys(http)

    async def _fetch_valid_keys(self, http: aiohttp.ClientSession) -> None:
        """While no router answers, the last list stands, and the reporter says what is wrong."""
        credentials = {"mtoken": master_token(self._settings)}
        for address in self._addresses:
            with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError, ValueError):
                url = f"{address}/valid_keys/"
                async with http.post(url, json=credentials, allow_redirects=False) as reply:
                    listed = await read_at_most(reply, _MAX_VALID_KEYS_BYTES)
                self.valid_keys = msgspec.json.decode(listed, type=ValidKeys)
                return

    def _rest(self, _: object) -> None:
        self._next_refetch_at = time.monotonic() + _REFETCH_INTERVAL_S

    async def _fetch(self) -> str:
        """What went wrong, or nothing."""
        problems = []
        async with _http() as http:
            for address in self._addresses:
                try:
                    async with http.get(f"{address}/pubkey/") as reply:
                        key = parse_key(await read_at_most(reply, _MAX_KEY_BYTES))
                except (aiohttp.ClientError, asyncio.TimeoutError) as error:
                    problems.append(f"{address}: {describe_failure(error)}")
                    continue
                if key is not None:
                    self.is_routers = ROUTER_HEADER in reply.headers
                    if self.is_routers:
                        await self._fetch_valid_keys(http)
                    self._use(key, self.is_routers)
                    return ""
                problems.append(f"{address}: the answer is not an RSA key")
        return "; ".join(problems)

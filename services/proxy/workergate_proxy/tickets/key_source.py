"""Fetching the control plane's public key: at start, and again when signatures fail.

Our own router is also asked for its bulletin of API keys and models, every few seconds.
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
from workergate.vast.extensions import ROUTER_HEADER, Bulletin, BulletinQuery
from workergate.vast.signatures import RsaKey, parse_key

_ERROR_AFTER_S = 15
_REFETCH_INTERVAL_S = 5
_TIMEOUT_S = 3
_MAX_KEY_BYTES = 16_384
_MAX_BULLETIN_BYTES = 10 * MB


def _http() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S), raise_for_status=True)


class PublicKeySource:
    def __init__(self, settings: Settings, use: Callable[[RsaKey, bool], None]) -> None:
        """`use` is given the key, and whether it is our own router's."""
        self.is_routers = False
        self.bulletin = Bulletin()
        self.wanted_models: set[str] = set()  # the router is told them with the next query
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

    async def follow_bulletins(self) -> NoReturn:
        while True:
            await asyncio.sleep(_REFETCH_INTERVAL_S)
            if self.is_routers:
                async with _http() as http:
                    await self._fetch_bulletin(http)

    async def _fetch_bulletin(self, http: aiohttp.ClientSession) -> None:
        """While no router answers, the last one stands, and the reporter says what is wrong."""
        wanted, self.wanted_models = frozenset(self.wanted_models), set()
        query = BulletinQuery(mtoken=master_token(self._settings), wanted_models=wanted)
        for address in self._addresses:
            with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError, ValueError):
                url = f"{address}/bulletin/"
                async with http.post(
                    url, json=msgspec.to_builtins(query), allow_redirects=False
                ) as reply:
                    listed = await read_at_most(reply, _MAX_BULLETIN_BYTES)
                self.bulletin = msgspec.json.decode(listed, type=Bulletin)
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
                        await self._fetch_bulletin(http)
                    self._use(key, self.is_routers)
                    return ""
                problems.append(f"{address}: the answer is not an RSA key")
        return "; ".join(problems)

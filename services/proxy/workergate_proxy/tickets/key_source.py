"""This module fetches the control plane's public key, at startup and when a signature fails.

If the control plane is our own router, it also fetches the bulletin every few seconds. The bulletin
lists the router's current API keys, its models and its teams' shares.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from typing import NoReturn

import aiohttp
import msgspec

from workergate.runtime.http_client import control_plane_connector, describe_failure, read_at_most
from workergate.settings import MB, Settings
from workergate.settings.keys import master_token
from workergate.vast.extensions import ROUTER_HEADER, Bulletin, BulletinQuery
from workergate.vast.signatures import RsaKey, parse_key

_ERROR_AFTER_S = 15
_REFETCH_INTERVAL_S = 5
_TIMEOUT_S = 3
_MAX_KEY_BYTES = 16_384
_MAX_BULLETIN_BYTES = 10 * MB


def _new_http_session(settings: Settings) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=control_plane_connector(settings.router_trust),
        timeout=aiohttp.ClientTimeout(_TIMEOUT_S),
        raise_for_status=True,
    )


class PublicKeySource:
    def __init__(self, settings: Settings, on_key: Callable[[RsaKey, bool], None]) -> None:
        """Call `on_key` with each fetched key, and with whether that key is our own router's."""
        self.is_router_key = self.is_vast_key = False  # both are false until a key has come
        self.bulletin = Bulletin()
        # Clients asked for these models, which this worker lacks. The next query tells the router.
        self.wanted_models: set[str] = set()
        self._settings = settings
        self._addresses = settings.report_addr
        self._on_key = on_key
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
        """Fetch the key again, at a limited rate so that forgeries cannot cause many fetches."""
        if self._refetch is None or self._refetch.done():
            if time.monotonic() < self._next_refetch_at:
                return
            self._refetch = asyncio.create_task(self._fetch())
            self._refetch.add_done_callback(self._start_cooldown)
        await asyncio.wait([self._refetch], timeout=_TIMEOUT_S)

    async def follow_bulletins(self) -> NoReturn:
        while True:
            await asyncio.sleep(_REFETCH_INTERVAL_S)
            if self.is_router_key:
                async with _new_http_session(self._settings) as http:
                    await self._fetch_bulletin(http)

    async def _fetch_bulletin(self, http: aiohttp.ClientSession) -> None:
        """Fetch the bulletin, or keep the last one if no router answers.

        A failure is not logged here, because the reporter already reports an unreachable router.
        """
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

    def _start_cooldown(self, _: object) -> None:
        self._next_refetch_at = time.monotonic() + _REFETCH_INTERVAL_S

    async def _fetch(self) -> str:
        """Fetch the key from the first address that has it. Return an error message, or ""."""
        problems = []
        async with _new_http_session(self._settings) as http:
            for address in self._addresses:
                try:
                    async with http.get(f"{address}/pubkey/") as reply:
                        key = parse_key(await read_at_most(reply, _MAX_KEY_BYTES))
                except (aiohttp.ClientError, asyncio.TimeoutError) as error:
                    problems.append(f"{address}: {describe_failure(error)}")
                    continue
                if key is not None:
                    self.is_router_key = ROUTER_HEADER in reply.headers
                    if self.is_router_key:
                        await self._fetch_bulletin(http)
                    self.is_vast_key = not self.is_router_key
                    self._on_key(key, self.is_router_key)
                    return ""
                problems.append(f"{address}: the answer is not an RSA key")
        return "; ".join(problems)

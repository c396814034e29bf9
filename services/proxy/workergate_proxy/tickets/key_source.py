"""Fetching the control plane's public key: at start, and again when signatures fail."""

import asyncio
import itertools
import time
from collections.abc import Callable

import aiohttp

from workergate.runtime.http_client import describe_failure, read_at_most
from workergate.vast.signatures import RsaKey, parse_key

_ERROR_AFTER_S = 15
_REFETCH_INTERVAL_S = 5
_TIMEOUT_S = 3
_MAX_KEY_BYTES = 16_384


class PublicKeySource:
    def __init__(self, addresses: tuple[str, ...], use: Callable[[RsaKey], None]) -> None:
        self._addresses = addresses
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

    def _rest(self, _: object) -> None:
        self._next_refetch_at = time.monotonic() + _REFETCH_INTERVAL_S

    async def _fetch(self) -> str:
        """What went wrong, or nothing."""
        problems = []
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as http:
            for address in self._addresses:
                try:
                    async with http.get(f"{address}/pubkey/", raise_for_status=True) as reply:
                        key = parse_key(await read_at_most(reply, _MAX_KEY_BYTES))
                except (aiohttp.ClientError, asyncio.TimeoutError) as error:
                    problems.append(f"{address}: {describe_failure(error)}")
                    continue
                if key is not None:
                    self._use(key)
                    return ""
                problems.append(f"{address}: the answer is not an RSA key")
        return "; ".join(problems)

"""This client benchmarks a hosted worker.py, which builds and sends each request itself."""

import contextlib
from collections.abc import AsyncIterator
from typing import NoReturn

import aiohttp

from workergate.profiles.manifest import CALLS_SOCKET
from workergate.profiles.schema import Profile
from workergate.settings import Settings
from workergate.settings.redaction import without_secrets
from workergate_bencher.measure.load_generator import now
from workergate_bencher.measure.steps import BenchmarkError, Call, OnEvents


class FileClient:
    can_stop = can_vary_prompts = False
    full_size = None

    def __init__(self, http: aiohttp.ClientSession, settings: Settings) -> None:
        self.full_workload = 1.0  # the largest workload so far
        self._http = http
        self._settings = settings

    async def proportional_scale(self, scale: float) -> float:
        return 1.0

    async def send_prompt(
        self, words: int, tokens: int = 1, on_events: OnEvents | None = None
    ) -> NoReturn:
        raise BenchmarkError("a hosted file makes its own prompts")

    async def send(self, scale: float) -> Call:
        began_at = now()
        try:
            async with self._http.post("http://worker/sample") as reply:
                result = await reply.json()
        except (aiohttp.ClientError, OSError) as error:
            raise BenchmarkError(f"the worker's file does not answer: {error}") from None
        workload, failure = result["workload"], without_secrets(result["failure"], self._settings)
        self.full_workload = max(self.full_workload, workload)
        ended_at = now()
        return Call(
            began_at=began_at,
            first_byte_at=ended_at,
            ended_at=ended_at,
            workload=workload,
            delivered=0 if failure else workload,
            failure=failure,
        )


@contextlib.asynccontextmanager
async def file_client(profile: Profile, settings: Settings) -> AsyncIterator[FileClient]:
    async with aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(str(settings.state_dir / CALLS_SOCKET), limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=profile.stall_seconds or profile.loading_seconds),
    ) as http:
        yield FileClient(http, settings)

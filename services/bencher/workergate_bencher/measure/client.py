"""Sending the profile's benchmark requests straight to the engine, as the proxy would send them."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from workergate.errors import PayloadError
from workergate.hooks import Reply, Sample
from workergate.profile import Benchmark, Profile
from workergate.routes import EngineRequest, LoadedRoute, load_routes
from workergate.settings import Settings
from workergate_bencher.measure.pool import now
from workergate_bencher.measure.steps import BenchmarkError, Call
from workergate_bencher.messages import without_keys

_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
_SHOWN_CHARACTERS = 300
_CANCEL_TIMEOUT = aiohttp.ClientTimeout(total=1)


class EngineClient:
    def __init__(self, http: aiohttp.ClientSession, profile: Profile, settings: Settings) -> None:
        route = load_routes(profile, settings).get(profile.benchmark_route or "")
        if route is None or route.spec.benchmark is None or profile.engine_url is None:
            raise BenchmarkError(
                f"the {profile.name} profile has no benchmark; give it a `benchmark_route` whose "
                "route has a `benchmark`, or a fixed `score`"
            )
        self.route: LoadedRoute = route
        self.spec: Benchmark = route.spec.benchmark
        self._http = http
        self._engine_url = profile.engine_url
        self._settings = settings
        self._rng = random.Random()  # unseeded: an engine's cache may remember an earlier run
        self.full_workload = self._prepare(1.0, random.Random(0)).workload
        if not self.full_workload:
            raise BenchmarkError(f"the workload formula of {route.path} gives its benchmark 0")

    def honest_scale(self, scale: float) -> float:
        """A constant formula, or one with a floor, would weigh a short request as a long one."""
        share = self._prepare(scale, random.Random(0)).workload / self.full_workload
        return min(max(scale, share), 1.0)

    async def send(self, scale: float) -> Call:
        began_at = now()
        request = self._prepare(scale, self._rng)
        try:
            reply, chunks_at = await self._exchange(request)
            ended_at = now()
            delivered = await self._delivered(request, reply)
        except asyncio.CancelledError:
            await self._abandon(request)
            raise
        except aiohttp.ClientConnectorError as error:
            # Whatever was measured before, it was not measured to the end on one run of the engine.
            raise BenchmarkError(f"the engine does not answer: {error}") from None
        except (aiohttp.ClientError, asyncio.TimeoutError, PayloadError) as error:
            if isinstance(error, asyncio.TimeoutError):
                await self._abandon(request)
            failure = str(error) or type(error).__name__
            return Call(
                began_at=began_at, ended_at=now(), workload=request.workload, failure=failure
            )
        streamed = reply.content_type in _STREAM_TYPES
        return Call(
            began_at=began_at,
            ended_at=ended_at,
            workload=request.workload,
            delivered=delivered,
            first_byte_at=chunks_at[0] if chunks_at else ended_at,
            gaps_s=[b - a for a, b in itertools.pairwise(chunks_at)] if streamed else (),
        )

    def _prepare(self, scale: float, rng: random.Random) -> EngineRequest:
        payload = self.route.sample_payload(Sample(rng, scale, stream=True))
        try:
            return self.route.prepare(msgspec.Raw(msgspec.json.encode(payload)))
        except (PayloadError, TypeError) as error:
            raise BenchmarkError(f"the benchmark's own payload is refused: {error}") from None

    async def _exchange(self, request: EngineRequest) -> tuple[Reply, list[float]]:
        chunks, chunks_at = [], []
        async with self._http.post(
            self._engine_url + self.route.engine_path,
            data=bytes(request.body),
            headers={"Content-Type": request.content_type},
            allow_redirects=False,
        ) as response:
            async for chunk in response.content.iter_any():
                chunks.append(chunk)
                chunks_at.append(now())
            return Reply(response.status, b"".join(chunks), response.content_type), chunks_at

    async def _delivered(self, request: EngineRequest, reply: Reply) -> float:
        """Raises PayloadError if the reply is not a success."""
        seen = reply
        if self.route.rewrites_replies:
            seen = await asyncio.to_thread(self.route.rewrite_reply, reply, request)
        if not 200 <= seen.status < 300:
            advice = " (check ENGINE_API_KEY)" if seen.status in (401, 403) else ""
            raise PayloadError(
                f"{self.route.path} answered {seen.status}{advice}{self._quote(seen)}"
            )
        delivered = self.route.delivered_workload(request, reply.body)
        if delivered <= 0:
            raise PayloadError(f"{self.route.path} answered with no work done{self._quote(reply)}")
        return delivered

    def _quote(self, reply: Reply) -> str:
        text = without_keys(reply.body.decode(errors="replace").strip(), self._settings)
        return f": {text[:_SHOWN_CHARACTERS]}" if text else ""

    async def _abandon(self, request: EngineRequest) -> None:
        with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError, PayloadError):
            if call := self.route.cancel_call(request):
                url = self._engine_url + call.path
                (await self._http.post(url, json=call.json, timeout=_CANCEL_TIMEOUT)).close()


@contextlib.asynccontextmanager
async def engine_client(profile: Profile, settings: Settings) -> AsyncIterator[EngineClient]:
    key = settings.engine_api_key
    async with aiohttp.ClientSession(
        # llama.cpp closes a connection after a stream without notice, failing the next request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_read=profile.stall_seconds or profile.loading_seconds),
    ) as http:
        yield EngineClient(http, profile, settings)

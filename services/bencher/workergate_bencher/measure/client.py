"""This client sends benchmark requests straight to the engine, as the proxy would send them."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from workergate.engines.prompts import question
from workergate.errors import PayloadError
from workergate.hooks import EngineCall, Reply, Sample, as_payload, encode_json
from workergate.payloads.reply_errors import holds_error, may_hold_errors
from workergate.payloads.request_size import Size
from workergate.payloads.usage import read_usage
from workergate.profiles.routes import EngineRequest, LoadedRoute, load_routes
from workergate.profiles.schema import Profile
from workergate.settings import Settings
from workergate.settings.redaction import without_secrets
from workergate_bencher.measure.context import RequestSize
from workergate_bencher.measure.load_generator import now
from workergate_bencher.measure.steps import (
    BenchmarkError,
    Call,
    OnEvents,
    events_in,
    from_first_token,
)

_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
_SHOWN_CHARACTERS = 300
_CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=10)
_REDRAWS = 20
_USUAL_BYTES_PER_TOKEN, _MAX_BYTES_PER_TOKEN = 4, 16
_TEMPLATE_TOKENS = 2000
_LAST_CANCEL_S = 1
_FAILURES = (aiohttp.ClientError, asyncio.TimeoutError, PayloadError)


class EngineClient:
    def __init__(self, http: aiohttp.ClientSession, profile: Profile, settings: Settings) -> None:
        route = load_routes(profile, settings).get(profile.benchmark_route or "")
        if route is None or route.spec.benchmark is None or profile.engine_url is None:
            raise BenchmarkError(
                f"the {profile.name} profile has no benchmark; give it a `benchmark_route` whose "
                "route has a `benchmark`, or a fixed `score`"
            )
        self.route: LoadedRoute = route
        self._http = http
        self._engine_url = profile.engine_url
        self._settings = settings
        self._other_routes = [
            path for path, other in profile.routes.items() if other.benchmark and path != route.path
        ]
        self._last_payload: Any = None
        self._redraws = _REDRAWS
        # These are requests that the engine may still be running.
        self.abandoned: set[asyncio.Task[None]] = set()
        # It is not seeded, because the engine's cache may remember an earlier run.
        self._rng = random.Random()
        self.full_workload = 0.0
        self.full_size: RequestSize | None = None
        self.can_stop = False

    async def measure_full_request(self) -> None:
        request = await self._prepare(self._sample(1.0, random.Random(0)))
        self.full_workload, size = request.workload, self._size_of(request)
        self.can_stop = self.route.stops_on_disconnect(request) or bool(self.route.spec.cancel)
        if size and size.answers == 1 and not size.files and self.can_vary_prompts:
            # Timing long prompts works only if the workload equals the answer's token limit.
            other = await self._prepare(self._with_prompt(words=100, tokens=2))
            if (request.workload, other.workload) == (size.limit, 2):
                self.full_size = RequestSize(size.text_bytes, size.limit)

    def _size_of(self, request: EngineRequest) -> Size | None:
        """Return a request's size, computing it if WORKLOAD_MODE=requested has left it out."""
        if request.size or not (self.route.tokens and request.payload):
            return request.size
        return self.route.tokens.size_of(as_payload(request.payload).fields, request.workload)

    async def workload_at(self, scale: float) -> float:
        return (await self._prepare(self._sample(scale, random.Random(0)))).workload

    async def proportional_scale(self, scale: float) -> float:
        """Return the least scale, from this one up, at which the workload shrinks in proportion.

        A constant formula, or one with a minimum, would count a short request as a long one.
        """
        share = await self.workload_at(scale) / self.full_workload
        return min(max(scale, share), 1.0)

    async def send(self, scale: float) -> Call:
        await self.wait_until_idle()
        return await self._send(await self._prepare(self._new_payload(scale)), counts_work=True)

    @property
    def can_vary_prompts(self) -> bool:
        return self._with_prompt(1, 1) is not None

    async def send_prompt(
        self, words: int, tokens: int = 1, on_events: OnEvents | None = None
    ) -> Call:
        await self.wait_until_idle()
        request = await self._prepare(self._with_prompt(words, tokens))
        return await self._send(request, counts_work=tokens > 1, on_events=on_events)

    def _with_prompt(self, words: int, tokens: int) -> Any:
        fields, sample = self.route.tokens, Sample(self._rng)
        # Random words ask for nothing, so an engine might end its answer to them at once.
        prompt = question(sample, words) if tokens > 1 else sample.words(words)
        return fields and fields.rewritten(self._sample(1.0, self._rng), prompt, limit=tokens)

    async def _send(
        self, request: EngineRequest, *, counts_work: bool, on_events: OnEvents | None = None
    ) -> Call:
        began_at = now()
        exchange = asyncio.ensure_future(self._exchange(request, on_events))
        try:
            reply, chunks_at = await asyncio.shield(exchange)
            ended_at = now()
            await self._check(request, reply)
            delivered = self._delivered(request, reply) if counts_work else 0
        except asyncio.CancelledError:
            if not exchange.done():
                self._abandon(request, exchange)
            raise
        except aiohttp.ClientConnectorError as error:
            # The engine has stopped, so the earlier steps cannot be completed on the same run.
            raise BenchmarkError(f"the engine does not answer: {error}") from None
        except _FAILURES as error:
            if isinstance(error, asyncio.TimeoutError):
                self._abandon(request, exchange)
            failure = str(error) or type(error).__name__
            return Call(
                began_at=began_at, ended_at=now(), workload=request.workload, failure=failure
            )
        streamed, size = reply.content_type in _STREAM_TYPES, self._size_of(request)
        return Call(
            began_at=began_at,
            ended_at=ended_at,
            workload=request.workload,
            delivered=delivered,
            prompt_bytes=size.text_bytes if size else 0,
            prompt_tokens=_prefilled_tokens(size.text_bytes, reply) if size else 0,
            first_byte_at=chunks_at[0] if chunks_at else ended_at,
            gaps_s=[b - a for a, b in itertools.pairwise(chunks_at)] if streamed else (),
        )

    async def wait_until_idle(self) -> None:
        limit_s = self._http.timeout.sock_read
        if self.abandoned and (await asyncio.wait(self.abandoned, timeout=limit_s))[1]:
            raise BenchmarkError(
                f"the engine has neither answered nor stopped within {limit_s:g} s"
            )

    def _sample(self, scale: float, rng: random.Random) -> Any:
        return self.route.sample_payload(Sample(rng, scale, stream=True))

    def _new_payload(self, scale: float) -> Any:
        """Return a payload that differs from the last, so the engine's cache cannot answer it."""
        draws = (self._sample(scale, self._rng) for _ in range(self._redraws))
        payload = next((each for each in draws if each != self._last_payload), None)
        if payload is None:
            # The profile's payload never varies.
            payload, self._redraws = self._last_payload, 1
        self._last_payload = payload
        return payload

    async def _prepare(self, payload: Any) -> EngineRequest:
        try:
            return await self.route.prepare_async(msgspec.Raw(msgspec.json.encode(payload)))
        except (PayloadError, TypeError) as error:
            raise BenchmarkError(f"the benchmark's own payload is refused: {error}") from None

    async def _exchange(
        self, request: EngineRequest, on_events: OnEvents | None
    ) -> tuple[Reply, list[float]]:
        chunks, chunks_at = [], []
        async with self._http.post(
            self._engine_url + self.route.engine_path,
            data=b"".join(request.body),
            headers={"Content-Type": request.content_type},
            allow_redirects=False,
        ) as response:
            async for chunk in response.content.iter_any():
                chunks.append(chunk)
                chunks_at.append(now())
                if on_events and (events := events_in(chunk)):
                    on_events(events)
            if response.content_type in _STREAM_TYPES:
                chunks_at = from_first_token(chunks, chunks_at)
            return Reply(response.status, b"".join(chunks), response.content_type), chunks_at

    async def _check(self, request: EngineRequest, reply: Reply) -> None:
        """Raise PayloadError if the reply is not a success."""
        seen = await self.route.rewrite_reply(reply, request, asyncio.to_thread)
        if not 200 <= seen.status < 300:
            advice = self._advice(seen.status)
            raise PayloadError(
                f"{self.route.path} answered {seen.status}{advice}{self._quote(seen)}"
            )
        if may_hold_errors(seen.content_type) and holds_error([seen.body]):
            tail = Reply(seen.status, seen.body[-_SHOWN_CHARACTERS:])
            raise PayloadError(f"{self.route.path} answered with an error{self._quote(tail)}")

    def _delivered(self, request: EngineRequest, reply: Reply) -> float:
        delivered = self.route.benchmark_workload(request, reply.body)
        if delivered <= 0:
            raise PayloadError(f"{self.route.path} answered with no work done{self._quote(reply)}")
        return delivered

    def _advice(self, status: int) -> str:
        if status in (401, 403):
            return " (check ENGINE_API_KEY)"
        if self._other_routes and not self._settings.benchmark_route:
            others = ", ".join(self._other_routes)
            return f" (if the model is not for this route, set BENCHMARK_ROUTE to one of {others})"
        return ""

    def _quote(self, reply: Reply) -> str:
        text = without_secrets(reply.body.decode(errors="replace").strip(), self._settings)
        return f": {text[:_SHOWN_CHARACTERS]}" if text else ""

    def _abandon(self, request: EngineRequest, exchange: "asyncio.Future[Any]") -> None:
        async def stop() -> None:
            if self.route.stops_on_disconnect(request):
                exchange.cancel()
            try:
                with contextlib.suppress(*_FAILURES):
                    await self.route.cancel(request, self._control_call)
                await asyncio.gather(exchange, return_exceptions=True)
            finally:
                exchange.cancel()

        task = asyncio.create_task(stop())
        self.abandoned.add(task)
        task.add_done_callback(self.abandoned.discard)

    async def _control_call(self, call: EngineCall) -> Reply:
        async with self._http.request(
            call.method,
            URL(self._engine_url + call.path, encoded=True),
            data=None if call.method == "GET" else encode_json(call.json),
            headers={"Content-Type": "application/json"},
            timeout=_CONTROL_TIMEOUT,
        ) as response:
            return Reply(response.status, await response.read(), response.content_type)


def _prefilled_tokens(prompt_bytes: int, reply: Reply) -> float:
    usage = read_usage(reply.body)
    if (
        usage.prompt
        and prompt_bytes / _MAX_BYTES_PER_TOKEN <= usage.prompt <= prompt_bytes + _TEMPLATE_TOKENS
    ):
        return max(usage.prompt - (usage.cached or 0), 0)
    return prompt_bytes / _USUAL_BYTES_PER_TOKEN


@contextlib.asynccontextmanager
async def engine_client(profile: Profile, settings: Settings) -> AsyncIterator[EngineClient]:
    key = settings.engine_api_key
    async with aiohttp.ClientSession(
        # llama.cpp closes a connection after a stream without notice, which would fail the next
        # request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_read=profile.stall_seconds or profile.loading_seconds),
    ) as http:
        client = EngineClient(http, profile, settings)
        await client.measure_full_request()
        if not client.full_workload:
            raise BenchmarkError(
                f"the workload formula of {client.route.path} gives its benchmark 0"
            )
        try:
            yield client
            # Otherwise the first clients would queue behind the benchmark's requests.
            await client.wait_until_idle()
        finally:
            if client.abandoned:
                await asyncio.wait(client.abandoned, timeout=_LAST_CANCEL_S)

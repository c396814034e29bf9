"""The OpenAI gateway: gets the ticket and calls the worker on behalf of a plain OpenAI client.

A request is tried again only when it surely did not start: no connection, a 429 or a 503.
"""

import asyncio
import functools
import logging
import random
import re
import time
from typing import Any

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from workergate.payloads.bounded_json import split_object
from workergate.runtime.http_client import describe_failure
from workergate.runtime.http_server import json_response
from workergate.runtime.logs import Throttle
from workergate.settings import Settings
from workergate_router.control_plane.tickets import TicketIssuer
from workergate_router.control_plane.trust import Trust
from workergate_router.fleet import Fleet, Worker
from workergate_router.gateway.relay import DO_NOT_REPEAT, error_reply, relay
from workergate_router.identity import ENDPOINT_NAME
from workergate_router.inbound import RefusalError, read_body, require_key

log = logging.getLogger(__name__)

_EMBEDDINGS = "/v1/embeddings"
_ROUTES = ("/v1/chat/completions", "/v1/completions", _EMBEDDINGS)
_DEFAULT_COST = 500.0
_TOKEN_LIMIT = re.compile(rb"[1-9]\d{0,8}")
_CONNECT_S = 5
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 2.0
_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


def cost_and_payload(path: str, body: bytes) -> tuple[float, Any]:
    """What to charge the worker until it reports, and the envelope's `payload`."""
    try:
        # This also proves that `body` is one JSON object, and so cannot break out of the envelope.
        fields = split_object(body)
    except (ValueError, RecursionError) as error:
        raise RefusalError(400, f"the body is not the JSON object expected: {error}") from None
    limits = (fields.get(name, b"") for name in ("max_completion_tokens", "max_tokens"))
    cost = next((int(bytes(n)) for n in limits if _TOKEN_LIMIT.fullmatch(n)), _DEFAULT_COST)
    # The worker would take such an `input` for the whole payload, so give it one more to take off.
    first = bytes(memoryview(fields.get("input", b"null"))[:1])
    would_unwrap = first == b"{" if path == _EMBEDDINGS else first != b"n"
    return float(cost), {"input": msgspec.Raw(body)} if would_unwrap else msgspec.Raw(body)


def worker_session(settings: Settings) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Dropped well before the worker would, so that no request meets a closing connection.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=settings.idle_seconds / 5),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )


@functools.lru_cache(maxsize=1024)
def _url(address: str, path: str) -> URL:
    return URL(address + path)


class Gateway:
    def __init__(
        self,
        settings: Settings,
        api_key: str,
        fleet: Fleet,
        office: TicketIssuer,
        trust: Trust,
        session: aiohttp.ClientSession,
        stopping: asyncio.Event,
    ) -> None:
        self._settings = settings
        self._api_key = api_key
        self._fleet = fleet
        self._issuer = office
        self._trust = trust
        self._session = session
        self._stopping = stopping
        self._throttle = Throttle(log)
        self._model = {
            "id": settings.model_name or ENDPOINT_NAME,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "workergate",
        }

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{id:.+}", self._one_model),
            *(web.post(path, self._serve) for path in _ROUTES),
        ]

    async def _models(self, request: web.Request) -> web.Response:
        require_key(request, self._api_key)
        return json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, request: web.Request) -> web.Response:
        require_key(request, self._api_key)
        if request.match_info["id"] != self._model["id"]:
            raise RefusalError(404, f"no such model; this router serves {self._model['id']!r}")
        return json_response(self._model)

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        require_key(request, self._api_key)
        body = await read_body(request, self._settings.max_body_mb)
        cost, payload = cost_and_payload(request.path, body)
        request_idx = self._issuer.new_request_idx()
        deadline = time.monotonic() + self._settings.gateway_retry_seconds
        pause_s = _FIRST_PAUSE_S
        while True:
            refused: dict[int, web.StreamResponse] = {}
            while worker := self._fleet.route(cost, time.monotonic(), avoid=refused):
                ticket = self._issuer.issue(worker.status, cost, request_idx)
                response = await self._call(request, worker, ticket, payload)
                if response.status not in (429, 503):
                    return response
                refused[worker.status.id] = response
            now = time.monotonic()
            if now >= deadline or self._stopping.is_set():
                if refused:
                    return min(refused.values(), key=lambda refusal: refusal.status)
                raise RefusalError(503, self._fleet.why_not_ready(now), {"Retry-After": "1"})
            # Jittered, so that requests which were refused together do not return together.
            await asyncio.sleep(min(pause_s * random.uniform(0.5, 1), deadline - now))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _call(
        self, request: web.Request, worker: Worker, ticket: dict[str, Any], payload: Any
    ) -> web.StreamResponse:
        envelope = msgspec.json.encode({"auth_data": ticket, "payload": payload})
        tls = worker.inner_url.startswith("https:")
        try:
            # If the client leaves, this task is cancelled, which closes the worker's connection.
            async with self._session.post(
                _url(worker.inner_url, request.path),
                data=envelope,
                ssl=self._trust.client_context if tls else True,
                allow_redirects=False,
            ) as reply:
                if reply.status >= 400:
                    return await error_reply(request, reply)
                return await relay(request, reply, self._settings.send_seconds)
        except _NOT_CONNECTED as error:
            message = f"cannot reach worker {worker.status.id}: {error}"
            refusal = RefusalError(503, message, {"Retry-After": "1"})
        except (aiohttp.ClientError, ValueError) as error:
            message = (
                f"worker {worker.status.id} gave no whole reply ({describe_failure(error)}); "
                "the request may have started, so it was not sent again"
            )
            refusal = RefusalError(502, message, DO_NOT_REPEAT)
        self._throttle.warn(str(refusal.status), message, ticket["request_idx"])
        return refusal.reply(request.path)

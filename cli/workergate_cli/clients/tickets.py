"""This module calls an endpoint as Vast's client does: it gets a ticket, then calls the worker."""

import asyncio
import contextlib
import functools
import os
import ssl
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import aiohttp
import msgspec
from yarl import URL

from workergate.errors import SetupError
from workergate.payloads.error_text import error_text
from workergate.runtime.http_client import control_plane_connector, describe_failure
from workergate.settings import RouterSettings
from workergate.settings.keys import router_api_key

T = TypeVar("T")

_CONTROL_PLANE_TIMEOUT = aiohttp.ClientTimeout(total=10)
_POLL_S = 1.0
# URLs and decoders are cached, because a load test needs them a thousand times a second.
_url = functools.lru_cache(maxsize=1024)(URL)
_decoder: Callable[[Any], Any] = functools.cache(msgspec.json.Decoder)


class ControlPlaneError(SetupError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None means that there was no usable reply.

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in (408, 429) or self.status >= 500


class NoWorkerError(SetupError):
    """The control plane gave no ticket. The message is its reason."""


@dataclass(frozen=True)
class ControlPlaneConfig:
    """This holds a control plane's addresses and key, and the advice to give if either is wrong."""

    autoscaler_url: str
    console_url: str
    key: str
    if_unreachable: str
    if_key_refused: str
    certificate: Path | None = None  # If there is one, no other is trusted.


def local_control_plane(settings: RouterSettings) -> ControlPlaneConfig:
    return ControlPlaneConfig(
        settings.router_url,
        settings.router_url,
        router_api_key(settings),
        if_unreachable="start the router with `workergate up` or `make up`, or set ROUTER_URL",
        if_key_refused="set ROUTER_API_KEY to the router's key, or STATE_DIR to its folder",
        certificate=settings.router_cert_file,
    )


class _Endpoint(msgspec.Struct):
    id: int
    endpoint_name: str
    api_key: str


class _Endpoints(msgspec.Struct):
    results: list[_Endpoint]


class ListedWorker(msgspec.Struct):
    status: str | None = None
    demand_s: float | None = None  # Only our router reports this.


class TicketClient:
    def __init__(self, session: aiohttp.ClientSession, control_plane: ControlPlaneConfig) -> None:
        self._session = session
        self._control_plane = control_plane
        self._endpoint: _Endpoint
        self._target: dict[str, Any]
        self._tls: ssl.SSLContext | None = None
        self._tls_lock = asyncio.Lock()

    async def find_endpoint(self, name: str, *, by_id: bool = False, attempts: int = 1) -> None:
        for attempt in range(1, attempts + 1):
            try:
                self._endpoint = await self._look_up(name)
                break
            except ControlPlaneError as error:
                if attempt == attempts or not error.is_transient:
                    raise
                await asyncio.sleep(0.25 * 2**attempt)
        self._target = {"endpoint_id": self._endpoint.id} if by_id else {"endpoint": name}

    async def ticket(self, cost: float, wait_s: float, model: str = "") -> dict[str, Any]:
        """Return a ticket. Raise NoWorkerError if no worker is ready within `wait_s`."""
        url, key = f"{self._control_plane.autoscaler_url}/route/", self._endpoint.api_key
        query = self._target | {"api_key": key, "cost": cost, "request_idx": 0}
        if model:  # Only our router accepts a model.
            query["model"] = model
        deadline = time.monotonic() + wait_s
        while True:
            answer = _decode(url, await self._call(url, key, query), dict[str, Any])
            if isinstance(answer.get("url"), str):
                return answer
            if (left_s := deadline - time.monotonic()) <= 0:
                raise NoWorkerError(str(answer.get("status", "no worker is ready")))
            query["request_idx"] = answer.get("request_idx", 0)
            await asyncio.sleep(min(_POLL_S, left_s))

    async def send(
        self, ticket: dict[str, Any], route: str, payload: bytes
    ) -> aiohttp.ClientResponse:
        return await self._session.post(
            _url(ticket["url"] + route),
            data=msgspec.json.encode({"auth_data": ticket, "payload": msgspec.Raw(payload)}),
            ssl=await self._worker_tls() if ticket["url"].startswith("https:") else True,
            allow_redirects=False,
        )

    async def ready_workers(self) -> list[ListedWorker]:
        url, key = (
            f"{self._control_plane.autoscaler_url}/get_endpoint_workers/",
            self._control_plane.key,
        )
        body = await self._call(url, key, {"id": self._endpoint.id, "api_key": key})
        workers = _decode(url, body, list[ListedWorker])
        return [worker for worker in workers if (worker.status or "").lower() in ("idle", "ready")]

    async def get(self, path: str, shape: type[T]) -> T:
        """Return what one of our router's own routes answers."""
        url = self._control_plane.console_url + path
        return _decode(url, await self._call(url, self._control_plane.key), shape)

    async def _look_up(self, name: str) -> _Endpoint:
        url = f"{self._control_plane.console_url}/api/v0/endptjobs/?client_id=me"
        endpoints = _decode(url, await self._call(url, self._control_plane.key), _Endpoints).results
        for endpoint in endpoints:
            if endpoint.endpoint_name == name:
                return endpoint
        names = ", ".join(sorted(endpoint.endpoint_name for endpoint in endpoints)) or "none"
        raise ControlPlaneError(f"there is no endpoint named {name!r}; there are: {names}", 404)

    async def _worker_tls(self) -> ssl.SSLContext:
        async with self._tls_lock:
            if self._tls is None:
                url = f"{self._control_plane.console_url}/static/jvastai_root.cer"
                root = await self._call(url, self._control_plane.key)
                context = ssl.create_default_context()
                # Vast's root certificate lacks keyCertSign.
                context.verify_flags &= ~ssl.VERIFY_X509_STRICT
                try:
                    context.load_verify_locations(cadata=root.decode("ascii"))
                except (ssl.SSLError, ValueError):
                    raise ControlPlaneError(f"{url} is not a PEM certificate") from None
                self._tls = context
            return self._tls

    async def _call(self, url: str, key: str, body: dict[str, Any] | None = None) -> bytes:
        try:
            async with self._session.request(
                "POST" if body else "GET",
                _url(url),
                data=msgspec.json.encode(body) if body else None,
                headers={"Authorization": f"Bearer {key}"},
                timeout=_CONTROL_PLANE_TIMEOUT,
            ) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise ControlPlaneError(
                f"no answer from {URL(url).origin()}: {describe_error(error)}; "
                f"{self._control_plane.if_unreachable}"
            ) from None
        if reply.status == 200:
            return content
        message = error_excerpt(content)
        if reply.status in (401, 403):
            message = f"the API key is wrong; {self._control_plane.if_key_refused}"
        raise ControlPlaneError(
            f"{URL(url).origin()} answered {reply.status}: {message}", reply.status
        )


@contextlib.asynccontextmanager
async def connect(
    control_plane: ControlPlaneConfig, timeout_s: float | None = None
) -> AsyncIterator[TicketClient]:
    async with aiohttp.ClientSession(
        connector=control_plane_connector(control_plane.certificate),
        timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=10),
        headers={"Content-Type": "application/json"},
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        yield TicketClient(session, control_plane)


def describe_error(error: Exception) -> str:
    if type(error) is aiohttp.ClientConnectorError and error.errno:
        return os.strerror(error.errno)  # aiohttp's own text repeats the address.
    return describe_failure(error)


def error_excerpt(body: bytes) -> str:
    return error_text(body)[0][:300]


def _decode(url: str, body: bytes, shape: type[T]) -> T:
    try:
        return cast(T, _decoder(shape).decode(body))
    except ValueError as error:
        # The message leaves out the body, which may hold keys.
        raise ControlPlaneError(f"{url} does not answer as a control plane does: {error}") from None

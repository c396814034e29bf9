"""This module calls an endpoint as Vast's client does: it gets a ticket, then calls the worker."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import aiohttp
import msgspec

from workergate.errors import SetupError
from workergate.settings import RouterSettings
from workergate.settings.keys import router_api_key
from workergate.vast.client import (
    ControlPlaneClient,
    ControlPlaneConfig,
    ControlPlaneError,
    Endpoint,
    cached_url,
)

T = TypeVar("T")

_POLL_S = 1.0


class NoWorkerError(SetupError):
    """The control plane gave no ticket. The message is its reason."""


class UseGatewayError(NoWorkerError):
    """Our router has no ticket, but its gateway can reach a worker on Vast."""


def local_control_plane(settings: RouterSettings) -> ControlPlaneConfig:
    return ControlPlaneConfig(
        settings.router_url,
        settings.router_url,
        router_api_key(settings),
        if_unreachable="start the router with `workergate up` or `make up`, or set ROUTER_URL",
        if_key_refused="set ROUTER_API_KEY to the router's key, or STATE_DIR to its folder",
        trust=settings.router_trust,
    )


def vast_control_plane(settings: RouterSettings) -> ControlPlaneConfig:
    if not settings.vast_api_key:
        raise SetupError("VAST_API_KEY is not set; set it to your account's key")
    return ControlPlaneConfig(
        settings.vast_autoscaler_url, settings.vast_console_url, settings.vast_api_key
    )


class ListedWorker(msgspec.Struct):
    status: str | None = None
    demand_s: float | None = None  # Only our router reports this.


class TicketClient:
    def __init__(self, client: ControlPlaneClient) -> None:
        self._client = client
        self._endpoint: Endpoint
        self._target: dict[str, Any]

    async def find_endpoint(self, name: str, *, by_id: bool = False, attempts: int = 1) -> None:
        for attempt in range(1, attempts + 1):
            try:
                self._endpoint = await self._client.endpoint_named(name)
                break
            except ControlPlaneError as error:
                if attempt == attempts or not error.is_transient:
                    raise
                await asyncio.sleep(0.25 * 2**attempt)
        self._target = {"endpoint_id": self._endpoint.id} if by_id else {"endpoint": name}

    async def ticket(self, cost: float, wait_s: float, model: str = "") -> dict[str, Any]:
        """Return a ticket. Raise NoWorkerError if no worker is ready within `wait_s`."""
        query = self._target | {"cost": cost, "request_idx": 0}
        if model:  # Only our router accepts a model.
            query["model"] = model
        deadline = time.monotonic() + wait_s
        while True:
            answer = await self._client.route(self._endpoint, query)
            if isinstance(answer.get("url"), str):
                return answer
            if answer.get("use_gateway"):
                raise UseGatewayError(str(answer.get("status")))
            if (left_s := deadline - time.monotonic()) <= 0:
                raise NoWorkerError(str(answer.get("status", "no worker is ready")))
            query["request_idx"] = answer.get("request_idx", 0)
            await asyncio.sleep(min(_POLL_S, left_s))

    async def send(
        self, ticket: dict[str, Any], route: str, payload: bytes
    ) -> aiohttp.ClientResponse:
        return await self._client.session.post(
            cached_url(ticket["url"] + route),
            data=msgspec.json.encode({"auth_data": ticket, "payload": msgspec.Raw(payload)}),
            ssl=await self._client.worker_tls() if ticket["url"].startswith("https:") else True,
            allow_redirects=False,
        )

    async def send_to_gateway(self, route: str, payload: bytes) -> aiohttp.ClientResponse:
        config = self._client.config
        headers = {"Authorization": f"Bearer {config.key}"}
        return await self._client.session.post(
            config.console_url + route, data=payload, headers=headers, allow_redirects=False
        )

    async def ready_workers(self) -> list[ListedWorker]:
        config = self._client.config
        url = f"{config.autoscaler_url}/get_endpoint_workers/"
        query = {"id": self._endpoint.id, "api_key": config.key}
        workers = await self._client.call("POST", url, list[ListedWorker], query)
        return [worker for worker in workers if (worker.status or "").lower() in ("idle", "ready")]

    async def get(self, path: str, shape: type[T]) -> T:
        """Return what one of our router's own routes answers."""
        return await self._client.call("GET", self._client.config.console_url + path, shape)


@contextlib.asynccontextmanager
async def connect(
    control_plane: ControlPlaneConfig, timeout_s: float | None = None
) -> AsyncIterator[TicketClient]:
    async with ControlPlaneClient(control_plane, timeout_s) as client:
        yield TicketClient(client)

"""This module calls the router's gateway with the user's key, for jobs and batches."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import click
import msgspec

from workergate.errors import SetupError
from workergate.runtime.http_client import control_plane_connector
from workergate.settings import RouterSettings
from workergate.vast.client import (
    ControlPlaneConfig,
    ControlPlaneError,
    describe_error,
    error_excerpt,
)
from workergate_cli.clients.tickets import local_control_plane

T = TypeVar("T")

_POLL_S = 0.5
_OUTAGE_S = 60  # Wait this long for a router that is restarting.


class Gateway:
    def __init__(self, session: aiohttp.ClientSession, control_plane: ControlPlaneConfig) -> None:
        self._session = session
        self._control_plane = control_plane

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """`path` follows /v1/, and `options` are aiohttp's. Raise ControlPlaneError if it fails."""
        router = self._control_plane.autoscaler_url
        try:
            async with self._session.request(method, f"{router}/v1/{path}", **options) as reply:
                if reply.status >= 300:
                    message = error_excerpt(await reply.read())
                    if reply.status == 401:
                        message = f"the API key is wrong; {self._control_plane.if_key_refused}"
                    raise ControlPlaneError(
                        f"{router} answered {reply.status}: {message}", reply.status
                    )
                yield reply
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            advice = self._control_plane.if_unreachable
            message = f"no answer from {router}: {describe_error(error)}; {advice}"
            raise ControlPlaneError(message) from None

    async def call(self, method: str, path: str, shape: type[T], **options: Any) -> T:
        async with self.request(method, path, **options) as reply:
            try:
                return msgspec.json.decode(await reply.read(), type=shape)
            except ValueError:
                raise SetupError(f"{reply.url} does not answer as a router does") from None


@contextlib.asynccontextmanager
async def connect(settings: RouterSettings) -> AsyncIterator[Gateway]:
    control_plane = local_control_plane(settings)
    async with aiohttp.ClientSession(
        connector=control_plane_connector(control_plane.trust),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
        headers={"Authorization": f"Bearer {control_plane.key}"},
        json_serialize=lambda value: msgspec.json.encode(value).decode(),
    ) as session:
        yield Gateway(session, control_plane)


async def polled(get: Callable[[], Awaitable[T]]) -> AsyncIterator[T | None]:
    """Yield what `get` returns, again and again. None means that the router is away for now."""
    yield await get()
    answered_at = time.monotonic()
    while True:
        await asyncio.sleep(_POLL_S)
        try:
            answer, answered_at = await get(), time.monotonic()
        except ControlPlaneError as error:
            if not error.is_transient or time.monotonic() - answered_at > _OUTAGE_S:
                raise
            answer = None
        yield answer


async def save(reply: aiohttp.ClientResponse, output: Path | None) -> None:
    try:
        with click.open_file(str(output or "-"), "wb") as file:
            async for piece in reply.content.iter_any():
                file.write(piece)
    except aiohttp.ClientError:
        raise
    except OSError as error:
        raise SetupError(f"cannot write {output or 'the result'}: {error.strerror}") from None

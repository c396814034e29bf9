"""This module asks a running router about its keys, its usage and its fleet. It makes no key."""

import asyncio
import time
from datetime import date
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from workergate.errors import SetupError
from workergate.settings import RouterSettings
from workergate.settings.keys import existing_router_api_key
from workergate.vast.client import ControlPlaneError
from workergate.vast.fleet_status import FleetStatus
from workergate.vast.usage import UsageRow
from workergate_cli.clients.tickets import connect, local_control_plane

T = TypeVar("T")

_FLEET_S = 3  # `workergate status` is also a health check, which has 10 s in all.
_RELOAD_S = 4  # A router takes about 1 s to notice that its keys file has changed.
_POLL_S = 0.1


class UsageList(msgspec.Struct, tag_field="object", tag="list"):
    data: list[UsageRow]


def fetch_usage(settings: RouterSettings, first: date | None, last: date | None) -> list[UsageRow]:
    query = urlencode({name: day for name, day in (("from", first), ("to", last)) if day})
    return asyncio.run(_get(settings, f"/v1/usage?{query}", UsageList)).data


def fetch_fleet(settings: RouterSettings) -> FleetStatus:
    try:
        return asyncio.run(asyncio.wait_for(_get(settings, "/fleet", FleetStatus), _FLEET_S))
    except asyncio.TimeoutError:
        raise ControlPlaneError(f"no answer from {settings.router_url} in time") from None
    except ControlPlaneError as error:
        if error.status == 403:
            raise ControlPlaneError("only a key of the team `default` may see it", 403) from None
        raise


def wait_for_key(settings: RouterSettings, secret: str, *, valid: bool) -> bool | None:
    """Return whether the router comes to take, or to refuse, a key. None means no answer."""
    as_caller = msgspec.structs.replace(settings, router_api_key=secret)
    deadline = time.monotonic() + _RELOAD_S
    while (is_valid := _takes_key(as_caller)) is not None:
        if is_valid == valid or time.monotonic() > deadline:
            return is_valid == valid
        time.sleep(_POLL_S)
    return None


def _takes_key(settings: RouterSettings) -> bool | None:
    try:
        asyncio.run(_get(settings, "/v1/models", dict[str, Any]))
    except ControlPlaneError as error:
        return False if error.status == 401 else None
    return True


async def _get(settings: RouterSettings, path: str, shape: type[T]) -> T:
    if not existing_router_api_key(settings):
        raise SetupError(
            f"{settings.state_dir} holds no router's key; "
            "set ROUTER_API_KEY to the router's key, or STATE_DIR to its folder"
        )
    async with connect(local_control_plane(settings)) as client:
        return await client.get(path, shape)
